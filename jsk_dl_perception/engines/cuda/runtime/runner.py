"""A plan on the GPU: its memory, and a CUDA graph for each size of batch."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import cupy
import numpy as np

from jsk_dl_perception.engines.base import (
    MAX_BATCH_SIZE,
    BackendInfo,
    DetectionParams,
    EngineOptions,
    Job,
    NotFiniteError,
    Result,
    sample_job,
)
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import only_size
from jsk_dl_perception.engines.cuda.compiler.plan import Buffer, Plan
from jsk_dl_perception.engines.cuda.compiler.request import read_result, write_request
from jsk_dl_perception.engines.cuda.compiler.schedule import Turn, plan_memory, schedule
from jsk_dl_perception.engines.cuda.runtime.binding import Binding
from jsk_dl_perception.engines.cuda.runtime.cpu_subgraph import CpuSubgraphRunner
from jsk_dl_perception.engines.cuda.runtime.cudnn_plans import Cudnn
from jsk_dl_perception.engines.cuda.runtime.gpu import Gpu, allocate, pinned, upload
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.model import Model

# A model whose feature maps are larger fills the GPU with fewer frames.
_BATCH_BYTES = 128 << 20


class CudaRunner:
    """One model, ready for frames. It is built by the loading thread."""

    def __init__(
        self, gpu: Gpu, hardware: Hardware, cudnn: Cudnn | None, model: Model, plan: Plan, options: EngineOptions
    ) -> None:
        self._gpu = gpu
        self._canvas = model.canvas
        self._plan = plan
        self._precision = options.precision
        turns = schedule(plan)
        self._place_buffers(turns)
        self._staging = allocate(256)
        # What each request says now. A camera's is the same from frame to frame.
        self._written: dict[int, object] = {}
        self._tail = CpuSubgraphRunner(plan.tail, options.precision, options.cpu_threads) if plan.tail else None
        self._binding = Binding(gpu, hardware, plan, self._addresses, self.capacity)
        summary = f"{gpu.name} " + (
            f"with {self._binding.use_cudnn(cudnn, options.precision)}" if cudnn else "without cuDNN"
        )
        summary += f"; {gpu.cache_trouble}" * bool(gpu.cache_trouble)
        tail = (plan.tail.summary, plan.tail.convolutions) if plan.tail else ("", 0)
        self.backend = BackendInfo(
            f"cuda:{gpu.device.id}", options.precision, options.rung, summary, *tail, only_size(model)
        )
        self._hand_over([sample_job()], gpu.loading)
        self._send_requests(1)
        self._binding.rehearse()
        self._graphs = {}
        for frames in range(1, self.capacity + 1):
            self._graphs[frames] = self._binding.capture(partial(self._send_requests, frames), turns, frames)
            time.sleep(0)
        self._check_batches()

    def _check_batches(self) -> None:
        job = sample_job()
        # The first frame that is watched reports such a model.
        with suppress(NotFiniteError):
            for frames in range(2, self.capacity + 1):
                alone = self.run(*job)
                if not all(np.array_equal(rows, alone) for rows in self.run_batch([job] * frames)):
                    raise ArithmeticError(f"a frame's boxes change in a batch of {frames}")

    def _place_buffers(self, turns: Sequence[Turn]) -> None:
        plan = self._plan
        try:
            # A tail takes the frames one by one, so a batch would only keep the first waiting.
            arena = plan_memory(plan, turns, 1 if plan.tail else MAX_BATCH_SIZE, _BATCH_BYTES)
            self._memory = allocate(arena.size)
        except MemoryError:
            arena = plan_memory(plan, turns)
            self._memory = allocate(arena.size)
        self.capacity = arena.frames
        self._requests = pinned(plan.request.extent(arena.frames)).reshape(arena.frames, -1)
        on_host = {buffer for step in plan.steps for buffer in step.buffers if buffer.on_host}
        self._host = {buffer: pinned(buffer.extent(arena.frames)) for buffer in on_host}
        self._addresses: dict[Buffer, int] = {buffer: array.ctypes.data for buffer, array in self._host.items()}
        for buffer, offset in arena.offsets.items():
            self._addresses[buffer] = self._memory.ptr + offset
            if buffer.data is not None:
                upload(self._addresses[buffer], buffer.data, self._gpu.loading)

    def _send_requests(self, frames: int) -> None:
        upload(self._addresses[self._plan.request], self._requests[:frames], self._gpu.loading)

    def run(self, frame: Frame, query: DetectionParams) -> Result:
        """The frame's detections on the model's canvas, best first."""
        return self.run_batch([(frame, query)])[0]

    def run_batch(self, jobs: Sequence[Job]) -> list[Result]:
        """What `run` gives for each of up to `capacity` frames."""
        gpu = self._gpu
        gpu.device.use()
        self._hand_over(jobs, gpu.serving)
        self._graphs[len(jobs)].launch(gpu.serving)
        gpu.serving.synchronize()
        if self._tail:
            return [self._tail.run(self._host, jobs[0][1])]
        return [read_result(self._plan, self._host, index, self._precision) for index in range(len(jobs))]

    def _hand_over(self, jobs: Sequence[Job], stream: Any) -> None:
        needed = sum(frame.pixels.nbytes for frame, _ in jobs)
        if self._staging.mem.size < needed:
            with self._gpu.capturing:
                self._staging = allocate(needed)
                cupy.get_default_memory_pool().free_all_blocks()
        address = self._staging.ptr
        size = self._plan.request.size
        for index, (frame, query) in enumerate(jobs):
            upload(address, np.ascontiguousarray(frame.pixels), stream)
            if self._written.get(index) != (form := (address, frame.pixels.shape, frame.layout, query)):
                write_request(self._requests[index, :size], address, frame, self._canvas, query)
                self._written[index] = form
            address += frame.pixels.nbytes
