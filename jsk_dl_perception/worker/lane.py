"""One connection, as a client sees it: a model, a slot, and one frame in flight."""

import logging
import os
import select
import socket
import struct
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import count

import numpy as np

from ..engines.base import Query, Rows
from ..images.encodings import Frame
from ..settings import MAX_DETECTIONS
from .address import EDITION
from .copying import copy_pixels
from .order import Loaded, Order
from .protocol import Message, WorkerFaultError, encode, raise_if_error, reading_reply, receive, send
from .slots import Slot
from .spawning import connect, wake_supervisor

_LOG = logging.getLogger(__name__)
_EAGER_SECONDS, _REMINDER_SECONDS = 0.0015, 5


class Lane:
    """Used by one thread at a time, except for `interrupt`."""

    def __init__(self, device: str, environment: Mapping[str, str]) -> None:
        self._device = device
        self._connection = connect(device, environment)
        self._connection.setblocking(True)
        # The kernel's timeout, unlike Python's, adds no system call to a frame.
        self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 1, 0))
        # Whether the slot holds a frame that is unanswered or may be needed again. Such a lane cannot be used again.
        self.busy = False
        self._last: tuple[object, Frame, bytes] | None = None
        self._eager, self._waited, self._poll = False, 0.0, select.poll()
        self._poll.register(self._connection, select.POLLIN)

    def load(self, order: Order, client: str) -> Loaded:
        """Wait until the model is ready."""
        self._model, descriptor = os.path.basename(order.descriptor.weights), self._new_slot(0)
        self._slot.note = f"waiting for the {self._device} worker"
        self._send({"load": asdict(order), "client": client, "edition": EDITION}, descriptor)
        with reading_reply():
            return Loaded.decode(self._slot.answer(self._receive()["size"]).tobytes())

    def submit(self, frame: Frame, query: Query, alone: bool = False) -> Frame:
        """Hand a frame over. Returns its copy in the slot, which lasts until the next one.

        If the client has it `alone` in flight, processor time is spent to shorten its latency.
        """
        descriptor = self._new_slot(frame.pixels.nbytes) if frame.pixels.nbytes > self._slot.capacity else None
        form = frame.pixels.shape, frame.layout, query
        if not self._last or self._last[0] != form:
            request = encode({"size": frame.size, "layout": frame.layout, "query": vars(query)})
            self._last = form, Frame(self._slot.pixels(frame.pixels.shape), frame.layout), request
        _, copy, request = self._last
        (copy_pixels if alone else np.copyto)(copy.pixels, frame.pixels)
        self._send(request, descriptor)
        self._eager = alone
        return copy

    def collect(self) -> Rows:
        """Wait for the submitted frame's detections."""
        began = time.monotonic()
        # Waking up takes a tenth as long as a small model, so an answer that is due at once is awaited awake.
        while self._eager and self._waited < _EAGER_SECONDS and time.monotonic() < began + _EAGER_SECONDS:
            if self._poll.poll(0):
                break
        with reading_reply():
            boxes = range(MAX_DETECTIONS + 1).index(self._receive()["count"])
        self._waited = time.monotonic() - began
        return self._slot.rows(boxes).copy()

    def interrupt(self) -> None:
        """Make a thread that waits on this lane fail."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """End the connection."""
        self._connection.close()

    def _new_slot(self, capacity: int) -> int:
        self.busy = True
        descriptor = Slot.create(capacity)
        self._slot, self._last = Slot(descriptor), None
        return descriptor

    def _send(self, request: Message | bytes, descriptor: int | None) -> None:
        self.busy = True
        try:
            send(self._connection, request, descriptor)
        except OSError:
            # Reading then gives the supervisor's account of the fault, or else the end of the connection.
            self.interrupt()
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def _receive(self) -> Message:
        told = ""
        for seconds in count(1):
            try:
                reply, _ = receive(self._connection)
                break
            except BlockingIOError:
                wake_supervisor(self._connection)
                if (note := self._slot.note) and (note != told or seconds % _REMINDER_SECONDS == 0):
                    _LOG.info("%s after %d s: %s", self._model, seconds, told := note)
            except OSError as error:
                raise WorkerFaultError(f"the {self._device} worker was lost: {error}") from None
        self.busy = reply.get("error") in ("fault", "gpu", "rung")
        raise_if_error(reply)
        return reply
