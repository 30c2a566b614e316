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
from jsk_dl_perception.engines.cuda.compiler.program import NVRTC_OPTIONS, tile_source
from jsk_dl_perception.engines.cuda.compiler.schedule import STREAM_COUNT
from jsk_dl_perception.engines.cuda.runtime.libraries import cache_kernels_in_memory, open_kernel_cache

_MAX_COMPILE_THREADS = 4


class Gpu:
    """One device. The serving thread uses `serving_stream`, and all else belongs to the loading thread."""

    def __init__(self, index: int) -> None:
        self.device = cupy.cuda.Device(index)
        self.device.use()
        properties = runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.multiprocessor_count: int = properties["multiProcessorCount"]
        self.serving_stream = cupy.cuda.Stream(non_blocking=True)
        #: CUDA graphs are captured from these. The first is also where a model is uploaded and warmed up.
        self.capture_streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAM_COUNT)]
        self.loading_stream = self.capture_streams[0]
        #: Held while a graph is captured, when no other thread may free or pin memory.
        self.capture_lock = threading.Lock()
        #: Why compiled kernels are not kept on disk. Empty if they are.
        self.cache_warning = open_kernel_cache()
        self._tile_modules: dict[Tile, Any] = {}

    def compile(self, source: str, tiles: Iterable[Tile]) -> tuple[Any, dict[str, Any]]:
        """Compile a plan's source and any new tiles. Return the plan's module, and the tiles' kernels by name."""
        new_tiles = [tile for tile in dict.fromkeys(tiles) if tile not in self._tile_modules]
        # NVRTC releases the GIL.
        with ThreadPoolExecutor(min(_MAX_COMPILE_THREADS, len(os.sched_getaffinity(0)))) as pool:
            plan_module, *tile_modules = pool.map(self._compile_module, [source, *map(tile_source, new_tiles)])
        self._tile_modules.update(zip(new_tiles, tile_modules, strict=True))
        tile_kernels = {tile.kernel: module.get_function(tile.kernel) for tile, module in self._tile_modules.items()}
        return plan_module, tile_kernels

    def _compile_module(self, source: str) -> Any:
        # CuPy's cache is keyed by the source, the architecture and NVRTC's version, and a damaged entry is a miss.
        self.device.use()
        module = cupy.RawModule(code=source, options=NVRTC_OPTIONS)
        try:
            module.compile()
        except OSError as error:
            self.cache_warning = cache_kernels_in_memory(error)
            module.compile()
        return module


def allocate_pinned(size: int) -> NDArray[np.uint8]:
    """Return host memory that the GPU can read and write."""
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0), np.uint8, size)


def allocate(size: int) -> Any:
    """Return device memory. It comes through CuPy's pool, so that CUPY_GPU_MEMORY_LIMIT holds."""
    return cupy.get_default_memory_pool().malloc(size)


def upload(address: int, array: NDArray[Any], stream: Any) -> None:
    """Start to copy an array to the device."""
    runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, stream.ptr)
