"""What all models on one GPU share: its streams, its memory, its compiled kernels, and cuDNN with its plans."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from jsk_dl_perception.engines.cuda.compiler.plan import Activation, ConvolutionSpec
from jsk_dl_perception.engines.cuda.compiler.program import NVRTC_OPTIONS
from jsk_dl_perception.engines.cuda.compiler.schedule import STREAM_COUNT
from jsk_dl_perception.engines.cuda.compiler.structs import KernelCall
from jsk_dl_perception.engines.cuda.compiler.tiles import WGMMA_OPTION, Tile
from jsk_dl_perception.engines.cuda.runtime.libraries import cache_kernels_in_memory, import_frontend, open_kernel_cache

_MAX_COMPILE_THREADS = 4
_WGMMA_PROBE = 'extern "C" __global__ void probe() { asm volatile("wgmma.fence.sync.aligned;"); }'


class Gpu:
    """One device. The serving thread uses `serving_stream`, and all else belongs to the loading thread."""

    def __init__(self, index: int) -> None:
        self.device = cupy.cuda.Device(index)
        self.device.use()
        properties = runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.multiprocessor_count: int = properties["multiProcessorCount"]
        #: The most shared memory that one block may have.
        self.shared_bytes: int = properties["sharedMemPerBlockOptin"]
        self.serving_stream = cupy.cuda.Stream(non_blocking=True)
        #: CUDA graphs are captured from these. The first is also where a model is uploaded and warmed up.
        self.capture_streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAM_COUNT)]
        self.loading_stream = self.capture_streams[0]
        #: Held while a graph is captured, when no other thread may free or pin memory.
        self.capture_lock = threading.Lock()
        #: Why compiled kernels are not kept on disk. Empty if they are.
        self.cache_warning = open_kernel_cache()
        #: The kernels of the tiles that have been compiled.
        self.tile_kernels: dict[Tile, Any] = {}

    @cached_property
    def has_wgmma(self) -> bool:
        """Whether this GPU has `wgmma`, and this NVRTC compiles it."""
        if self.device.compute_capability != "90":
            return False
        try:
            self._compile_module(_WGMMA_PROBE, WGMMA_OPTION)
        except cupy.cuda.compiler.CompileException:
            return False
        return True

    def compile(self, source: str, tiles: Iterable[Tile]) -> Any:
        """Compile a plan's source and any new tiles, and return the plan's module."""
        with _compile_threads() as pool:
            module = pool.submit(self._compile_module, source)
            self.compile_tiles(tiles)
            return module.result()

    def compile_tiles(self, tiles: Iterable[Tile]) -> None:
        """Add those to `tile_kernels` that it lacks."""
        new_tiles = [tile for tile in dict.fromkeys(tiles) if tile not in self.tile_kernels]
        with _compile_threads() as pool:
            self.tile_kernels.update(zip(new_tiles, pool.map(self._compile_tile, new_tiles), strict=True))

    def _compile_tile(self, tile: Tile) -> Any:
        options = [WGMMA_OPTION] if tile.uses_wgmma else []
        kernel = self._compile_module(tile.source(), *options).get_function(tile.kernel)
        kernel.max_dynamic_shared_size_bytes = self.shared_bytes
        return kernel

    def _compile_module(self, source: str, *options: str) -> Any:
        # CuPy's cache is keyed by the source, the architecture and NVRTC's version, and a damaged entry is a miss.
        self.device.use()
        module = cupy.RawModule(code=source, options=(*NVRTC_OPTIONS, *options))
        try:
            module.compile()
        except OSError as error:
            self.cache_warning = cache_kernels_in_memory(error)
            module.compile()
        return module


def _compile_threads() -> ThreadPoolExecutor:
    # NVRTC releases the GIL.
    return ThreadPoolExecutor(min(_MAX_COMPILE_THREADS, len(os.sched_getaffinity(0))))


def launch(kernel: Any, call: KernelCall, batch_size: int) -> None:
    """Enqueue one of our kernels on the current stream."""
    # CuPy passes an array of one item by value.
    arguments = tuple(np.frombuffer(data, f"V{len(data)}").copy() for data in call.arguments)
    kernel((call.blocks, batch_size), (call.block_size,), arguments, shared_mem=call.shared_bytes)


def allocate_pinned(size: int) -> NDArray[np.uint8]:
    """Return host memory that the GPU can read and write."""
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0), np.uint8, size)


def allocate(size: int) -> Any:
    """Return device memory. It comes through CuPy's pool, so that CUPY_GPU_MEMORY_LIMIT holds."""
    return cupy.get_default_memory_pool().malloc(size)


def upload(address: int, array: NDArray[Any], stream: Any) -> None:
    """Start to copy an array to the device."""
    runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, stream.ptr)


@dataclass(frozen=True)
class CudnnPlan:
    """A convolution that is ready to run."""

    #: Takes the addresses of a `Convolution`'s buffers, and then that of a workspace.
    run: Callable[[Sequence[int], int], None]
    workspace_size: int


class Cudnn:
    """The process's one cuDNN handle, which only the loading thread may use."""

    def __init__(self, stream: int) -> None:
        self._cudnn = import_frontend()
        self._handle = self._cudnn.create_handle()
        self._cudnn.set_stream(handle=self._handle, stream=stream)
        version = self._cudnn.backend_version()
        self.version = f"{version // 10000}.{version // 100 % 100}"

    def build(self, spec: ConvolutionSpec, precision: str) -> CudnnPlan | None:
        """Return a plan for the convolution, or None if cuDNN has none."""
        cudnn = self._cudnn
        handle = self._handle
        graph = cudnn.pygraph(
            handle=handle,
            io_data_type=cudnn.data_type.HALF if precision == "fp16" else cudnn.data_type.FLOAT,
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
        )
        image = graph.tensor(**_nhwc_layout(spec.images, *spec.input))
        weights = graph.tensor(**_nhwc_layout(spec.output.channels, spec.input.channels, *spec.kernel_size))
        bias = graph.tensor(**_nhwc_layout(1, spec.output.channels, 1, 1)) if spec.has_bias else None
        layout = _nhwc_layout(spec.images, *spec.output)
        residual = graph.tensor(**layout) if spec.residual_first else None
        output = graph.conv_fprop(
            image=image,
            weight=weights,
            pre_padding=list(spec.pads[:2]),
            post_padding=list(spec.pads[2:]),
            stride=list(spec.strides),
            dilation=list(spec.dilations),
        )
        # cuDNN's precompiled kernels have this order.
        if residual is not None:
            output = graph.add(a=output, b=residual)
        if bias is not None:
            output = graph.bias(input=output, bias=bias)
        if spec.activation is Activation.RELU:
            output = graph.relu(input=output)
        output.set_output(True).set_dim(layout["dim"]).set_stride(layout["stride"])
        if not self._choose_kernel(graph, precision):
            return None

        def run(addresses: Sequence[int], workspace: int) -> None:
            pairs = zip((output, weights, bias, image, residual), addresses, strict=False)
            tensors = {tensor: address for tensor, address in pairs if tensor is not None}
            graph.execute(tensors, workspace, handle=handle)

        return CudnnPlan(run, graph.get_workspace_size())

    def _choose_kernel(self, graph: Any, precision: str) -> bool:
        """Have cuDNN's heuristics pick a deterministic, precompiled kernel. Return whether there is one."""
        cudnn = self._cudnn
        unwanted = [cudnn.numerical_note.NONDETERMINISTIC]
        if precision == "fp32":
            # On FP32 data tensor cores round to TF32, which is no more exact than FP16.
            unwanted.append(cudnn.numerical_note.TENSOR_CORE)
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes(unwanted)
            graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
            graph.check_support()
            graph.build_plans()
        except cudnn.cudnnGraphNotSupportedError:
            return False
        return True


def _nhwc_layout(count: int, channels: int, height: int, width: int) -> dict[str, list[int]]:
    """Return the arguments that describe an NHWC tensor to cuDNN, which lists the axes as NCHW."""
    return {
        "dim": [count, channels, height, width],
        "stride": [height * width * channels, 1, width * channels, channels],
    }
