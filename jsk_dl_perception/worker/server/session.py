"""One connection, as the worker sees it."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from jsk_dl_perception.engines.base import DetectionParams, Job, Result
from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.images.encodings import LAYOUTS, Frame, check_size
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.settings import NODE
from jsk_dl_perception.worker.address import CODE_CHECKSUM
from jsk_dl_perception.worker.messages import LoadRequest
from jsk_dl_perception.worker.protocol import Message, error_reply, receive, send
from jsk_dl_perception.worker.server.model_cache import ModelCache, Outcome, Ready, Sizes
from jsk_dl_perception.worker.shared_buffer import SharedBuffer

# What a closed connection or a message that breaks the protocol raises.
BROKEN = (AttributeError, KeyError, OSError, OverflowError, RecursionError, TypeError, ValueError)
_OTHER_EDITION = "the package has been changed on disk since this program imported it; start the program again"


class Session:
    """A connection with its slot, its model and the frame that waits to be served."""

    def __init__(self, connection: socket.socket, library: ModelCache, enqueue: Callable[["Session"], None]) -> None:
        self.connection = connection
        self.client = ""
        self._library = library
        self._enqueue = enqueue
        self._sizes = Sizes(library)
        self._order: LoadRequest | None = None
        self._ready: Ready | None = None
        #: The one of the model's sizes that the waiting frame runs on.
        self.chosen: Ready | None = None
        self._slot: SharedBuffer | None = None
        self._waiting: Job | None = None
        # A camera's requests are all alike, so the last one is kept with its job and the size of its canvas.
        self._last: tuple[Message, Job, tuple[int, int]] | None = None

    def read(self) -> None:
        """Take the next request. For a frame, the session is put in the queue. Raises one of BROKEN."""
        request, descriptor = receive(self.connection)
        try:
            if self._waiting or (self._order and not self._ready):
                raise ValueError("a request came before the last was answered")
            if descriptor is not None:
                self._swap_slot(
                    SharedBuffer(descriptor, self._ready.loaded.result_dtype)
                    if self._ready
                    else SharedBuffer(descriptor)
                )
        finally:
            if descriptor is not None:
                os.close(descriptor)
        if self._slot is None:
            raise ValueError("the first request has no slot")
        if self._order is None:
            order = LoadRequest.decode(request["load"])
            self.client = str(request["client"])
            if request["edition"] != CODE_CHECKSUM:
                self._reply(error_reply(DetectorError(_OTHER_EDITION)))
                return
            self._library.borrow(order, self._loaded)
            self._order = order
            return
        assert self._ready
        loaded = self._ready.loaded
        if not self._last or self._last[0] is not request:
            job = _read_frame(request, self._slot), _read_query(request["query"])
            self._last = request, job, fit_to_canvas(job[0].size, loaded.canvas).canvas
        _, self._waiting, size = self._last
        if loaded.backend.only_size in (None, size):
            self.chosen = self._ready
            self._enqueue(self)
        else:
            self._sizes.borrow(self._order.at_size(loaded.canvas, size), self._choose)

    @property
    def priority(self) -> int:
        """That of the waiting frame."""
        return self._waiting[1].priority if self._waiting else 0

    def take_job(self) -> Job:
        """The waiting frame, which must then be answered."""
        assert self._waiting
        job = self._waiting
        self._waiting = None
        self.chosen = None
        return job

    def answer(self, outcome: Result | DetectorError) -> None:
        """Send a frame's detections, or why it has none."""
        assert self._slot
        if isinstance(outcome, DetectorError):
            self._reply(error_reply(outcome))
        else:
            self._slot.result(len(outcome))[:] = outcome
            self._reply(b'{"count": %d}' % len(outcome))

    def close(self) -> None:
        """Let go of the connection, the slot and the model."""
        self._swap_slot(None)
        self._waiting = self._ready = self.chosen = None
        self._sizes.keep(0)
        if self._order:
            self._library.give_back(self._order, self._loaded)
        # The supervisor holds the connection too, so closing alone would not end it.
        with self.connection, suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def _choose(self, outcome: Outcome | str) -> None:
        assert self._slot
        self._slot.note = f"{outcome}, for a new shape of frame" if isinstance(outcome, str) else ""
        if isinstance(outcome, DetectorError):
            self._waiting = None
            self._reply(error_reply(outcome))
        elif isinstance(outcome, Ready):
            self.chosen = outcome
            self._enqueue(self)

    def _loaded(self, outcome: Outcome | str) -> None:
        assert self._slot
        if isinstance(outcome, str):
            self._slot.note = outcome
            return
        if isinstance(outcome, DetectorError):
            self._reply(error_reply(outcome))
            return
        data = np.frombuffer(outcome.loaded.encode(), np.uint8)
        if len(self._slot.answer(len(data))) < len(data):
            self._reply(error_reply(DetectorError("the class names in the model's metadata take over 1 MiB")))
            return
        self._slot.answer(len(data))[:] = data
        self._ready = outcome
        self._slot.note = ""
        self._reply({"size": len(data)})

    def _swap_slot(self, slot: SharedBuffer | None) -> None:
        # A slot without room for pixels only carries the answer to `load`.
        if self._ready and self._slot and self._slot.capacity:
            self._ready.engine.unpin(self._slot.memory)
        self._slot = slot
        self._last = None
        if self._ready and slot and slot.capacity:
            self._ready.engine.pin(slot.memory)

    def _reply(self, message: Message | bytes) -> None:
        # A client that has gone is noticed when its connection is next read.
        with suppress(OSError):
            send(self.connection, message)


def _read_frame(request: Message, slot: SharedBuffer) -> Frame:
    width, height = request["size"]
    check_size(width, height)
    return Frame(slot.pixels((height, width, LAYOUTS[request["layout"]][0])), request["layout"])


def _read_query(fields: Message) -> DetectionParams:
    score = float(fields["score_thresh"])
    overlap = float(fields["nms_thresh"])
    if not (0 <= score <= 1 and 0 <= overlap <= 1):
        raise ValueError("a threshold is out of range")
    classes = None if fields["classes"] is None else np.array(fields["classes"], np.int32).ravel().tolist()
    most, priority = (NODE[name].parse(fields[name]) for name in ("max_detections", "priority"))
    return DetectionParams(score, overlap, most, bool(fields["multi_label"]), classes, priority)
