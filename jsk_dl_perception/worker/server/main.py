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

from jsk_dl_perception.errors import one_line
from jsk_dl_perception.processes import die_with_parent, timeout_scale
from jsk_dl_perception.worker.faults import Bars
from jsk_dl_perception.worker.protocol import receive
from jsk_dl_perception.worker.server.model_cache import ModelCache
from jsk_dl_perception.worker.server.scheduler import Scheduler
from jsk_dl_perception.worker.server.session import BROKEN, Session
from jsk_dl_perception.worker.watchdog import LOADING, SERVING, Activity

# Frames that wait for the same model run together. None waits for another to come.

# A frame has hung after this long, and many times the slowest so far, and what NMS may need for each box asked for.
_FRAME_SECONDS = 2.0
_SLOWER = 20
_BOX_SECONDS = 0.01


def serve_next(waiting: Scheduler[Session], activity: Activity) -> None:
    """Run the frame whose turn it is, with its company. Raises BrokenGpuError if only a new process can go on."""
    first = waiting.take()
    if (ready := first.chosen) is None:
        # Its connection has been closed.
        return
    runner = ready.runner
    sessions = [first, *waiting.take_along(lambda other: other.chosen is ready, runner.capacity - 1)]
    jobs = [session.take_job() for session in sessions]
    each = (_SLOWER * runner.slowest + _BOX_SECONDS * query.max_detections for _, query in jobs)
    activity.begin(ready.subject, _FRAME_SECONDS + sum(each))
    outcomes = runner.run_each(jobs)
    for session, outcome in zip(sessions, outcomes, strict=True):
        session.answer(outcome)
    if not any(isinstance(outcome, Exception) for outcome in outcomes):
        runner.audit()


_CHECK_IN_SECONDS = 1.0


class Server:
    """The serving thread's loop."""

    def __init__(self, device: str, control: socket.socket, page: mmap.mmap, bars: Bars) -> None:
        self._control = control
        self._activity = Activity(page, SERVING)
        self._activity.rest()
        self._library = ModelCache(device, Activity(page, LOADING), bars)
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
