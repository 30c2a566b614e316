"""The process that holds a worker's socket, replaces a worker that dies or hangs, and leaves with the last client.

It imports neither CUDA nor NumPy, so a broken stack cannot take it down.
"""

import json
import mmap
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from jsk_dl_perception.errors import DetectorError, GpuUnavailableError
from jsk_dl_perception.processes import describe_exit, last_output_line, memory_file
from jsk_dl_perception.worker.address import listen, locked
from jsk_dl_perception.worker.faults import Bars, Faults
from jsk_dl_perception.worker.protocol import WorkerFaultError, error_reply, send
from jsk_dl_perception.worker.watchdog import PAGE_BYTES, STARTING, Watchdog

# The worker process, as its supervisor sees it.

TICK_SECONDS = 0.2
_KEPT_OUTPUT = 2000


class Child:
    """The engine process, its watchdog, and the end of what it has printed."""

    def __init__(self, device: str, bars: Bars) -> None:
        self.control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.output, writer = os.pipe()
        page = memory_file("jsk_dl_watchdog")
        os.ftruncate(page, PAGE_BYTES)
        self.watchdog = Watchdog(mmap.mmap(page, 0))
        self._printed = b""
        self._looked_at = time.monotonic()
        self._was_stopped = False
        arguments = device, os.getpid(), theirs.fileno(), page, json.dumps(bars)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "jsk_dl_perception.worker.server.main", *map(str, arguments)],
            pass_fds=[theirs.fileno(), page],
            stdout=writer,
            stderr=writer,
        )
        theirs.close()
        os.close(writer)
        os.close(page)

    def read_output(self) -> bool:
        """Keep what it printed. False once it has ended."""
        printed = os.read(self.output, 1 << 16)
        self._printed = (self._printed + printed)[-_KEPT_OUTPUT:]
        return bool(printed)

    def trouble(self) -> str | None:
        """How it has stopped making progress, if it has. To be called at least once a tick."""
        now = time.monotonic()
        if now - self._looked_at < TICK_SECONDS / 2:
            return None
        # Time in which this process did not run either, as in a paused container, is not the worker's fault.
        elapsed = min(now - self._looked_at, 2 * TICK_SECONDS)
        self._looked_at = now
        state = os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        stopped = state is not None and state.si_code == os.CLD_STOPPED
        if stopped and self._was_stopped:
            return "was stopped by a signal"
        self._was_stopped = stopped
        limit = self.watchdog.overdue(elapsed)
        return f"hung for {limit:.3g} s" if limit else None

    def stop(self) -> tuple[int | None, str, str]:
        """End it. Gives its return code, how it ended, and its last words."""
        # It holds nothing that the kernel does not free, and a teardown of CUDA can hang or abort.
        self._process.kill()
        # Waiting lets the next worker have its GPU memory, but one that is stuck in the driver never ends.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self.control.close()
        os.close(self.output)
        code = self._process.returncode
        return code, "cannot be ended" if code is None else describe_exit(code), last_output_line(self._printed)


# Long enough for a client that is reconnecting, short enough to give the GPU back promptly.
_LINGER_SECONDS = 0.5
# No longer, since the supervisor must also notice soon that its clients have gone.
_LONGEST_PAUSE_SECONDS = 0.8
# Each connection takes two of the worker's descriptors.
_MOST_CONNECTIONS = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 2 - 100, 2000)


class Supervisor:
    """Passes each connection to the worker, and keeps a copy to see it close."""

    def __init__(self, device: str, path: Path, listener: socket.socket) -> None:
        self._device = device
        self._path = path
        self._listener = listener
        self._file = path.stat()
        self._worker: Child | None = None
        self._faults = Faults()
        # How many workers in a row have ended before their first frame.
        self._stillborn = 0
        self._clients: dict[int, socket.socket] = {}
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)

    def run(self) -> None:
        """Return once there has been no client for a moment."""
        wanted_at = time.monotonic()
        while time.monotonic() < wanted_at + _LINGER_SECONDS or not self._withdraw():
            events = self._poll.poll(TICK_SECONDS * 1000)
            wanted = bool(self._clients)
            # One event a round, since handling it may close a descriptor whose number is then used again.
            for descriptor, _ in events[-1:]:
                if descriptor in self._clients:
                    self._poll.unregister(descriptor)
                    self._clients.pop(descriptor).close()
                elif descriptor == self._listener.fileno():
                    self._accept()
                elif self._worker and not self._worker.read_output():
                    self._report_fault(self._worker, None)
            if self._worker and (trouble := self._worker.trouble()):
                self._report_fault(self._worker, trouble)
            if wanted or self._clients:
                wanted_at = time.monotonic()
        if self._worker:
            self._worker.stop()

    def _accept(self) -> None:
        client, _ = self._listener.accept()
        if len(self._clients) >= _MOST_CONNECTIONS:
            client.close()
            return
        self._clients[client.fileno()] = client
        self._poll.register(client, select.POLLRDHUP)
        if self._worker is None:
            bars = self._faults.bars(time.monotonic())
            if STARTING in bars:
                self._turn_away(client, GpuUnavailableError(bars[STARTING][1], stack=True))
                return
            time.sleep(min(0.1 * max(self._stillborn - 1, 0), _LONGEST_PAUSE_SECONDS))
            self._worker = Child(self._device, bars)
            self._poll.register(self._worker.output, select.POLLIN)
        try:
            send(self._worker.control, {}, client.fileno())
        except BlockingIOError:
            self._turn_away(client, WorkerFaultError(f"the {self._device} worker has too many connections waiting"))
        except OSError:
            # It has just died, which the next round reports to this client too.
            pass

    def _report_fault(self, worker: Child, trouble: str | None) -> None:
        self._poll.unregister(worker.output)
        self._worker = None
        code, ending, words = worker.stop()
        suspects = worker.watchdog.suspects()
        during = f" while {' and '.join(suspects)}" if suspects else ""
        reason = f"the {self._device} worker {trouble or ending}{during}{'' if trouble else words}"
        slow = worker.watchdog.loading and bool(trouble and trouble.startswith("hung"))
        # A kill comes from outside. A lower rung may need less memory, but there is none below the CPU.
        killed = self._device == "cpu" and code == -signal.SIGKILL and not trouble
        for subject in () if killed else suspects:
            self._faults.record(subject, reason, time.monotonic(), at_once=slow)
        self._stillborn = 0 if worker.watchdog.has_served else self._stillborn + 1
        for client in self._clients.values():
            self._turn_away(client, WorkerFaultError(reason))

    @staticmethod
    def _turn_away(client: socket.socket, error: DetectorError) -> None:
        # Closing with a request unread would reset the connection, and the client would never see the reason.
        with suppress(OSError):
            send(client, error_reply(error))
        with suppress(OSError):
            client.shutdown(socket.SHUT_WR)

    def _withdraw(self) -> bool:
        """Remove the socket, unless a client has connected in the meantime."""
        with suppress(FileNotFoundError), locked(self._path):
            if select.select([self._listener], [], [], 0)[0]:
                return False
            # If a cleaner of /tmp has removed it, the name may be another supervisor's by now.
            if os.path.samestat(self._file, self._path.stat()):
                self._path.unlink()
            self._listener.close()
        return True


def main() -> None:
    """Detach from the client that started this process, and supervise unless another process does."""
    device = sys.argv[1]
    path = Path(sys.argv[2])
    if os.fork():
        os._exit(0)
    # A client that is being stopped ignores these, which a child would inherit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    listener = listen(path)
    # The client reads errors up to here, and then connects.
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    if listener:
        Supervisor(device, path, listener).run()


if __name__ == "__main__":
    main()
