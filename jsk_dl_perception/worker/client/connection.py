"""A client's connection to the worker of a device."""

import logging
import math
import os
import select
import socket
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.results import MASK_WINDOW, Result
from jsk_dl_perception.errors import BackendError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.masks import packed_sizes
from jsk_dl_perception.worker.client.sent_memories import SentMemories
from jsk_dl_perception.worker.client.startup import connect, resume_supervisor
from jsk_dl_perception.worker.frame_memory import FramePlace, find_frame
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
    DECODING_ERRORS,
    ErrorReply,
    MemoryNotMappedError,
    ResourceError,
    UnreadableReplyError,
    WorkerFaultError,
    decode_reply,
    receive,
    resource_error,
    send,
)
from jsk_dl_perception.worker.shared_buffer import (
    MODEL_INFO_FORMAT,
    AnswerFormat,
    SharedBuffer,
    copy_in_parallel,
    create_buffer_file,
)
from jsk_dl_perception.worker.spinning import Spinner

_LOG = logging.getLogger(__name__)
# An answer that is due this soon is waited for without sleeping.
_SPIN_SECONDS = 0.003
# After a longer pause, as between a camera's frames, spinning gains nothing that can be measured.
_MAX_PAUSE_SECONDS = 0.005
_PROGRESS_REMINDER_SECONDS = 5
# C's `struct timeval` for one second.
_ONE_SECOND = struct.pack("ll", 1, 0)


class Connection:
    """A socket with one model, one shared buffer and at most one frame in flight.

    One thread uses it at a time, except for `interrupt`.
    """

    def __init__(self, device: str, environment: Mapping[str, str], last_path: Path | None = None) -> None:
        self._device = device
        self._socket, self.socket_path = connect(device, environment, last_path)
        self._socket.setblocking(True)
        # The kernel's timeout, unlike Python's, adds no system call to a frame.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _ONE_SECOND)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        #: Whether the buffer holds a frame that is unanswered or may be needed again. Then it must not be reused.
        self.busy = False
        self._model_name = ""
        self._answer_format = MODEL_INFO_FORMAT
        # None while the worker has no buffer that a frame could use.
        self._buffer: SharedBuffer | None = None
        self._memories = SentMemories(self._socket)
        # A camera's requests are all alike, so the last one's packet is kept.
        self._request: tuple[object, ...] = ()
        self._packet = b""
        # The job in flight and its memory's key, if its frame has not been copied.
        self._uncopied: tuple[Frame, DetectionParams, int] | None = None
        self._low_latency = False
        self._is_crowded = False
        self._spinner = Spinner(_SPIN_SECONDS)
        self._answered_at = -math.inf

    def load(
        self, request: LoadRequest, client_id: str, copy: ModelCopy | None = None
    ) -> tuple[ModelInfo, ModelCopy | None]:
        """Wait until the model is ready. Raises DetectorError if it fails.

        Return what the worker says of it, and the worker's copy of its files unless that is the one that was given.
        """
        self._model_name = os.path.basename(request.descriptor.weights)
        packet = LoadMessage(request, client_id, CODE_CHECKSUM).encode()
        with self._replace_buffer(pixel_bytes=0) as file:
            assert self._buffer
            self._buffer.progress = f"waiting for the {self._device} worker"
            self._send(packet, [file.fileno(), *(copy.descriptors if copy else [])])
        answer, _, files = self._receive_answer()
        self._buffer = None
        try:
            workers_copy = ModelCopy(files) if files else None
            info = ModelInfo.decode(answer.tobytes())
            self._answer_format = AnswerFormat.of_detections(info.extras, info.has_masks)
        except (OSError, *DECODING_ERRORS) as error:
            raise UnreadableReplyError(error) from None
        return info, workers_copy

    def submit(self, frame: Frame, params: DetectionParams, low_latency: bool = False) -> Frame:
        """Hand a frame over, and return what the worker reads.

        That is the frame itself if it lies in a `FrameMemory`, or else a copy, which lasts until the next one.
        With `low_latency`, processor time is spent on getting the answer sooner, unless the worker's other clients
        need the cores. Raises ResourceError.
        """
        self._low_latency = low_latency and not self._is_crowded
        place = find_frame(frame)
        if place and not self._memories.offer(place.memory):
            place = None
        pixel_bytes = 0 if place else frame.pixels.nbytes
        if self._buffer and pixel_bytes <= self._buffer.capacity:
            return self._send_frame(frame, params, place, [])
        with self._replace_buffer(pixel_bytes) as file:
            return self._send_frame(frame, params, place, [file.fileno()])

    def collect(self) -> Result:
        """Wait for the submitted frame's detections and return them. Raises DetectorError if it has failed."""
        if self._low_latency and time.monotonic() < self._answered_at + _MAX_PAUSE_SECONDS:
            self._spinner.wait(partial(self._poll.poll, 0))
        answer, view_counts, files = self._receive_frames_answer()
        self._answered_at = time.monotonic()
        rows = answer.copy()
        mask_bits = self._read_mask_bits(rows[MASK_WINDOW], files) if self._answer_format.mask_bytes else None
        return Result(rows, mask_bits, view_counts)

    def interrupt(self) -> None:
        """Make a thread that waits on this connection fail."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """End the connection, and let go of its buffer."""
        self._memories.close()
        self._socket.close()
        self._buffer = None
        self._uncopied = None

    def _replace_buffer(self, pixel_bytes: int) -> FileIO:
        """Make a new shared buffer, and return its file, which must go with the next request. Raises ResourceError."""
        self._buffer = None
        try:
            with ExitStack() as close_on_failure:
                file = close_on_failure.enter_context(create_buffer_file(self._answer_format, pixel_bytes))
                self._buffer = SharedBuffer(file.fileno(), self._answer_format)
                close_on_failure.pop_all()
        except OSError as error:
            raise resource_error(error) or ResourceError(f"cannot make a buffer for the frame: {error}") from None
        return file

    def _send_frame(
        self, frame: Frame, params: DetectionParams, place: FramePlace | None, descriptors: Sequence[int]
    ) -> Frame:
        assert self._buffer
        request = (frame.size, frame.layout, params, place.margins if place else (0, 0))
        if request != self._request:
            self._packet = FrameRequest(*request).encode()
            self._request = request
        if place:
            self._uncopied = (frame, params, place.memory.key)
            header = MemoryHeader(MemoryAction.READ, place.memory.key, place.offset)
            self._send(header.encode() + self._packet, descriptors)
            return frame
        in_buffer = self._buffer.pixels(frame.pixels.shape)
        if self._low_latency:
            copy_in_parallel(in_buffer, frame.pixels)
        else:
            np.copyto(in_buffer, frame.pixels)
        self._send(self._packet, descriptors)
        return Frame(in_buffer, frame.layout)

    def _receive_frames_answer(self) -> tuple[NDArray[Any], Sequence[int], list[FileIO]]:
        """Do what `_receive_answer` does, but send a copy of the frame if the worker cannot read it where it is."""
        uncopied = self._uncopied
        self._uncopied = None
        try:
            return self._receive_answer()
        except MemoryNotMappedError as error:
            if uncopied is None:
                raise UnreadableReplyError(error) from None
        frame, params, key = uncopied
        self._memories.refused.add(key)
        self.submit(frame, params)
        return self._receive_answer()

    def _send(self, packet: bytes, descriptors: Sequence[int]) -> None:
        self.busy = True
        try:
            send(self._socket, packet, descriptors)
        except OSError as error:
            if shortage := resource_error(error):
                raise shortage from None
            # Reading then gives the supervisor's account of the fault, or else the end of the connection.
            self.interrupt()

    def _receive_answer(self) -> tuple[NDArray[Any], Sequence[int], list[FileIO]]:
        """Wait for the reply. Return the answer in the shared buffer, its views' counts and any files, or raise."""
        assert self._buffer
        packet, files = self._wait_for_packet(self._buffer)
        reply = decode_reply(packet)
        if isinstance(reply, ErrorReply):
            if reply.error_class is ResourceError:
                # The worker could not take the buffer, so the next frame brings another.
                self._buffer = None
            # After these the frame is run again, from this buffer, on another connection.
            self.busy = issubclass(reply.error_class, WorkerFaultError | BackendError)
            raise reply.to_error()
        if reply.count > len(self._buffer.answer):
            raise UnreadableReplyError(ValueError(f"an answer of length {reply.count} does not fit"))
        self.busy = False
        self._is_crowded = reply.crowded
        return self._buffer.answer[: reply.count], reply.view_counts, files

    def _read_mask_bits(self, windows: NDArray[np.int32], files: Sequence[FileIO]) -> NDArray[np.uint8]:
        """Return a copy of the masks in these windows: from the file that came with the reply, or from the buffer."""
        assert self._buffer
        size = int(packed_sizes(windows).sum())
        if files:
            with files[0] as file:
                file.seek(0)
                bits = np.fromfile(file, np.uint8)
        else:
            bits = self._buffer.mask_bits[:size].copy()
        if len(bits) != size:
            raise UnreadableReplyError(ValueError(f"its masks take {len(bits)} bytes in place of {size}"))
        return bits

    def _wait_for_packet(self, buffer: SharedBuffer) -> tuple[bytes, list[FileIO]]:
        """Return the next packet. Once a second meanwhile, look after the supervisor and log the worker's progress."""
        seconds = 0
        logged = ""
        while True:
            try:
                return receive(self._socket)
            except BlockingIOError:
                seconds += 1
            except TimeoutError:
                # This socket raises none, so it is from a signal handler of the caller's.
                raise
            except OSError as error:
                message = f"the {self._device} worker was lost: {error}"
                raise resource_error(error) or WorkerFaultError(message) from None
            resume_supervisor(self._socket)
            progress = buffer.progress
            if progress and (progress != logged or seconds % _PROGRESS_REMINDER_SECONDS == 0):
                _LOG.info("%s after %d s: %s", self._model_name, seconds, progress)
                logged = progress
