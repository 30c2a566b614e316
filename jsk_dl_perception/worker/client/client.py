"""A model on one rung, for any number of threads, with one retry after a fault."""

import os
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from jsk_dl_perception.engines.base import DetectionParams, Result
from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.processes import child_environment
from jsk_dl_perception.worker.client.connection import Connection
from jsk_dl_perception.worker.messages import LoadRequest, ModelInfo
from jsk_dl_perception.worker.protocol import WorkerFaultError

# The supervisor bars a model that faults three times. Another client's model may do so on each of three rungs.
_LOAD_TRIES = 10


@dataclass(frozen=True)
class PendingRequest:
    """A frame in flight, with all that a retry needs."""

    client: "Client"
    lane: Connection
    frame: Frame
    query: DetectionParams


class Client:
    """Keeps a lane for each frame that has been in flight at once. The worker schedules them as one client.

    `on_fault` is told once of each worker that is lost while it holds the model.
    """

    def __init__(self, device: str, order: LoadRequest, on_fault: Callable[[WorkerFaultError], None]) -> None:
        self.device = device
        self._order = order
        self._on_fault = on_fault
        self._name = secrets.token_hex(8)
        # Libraries change the environment as they go, and every lane must lead to the same worker.
        self._environment = child_environment()
        self._closed = self._wanted = False
        self._forget()

    def load(self) -> ModelInfo:
        """Wait until the model is ready, and keep it so until `rest`."""
        self._wanted = True
        lane, loaded = self._open()
        self._release(lane)
        return loaded

    def submit(self, frame: Frame, query: DetectionParams) -> PendingRequest:
        """Start on a frame, whose pixels the caller may then change. Every ticket must be collected."""
        self._check_open()
        with self._lock:
            lane = self._idle.pop() if self._idle else None
        return self._submit(lane or self._open()[0], frame, query)

    def collect(self, ticket: PendingRequest) -> Result:
        """Wait for a frame's detections."""
        try:
            return self._finish(ticket.lane)
        except WorkerFaultError:
            lane, _ = self._open()
        return self._finish(self._submit(lane, ticket.frame, ticket.query).lane)

    def rest(self) -> None:
        """Let the model go once the frames in flight are answered."""
        self._wanted = False
        self._close_idle()

    def close(self) -> None:
        """Release the model. Threads that are waiting get a DetectorError."""
        self._closed = True
        self._leave_parent()
        with self._lock:
            for lane in self._lanes:
                lane.interrupt()
        self.rest()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._lanes: set[Connection] = set()
        self._idle: list[Connection] = []
        # The lanes that were answered since the last fault.
        self._sound: set[Connection] = set()

    def _leave_parent(self) -> None:
        # After a fork the lanes are the parent's, and sharing them would cross the answers.
        if self._process != os.getpid():
            self._forget()

    def _check_open(self) -> None:
        self._leave_parent()
        if self._closed:
            raise DetectorError("the detector is closed")

    def _open(self) -> tuple[Connection, ModelInfo]:
        for _ in range(_LOAD_TRIES - 1):
            with suppress(WorkerFaultError):
                return self._open_once()
        return self._open_once()

    def _open_once(self) -> tuple[Connection, ModelInfo]:
        self._check_open()
        lane = Connection(self.device, self._environment)
        try:
            with self._lock:
                self._lanes.add(lane)
            self._check_open()
            loaded = lane.load(self._order, self._name)
        except BaseException:
            self._discard(lane)
            raise
        with self._lock:
            self._sound.add(lane)
        return lane, loaded

    def _submit(self, lane: Connection, frame: Frame, query: DetectionParams) -> PendingRequest:
        try:
            alone = len(self._lanes) == len(self._idle) + 1
            return PendingRequest(self, lane, lane.submit(frame, query, alone), query)
        except BaseException:
            self._discard(lane)
            raise

    def _finish(self, lane: Connection) -> Result:
        try:
            return lane.collect()
        except WorkerFaultError as fault:
            self._check_open()
            with self._lock:
                news = lane in self._sound
                if news:
                    self._sound.clear()
            if news:
                # They lead to the same dead worker.
                self._close_idle()
                self._on_fault(fault)
            raise
        finally:
            self._release(lane)

    def _release(self, lane: Connection) -> None:
        with self._lock:
            if self._wanted and lane in self._sound and not (lane.busy or self._closed):
                self._idle.append(lane)
                return
        self._discard(lane)

    def _close_idle(self) -> None:
        with self._lock:
            idle = self._idle
            self._idle = []
        for lane in idle:
            self._discard(lane)

    def _discard(self, lane: Connection) -> None:
        with self._lock:
            self._lanes.discard(lane)
            self._sound.discard(lane)
        lane.close()
