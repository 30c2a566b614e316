"""One connection, as a client sees it: a model, a slot, and one frame in flight."""

import os
import socket
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict

import numpy as np

from ..engines.base import Query, Rows
from ..images.encodings import Frame
from ..settings import MAX_DETECTIONS
from .address import EDITION
from .order import Loaded, Order
from .protocol import Message, WorkerFaultError, raise_if_error, reading_reply, receive, send
from .slots import Slot
from .spawning import connect, wake_supervisor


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

    def load(self, order: Order, client: str) -> Loaded:
        """Wait until the model is ready."""
        self._send({"load": asdict(order), "client": client, "edition": EDITION}, self._new_slot(0))
        with reading_reply():
            return Loaded.decode(self._slot.answer(self._receive()["size"]).tobytes())

    def submit(self, frame: Frame, query: Query) -> Frame:
        """Hand a frame over. Returns its copy in the slot, which lasts until the next one."""
        descriptor = self._new_slot(frame.pixels.nbytes) if frame.pixels.nbytes > self._slot.capacity else None
        copy = Frame(self._slot.pixels(frame.pixels.shape), frame.layout)
        np.copyto(copy.pixels, frame.pixels)
        self._send({"size": frame.size, "layout": frame.layout, "query": vars(query)}, descriptor)
        return copy

    def collect(self) -> Rows:
        """Wait for the submitted frame's detections."""
        with reading_reply():
            return self._slot.rows(range(MAX_DETECTIONS + 1).index(self._receive()["count"])).copy()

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
        self._slot = Slot(descriptor)
        return descriptor

    def _send(self, request: Message, descriptor: int | None) -> None:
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
        while True:
            try:
                reply, _ = receive(self._connection)
                break
            except BlockingIOError:
                wake_supervisor(self._connection)
            except OSError as error:
                raise WorkerFaultError(f"the {self._device} worker was lost: {error}") from None
        self.busy = reply.get("error") in ("fault", "gpu", "rung")
        raise_if_error(reply)
        return reply
