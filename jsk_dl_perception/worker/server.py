"""The worker: the one process that uses CUDA. It serves one frame at a time, and sleeps when none waits."""

import ctypes
import os
import selectors
import signal
import socket
import sys
import traceback

import cv2

from .library import Library
from .protocol import receive
from .scheduler import Scheduler
from .session import BROKEN, Session

_PR_SET_PDEATHSIG = 1


class Server:
    """The serving thread's loop."""

    def __init__(self, device: str, control: socket.socket) -> None:
        self._control, self._library = control, Library(device)
        self._waiting: Scheduler[Session] = Scheduler()
        self._selector = selectors.DefaultSelector()
        self._selector.register(control, selectors.EVENT_READ, self._accept)
        self._selector.register(self._library.wake, selectors.EVENT_READ, self._library.deliver)

    def run(self) -> None:
        """Serve until the supervisor goes."""
        while True:
            for key, _ in self._selector.select(0 if self._waiting else None):
                key.data()
            if self._waiting:
                self._waiting.take().serve()

    def _accept(self) -> None:
        _, descriptor = receive(self._control)
        assert descriptor is not None
        session = Session(socket.socket(fileno=descriptor), self._library)
        self._selector.register(session.connection, selectors.EVENT_READ, lambda: self._read(session))

    def _read(self, session: Session) -> None:
        try:
            if session.read():
                self._waiting.add(session.client, session)
        except BROKEN:
            self._selector.unregister(session.connection)
            session.close()


def main() -> None:
    """Serve the connections that the supervisor passes on."""
    device, control = sys.argv[1:]
    # Die with the supervisor, even while stuck inside a library.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    # `cpu_threads` is a promise, so OpenCV gets no pool of its own.
    cv2.setNumThreads(0)
    # A frame needs the GIL several times, and would wait 5 ms for it each time while a model loads.
    sys.setswitchinterval(0.0002)
    try:
        Server(device, socket.socket(fileno=int(control))).run()
    except BaseException:
        traceback.print_exc()
    # After a CUDA error only a new process recovers, and tearing CUDA down first could hang.
    os._exit(1)


if __name__ == "__main__":
    main()
