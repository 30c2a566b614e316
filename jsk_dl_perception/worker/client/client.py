"""A model on one back end, for any number of threads, with one retry after a fault of the worker."""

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

# The supervisor blocks a model at its third fault. Another client's model may fault so on each of three back ends.
_LOAD_TRIES = 10


@dataclass(frozen=True)
class PendingRequest:
    """A frame in flight, with all that a retry needs."""

    client: "Client"
    connection: Connection
    #: The copy in the connection's shared buffer.
    frame: Frame
    params: DetectionParams


class Client:
    """A pool of connections: one for each frame that has been in flight at once. The worker schedules them as one.

    `on_fault` is called once for each worker that is lost while it holds the model.
    """

    def __init__(self, device: str, request: LoadRequest, on_fault: Callable[[WorkerFaultError], None]) -> None:
        self.device = device
        self._request = request
        self._on_fault = on_fault
        self._id = secrets.token_hex(8)
        # Libraries change the environment as they go, and every connection must lead to the same worker.
        self._environment = child_environment()
        self._closed = False
        self._keep_loaded = False
        self._reset_pool()

    def load(self) -> ModelInfo:
        """Wait until the model is ready, and keep it so until `unload`. Raises DetectorError if it cannot be loaded."""
        self._keep_loaded = True
        connection, info = self._connect()
        self._return_to_pool(connection)
        return info

    def submit(self, frame: Frame, params: DetectionParams) -> PendingRequest:
        """Start on a frame, whose pixels the caller may then change. Every pending request must be collected."""
        self._check_open()
        with self._lock:
            connection = self._idle.pop() if self._idle else None
        if connection is None:
            connection, _ = self._connect()
        return self._submit_on(connection, frame, params)

    def collect(self, pending: PendingRequest) -> Result:
        """Wait for a frame's detections and return them. If the worker is lost, the frame is run once more."""
        try:
            return self._collect_from(pending.connection)
        except WorkerFaultError:
            connection, _ = self._connect()
        self._submit_on(connection, pending.frame, pending.params)
        return self._collect_from(connection)

    def unload(self) -> None:
        """Let the model go once the frames in flight are answered."""
        self._keep_loaded = False
        self._close_idle()

    def close(self) -> None:
        """Release the model. Threads that are waiting get a DetectorError."""
        self._closed = True
        self._reset_after_fork()
        with self._lock:
            for connection in self._connections:
                connection.interrupt()
        self.unload()

    def _reset_pool(self) -> None:
        self._lock = threading.Lock()
        self._process_id = os.getpid()
        self._connections: set[Connection] = set()
        self._idle: list[Connection] = []
        # Those that have loaded the model since the last fault.
        self._healthy: set[Connection] = set()

    def _reset_after_fork(self) -> None:
        # After a fork the connections are the parent's, and sharing them would cross the answers.
        if self._process_id != os.getpid():
            self._reset_pool()

    def _check_open(self) -> None:
        self._reset_after_fork()
        if self._closed:
            raise DetectorError("the detector is closed")

    def _connect(self) -> tuple[Connection, ModelInfo]:
        """Open a connection and load the model on it, trying again after a fault."""
        for _ in range(_LOAD_TRIES - 1):
            with suppress(WorkerFaultError):
                return self._connect_once()
        return self._connect_once()

    def _connect_once(self) -> tuple[Connection, ModelInfo]:
        self._check_open()
        connection = Connection(self.device, self._environment)
        try:
            with self._lock:
                self._connections.add(connection)
            # A `close` that came just now could not interrupt this connection yet.
            self._check_open()
            info = connection.load(self._request, self._id)
        except BaseException:
            self._discard(connection)
            raise
        with self._lock:
            self._healthy.add(connection)
        return connection, info

    def _submit_on(self, connection: Connection, frame: Frame, params: DetectionParams) -> PendingRequest:
        try:
            only_frame_in_flight = len(self._connections) == len(self._idle) + 1
            in_buffer = connection.submit(frame, params, low_latency=only_frame_in_flight)
            return PendingRequest(self, connection, in_buffer, params)
        except BaseException:
            self._discard(connection)
            raise

    def _collect_from(self, connection: Connection) -> Result:
        try:
            return connection.collect()
        except WorkerFaultError as fault:
            self._check_open()
            with self._lock:
                is_new_fault = connection in self._healthy
                if is_new_fault:
                    self._healthy.clear()
            if is_new_fault:
                # They lead to the same dead worker.
                self._close_idle()
                self._on_fault(fault)
            raise
        finally:
            self._return_to_pool(connection)

    def _return_to_pool(self, connection: Connection) -> None:
        """Keep a connection for the next frame if it can be used again, or else close it."""
        with self._lock:
            if self._keep_loaded and connection in self._healthy and not (connection.busy or self._closed):
                self._idle.append(connection)
                return
        self._discard(connection)

    def _close_idle(self) -> None:
        with self._lock:
            idle = self._idle
            self._idle = []
        for connection in idle:
            self._discard(connection)

    def _discard(self, connection: Connection) -> None:
        with self._lock:
            self._connections.discard(connection)
            self._healthy.discard(connection)
        connection.close()
