"""The worker, which is the one process that uses CUDA: its serving loop, and its start."""

import gc
import json
import mmap
import os
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

import cv2

from jsk_dl_perception.engines.results import Result
from jsk_dl_perception.errors import DetectorError, one_line
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.processes import die_with_parent, timeout_scale
from jsk_dl_perception.worker.faults import LOADING_THREAD, SERVING_THREAD, Block, Blocklist, Heartbeat
from jsk_dl_perception.worker.protocol import (
    DECODING_ERRORS,
    FilesDroppedError,
    peer_process_id,
    receive_descriptors,
    send,
)
from jsk_dl_perception.worker.server.frame_memories import FrameMemories
from jsk_dl_perception.worker.server.model_cache import LoadedModel, ModelCache
from jsk_dl_perception.worker.server.scheduler import Scheduler
from jsk_dl_perception.worker.server.session import Incoming, QueuedJob, Session
from jsk_dl_perception.worker.spinning import Spinner

# A batch has hung after this long, plus many times its slowest frame so far, plus what NMS may need for each box.
_BATCH_SECONDS = 2.0
_SLOWDOWN_ALLOWED = 20
_SECONDS_PER_BOX = 0.01
_HEARTBEAT_SECONDS = 1.0
_GIL_SWITCH_SECONDS = 0.0002
# Long enough for a client that sends frames back to back to copy its next one.
_SPIN_SECONDS = 0.001
# Requests are read for this long while a batch runs. A slower model gains little from more.
_OVERLAP_SECONDS = 0.003
# With fewer cores for each process that is connected, nobody spins, and no threads share a frame's copy.
_CORES_PER_CLIENT = 4
_MAX_EVENTS = 64


class Server:
    """The serving thread's loop. The supervisor passes it each new connection through the `control` socket.

    While a GPU runs one batch, the last one is answered and the next one is read and uploaded.
    """

    def __init__(
        self, device: str, control: socket.socket, watchdog_page: mmap.mmap, store: socket.socket, blocklist: Blocklist
    ) -> None:
        self._control = control
        self._heartbeat = Heartbeat(watchdog_page, SERVING_THREAD)
        self._heartbeat.idle()
        self._memories = FrameMemories()
        self._models = ModelCache(device, Heartbeat(watchdog_page, LOADING_THREAD), store, blocklist)
        self._waiting: Scheduler[QueuedJob] = Scheduler()
        # While a batch overlaps the next: the waiting jobs whose frames have not been offered for upload yet.
        self._arrivals: deque[QueuedJob] | None = None
        # The last batch's jobs with their outcomes, while they wait for the next batch to start.
        self._unanswered: list[tuple[QueuedJob, Result | DetectorError]] = []
        # What has come during a batch and must wait for its end.
        self._postponed: Callable[[], None] | None = None
        self._sessions: dict[int, Session] = {}
        # The process of each session.
        self._process_ids: dict[Session, int] = {}
        self._is_crowded = False
        self._spinner = Spinner(_SPIN_SECONDS)
        self._poll = select.epoll()
        self._poll.register(control, select.EPOLLIN)
        self._poll.register(self._models.event_pipe, select.EPOLLIN)

    def run(self) -> None:
        """Serve until the supervisor goes. Raises BrokenGpuError if only a new process can go on."""
        idle_seconds = _HEARTBEAT_SECONDS * min(timeout_scale(), 1)
        poll_now = partial(self._poll.poll, 0, _MAX_EVENTS)
        while True:
            events = None
            if self._waiting:
                self._serve_batch()
                self._heartbeat.idle()
                if self._postponed:
                    self._postponed()
                    self._postponed = None
                elif not (self._waiting or self._is_crowded):
                    events = self._spinner.wait(poll_now)
            for descriptor, _ in events or self._poll.poll(0 if self._waiting else idle_seconds, _MAX_EVENTS):
                self._handle_event(descriptor)
                # Pinning a large array takes a while, and there may be many.
                self._heartbeat.idle()
            if not self._waiting:
                self._heartbeat.idle()

    def _serve_batch(self) -> None:
        """Run the job whose turn it is, together with those that wait for the same model. None waits for another."""
        first = self._waiting.take()
        model = first.model
        if model is None:
            # Its connection has been closed, or another tile of its frame has failed.
            self._answer()
            return
        runner = model.runner
        batch = [first, *self._waiting.take_matching(lambda queued: queued.model is model, runner.capacity - 1)]
        jobs = [queued.job for queued in batch if queued.job]

        limit_seconds = _BATCH_SECONDS
        for _, params in jobs:
            limit_seconds += _SLOWDOWN_ALLOWED * runner.slowest_seconds + _SECONDS_PER_BOX * params.max_detections
        self._heartbeat.begin(model.task, limit_seconds)

        outcomes = runner.run_each(jobs, self._upcoming_frames(model))
        has_overlapped = self._arrivals is not None
        self._arrivals = None
        self._unanswered += zip(batch, outcomes, strict=True)
        has_failed = any(isinstance(outcome, Exception) for outcome in outcomes)
        if has_failed or self._postponed or not (has_overlapped and self._waiting):
            self._answer()
        if not has_failed:
            runner.recheck_if_due()

    def _upcoming_frames(self, model: LoadedModel) -> Iterator[Frame | None]:
        """While a batch runs, answer the last one, read requests, and yield the frames that wait for its model."""
        self._arrivals = deque()
        self._answer()
        self._arrivals.extend(self._waiting)
        deadline = time.monotonic() + _OVERLAP_SECONDS
        room = model.runner.capacity
        while time.monotonic() < deadline and not self._postponed:
            while self._arrivals:
                queued = self._arrivals.popleft()
                if room and queued.model is model and queued.job:
                    yield queued.job[0]
                    room -= 1
            yield None
            self._read_frames()

    def _read_frames(self) -> None:
        """Queue the frames that have come. Anything else may take long or free the running model, and is postponed."""
        for descriptor, _ in self._poll.poll(0, _MAX_EVENTS):
            session = self._sessions.get(descriptor)
            if session is None:
                continue
            incoming = session.receive()
            if not session.is_plain_frame(incoming):
                self._postponed = partial(self._handle_request, session, incoming)
                return
            try:
                session.handle(incoming)
            except (OSError, *DECODING_ERRORS):
                self._postponed = partial(self._close, session)
                return

    def _answer(self) -> None:
        for queued, outcome in self._unanswered:
            queued.session.finish(queued, outcome, self._is_crowded)
        self._unanswered.clear()

    def _handle_event(self, descriptor: int) -> None:
        if session := self._sessions.get(descriptor):
            self._handle_request(session, session.receive())
        elif descriptor == self._models.event_pipe:
            self._models.deliver_event()
        else:
            self._accept()

    def _handle_request(self, session: Session, incoming: Incoming) -> None:
        if not session.is_plain_frame(incoming):
            self._answer()
        try:
            session.handle(incoming)
        except (OSError, *DECODING_ERRORS):
            self._close(session)

    def _accept(self) -> None:
        try:
            _, (descriptor,) = receive_descriptors(self._control)
        except FilesDroppedError as error:
            # Only the supervisor has the connection, and can tell the client. The packet says which one it is.
            send(self._control, error.packet)
            return
        session = Session(socket.socket(fileno=descriptor), self._models, self._memories, self._enqueue)
        self._sessions[descriptor] = session
        self._poll.register(descriptor, select.EPOLLIN)
        self._process_ids[session] = peer_process_id(session.connection)
        self._count_clients()

    def _close(self, session: Session) -> None:
        self._poll.unregister(session.connection)
        del self._sessions[session.connection.fileno()]
        del self._process_ids[session]
        self._count_clients()
        session.close()

    def _count_clients(self) -> None:
        self._is_crowded = len(set(self._process_ids.values())) * _CORES_PER_CLIENT > len(os.sched_getaffinity(0))

    def _enqueue(self, queued: QueuedJob, priority: int) -> None:
        self._waiting.add(queued.session.client_id, queued, priority)
        if self._arrivals is not None:
            self._arrivals.append(queued)


def _exit_with(error: BaseException | None) -> NoReturn:
    # The supervisor passes the last line on. Tearing CUDA down first could hang.
    os.write(2, f"\n{type(error).__name__}: {error and one_line(error)}\n".encode(errors="replace"))
    os._exit(1)


def main(
    device: str,
    supervisor_id: str,
    control_descriptor: str,
    page_descriptor: str,
    store_descriptor: str,
    blocklist_json: str,
) -> None:
    """Serve the connections that the supervisor passes on."""
    die_with_parent(int(supervisor_id))
    threading.excepthook = lambda caught: _exit_with(caught.exc_value)
    # `cpu_threads` is a promise, so OpenCV gets no pool of its own.
    cv2.setNumThreads(0)
    # A frame needs the GIL several times, and would wait 5 ms for it each time while a model loads.
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    # What has been imported stays, and a collection that went through it would hold up a frame.
    gc.freeze()
    try:
        control = socket.socket(fileno=int(control_descriptor))
        watchdog_page = mmap.mmap(int(page_descriptor), 0)
        blocklist = {task: Block(*block) for task, block in json.loads(blocklist_json).items()}
        store = socket.socket(fileno=int(store_descriptor))
        Server(device, control, watchdog_page, store, blocklist).run()
    except BaseException as error:
        _exit_with(error)
