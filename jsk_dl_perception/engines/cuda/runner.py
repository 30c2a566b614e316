"""A plan on the GPU: its memory, its kernels, and the CUDA graph that replays them."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from ...images.encodings import Frame
from ...models.model import Model
from ..base import Backend, Options, Query, Rows, sample
from .compiler import only_size
from .convolutions import Cudnn, CudnnPlan
from .crosscheck import crosscheck
from .memory import plan_memory
from .plan import Buffer, Convolution, ConvolutionShape, Launch, Plan
from .program import NVRTC_OPTIONS
from .request import read_result, write_request
from .tail import TailRunner

# The frontend holds the GIL while it builds a plan. This pause after each lets waiting frames through.
_PAUSE_SECONDS = 0.003


@dataclass(frozen=True)
class Gpu:
    """What all models on one GPU share."""

    device: Any
    name: str
    serving: Any
    loading: Any
    # Held while a graph is captured, when no other thread may free or pin memory.
    capturing: threading.Lock


def _pinned(size: int) -> NDArray[np.uint8]:
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0), np.uint8, size)


def _allocate(size: int) -> Any:
    # Through the pool, so that CUPY_GPU_MEMORY_LIMIT holds.
    return cupy.get_default_memory_pool().malloc(size)


class CudaRunner:
    """One model, ready for frames. It is built by the loading thread."""

    def __init__(self, gpu: Gpu, cudnn: Cudnn | None, model: Model, plan: Plan, options: Options) -> None:
        precision = options.precision
        self._gpu, self._canvas, self._plan = gpu, model.canvas, plan
        self._only_size = only_size(model)
        self._module = cupy.RawModule(code=plan.source, options=NVRTC_OPTIONS)
        self._request = _pinned(plan.request.size)
        self._staging = _allocate(256)
        self._place_buffers()
        self._plans = self._build_convolutions(cudnn, precision) if cudnn else {}
        self._workspace = _allocate(max([256, *(built.workspace for built in self._plans.values())]))
        self._graph = self._capture()
        self._tail = TailRunner(plan.tail, precision, options.cpu_threads) if plan.tail else None
        self.backend = self._describe(cudnn, options)

    def _place_buffers(self) -> None:
        arena = plan_memory(self._plan)
        self._memory = _allocate(arena.size)
        on_host = {buffer for step in self._plan.steps for buffer in step.buffers if buffer.on_host}
        self._host = {buffer: _pinned(buffer.size) for buffer in on_host}
        self._addresses: dict[Buffer, int] = {buffer: array.ctypes.data for buffer, array in self._host.items()}
        for buffer, offset in arena.offsets.items():
            self._addresses[buffer] = self._memory.ptr + offset
            if buffer.data is not None:
                _upload(self._addresses[buffer], buffer.data, self._gpu.loading)

    def _build_convolutions(self, cudnn: Cudnn, precision: str) -> dict[ConvolutionShape, CudnnPlan]:
        plans, shapes = {}, dict.fromkeys(step.shape for step in self._plan.steps if isinstance(step, Convolution))
        for shape in shapes:
            if built := cudnn.build(shape, precision):
                plans[shape] = built
            time.sleep(_PAUSE_SECONDS)
        # Our own kernel would run them all, and a cuDNN that has dropped this GPU would seem to work.
        if shapes and not plans:
            raise LookupError(f"cuDNN {cudnn.version} has no kernel for any of the convolutions on {self._gpu.name}")
        return plans

    def _bind(self, step: Launch | Convolution) -> Callable[[], None]:
        addresses = [self._addresses[buffer] for buffer in step.buffers]
        if isinstance(step, Convolution):
            if step.shape in self._plans:
                return partial(self._plans[step.shape].run, addresses, self._workspace.ptr)
            step = step.as_launch()
        scalars = (np.float32(value) if isinstance(value, float) else np.int32(value) for value in step.scalars)
        arguments = *map(np.uint64, addresses), *scalars
        return partial(self._module.get_function(step.kernel), (step.blocks,), (step.block,), arguments)

    def _capture(self) -> Any:
        stream = self._gpu.loading
        send_request = partial(_upload, self._addresses[self._plan.request], self._request, stream)
        steps: list[Callable[[], None]] = [send_request, *map(self._bind, self._plan.steps)]
        self._hand_over(*sample(), stream)
        with stream:
            send_request()
            self._rehearse()
            with self._gpu.capturing:
                stream.begin_capture(runtime.streamCaptureModeThreadLocal)
                try:
                    for step in steps:
                        step()
                finally:
                    graph = stream.end_capture()
        return graph

    def _rehearse(self) -> None:
        """Run each step once, since libraries load their kernels on first use, which a capture does not allow."""
        unchecked = set(self._plans)
        for step in self._plan.steps:
            if isinstance(step, Convolution) and step.shape in unchecked:
                unchecked.remove(step.shape)
                target = self._addresses[step.buffers[-1]]
                crosscheck(step, target, self._bind(step), self._bind(step.as_launch()), self._gpu.loading)
            else:
                self._bind(step)()
            time.sleep(0)
        self._gpu.loading.synchronize()

    def _describe(self, cudnn: Cudnn | None, options: Options) -> Backend:
        shapes = [step.shape for step in self._plan.steps if isinstance(step, Convolution)]
        own = sum(shape not in self._plans for shape in shapes)
        summary = f"{self._gpu.name} " + (f"with cuDNN {cudnn.version}" if cudnn else "without cuDNN")
        if cudnn and own:
            summary += f", which has no plan for {own} of {len(shapes)} convolutions; a slower kernel runs those"
        tail = (self._plan.tail.summary, self._plan.tail.convolutions) if self._plan.tail else ("", 0)
        return Backend(f"cuda:{self._gpu.device.id}", options.precision, options.rung, summary, *tail, self._only_size)

    def run(self, frame: Frame, query: Query) -> Rows:
        """The frame's detections on the model's canvas, best first."""
        gpu = self._gpu
        gpu.device.use()
        self._hand_over(frame, query, gpu.serving)
        self._graph.launch(gpu.serving)
        gpu.serving.synchronize()
        if self._tail:
            return self._tail.run(self._host, query)
        return read_result(self._host[self._plan.result], self.backend.precision)

    def _hand_over(self, frame: Frame, query: Query, stream: Any) -> None:
        pixels = np.ascontiguousarray(frame.pixels)
        if self._staging.mem.size < pixels.nbytes:
            with self._gpu.capturing:
                self._staging = _allocate(pixels.nbytes)
                cupy.get_default_memory_pool().free_all_blocks()
        _upload(self._staging.ptr, pixels, stream)
        write_request(self._request, self._staging.ptr, frame, self._canvas, query)


def _upload(address: int, array: NDArray[Any], stream: Any) -> None:
    runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, stream.ptr)
