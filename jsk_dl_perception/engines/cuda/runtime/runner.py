"""`CudaRunner`: a plan on the GPU, with its memory and a CUDA graph for each batch size."""

import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import cupy
import numpy as np

from jsk_dl_perception.engines.backends import Backend
from jsk_dl_perception.engines.base import (
    MAX_BATCH_SIZE,
    BackendInfo,
    DetectionParams,
    Job,
    NotFiniteError,
    Upcoming,
    sample_job,
)
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import fixed_canvas_size
from jsk_dl_perception.engines.cuda.compiler.plan import ALIGNMENT, Buffer, CpuSubgraph, GpuOutputs, Plan
from jsk_dl_perception.engines.cuda.compiler.results import (
    NO_PROMPTS,
    Bytes,
    read_results,
    whole_of,
    write_request,
)
from jsk_dl_perception.engines.cuda.compiler.schedule import Arena, StreamAssignment, assign_streams, plan_memory
from jsk_dl_perception.engines.cuda.runtime.cpu_subgraph import CpuSubgraphRunner
from jsk_dl_perception.engines.cuda.runtime.early_uploads import EarlyUploads
from jsk_dl_perception.engines.cuda.runtime.gpu import Cudnn, Gpu, allocate, allocate_pinned, upload
from jsk_dl_perception.engines.cuda.runtime.graphs import GraphBuilder
from jsk_dl_perception.engines.cuda.runtime.prompt_uploads import PromptUploads
from jsk_dl_perception.engines.results import Result
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.tiles import Crop
from jsk_dl_perception.models.model import Model

# A batch's feature maps get a share of the GPU's free memory, within these bounds, so that other models fit too.
_BATCH_MEMORY_SHARE = 1 / 8
_MIN_BATCH_BYTES = 128 << 20
_MAX_BATCH_BYTES = 1 << 30
_MAX_KNOWN_REQUESTS = 512


class CudaRunner:
    """One model, ready for frames. The loading thread builds it, and the serving thread runs it."""

    def __init__(
        self,
        gpu: Gpu,
        hardware: Hardware,
        cudnn: Cudnn | None,
        model: Model,
        plan: Plan,
        backend: Backend,
        cpu_threads: int = 1,
    ) -> None:
        self._gpu = gpu
        self._canvas = model.canvas
        self._plan = plan
        self._precision = backend.precision

        self._assignments = assign_streams(plan)
        arena, self._arena_memory = _allocate_arena(plan, self._assignments)
        #: The most frames in a batch. `add_batch_size` raises it, up to what the arena has room for.
        self.capacity = 1
        self._max_capacity = arena.batch_size
        # Held while frames are in the arena, since the loading thread may check a new size of batch there.
        self._arena_lock = threading.Lock()
        self._requests = allocate_pinned(plan.request.allocation_size(arena.batch_size)).reshape(arena.batch_size, -1)
        self._request_rows = [row[: plan.request.size] for row in self._requests]
        self._host = {
            buffer: allocate_pinned(buffer.allocation_size(arena.batch_size))
            for buffer in plan.buffers
            if buffer.on_host
        }
        self._addresses = self._place_buffers(arena)
        # The raw pixels of a batch. It grows with the frames.
        self._pixel_memory = allocate(ALIGNMENT)
        # The frame at its start, if that was uploaded for its tiles, of which the next batch may have more.
        self._tiled_frame: weakref.ref[Frame] | None = None
        self._early_uploads = EarlyUploads(gpu)
        self._prompts = PromptUploads(model.text_encoder, arena.batch_size) if model.text_encoder else None
        # The last request for each place and form of frame, with its parameters. A camera's are all alike.
        self._known_requests: dict[object, tuple[DetectionParams, Bytes]] = {}
        self._outputs: GpuOutputs | CpuSubgraphRunner
        if isinstance(plan.outputs, CpuSubgraph):
            self._outputs = CpuSubgraphRunner(plan.outputs, model, backend.precision, cpu_threads)
        else:
            self._outputs = plan.outputs

        self._graph_builder = GraphBuilder(gpu, hardware, plan, self._addresses, arena.batch_size)
        cudnn_summary = self._graph_builder.build_cudnn_plans(cudnn, backend.precision) if cudnn else None
        self.backend = self._describe(model, backend, cudnn_summary, hardware.tuning.note)
        self._warm_up()
        self._graphs = {1: self._capture(batch_size=1)}

    def add_batch_size(self) -> bool:
        """Capture and check the graph for one more frame. Return False, and do nothing, if there is no room for it."""
        if self.capacity == self._max_capacity:
            return False
        self._gpu.device.use()
        batch_size = self.capacity + 1
        self._graph_builder.prepare_batch(batch_size)
        self._graphs[batch_size] = self._capture(batch_size)
        # Lets the serving thread take the GIL.
        time.sleep(0)
        self._check_batch(batch_size)
        self.capacity = batch_size
        return True

    def run(self, frame: Frame, params: DetectionParams) -> Result:
        """Return the frame's detections on the model's canvas, best first."""
        return self.run_batch([(frame, params)])[0]

    def run_batch(self, jobs: Sequence[Job], upcoming: Upcoming = ()) -> list[Result]:
        """Return what `run` gives for each of up to `capacity` frames."""
        with self._arena_lock:
            return self._run_batch(jobs, upcoming)

    def _run_batch(self, jobs: Sequence[Job], upcoming: Upcoming) -> list[Result]:
        self._gpu.device.use()
        self._upload_frames(jobs, self._gpu.serving_stream)
        launch = partial(self._launch, len(jobs))
        launch(upcoming)
        if isinstance(self._outputs, GpuOutputs):
            return read_results(self._outputs, self._host, self._request_rows[: len(jobs)], launch, self._precision)
        return [self._outputs.run(self._host, jobs[0])]

    def _launch(self, batch_size: int, upcoming: Upcoming = ()) -> None:
        """Run the graph on the frames that have been uploaded, and wait for it. Upload later ones meanwhile."""
        stream = self._gpu.serving_stream
        self._graphs[batch_size].launch(stream)
        for frame in upcoming:
            if frame:
                self._early_uploads.add(whole_of(frame))
            elif stream.done:
                return
        stream.synchronize()

    def _upload_frames(self, jobs: Sequence[Job], stream: Any) -> None:
        """Start to upload the frames' pixels, and write their requests, which the graph uploads."""
        addresses = self._upload_pixels([frame for frame, _ in jobs], stream)
        for index, ((frame, params), address) in enumerate(zip(jobs, addresses, strict=True)):
            place = (frame.left, frame.top, frame.whole.size) if isinstance(frame, Crop) else None
            prompts = self._prompts.upload(params, index, stream) if self._prompts else NO_PROMPTS
            key = (address, frame.pixels.shape, place, frame.layout, prompts)
            row = self._request_rows[index]
            known = self._known_requests.get(key)
            if known and known[0] == params:
                row[:] = known[1]
                continue
            write_request(row, address, frame, self._canvas, params, prompts)
            if len(self._known_requests) == _MAX_KNOWN_REQUESTS:
                self._known_requests.clear()
            self._known_requests[key] = (params, row.copy())

    def _upload_pixels(self, frames: Sequence[Frame], stream: Any) -> list[int]:
        """Return the address of each frame's whole. Tiles are read in place, so their frame is uploaded once."""
        addresses = self._early_uploads.addresses(stream)
        wholes = {id(whole): whole for whole in map(whole_of, frames) if id(whole) not in addresses}
        on_device = self._tiled_frame() if self._tiled_frame else None
        self._tiled_frame = None
        needed = sum(whole.pixels.nbytes for whole in wholes.values())
        if self._pixel_memory.mem.size < needed:
            on_device = None
            with self._gpu.capture_lock:
                self._pixel_memory = allocate(needed)
                cupy.get_default_memory_pool().free_all_blocks()
        address = self._pixel_memory.ptr
        for key, whole in wholes.items():
            if whole is not on_device or address != self._pixel_memory.ptr:
                upload(address, np.ascontiguousarray(whole.pixels), stream)
            addresses[key] = address
            address += whole.pixels.nbytes
        if isinstance(frames[0], Crop) and id(frames[0].whole) in wholes:
            self._tiled_frame = weakref.ref(frames[0].whole)
        return [addresses[id(whole_of(frame))] for frame in frames]

    def _upload_requests(self, batch_size: int) -> None:
        upload(self._addresses[self._plan.request], self._requests[:batch_size], self._gpu.loading_stream)

    def _place_buffers(self, arena: Arena) -> dict[Buffer, int]:
        """Start to upload the constants, and return every buffer's address."""
        addresses: dict[Buffer, int] = {buffer: memory.ctypes.data for buffer, memory in self._host.items()}
        for buffer, offset in arena.offsets.items():
            addresses[buffer] = self._arena_memory.ptr + offset
            if buffer.data is not None:
                upload(addresses[buffer], buffer.data, self._gpu.loading_stream)
        return addresses

    def _describe(self, model: Model, backend: Backend, cudnn_summary: str | None, tuning_note: str) -> BackendInfo:
        gpu = self._gpu
        summary = f"{gpu.name} with {cudnn_summary}" if cudnn_summary else f"{gpu.name} without cuDNN"
        summary = "; ".join(filter(None, [summary, tuning_note, gpu.cache_warning]))
        subgraph = self._plan.cpu_subgraph
        return BackendInfo(
            device=f"cuda:{gpu.device.id}",
            precision=backend.precision,
            name=backend.name,
            summary=summary,
            cpu_part=subgraph.summary if subgraph else "",
            cpu_convolutions=subgraph.convolution_count if subgraph else 0,
            only_size=fixed_canvas_size(model),
        )

    def _warm_up(self) -> None:
        """Run and check the kernels on a sample frame."""
        self._upload_frames([sample_job()], self._gpu.loading_stream)
        self._upload_requests(batch_size=1)
        self._graph_builder.warm_up()

    def _capture(self, batch_size: int) -> Any:
        return self._graph_builder.capture(partial(self._upload_requests, batch_size), self._assignments, batch_size)

    def _check_batch(self, batch_size: int) -> None:
        """Raise ArithmeticError unless a frame gets exactly the same result in a batch of this size as alone."""
        job = sample_job()
        # A model whose output is not finite is reported when its first frame is checked.
        with suppress(NotFiniteError):
            alone = self.run(*job)
            if not all(result.equals(alone) for result in self.run_batch([job] * batch_size)):
                raise ArithmeticError(f"a frame's boxes change in a batch of {batch_size}")


def _allocate_arena(plan: Plan, assignments: Sequence[StreamAssignment]) -> tuple[Arena, Any]:
    """Return an arena and its device memory: for a batch, or for one frame if the GPU has no room for more."""
    # A CPU subgraph takes the frames one by one, so a batch would only keep the first waiting.
    max_batch_size = 1 if plan.cpu_subgraph else MAX_BATCH_SIZE
    free_bytes, _ = cupy.cuda.runtime.memGetInfo()
    budget = min(max(int(free_bytes * _BATCH_MEMORY_SHARE), _MIN_BATCH_BYTES), _MAX_BATCH_BYTES)
    try:
        arena = plan_memory(plan, assignments, max_batch_size, budget)
        return arena, allocate(arena.size)
    except MemoryError:
        arena = plan_memory(plan, assignments)
        return arena, allocate(arena.size)
