"""What all models on one GPU share: its streams, its memory and its compiled kernels."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from jsk_dl_perception.engines.cuda.compiler.hardware import Tile
from jsk_dl_perception.engines.cuda.compiler.schedule import STREAMS
from jsk_dl_perception.engines.cuda.compiler.sources import NVRTC_OPTIONS, tile_source
from jsk_dl_perception.engines.cuda.runtime.libraries import do_without_cache, open_kernel_cache

_COMPILERS = 4


class Gpu:
    """The serving thread uses `serving`, and all else belongs to the loading thread."""

    def __init__(self, index: int) -> None:
        self.device = cupy.cuda.Device(index)
        self.device.use()
        properties = runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.multiprocessor_count: int = properties["multiProcessorCount"]
        self.serving_stream = cupy.cuda.Stream(non_blocking=True)
        #: A graph is captured from these, and the first is also where a model is tried out.
        self.branches = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
        self.loading_stream = self.branches[0]
        #: Held while a graph is captured, when no other thread may free or pin memory.
        self.capture_lock = threading.Lock()
        #: Why compiled kernels are not kept on disk, if they are not.
        self.cache_trouble = open_kernel_cache()
        self._tiles: dict[Tile, Any] = {}

    @property
    def processors(self) -> int:  # TEMPORARY
        return self.multiprocessor_count

    @property
    def serving(self) -> Any:  # TEMPORARY
        return self.serving_stream

    @property
    def loading(self) -> Any:  # TEMPORARY
        return self.loading_stream

    @property
    def capturing(self) -> threading.Lock:  # TEMPORARY
        return self.capture_lock

    def compile(self, source: str, tiles: Iterable[Tile]) -> tuple[Any, dict[str, Any]]:
        """The module of a plan's source, and the tiles' kernels by name."""
        new = [tile for tile in dict.fromkeys(tiles) if tile not in self._tiles]
        # NVRTC lets go of the GIL.
        with ThreadPoolExecutor(min(_COMPILERS, len(os.sched_getaffinity(0)))) as pool:
            module, *others = pool.map(self._module, [source, *map(tile_source, new)])
        self._tiles.update(zip(new, others, strict=True))
        return module, {tile.kernel: its.get_function(tile.kernel) for tile, its in self._tiles.items()}

    def _module(self, source: str) -> Any:
        # CuPy's cache is keyed by the source, the architecture and NVRTC's version, and a damaged entry is a miss.
        self.device.use()
        module = cupy.RawModule(code=source, options=NVRTC_OPTIONS)
        try:
            module.compile()
        except OSError as error:
            self.cache_trouble = do_without_cache(error)
            module.compile()
        return module


def pinned(size: int) -> NDArray[np.uint8]:
    """Host memory that the GPU can read and write."""
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0), np.uint8, size)


def allocate(size: int) -> Any:
    """Device memory. It comes through the pool, so that CUPY_GPU_MEMORY_LIMIT holds."""
    return cupy.get_default_memory_pool().malloc(size)


def upload(address: int, array: NDArray[Any], stream: Any) -> None:
    """Start to copy an array to the device."""
    runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, stream.ptr)
