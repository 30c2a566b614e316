"""The process that holds a worker's socket, replaces a worker that dies or hangs, and leaves with the last client.

It imports neither CUDA nor NumPy, so a broken library cannot take it down.
"""

import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from jsk_dl_perception.engines.backends import fallback_order
from jsk_dl_perception.errors import DetectorError, GpuUnavailableError
from jsk_dl_perception.processes import TICK_SECONDS
from jsk_dl_perception.worker.faults import STARTUP_TASK, FaultCounter
from jsk_dl_perception.worker.inheritance import match_client, reset_limits
from jsk_dl_perception.worker.protocol import (
    FilesDroppedError,
    ResourceError,
    WorkerFaultError,
    encode_error,
    listen,
    peer_process_id,
    receive,
    resource_error,
    send,
    socket_lock,
)
from jsk_dl_perception.worker.supervisor.compiled_models import Action, CompiledModelStore
from jsk_dl_perception.worker.supervisor.spare import Spare
from jsk_dl_perception.worker.supervisor.worker_process import Fault, FaultKind, WorkerProcess

# Long enough for a client that is reconnecting, short enough to give the GPU back promptly.
_LINGER_SECONDS = 0.5
# The pause between workers that fail early grows, but only a little: the supervisor must notice its clients go.
_RESTART_PAUSE_SECONDS = 0.1
_MAX_RESTART_PAUSE_SECONDS = 0.8
_MAX_CONNECTIONS = 2000
_DESCRIPTORS_FOR_LIBRARIES = 200


class Supervisor:
    """Passes each connection to the worker, and keeps a copy to see it close and to report a fault on it."""

    def __init__(self, device: str, path: Path, listener: socket.socket) -> None:
        self._device = device
        self._path = path
        self._socket_file = path.stat()
        self._listener = listener
        self._worker: WorkerProcess | None = None
        self._faults = FaultCounter()
        # How many workers in a row have ended before their first frame.
        self._early_failures = 0
        self._clients: dict[int, socket.socket] = {}
        self._max_connections = _max_connections()
        # Given up for a moment, it lets a client be told that there is no other.
        self._reserved_descriptor: int | None = os.open(os.devnull, os.O_RDONLY)
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)
        self._spare = Spare(device, self._poll)
        self._compiled_models = CompiledModelStore()

    def run(self) -> None:
        """Supervise until there has been no client for a moment."""
        last_needed = time.monotonic()
        while time.monotonic() < last_needed + _LINGER_SECONDS or not self._remove_socket():
            events = self._poll.poll(TICK_SECONDS * 1000)
            had_clients = bool(self._clients)
            # One event a round, since handling it may close a descriptor whose number is then used again.
            if events:
                descriptor, _ = events[-1]
                self._handle_event(descriptor)
            if self._worker and (fault := self._worker.check_progress()):
                self._handle_fault(self._worker, fault)
            if self._clients and self._worker and not self._worker.watchdog.is_loading:
                self._spare.start_if_due()
            self._compiled_models.drop_expired(time.monotonic())
            if had_clients or self._clients:
                last_needed = time.monotonic()
        self._spare.stop()
        if self._worker:
            self._worker.kill()

    def _handle_event(self, descriptor: int) -> None:
        if descriptor in self._clients:
            self._poll.unregister(descriptor)
            self._clients.pop(descriptor).close()
        elif descriptor == self._listener.fileno():
            self._accept()
        elif self._spare.process and descriptor == self._spare.process.output_pipe:
            self._spare.read_output()
        elif self._worker and descriptor == self._worker.store.fileno():
            self._read_model_message(self._worker)
        elif self._worker and descriptor == self._worker.control.fileno():
            self._read_dropped_connection(self._worker)
        elif self._worker and (fault := self._worker.read_output()):
            self._handle_fault(self._worker, fault)

    def _accept(self) -> None:
        """Take a new connection and pass it to the worker, or else tell the client why not."""
        try:
            client, _ = self._listener.accept()
        except OSError as error:
            self._refuse_next(self._describe(error))
            return
        if len(self._clients) >= self._max_connections:
            limit = f"file descriptors for {self._max_connections} connections"
            _refuse(client, ResourceError(f"the {self._device} worker has only {limit}; close some detectors"))
            return
        self._clients[client.fileno()] = client
        self._poll.register(client, select.POLLRDHUP)
        workers = filter(None, (self._worker, self._spare.process))
        match_client(peer_process_id(client), [worker.process_id for worker in workers])
        try:
            self._pass_on(client, self._worker or self._start_worker())
        except DetectorError as error:
            _send_last_error(client, error)

    def _refuse_next(self, error: DetectorError) -> None:
        """Give the error to the client whose connection could not be taken."""
        if self._reserved_descriptor is not None:
            os.close(self._reserved_descriptor)
            self._reserved_descriptor = None
        try:
            _refuse(self._listener.accept()[0], error)
            self._reserved_descriptor = os.open(os.devnull, os.O_RDONLY)
        except OSError:
            # The client waits until there is room.
            time.sleep(TICK_SECONDS)

    def _start_worker(self) -> WorkerProcess:
        """Promote the spare or else start a worker, and return it. Raises DetectorError if none can be started now."""
        blocklist = self._faults.blocklist(time.monotonic())
        if STARTUP_TASK in blocklist:
            raise GpuUnavailableError(blocklist[STARTUP_TASK].reason, caused_by_machine=True)
        time.sleep(min(_RESTART_PAUSE_SECONDS * max(self._early_failures - 1, 0), _MAX_RESTART_PAUSE_SECONDS))
        try:
            self._worker = self._spare.promote(blocklist) or WorkerProcess(self._device, blocklist)
        except OSError as error:
            raise self._describe(error) from None
        self._poll.register(self._worker.control, select.POLLIN)
        self._poll.register(self._worker.store, select.POLLIN)
        self._poll.register(self._worker.output_pipe, select.POLLIN)
        return self._worker

    def _pass_on(self, client: socket.socket, worker: WorkerProcess) -> None:
        """Send the worker a connection. Raises DetectorError if that fails."""
        try:
            send(worker.control, _connection_name(client), [client.fileno()])
        except BlockingIOError:
            raise WorkerFaultError(f"the {self._device} worker has too many connections waiting") from None
        except ConnectionError:
            # It has just died, which the next round reports to this client too.
            pass
        except OSError as error:
            raise self._describe(error) from None

    def _read_dropped_connection(self, worker: WorkerProcess) -> None:
        """Read the name of a connection that the worker had no file descriptor for, and tell that client."""
        try:
            name, _ = receive(worker.control)
        except OSError:
            # It has ended, which its output shows.
            self._poll.unregister(worker.control)
            return
        for client in self._clients.values():
            if _connection_name(client) == name:
                _send_last_error(client, self._describe(FilesDroppedError(name), "worker"))

    def _read_model_message(self, worker: WorkerProcess) -> None:
        try:
            message = self._compiled_models.read_message(worker.store)
        except OSError:
            # It has ended, which its output shows.
            self._poll.unregister(worker.store)
            return
        if message.action is Action.LOADED:
            self._spare.model_loaded(message.backend_name)

    def _describe(self, error: OSError, process: str = "worker's supervisor") -> DetectorError:
        name = f"the {self._device} {process}"
        return resource_error(error, name) or WorkerFaultError(f"{name} has failed: {error}")

    def _handle_fault(self, worker: WorkerProcess, fault: Fault) -> None:
        """Kill the worker, count the fault against its tasks, and tell every client. The next to connect starts one."""
        self._poll.unregister(worker.output_pipe)
        for connection in (worker.control, worker.store):
            with suppress(KeyError):
                self._poll.unregister(connection)
        self._worker = None
        self._compiled_models.worker_ended(time.monotonic())
        code = worker.kill()
        reason = worker.describe(fault)
        # A kill comes from outside, as when memory runs out. It counts only where a lower back end may need less.
        killed_from_outside = fault.kind is FaultKind.EXITED and code == -signal.SIGKILL
        if not (killed_from_outside and fallback_order(self._device)[0].is_last_resort):
            hung_while_loading = fault.kind is FaultKind.HUNG and worker.watchdog.is_loading
            for task in worker.watchdog.suspected_tasks():
                self._faults.record(task, reason, time.monotonic(), block_at_once=hung_while_loading)
        self._early_failures = 0 if worker.watchdog.has_served else self._early_failures + 1
        for client in self._clients.values():
            _send_last_error(client, WorkerFaultError(reason))

    def _remove_socket(self) -> bool:
        """Remove the socket and return True, unless a client has connected in the meantime."""
        with suppress(FileNotFoundError), socket_lock(self._path):
            has_new_client, _, _ = select.select([self._listener], [], [], 0)
            if has_new_client:
                return False
            # If a cleaner of /tmp has removed it, the name may be another supervisor's by now.
            if os.path.samestat(self._socket_file, self._path.stat()):
                self._path.unlink()
            self._listener.close()
        return True


def _max_connections() -> int:
    """Return how many connections leave the worker's libraries their descriptors. Each takes two."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(max(limit - _DESCRIPTORS_FOR_LIBRARIES, limit // 2) // 2, _MAX_CONNECTIONS)


def _connection_name(client: socket.socket) -> bytes:
    # Unlike the descriptor's number, it is not used again by the next client.
    return b"%d" % os.fstat(client.fileno()).st_ino


def _refuse(client: socket.socket, error: DetectorError) -> None:
    """Send an error, and close the connection at once."""
    _send_last_error(client, error)
    with client, suppress(OSError):
        client.shutdown(socket.SHUT_RD)
        # Its request, if that has come, must not stay unread.
        client.recv(1)


def _send_last_error(client: socket.socket, error: DetectorError) -> None:
    # Closing with a request unread would reset the connection, and the client would never see the reason.
    with suppress(OSError):
        send(client, encode_error(error))
    with suppress(OSError):
        client.shutdown(socket.SHUT_WR)


def main(device: str, socket_path: str) -> None:
    """Detach from the client that started this process, and supervise unless another process does."""
    # A process group of its own spares it the Ctrl-C that is meant for one of its clients. A new session has one.
    if os.getpgrp() != os.getpid():
        os.setpgrp()
    if os.fork():
        os._exit(0)
    # A client that is being stopped ignores these, which a child would inherit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    reset_limits()
    path = Path(socket_path)
    listener = listen(path)
    # The client reads errors up to here, and then connects.
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    if listener:
        Supervisor(device, path, listener).run()
