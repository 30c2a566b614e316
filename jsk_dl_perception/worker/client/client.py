"""A model on one back end, for any number of threads, with one retry after a fault of the worker."""

import os
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.results import Result
from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.processes import child_environment
from jsk_dl_perception.worker.client.connection import Connection
from jsk_dl_perception.worker.messages import LoadRequest, ModelInfo
from jsk_dl_perception.worker.model_copy import ModelCopy
from jsk_dl_perception.worker.protocol import ModelChangedError, ResourceError, WorkerFaultError

# The supervisor blocks a model at its third fault. Another client's model may fault so on each of three back ends.
_LOAD_TRIES = 10


@dataclass(frozen=True)
class PendingRequest:
    """A frame in flight, with all that a retry needs."""

    client: "Client"
    connection: Connection
    #: The copy in the connection's shared buffer, or the caller's own if that lies in a `FrameMemory`.
    frame: Frame
    params: DetectionParams
    #: Stands for the call that has submitted it.
    owner: object


@dataclass
class CopyHolder:
    """Holds the copy of a model's files for the clients of all its back ends, from the first load on."""

    copy: ModelCopy | None = None


class Client:
    """A pool of connections: one for each frame that has been in flight at once. The worker schedules them as one.

    `on_fault` is called once for each worker that is lost while it holds the model.
    """

    def __init__(
        self, device: str, request: LoadRequest, holder: CopyHolder, on_fault: Callable[[WorkerFaultError], None]
    ) -> None:
        self.device = device
        self._request = request
        self._holder = holder
        self._on_fault = on_fault
        self._id = secrets.token_hex(8)
        # Libraries change the environment as they go, and every connection must lead to the same worker.
        self._environment = child_environment()
        self._socket_path: Path | None = None
        self._closed = False
        self._keep_loaded = False
        self._reset_pool()

    def load(self) -> ModelInfo:
        """Wait until the model is ready, and keep it so until `unload`. Raises DetectorError if it cannot be loaded."""
        self._keep_loaded = True
        owner = object()
        try:
            connection, info = self._connect(owner)
            self._return_to_pool(connection)
        except BaseException:
            self.release(owner)
            raise
        return info

    def submit(self, frame: Frame, params: DetectionParams, owner: object) -> PendingRequest:
        """Start on a frame, which must be collected, or its owner released.

        The caller may then change its pixels, unless they lie in a `FrameMemory`.
        """
        self._check_open()
        connection = self._take_idle(owner) or self._connect(owner)[0]
        return self._submit_on(connection, frame, params, owner)

    def collect(self, pending: PendingRequest) -> Result:
        """Wait for a frame's detections and return them. If the worker is lost, the frame is run once more."""
        try:
            return self._collect_from(pending.connection)
        except WorkerFaultError:
            connection, _ = self._connect(pending.owner)
        self._submit_on(connection, pending.frame, pending.params, pending.owner)
        return self._collect_from(connection)

    def release(self, owner: object) -> None:
        """Close the connections that a call still has, since nothing is known of their state."""
        self._reset_after_fork()
        self._discard_all(owner)

    def unload(self) -> None:
        """Let the model go once the frames in flight are answered."""
        self._keep_loaded = False
        self._discard_all(owner=None)

    def close(self) -> None:
        """Release the model. Threads that are waiting get a DetectorError."""
        self._closed = True
        self._reset_after_fork()
        with self._lock:
            for connection in list(self._owners):
                connection.interrupt()
        self.unload()

    def _reset_pool(self) -> None:
        # Collecting an abandoned stream as garbage gives its connections back, even in a thread that holds the lock.
        self._lock = threading.RLock()
        # Every open connection, and the call that has it, or None if it is idle.
        self._owners: dict[Connection, object] = {}
        # Those that have loaded the model since the last fault.
        self._healthy: set[Connection] = set()
        self._process_id = os.getpid()

    def _reset_after_fork(self) -> None:
        # After a fork the connections are the parent's, and sharing them would cross the answers.
        if self._process_id != os.getpid():
            self._reset_pool()

    def _check_open(self) -> None:
        self._reset_after_fork()
        if self._closed:
            raise DetectorError("the detector is closed")

    def _take_idle(self, owner: object) -> Connection | None:
        with self._lock:
            for connection in list(self._owners):
                if self._owners.get(connection, owner) is None:
                    self._owners[connection] = owner
                    return connection
        return None

    def _connect(self, owner: object) -> tuple[Connection, ModelInfo]:
        """Open a connection and load the model on it, trying again after a fault."""
        for _ in range(_LOAD_TRIES - 1):
            try:
                return self._connect_once(owner)
            except WorkerFaultError:
                pass
            except ModelChangedError:
                # With a copy, this client has only joined the load of another that had none.
                if not self._holder.copy:
                    raise
        return self._connect_once(owner)

    def _connect_once(self, owner: object) -> tuple[Connection, ModelInfo]:
        self._check_open()
        connection = Connection(self.device, self._environment, self._socket_path)
        try:
            with self._lock:
                self._owners[connection] = owner
            # A `close` that came just now could not interrupt this connection yet.
            self._check_open()
            info, copy = connection.load(self._request, self._id, self._holder.copy)
        except BaseException:
            self._discard(connection)
            raise
        self._socket_path = connection.socket_path
        with self._lock:
            self._healthy.add(connection)
            if copy and not self._closed:
                self._holder.copy = copy
        return connection, info

    def _submit_on(
        self, connection: Connection, frame: Frame, params: DetectionParams, owner: object
    ) -> PendingRequest:
        owners = list(self._owners.values())
        only_frame_in_flight = len(owners) == owners.count(None) + 1
        try:
            in_buffer = connection.submit(frame, params, low_latency=only_frame_in_flight)
        except ResourceError:
            self._return_to_pool(connection)
            raise
        return PendingRequest(self, connection, in_buffer, params, owner)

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
                self._discard_all(owner=None)
                self._on_fault(fault)
            raise
        finally:
            self._return_to_pool(connection)

    def _return_to_pool(self, connection: Connection) -> None:
        """Keep a connection for the next frame if it can be used again, or else close it."""
        with self._lock:
            if self._keep_loaded and connection in self._healthy and not (connection.busy or self._closed):
                self._owners[connection] = None
                return
        self._discard(connection)

    def _discard(self, connection: Connection) -> None:
        with self._lock:
            self._healthy.discard(connection)
            self._owners.pop(connection, None)
            connection.close()

    def _discard_all(self, owner: object) -> None:
        with self._lock:
            for connection, its_owner in self._owners.copy().items():
                if its_owner is owner:
                    self._discard(connection)
