"""`ForkedPool`: runs a function in copies of this process, for work that one Python's GIL would hold up.

A copy starts in milliseconds, and shares the loaded detector, the runs and the labels with its parent. The standard
library's pools pass every task through further threads of the parent, and their processes outlive a killed one.
"""

import ctypes
import gc
import logging
import os
import pickle
import queue
import signal
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from io import FileIO
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import cv2

from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.processes import describe_exit, die_with_parent, open_memory_file
from jsk_dl_perception.signals import defer_stop

_Task = TypeVar("_Task")
_Value = TypeVar("_Value")

_MAX_PROCESSES = 14
# A board with fewer cores gains little, and is short of memory.
_MIN_CORES = 6
# For this process and the worker.
_SPARE_CORES = 2
_MIN_TASKS = 4
# A process finds its next task waiting, while the parent is busy with others.
_TASKS_PER_PROCESS = 2
# No task begins while so many results for each process wait for an earlier one.
_RESULTS_PER_PROCESS = 2
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, at the most to which it raises them itself. Below that it returns the
# memory of each frame to the system, and taking fresh pages costs as much as the decoding.
_MALLOC_OPTIONS = {-1: 64 << 20, -3: 32 << 20}


class _Reply(NamedTuple):
    value: Any
    error: Exception | None
    #: What was logged meanwhile.
    records: list[logging.LogRecord]


@dataclass
class _Child:
    """A forked process, as its parent sees it."""

    process_id: int
    #: Carries an empty message for each task, and the replies.
    connection: Connection
    #: Tasks go into these in turn. Through the socket, the parent would have to wait for the child to read them.
    task_files: deque[FileIO]
    #: The numbers of its tasks that are unanswered, oldest first.
    pending: deque[int] = field(default_factory=deque)

    def submit(self, number: int, task: object) -> None:
        """Hand it a task. Raises DetectorError if there is no memory for that."""
        file = self.task_files[0]
        self.task_files.rotate()
        try:
            file.seek(0)
            pickle.dump(task, file, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            raise DetectorError(f"cannot hand work to one of the evaluation's processes: {error.strerror}") from None
        self.pending.append(number)
        # If it has died, reading its reply says so.
        with suppress(OSError):
            self.connection.send_bytes(b"")

    def reap(self) -> str:
        """Wait for it to end, and return how it has."""
        self.connection.close()
        for file in self.task_files:
            file.close()
        try:
            _, status = os.waitpid(self.process_id, 0)
        except ChildProcessError:
            # The program was started with SIGCHLD ignored.
            return "has ended"
        return describe_exit(os.waitstatus_to_exitcode(status))


def useful_process_count() -> int:
    """Return how many processes are worth forking on this machine, or 0."""
    cores = len(os.sched_getaffinity(0))
    return min(_MAX_PROCESSES, cores - _SPARE_CORES) if cores >= _MIN_CORES else 0


def forked_map(
    function: Callable[[_Task], _Value], tasks: Sequence[_Task], max_processes: int
) -> Generator[_Value, None, None]:
    """Yield each task's result in order, from a pool that ends with the generator. A few tasks get no process."""
    with closing(ForkedPool(function, max_processes if len(tasks) >= _MIN_TASKS else 0)) as pool:
        yield from pool.map(tasks)


class ForkedPool(Generic[_Task, _Value]):
    """Processes that are forked as they are needed, and that end with `close` or with the thread that has forked them.

    Tasks and results are pickled, and the function is not. A fork copies no other thread, so the function must need
    none, nor any lock that one may hold. If no process is allowed or can be made, it runs in this one.
    """

    def __init__(self, function: Callable[[_Task], _Value], max_processes: int) -> None:
        self._function = function
        self._max_processes = max_processes
        self._children: list[_Child] = []
        self._logged: set[str] = set()

    def map(self, tasks: Iterable[_Task]) -> Iterator[_Value]:
        """Yield each task's result in order, or raise its error. Raises DetectorError if a process dies.

        Unless it is run to its end, the pool can only be closed.
        """
        replies: dict[int, _Reply] = {}
        next_due = 0

        def collect(timeout: float | None) -> Iterator[_Value]:
            nonlocal next_due
            ready = wait([child.connection for child in self._children if child.pending], timeout)
            for child in [each for each in self._children if each.connection in ready]:
                replies[child.pending.popleft()] = self._receive(child)
            while next_due in replies:
                yield self._unpack(replies.pop(next_due))
                next_due += 1

        def least_busy() -> _Child:
            return min(self._children, key=lambda child: len(child.pending))

        for number, task in enumerate(tasks):
            yield from collect(timeout=0)
            if all(child.pending for child in self._children) and len(self._children) < self._max_processes:
                self._fork()
            if not self._children:
                yield self._function(task)
                continue
            max_replies = _RESULTS_PER_PROCESS * len(self._children)
            while len(least_busy().pending) == _TASKS_PER_PROCESS or len(replies) >= max_replies:
                yield from collect(timeout=None)
            least_busy().submit(number, task)
        while any(child.pending for child in self._children):
            yield from collect(timeout=None)

    def close(self) -> None:
        """End the processes, whatever they are doing."""
        for child in self._children:
            with suppress(ProcessLookupError):
                os.kill(child.process_id, signal.SIGKILL)
        while self._children:
            self._children.pop().reap()

    def _fork(self) -> None:
        """Add a process. If the system has no room for it, make do with those that there are."""
        parent = os.getpid()
        # It is for both sides: one reads a bag's chunks, and the other decodes frames.
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
        try:
            # An interrupt must neither unwind the child's copy of the stack, nor come before its id is kept.
            with defer_stop(), ExitStack() as close_on_failure, warnings.catch_warnings():
                # Python warns of any other thread, such as the one that waits for a signal.
                warnings.simplefilter("ignore", DeprecationWarning)
                keep = close_on_failure.enter_context
                task_files = deque(keep(open_memory_file("jsk_dl_task")) for _ in range(_TASKS_PER_PROCESS))
                ours, theirs = map(keep, Pipe())
                process_id = os.fork()
                if not process_id:
                    _serve(self._function, theirs, task_files, parent)
                theirs.close()
                self._children.append(_Child(process_id, ours, task_files))
                close_on_failure.pop_all()
        except OSError:
            self._max_processes = len(self._children)

    def _receive(self, child: _Child) -> _Reply:
        try:
            reply: _Reply = child.connection.recv()
        except (EOFError, OSError):
            self._children.remove(child)
            raise DetectorError(f"one of the evaluation's processes {child.reap()}") from None
        return reply

    def _unpack(self, reply: _Reply) -> _Value:
        for record in reply.records:
            # Every process has the same to say of a lost worker.
            if record.getMessage() not in self._logged:
                self._logged.add(record.getMessage())
                logging.getLogger(record.name).handle(record)
        if reply.error:
            raise reply.error
        value: _Value = reply.value
        return value


def _serve(
    function: Callable[[Any], object], connection: Connection, task_files: deque[FileIO], parent: int
) -> NoReturn:
    """Answer tasks until this process is killed. It never returns, since all that would clean up is the parent's."""
    try:
        records = _prepare_child(parent)
        while True:
            connection.recv_bytes()
            task_files[0].seek(0)
            task = pickle.load(task_files[0])
            task_files.rotate()
            value = None
            error: Exception | None = None
            try:
                value = function(task)
            except DetectorError as raised:
                error = raised
            except Exception:
                # A traceback cannot be pickled.
                error = RuntimeError(traceback.format_exc())
            connection.send(_Reply(value, error, [records.get() for _ in range(records.qsize())]))
    finally:
        os._exit(1)


def _prepare_child(parent: int) -> queue.SimpleQueue[logging.LogRecord]:
    """Undo what belongs to the parent alone, and return the queue that takes this process's log."""
    # A collection would copy the parent's pages, and might finalise its temporary files.
    gc.freeze()
    die_with_parent(parent)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    # OpenCV's pool of threads has not been copied.
    cv2.setNumThreads(0)
    # The parent may be drawing a progress bar, whose lock is on standard error.
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logging.root.handlers = [QueueHandler(records)]
    logging.captureWarnings(True)
    return records
