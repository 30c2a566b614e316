"""One connection, as the worker sees it."""

import math
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from io import FileIO
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import Job
from jsk_dl_perception.engines.results import Result
from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.images.encodings import Frame, Pixels
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.images.tiles import Crop, tile_views
from jsk_dl_perception.models.text_encoder import Embeddings
from jsk_dl_perception.processes import open_memory_file
from jsk_dl_perception.settings import Rectangle
from jsk_dl_perception.worker.messages import (
    FrameRequest,
    LoadMessage,
    LoadRequest,
    MemoryAction,
    MemoryHeader,
    ModelInfo,
)
from jsk_dl_perception.worker.model_copy import ModelCopy
from jsk_dl_perception.worker.protocol import (
    CODE_CHECKSUM,
    FilesDroppedError,
    MemoryNotMappedError,
    encode_error,
    encode_success,
    receive,
    resource_error,
    send,
)
from jsk_dl_perception.worker.server.frame_memories import FrameMemories, MappedMemory
from jsk_dl_perception.worker.server.model_cache import LoadedModel, LoadEvent, ModelCache, Progress
from jsk_dl_perception.worker.server.recent_sizes import RecentSizes
from jsk_dl_perception.worker.shared_buffer import MODEL_INFO_FORMAT, AnswerFormat, SharedBuffer

_CODE_CHANGED = "the package has been changed on disk since this program imported it; start the program again"


class _LastFrame(NamedTuple):
    """What is kept from one frame to the next, since a camera's requests are all alike."""

    packet: bytes
    request: FrameRequest
    #: In the rows with their margins. There is none for a frame that is seen as it is.
    views: Sequence[Rectangle]
    #: One for each job.
    canvas_sizes: Sequence[tuple[int, int]]


class Incoming(NamedTuple):
    """What has come on a connection: a packet with its files, or an error."""

    header: MemoryHeader | None
    packet: bytes
    files: Sequence[FileIO] = ()
    error: OSError | None = None


@dataclass(eq=False)
class QueuedJob:
    """A frame, or one view of a tiled frame. Each has its own place in the queue, so tiles hold up no other client."""

    session: "Session"
    #: Which of the frame's views it is.
    index: int
    #: Both are None once it has been given up, so that the queue keeps neither a buffer nor a model.
    job: Job | None
    #: The model, or its variant for the view's size.
    model: LoadedModel | None = None


class Session:
    """A connection with its shared buffer, its model and the frame that waits to be served."""

    def __init__(
        self,
        connection: socket.socket,
        models: ModelCache,
        memories: FrameMemories,
        enqueue: Callable[[QueuedJob, int], None],
    ) -> None:
        self.connection = connection
        self.client_id = ""
        self._models = models
        self._all_memories = memories
        self._memories: dict[int, MappedMemory] = {}
        self._enqueue = enqueue
        self._recent_sizes = RecentSizes(models)
        self._request: LoadRequest | None = None
        self._model: LoadedModel | None = None
        self._buffer: SharedBuffer | None = None
        self._clients_copy_inode: int | None = None
        # The jobs of the frame that is still to be answered, and the results that they have so far, by index.
        self._jobs: list[QueuedJob] = []
        self._results: dict[int, Result] = {}
        self._last_frame: _LastFrame | None = None
        # That of the memory in which the frame lies, or None if it is in the shared buffer.
        self._memory_key: int | None = None

    def receive(self) -> Incoming:
        """Return what has come next, for `handle`."""
        try:
            packet, files = receive(self.connection)
        except FilesDroppedError as error:
            header, packet = MemoryHeader.split(error.packet)
            # The client expects no reply to that. It learns of the loss with its frame, and copies it.
            is_harmless = header and header.action is MemoryAction.MAP
            return Incoming(header, packet, error=None if is_harmless else error)
        except OSError as error:
            return Incoming(None, b"", error=error)
        return Incoming(*MemoryHeader.split(packet), files)

    def is_plain_frame(self, incoming: Incoming) -> bool:
        """Return whether it asks for a frame and brings nothing to map, so that it can be handled during a batch."""
        header, _, files, error = incoming
        return bool(self._model and not files and not error and (not header or header.action is MemoryAction.READ))

    def handle(self, incoming: Incoming) -> None:
        """Act on a request. A frame's jobs are put in the queue.

        Raises OSError if the connection has ended, and one of `DECODING_ERRORS` if the client breaks the protocol.
        """
        header, packet, files, failure = incoming
        try:
            if failure:
                raise failure
            if header and header.action is not MemoryAction.READ:
                self._change_memories(header, files)
                return
            copy = self._take_files(files)
        except OSError as error:
            shortage = resource_error(error, "the worker")
            if not shortage or self._is_busy:
                raise
            # The client has moved on to the buffer that could not be taken.
            self._drop_buffer()
            self._reply(encode_error(shortage))
            return
        if self._buffer is None:
            raise ValueError("a request came without a shared buffer")
        if self._request is None:
            self._start_load(LoadMessage.decode(packet), copy)
        else:
            self._start_frame(packet, header)

    def finish(self, queued: QueuedJob, outcome: Result | DetectorError, crowded: bool) -> None:
        """Take the outcome of a job. The frame is answered after its last job, or its first error."""
        if queued.job is None:
            return
        if isinstance(outcome, DetectorError):
            self._fail(outcome)
            return
        self._results[queued.index] = outcome
        if len(self._results) < len(self._jobs):
            return
        results = [self._results[index] for index in range(len(self._jobs))]
        self._end_frame()
        try:
            self._answer(Result.of_views(results) if len(results) > 1 else outcome, crowded)
        except InputError as error:
            self._fail(error)

    def close(self) -> None:
        """Let go of the connection, the shared buffer and the model."""
        self._drop_buffer()
        self._end_frame()
        while self._memories:
            self._all_memories.release(self._memories.popitem()[1])
        self._model = None
        self._recent_sizes.keep_latest(0)
        if self._request:
            self._models.release(self._request, self._on_load_event)
        # The supervisor holds the connection too, so closing alone would not end it.
        with self.connection, suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    @property
    def _is_busy(self) -> bool:
        """Whether a request is still to be answered."""
        return bool(self._jobs or (self._request and not self._model))

    def _change_memories(self, header: MemoryHeader, files: Sequence[FileIO]) -> None:
        """Map a `FrameMemory` if there is room for it, or let go of one."""
        if not self._model:
            raise ValueError("frames' memory came before a model")
        if self._jobs and header.key == self._memory_key:
            raise ValueError("the memory of a waiting frame was taken back")
        if known := self._memories.pop(header.key, None):
            self._all_memories.release(known)
        if header.action is MemoryAction.MAP and files:
            with files[0] as file:
                memory = self._all_memories.acquire(header.key, file.fileno(), self._model.engine)
            if memory:
                self._memories[header.key] = memory

    def _take_files(self, files: Sequence[FileIO]) -> ModelCopy | None:
        """Map the buffer that has come with a request, if any, and return the copy of a model that has."""
        if self._is_busy:
            raise ValueError("a request came before the last was answered")
        if not files:
            return None
        with files[0] as buffer_file:
            copy = ModelCopy(files[1:]) if files[1:] else None
            self._map_buffer(buffer_file.fileno())
        return copy

    def _start_load(self, message: LoadMessage, copy: ModelCopy | None) -> None:
        self.client_id = message.client_id
        if message.code_checksum != CODE_CHECKSUM:
            self._reply(encode_error(DetectorError(_CODE_CHANGED)))
            return
        self._clients_copy_inode = copy.inode if copy else None
        self._models.acquire(message.request, self._on_load_event, copy)
        self._request = message.request

    def _on_load_event(self, event: LoadEvent) -> None:
        assert self._buffer
        if isinstance(event, Progress):
            self._buffer.progress = event.text
            return
        if isinstance(event, DetectorError):
            self._reply(encode_error(event))
            return
        info = np.frombuffer(event.info.encode(), np.uint8)
        if len(info) > len(self._buffer.answer):
            self._reply(encode_error(DetectorError("the class names in the model's metadata take over 1 MiB")))
            return
        self._buffer.answer[: len(info)] = info
        self._buffer.progress = ""
        # The first frame brings a buffer of its own, whose answer has the format of this model's detections.
        self._drop_buffer()
        self._model = event
        # A client with another copy of the same files gives that up for this one.
        copy = event.copy
        is_new_to_client = copy and copy.inode != self._clients_copy_inode
        self._reply(encode_success(len(info)), copy.descriptors if copy and is_new_to_client else [])

    def _start_frame(self, packet: bytes, header: MemoryHeader | None) -> None:
        assert self._request and self._model and self._buffer
        info = self._model.info
        if self._last_frame is None or self._last_frame.packet != packet:
            self._last_frame = _decode_frame(packet, info)
        _, request, views, canvas_sizes = self._last_frame
        if header is None:
            content = self._buffer.pixel_bytes
        elif header.key in self._memories:
            content = self._memories[header.key].content[header.offset :]
        else:
            self._reply(encode_error(MemoryNotMappedError("the worker has no room for the frame's memory")))
            return
        self._memory_key = header.key if header else None
        jobs = _frame_jobs(request, content, views)
        self._jobs = [
            QueuedJob(self, index, jobs[index], self._model if info.backend.only_size in (None, size) else None)
            for index, size in enumerate(canvas_sizes)
        ]
        params = request.params
        if params.prompts and (params.prompts_only or params.prompt_embeddings is None):
            self._models.encode_prompts(self._model, params.prompts, self._on_embeddings)
        else:
            self._enqueue_once_loaded()

    def _on_embeddings(self, embeddings: Embeddings | DetectorError) -> None:
        """Go on with the frame that has waited for its prompts, unless the connection has ended meanwhile."""
        if not (self._jobs and self._last_frame):
            return
        if isinstance(embeddings, DetectorError):
            self._fail(embeddings)
            return
        request = self._last_frame.request
        if request.params.prompts_only:
            self._end_frame()
            self._reply(encode_success(0))
            return
        params = replace(request.params, prompt_embeddings=embeddings)
        self._last_frame = self._last_frame._replace(request=request._replace(params=params))
        for queued in self._jobs:
            queued.job = queued.job and (queued.job[0], params)
        self._enqueue_once_loaded()

    def _enqueue_once_loaded(self) -> None:
        """Queue the frame's jobs if each has its model. Otherwise acquire the next one that is missing."""
        assert self._request and self._model and self._last_frame
        for queued in self._jobs:
            if queued.model is None:
                size = self._last_frame.canvas_sizes[queued.index]
                request = self._request.at_size(self._model.info.canvas, size)
                self._recent_sizes.acquire(request, partial(self._on_size_event, size))
                return
        for queued in self._jobs:
            self._enqueue(queued, self._last_frame.request.params.priority)

    def _on_size_event(self, size: tuple[int, int], event: LoadEvent) -> None:
        """Follow the load of the model's variant for one canvas size of the waiting frame."""
        assert self._buffer and self._last_frame
        if isinstance(event, Progress):
            self._buffer.progress = f"{event.text}, for a new shape of frame"
            return
        self._buffer.progress = ""
        if isinstance(event, DetectorError):
            self._fail(event)
            return
        for queued, canvas_size in zip(self._jobs, self._last_frame.canvas_sizes, strict=True):
            if canvas_size == size:
                queued.model = event
        self._enqueue_once_loaded()

    def _end_frame(self) -> None:
        """Forget the frame, and give up those of its jobs that are still in the queue."""
        for queued in self._jobs:
            queued.job = None
            queued.model = None
        self._jobs = []
        self._results = {}

    def _fail(self, error: DetectorError) -> None:
        self._end_frame()
        self._reply(encode_error(error))

    def _answer(self, result: Result, crowded: bool) -> None:
        assert self._buffer
        self._buffer.answer[: len(result)] = result.rows
        packet = encode_success(len(result), result.counts, crowded)
        bits = result.mask_bits
        if bits is not None and len(bits) > len(self._buffer.mask_bits):
            self._reply_with_file(packet, bits)
            return
        if bits is not None:
            self._buffer.mask_bits[: len(bits)] = bits
        self._reply(packet)

    def _map_buffer(self, descriptor: int) -> None:
        """Replace the shared buffer. Once there is a model, it is one for frames, and is pinned."""
        info = self._model.info if self._model else None
        answer_format = AnswerFormat.of_detections(info.extras, info.has_masks) if info else MODEL_INFO_FORMAT
        buffer = SharedBuffer(descriptor, answer_format)
        self._drop_buffer()
        self._buffer = buffer
        if self._model and buffer.capacity:
            self._model.engine.pin(buffer.memory)

    def _drop_buffer(self) -> None:
        if self._model and self._buffer and self._buffer.capacity:
            self._model.engine.unpin(self._buffer.memory)
        self._buffer = None

    def _reply_with_file(self, packet: bytes, content: NDArray[np.uint8]) -> None:
        """Reply with a memory file of masks that are too large for the shared buffer."""
        try:
            with open_memory_file("jsk_dl_masks") as file:
                content.tofile(file)
                self._reply(packet, [file.fileno()])
        except OSError as error:
            message = f"the worker cannot hand over {len(content) >> 20} MiB of masks: {error}"
            self._reply(encode_error(resource_error(error, "the worker") or DetectorError(message)))

    def _reply(self, packet: bytes, descriptors: Sequence[int] = ()) -> None:
        try:
            send(self.connection, packet, descriptors)
        except OSError as error:
            # Any other error is of a client that has gone, which is noticed when its connection is next read.
            if descriptors and (shortage := resource_error(error, "the worker")):
                self._reply(encode_error(shortage))


def _decode_frame(packet: bytes, info: ModelInfo) -> _LastFrame:
    request = FrameRequest.decode(packet)
    prompts = request.params.prompts
    if not (info.prompt_limits.allows(prompts) if info.prompt_limits else not prompts):
        raise ValueError("the prompts do not suit the model")
    canvas = info.canvas
    views = tile_views(request.size, request.params.tile_size)
    canvas_sizes = [fit_to_canvas((right - left, bottom - top), canvas).canvas for left, top, right, bottom in views]
    if len(views) == 1 and not any(request.margins):
        return _LastFrame(packet, request, [], canvas_sizes)
    margin, _ = request.margins
    in_rows = [(margin + left, top, margin + right, bottom) for left, top, right, bottom in views]
    return _LastFrame(packet, request, in_rows, canvas_sizes)


def _frame_jobs(request: FrameRequest, content: Pixels, views: Sequence[Rectangle]) -> list[Job]:
    """Return the jobs of the frame that `content` starts with. Raises ValueError if that is too short."""
    shape = request.shape
    # A new object, by which an engine tells these pixels from the last frame's in the same place.
    whole = Frame(content[: math.prod(shape)].reshape(shape), request.layout)
    return [(Crop.of(whole, view), request.params) for view in views] or [(whole, request.params)]
