"""The worker, which is the one process that uses CUDA, and the scheduler that chooses its next batch."""

import gc
import json
import mmap
import os
import selectors
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, zip_longest
from typing import Generic, NoReturn, TypeVar

import cv2

from jsk_dl_perception.errors import one_line
from jsk_dl_perception.processes import die_with_parent, timeout_scale
from jsk_dl_perception.worker.faults import LOADING_THREAD, SERVING_THREAD, Block, Blocklist, Heartbeat
from jsk_dl_perception.worker.protocol import DECODING_ERRORS, FilesDroppedError, receive_descriptors, send
from jsk_dl_perception.worker.server.frame_memories import FrameMemories
from jsk_dl_perception.worker.server.model_cache import ModelCache
from jsk_dl_perception.worker.server.session import QueuedJob, Session

_Job = TypeVar("_Job")

# A batch has hung after this long, plus many times its slowest frame so far, plus what NMS may need for each box.
_BATCH_SECONDS = 2.0
_SLOWDOWN_ALLOWED = 20
_SECONDS_PER_BOX = 0.01
_HEARTBEAT_SECONDS = 1.0
_GIL_SWITCH_SECONDS = 0.0002


@dataclass
class _ClientQueue(Generic[_Job]):
    jobs: deque[_Job] = field(default_factory=deque)
    priority: int = 0
    turns_waited: int = 0


class Scheduler(Generic[_Job]):
    """Round robin with ageing: a client with many frames in flight delays another by one batch at most.

    A higher priority goes first, but each turn that a client waits raises its own by one, so none is starved.
    """

    def __init__(self) -> None:
        self._queues: dict[str, _ClientQueue[_Job]] = {}
        self._last_served: str | None = None

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, client: str, job: _Job, priority: int = 0) -> None:
        """Queue a job behind the client's earlier ones."""
        queue = self._queues.setdefault(client, _ClientQueue())
        queue.jobs.append(job)
        queue.priority = priority

    def take(self) -> _Job:
        """Remove and return the job whose turn it is."""
        queues = self._queues
        # The client served last goes to the back only now, behind those that arrived while it was being served.
        if self._last_served in queues:
            queues[self._last_served] = queues.pop(self._last_served)
        chosen = max(queues, key=lambda client: queues[client].priority + queues[client].turns_waited)
        for client, queue in queues.items():
            queue.turns_waited = 0 if client == chosen else queue.turns_waited + 1
        self._last_served = chosen
        return self._remove(chosen, queues[chosen].jobs[0])

    def take_matching(self, matches: Callable[[_Job], bool], max_count: int) -> list[_Job]:
        """Remove and return jobs to fill a batch, out of turn: the first of each client, then the second, and so on."""
        if not self._queues:
            return []
        by_client = []
        for client in sorted(self._queues, key=lambda client: -self._queues[client].priority):
            by_client.append([(client, job) for job in self._queues[client].jobs if matches(job)])
        interleaved = [entry for entry in chain.from_iterable(zip_longest(*by_client)) if entry]
        return [self._remove(client, job) for client, job in interleaved[:max_count]]

    def _remove(self, client: str, job: _Job) -> _Job:
        jobs = self._queues[client].jobs
        jobs.remove(job)
        if not jobs:
            del self._queues[client]
        return job


class Server:
    """The serving thread's loop. The supervisor passes it each new connection through the `control` socket."""

    def __init__(
        self, device: str, control: socket.socket, watchdog_page: mmap.mmap, store: socket.socket, blocklist: Blocklist
    ) -> None:
        self._control = control
        self._heartbeat = Heartbeat(watchdog_page, SERVING_THREAD)
        self._heartbeat.idle()
        self._memories = FrameMemories()
        self._models = ModelCache(device, Heartbeat(watchdog_page, LOADING_THREAD), store, blocklist)
        self._waiting: Scheduler[QueuedJob] = Scheduler()
        self._selector = selectors.DefaultSelector()
        self._selector.register(control, selectors.EVENT_READ, self._accept)
        self._selector.register(self._models.event_pipe, selectors.EVENT_READ, self._models.deliver_event)

    def run(self) -> None:
        """Serve until the supervisor goes. Raises BrokenGpuError if only a new process can go on."""
        idle_seconds = _HEARTBEAT_SECONDS * min(timeout_scale(), 1)
        while True:
            for key, _ in self._selector.select(0 if self._waiting else idle_seconds):
                key.data()
            if self._waiting:
                self._serve_batch()
            self._heartbeat.idle()

    def _serve_batch(self) -> None:
        """Run the job whose turn it is, together with those that wait for the same model. None waits for another."""
        first = self._waiting.take()
        model = first.model
        if model is None:
            # Its connection has been closed, or another tile of its frame has failed.
            return
        runner = model.runner
        batch = [first, *self._waiting.take_matching(lambda queued: queued.model is model, runner.capacity - 1)]
        jobs = [queued.job for queued in batch if queued.job]

        limit_seconds = _BATCH_SECONDS
        for _, params in jobs:
            limit_seconds += _SLOWDOWN_ALLOWED * runner.slowest_seconds + _SECONDS_PER_BOX * params.max_detections
        self._heartbeat.begin(model.task, limit_seconds)

        outcomes = runner.run_each(jobs)
        for queued, outcome in zip(batch, outcomes, strict=True):
            queued.session.finish(queued, outcome)
        if not any(isinstance(outcome, Exception) for outcome in outcomes):
            runner.recheck_if_due()

    def _accept(self) -> None:
        try:
            _, (descriptor,) = receive_descriptors(self._control)
        except FilesDroppedError as error:
            # Only the supervisor has the connection, and can tell the client. The packet says which one it is.
            send(self._control, error.packet)
            return
        session = Session(socket.socket(fileno=descriptor), self._models, self._memories, self._enqueue)
        self._selector.register(session.connection, selectors.EVENT_READ, partial(self._read, session))

    def _enqueue(self, queued: QueuedJob, priority: int) -> None:
        self._waiting.add(queued.session.client_id, queued, priority)

    def _read(self, session: Session) -> None:
        try:
            session.read_request()
        except (OSError, *DECODING_ERRORS):
            self._selector.unregister(session.connection)
            session.close()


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
