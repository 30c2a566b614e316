"""One connection, as a client sees it: a model, a slot, and one frame in flight."""

import logging
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path

import numpy as np

from jsk_dl_perception.engines.base import DetectionParams, Result, result_dtype
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.processes import last_output_line, timeout_scale
from jsk_dl_perception.settings import MAX_DETECTIONS
from jsk_dl_perception.worker.address import CODE_CHECKSUM, dial, socket_path
from jsk_dl_perception.worker.client.copying import copy_pixels
from jsk_dl_perception.worker.messages import LoadRequest, ModelInfo
from jsk_dl_perception.worker.protocol import (
    Message,
    WorkerFaultError,
    encode,
    raise_if_error,
    reading_reply,
    receive,
    send,
)
from jsk_dl_perception.worker.shared_buffer import SharedBuffer

# A connection to a device's worker, which is started if there is none.

_SUPERVISOR = "jsk_dl_perception.worker.supervisor.main"
_TRIES = 3


def connect(device: str, environment: Mapping[str, str]) -> socket.socket:
    """Connect to the worker for `cpu` or `cuda:N`. No lock is taken, so a client that stalls here holds up no other."""
    path = socket_path(device, environment)
    printed = b""
    try:
        if connection := dial(path):
            return connection
        for _ in range(_TRIES):
            printed = _start_supervisor(device, path, environment)
            if connection := dial(path):
                return connection
    except OSError as error:
        printed = str(error).encode()
    raise WorkerFaultError(f"cannot start or reach the {device} worker at {path}{last_output_line(printed)}")


def wake_supervisor(connection: socket.socket) -> None:
    """Let a supervisor that a signal has stopped go on. It watches the worker, and only its clients can watch it."""
    with suppress(OSError):
        pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        stopped = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].startswith(b" T")
        if stopped and _SUPERVISOR.encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
            os.kill(pid, signal.SIGCONT)


def _start_supervisor(device: str, path: Path, environment: Mapping[str, str]) -> bytes:
    """Return once a supervisor listens or has failed, with what it printed."""
    # A bad value is refused here, where the error reaches the user.
    timeout_scale()
    return subprocess.run(
        [sys.executable, "-m", _SUPERVISOR, device, str(path)],
        env=environment,
        cwd="/",
        # Its own session spares it the Ctrl-C that is meant for one of its clients.
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        check=False,
    ).stderr


_LOG = logging.getLogger(__name__)
_EAGER_SECONDS = 0.0015
_REMINDER_SECONDS = 5


class Connection:
    """Used by one thread at a time, except for `interrupt`."""

    def __init__(self, device: str, environment: Mapping[str, str]) -> None:
        self._device = device
        self._connection = connect(device, environment)
        self._connection.setblocking(True)
        # The kernel's timeout, unlike Python's, adds no system call to a frame.
        self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 1, 0))
        # Whether the slot holds a frame that is unanswered or may be needed again. Such a lane cannot be used again.
        self.busy = False
        self._dtype = result_dtype({})
        self._last: tuple[object, Frame, bytes] | None = None
        self._eager = False
        self._waited = 0.0
        self._poll = select.poll()
        self._poll.register(self._connection, select.POLLIN)

    def load(self, order: LoadRequest, client: str) -> ModelInfo:
        """Wait until the model is ready."""
        self._model, descriptor = os.path.basename(order.descriptor.weights), self._new_slot(0)
        self._slot.note = f"waiting for the {self._device} worker"
        self._send({"load": asdict(order), "client": client, "edition": CODE_CHECKSUM}, descriptor)
        with reading_reply():
            info = ModelInfo.decode(self._slot.answer(self._receive()["size"]).tobytes())
            self._dtype = info.result_dtype
        return info

    def submit(self, frame: Frame, query: DetectionParams, alone: bool = False) -> Frame:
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

    def collect(self) -> Result:
        """Wait for the submitted frame's detections."""
        began = time.monotonic()
        # Waking up takes a tenth as long as a small model, so an answer that is due at once is awaited awake.
        while self._eager and self._waited < _EAGER_SECONDS and time.monotonic() < began + _EAGER_SECONDS:
            if self._poll.poll(0):
                break
        with reading_reply():
            boxes = range(MAX_DETECTIONS + 1).index(self._receive()["count"])
        self._waited = time.monotonic() - began
        return self._slot.result(boxes).copy()

    def interrupt(self) -> None:
        """Make a thread that waits on this lane fail."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """End the connection."""
        self._connection.close()

    def _new_slot(self, capacity: int) -> int:
        self.busy = True
        descriptor = SharedBuffer.create(capacity, self._dtype)
        self._slot = SharedBuffer(descriptor, self._dtype)
        self._last = None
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
