"""A model on a worker, for any number of threads, with one retry after a fault."""

import os
import secrets
import threading
from dataclasses import dataclass

from ..engines.base import Query, Rows
from ..errors import DetectorError
from ..images.encodings import Frame
from .lane import Lane
from .order import Loaded, Order
from .protocol import WorkerFaultError


@dataclass(frozen=True)
class Ticket:
    """A frame in flight, with all that a retry needs."""

    lane: Lane
    frame: Frame
    query: Query


class Client:
    """Keeps a lane for each frame that has been in flight at once. The worker schedules them as one client."""

    def __init__(self, device: str, order: Order) -> None:
        self._device, self._order, self._name = device, order, secrets.token_hex(8)
        self._lock = threading.Lock()
        self._lanes: set[Lane] = set()
        self._idle: list[Lane] = []
        self._closed, self._process = False, os.getpid()
        lane, self.loaded = self._open_or_retry()
        self._release(lane)

    def submit(self, frame: Frame, query: Query) -> Ticket:
        """Start on a frame, whose pixels the caller may then change. Every ticket must be collected."""
        with self._lock:
            if self._process != os.getpid():
                # After a fork the lanes are the parent's, and sharing them would cross the answers.
                self._lanes, self._idle, self._process = set(), [], os.getpid()
            lane = self._idle.pop() if self._idle else None
        lane = lane or self._open_or_retry()[0]
        return Ticket(lane, lane.submit(frame, query), query)

    def collect(self, ticket: Ticket) -> Rows:
        """Wait for a frame's detections."""
        try:
            return self._finish(ticket.lane)
        except WorkerFaultError:
            lane, _ = self._open()
        # The idle lanes may lead to the dead worker too. The new lane keeps the model loaded while they go.
        self._close_idle()
        lane.submit(ticket.frame, ticket.query)
        return self._finish(lane)

    def close(self) -> None:
        """Release the model. Threads that are waiting get a DetectorError."""
        with self._lock:
            self._closed = True
            for lane in self._lanes if self._process == os.getpid() else ():
                lane.interrupt()
        self._close_idle()

    def _open_or_retry(self) -> tuple[Lane, Loaded]:
        try:
            return self._open()
        except WorkerFaultError:
            return self._open()

    def _open(self) -> tuple[Lane, Loaded]:
        self._check_open()
        lane = Lane(self._device)
        try:
            with self._lock:
                self._lanes.add(lane)
            self._check_open()
            return lane, lane.load(self._order, self._name)
        except BaseException:
            self._discard(lane)
            raise

    def _check_open(self) -> None:
        if self._closed:
            raise DetectorError("the detector is closed")

    def _finish(self, lane: Lane) -> Rows:
        try:
            return lane.collect()
        finally:
            self._release(lane)

    def _release(self, lane: Lane) -> None:
        with self._lock:
            if not (lane.busy or self._closed):
                self._idle.append(lane)
                return
        self._discard(lane)

    def _close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for lane in idle:
            self._discard(lane)

    def _discard(self, lane: Lane) -> None:
        with self._lock:
            self._lanes.discard(lane)
        lane.close()
