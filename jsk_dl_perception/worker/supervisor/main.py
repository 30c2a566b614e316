"""The process that holds a worker's socket, replaces a worker that dies or hangs, and leaves with the last client.

It imports neither CUDA nor NumPy, so a broken library cannot take it down.
"""

import json
import mmap
import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from jsk_dl_perception.engines.backends import fallback_order
from jsk_dl_perception.errors import DetectorError, GpuUnavailableError
from jsk_dl_perception.processes import (
    QUOTED_OUTPUT_BYTES,
    TICK_SECONDS,
    RunningTime,
    describe_exit,
    last_output_line,
    memory_file,
    start_child,
    stop_child,
)
from jsk_dl_perception.worker.faults import PAGE_BYTES, STARTUP_TASK, Blocklist, FaultCounter, Watchdog
from jsk_dl_perception.worker.protocol import WorkerFaultError, encode_error, listen, send, socket_lock

_SERVER_MODULE = "jsk_dl_perception.worker.server.main"
# Waiting for a killed worker lets the next one have its GPU memory, but one that is stuck in the driver never ends.
_KILL_SECONDS = 2.0
# Long enough for a client that is reconnecting, short enough to give the GPU back promptly.
_LINGER_SECONDS = 0.5
# The pause between workers that fail early grows, but only a little: the supervisor must notice its clients go.
_RESTART_PAUSE_SECONDS = 0.1
_MAX_RESTART_PAUSE_SECONDS = 0.8
_MAX_OPEN_FILES = 8192
# Each connection takes two of the worker's descriptors, and its libraries need some.
_MAX_CONNECTIONS = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 2 - 100, 2000)


class FaultKind(Enum):
    """How a worker has failed."""

    EXITED = auto()
    STOPPED = auto()
    HUNG = auto()


class Fault(NamedTuple):
    """A failure of the worker."""

    kind: FaultKind
    #: The time limit that a hung worker has overrun.
    limit_seconds: float = 0.0


class WorkerProcess:
    """A running worker, with its watchdog and the end of what it has printed."""

    def __init__(self, device: str, blocklist: Blocklist) -> None:
        self._device = device
        self.control, worker_control = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.output_pipe, output_writer = os.pipe()
        page = memory_file("jsk_dl_watchdog")
        os.ftruncate(page, PAGE_BYTES)
        self.watchdog = Watchdog(mmap.mmap(page, 0))
        self._output = b""
        self._clock = RunningTime()
        self._unchecked_seconds = 0.0
        self._was_stopped = False
        self._process = start_child(
            _SERVER_MODULE,
            device,
            os.getpid(),
            worker_control.fileno(),
            page,
            json.dumps(blocklist),
            env=os.environ,
            pass_fds=[worker_control.fileno(), page],
            stdout=output_writer,
            stderr=output_writer,
        )
        worker_control.close()
        os.close(output_writer)
        os.close(page)

    def read_output(self) -> Fault | None:
        """Keep what the worker has printed. Return a fault if it has ended."""
        printed = os.read(self.output_pipe, 1 << 16)
        self._output = (self._output + printed)[-QUOTED_OUTPUT_BYTES:]
        return None if printed else Fault(FaultKind.EXITED)

    def check_progress(self) -> Fault | None:
        """Return a fault if the worker has been stopped or has hung. It must be called at least once a tick."""
        self._unchecked_seconds += self._clock.lap()
        if self._unchecked_seconds < TICK_SECONDS / 2:
            return None
        elapsed_seconds = self._unchecked_seconds
        self._unchecked_seconds = 0.0

        state = os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        is_stopped = state is not None and state.si_code == os.CLD_STOPPED
        # Twice, since after a pause of both processes this one may go on first.
        if is_stopped and self._was_stopped:
            return Fault(FaultKind.STOPPED)
        self._was_stopped = is_stopped
        limit_seconds = self.watchdog.overrun_limit(elapsed_seconds)
        return Fault(FaultKind.HUNG, limit_seconds) if limit_seconds else None

    def kill(self) -> int | None:
        """End the worker, and return its return code, or None if it does not end."""
        # It holds nothing that the kernel does not free, and a teardown of CUDA can hang or abort.
        code = stop_child(self._process, _KILL_SECONDS)
        self.control.close()
        os.close(self.output_pipe)
        return code

    def describe(self, fault: Fault) -> str:
        """Return, after `kill`, how the worker has failed and what it was doing."""
        tasks = self.watchdog.suspected_tasks()
        during = f" while {' and '.join(tasks)}" if tasks else ""
        worker = f"the {self._device} worker"
        if fault.kind is FaultKind.HUNG:
            return f"{worker} hung for {fault.limit_seconds:.3g} s{during}"
        if fault.kind is FaultKind.STOPPED:
            return f"{worker} was stopped by a signal{during}"
        code = self._process.returncode
        ending = "cannot be ended" if code is None else describe_exit(code)
        return f"{worker} {ending}{during}{last_output_line(self._output)}"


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
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)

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
            if had_clients or self._clients:
                last_needed = time.monotonic()
        if self._worker:
            self._worker.kill()

    def _handle_event(self, descriptor: int) -> None:
        if descriptor in self._clients:
            self._poll.unregister(descriptor)
            self._clients.pop(descriptor).close()
        elif descriptor == self._listener.fileno():
            self._accept()
        elif self._worker and (fault := self._worker.read_output()):
            self._handle_fault(self._worker, fault)

    def _accept(self) -> None:
        """Take a new connection and pass it to the worker, which is started if there is none."""
        client, _ = self._listener.accept()
        if len(self._clients) >= _MAX_CONNECTIONS:
            client.close()
            return
        self._clients[client.fileno()] = client
        self._poll.register(client, select.POLLRDHUP)
        if self._worker is None:
            blocklist = self._faults.blocklist(time.monotonic())
            if STARTUP_TASK in blocklist:
                _send_last_error(client, GpuUnavailableError(blocklist[STARTUP_TASK].reason, caused_by_machine=True))
                return
            time.sleep(min(_RESTART_PAUSE_SECONDS * max(self._early_failures - 1, 0), _MAX_RESTART_PAUSE_SECONDS))
            self._worker = WorkerProcess(self._device, blocklist)
            self._poll.register(self._worker.output_pipe, select.POLLIN)
        try:
            send(self._worker.control, b"{}", client.fileno())
        except BlockingIOError:
            _send_last_error(client, WorkerFaultError(f"the {self._device} worker has too many connections waiting"))
        except OSError:
            # It has just died, which the next round reports to this client too.
            pass

    def _handle_fault(self, worker: WorkerProcess, fault: Fault) -> None:
        """Kill the worker, count the fault against its tasks, and tell every client. The next to connect starts one."""
        self._poll.unregister(worker.output_pipe)
        self._worker = None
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


def _send_last_error(client: socket.socket, error: DetectorError) -> None:
    # Closing with a request unread would reset the connection, and the client would never see the reason.
    with suppress(OSError):
        send(client, encode_error(error))
    with suppress(OSError):
        client.shutdown(socket.SHUT_WR)


def main(device: str, socket_path: str) -> None:
    """Detach from the client that started this process, and supervise unless another process does."""
    if os.fork():
        os._exit(0)
    # A client that is being stopped ignores these, which a child would inherit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, _MAX_OPEN_FILES), hard_limit))
    path = Path(socket_path)
    listener = listen(path)
    # The client reads errors up to here, and then connects.
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    if listener:
        Supervisor(device, path, listener).run()
