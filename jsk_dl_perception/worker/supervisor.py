"""The process that holds a worker's socket, reports its death to the clients, and leaves with the last of them.

It imports neither CUDA nor NumPy, so a broken stack cannot take it down.
"""

import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from .address import locked
from .protocol import WorkerFaultError, error_reply, send

# Long enough for a client that is reconnecting, short enough to give the GPU back promptly.
_LINGER_MILLISECONDS = 500
_KEPT_OUTPUT = 2000


class _Worker:
    """The engine process, and the end of what it has printed."""

    def __init__(self, device: str) -> None:
        self.control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.output, writer = os.pipe()
        self._device, self._printed = device, b""
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.server", device, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdout=writer,
            stderr=writer,
        )
        theirs.close()
        os.close(writer)

    def read_output(self) -> bool:
        """Keep what it printed. False once it has ended."""
        printed = os.read(self.output, 1 << 16)
        self._printed = (self._printed + printed)[-_KEPT_OUTPUT:]
        return bool(printed)

    def stop(self) -> str:
        """End it, and say how it ended."""
        # It holds nothing that the kernel does not free, and a teardown of CUDA can hang or abort.
        self._process.kill()
        code = self._process.wait()
        self.control.close()
        os.close(self.output)
        how = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with status {code}"
        last = self._printed.decode(errors="replace").strip().rpartition("\n")[2]
        return f"the {self._device} worker ended {how}" + (f": {last}" if last else "")


class Supervisor:
    """Passes each connection to the worker, and keeps a copy to see it close."""

    def __init__(self, device: str, path: Path, listener: socket.socket) -> None:
        self._device, self._path, self._listener = device, path, listener
        self._worker: _Worker | None = None
        self._clients: dict[int, socket.socket] = {}
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)

    def run(self) -> None:
        """Return once there has been no client for a moment."""
        while True:
            events = self._poll.poll(None if self._clients else _LINGER_MILLISECONDS)
            if not events and self._withdraw():
                break
            # One event a round, since handling it may close a descriptor whose number is then used again.
            for descriptor, _ in events[-1:]:
                if descriptor in self._clients:
                    self._poll.unregister(descriptor)
                    self._clients.pop(descriptor).close()
                elif descriptor == self._listener.fileno():
                    self._accept()
                elif self._worker and not self._worker.read_output():
                    self._report_fault(self._worker)
        if self._worker:
            self._worker.stop()

    def _accept(self) -> None:
        client, _ = self._listener.accept()
        self._clients[client.fileno()] = client
        self._poll.register(client, select.POLLRDHUP)
        if self._worker is None:
            self._worker = _Worker(self._device)
            self._poll.register(self._worker.output, select.POLLIN)
        try:
            send(self._worker.control, {}, client.fileno())
        except BlockingIOError:
            self._turn_away(client, f"the {self._device} worker has too many connections waiting")
        except OSError:
            # It has just died, which the next round reports to this client too.
            pass

    def _report_fault(self, worker: _Worker) -> None:
        self._poll.unregister(worker.output)
        self._worker, reason = None, worker.stop()
        for client in self._clients.values():
            self._turn_away(client, reason)

    @staticmethod
    def _turn_away(client: socket.socket, reason: str) -> None:
        # Closing with a request unread would reset the connection, and the client would never see the reason.
        with suppress(OSError):
            send(client, error_reply(WorkerFaultError(reason)))
            client.shutdown(socket.SHUT_WR)

    def _withdraw(self) -> bool:
        """Remove the socket, unless a client has connected in the meantime."""
        with suppress(FileNotFoundError), locked(self._path):
            if self._poll.poll(0):
                return False
            self._path.unlink()
            self._listener.close()
        return True


def main() -> None:
    """Detach from the client that started this process, and supervise."""
    device, path, listener = sys.argv[1:]
    if os.fork():
        os._exit(0)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    Supervisor(device, Path(path), socket.socket(fileno=int(listener))).run()


if __name__ == "__main__":
    main()
