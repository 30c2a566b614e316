"""The worker: the one process that uses CUDA. It serves one batch at a time, and sleeps when none waits."""

import gc
import json
import mmap
import os
import selectors
import socket
import sys
import threading
from typing import NoReturn

import cv2

from ..errors import one_line
from ..processes import die_with_parent, timeout_scale
from .batches import serve_next
from .faults import Bars
from .library import Library
from .protocol import receive
from .scheduler import Scheduler
from .session import BROKEN, Session
from .watchdog import LOADING, SERVING, Activity

_CHECK_IN_SECONDS = 1.0


class Server:
    """The serving thread's loop."""

    def __init__(self, device: str, control: socket.socket, page: mmap.mmap, bars: Bars) -> None:
        self._control, self._activity = control, Activity(page, SERVING)
        self._activity.rest()
        self._library = Library(device, Activity(page, LOADING), bars)
        self._waiting: Scheduler[Session] = Scheduler()
        self._selector = selectors.DefaultSelector()
        self._selector.register(control, selectors.EVENT_READ, self._accept)
        self._selector.register(self._library.wake, selectors.EVENT_READ, self._library.deliver)

    def run(self) -> None:
        """Serve until the supervisor goes."""
        check_in = _CHECK_IN_SECONDS * min(timeout_scale(), 1)
        while True:
            for key, _ in self._selector.select(0 if self._waiting else check_in):
                key.data()
            if self._waiting:
                serve_next(self._waiting, self._activity)
            self._activity.rest()

    def _accept(self) -> None:
        _, descriptor = receive(self._control)
        assert descriptor is not None
        session = Session(socket.socket(fileno=descriptor), self._library, self._enqueue)
        self._selector.register(session.connection, selectors.EVENT_READ, lambda: self._read(session))

    def _enqueue(self, session: Session) -> None:
        self._waiting.add(session.client, session, session.priority)

    def _read(self, session: Session) -> None:
        try:
            session.read()
        except BROKEN:
            self._selector.unregister(session.connection)
            session.close()


def _die(error: BaseException | None) -> NoReturn:
    # The supervisor passes the last line on. Tearing CUDA down first could hang.
    os.write(2, f"\n{type(error).__name__}: {error and one_line(error)}\n".encode(errors="replace"))
    os._exit(1)


def main() -> None:
    """Serve the connections that the supervisor passes on."""
    device, supervisor, control, page, bars = sys.argv[1:]
    die_with_parent(int(supervisor))
    threading.excepthook = lambda caught: _die(caught.exc_value)
    # `cpu_threads` is a promise, so OpenCV gets no pool of its own.
    cv2.setNumThreads(0)
    # A frame needs the GIL several times, and would wait 5 ms for it each time while a model loads.
    sys.setswitchinterval(0.0002)
    # What has been imported stays, and a collection that went through it would hold up a frame.
    gc.freeze()
    try:
        Server(device, socket.socket(fileno=int(control)), mmap.mmap(int(page), 0), json.loads(bars)).run()
    except BaseException as error:
        _die(error)


if __name__ == "__main__":
    main()
