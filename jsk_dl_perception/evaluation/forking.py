"""`ForkedPool`: runs a function in copies of this process, for work that one Python's GIL would hold up.

A copy starts in milliseconds, and shares the loaded detector, the runs and the labels with its parent. The standard
library's pools pass every task through further threads of the parent, and their processes outlive a killed one.
"""

import ctypes
import gc
import logging
import os
import queue
import signal
import traceback
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import cv2

from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.processes import describe_exit, die_with_parent
from jsk_dl_perception.signals import defer_stop

_Task = TypeVar("_Task")
_Value = TypeVar("_Value")

_MAX_PROCESSES = 8
# A board with fewer cores gains little, and is short of memory.
_MIN_CORES = 6
_MIN_TASKS = 4
# Results that are finished wait for an earlier one that is not. No task begins while so many for each process do.
_RESULTS_PER_PROCESS = 2
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, at the most to which it raises them itself. Below that it returns the
# memory of each frame to the system, and taking fresh pages costs as much as the decoding.
_MALLOC_OPTIONS = {-1: 64 << 20, -3: 32 << 20}


class _Reply(NamedTuple):
    value: Any
    error: Exception | None
    #: What was logged meanwhile.
    records: list[logging.LogRecord]


def useful_process_count() -> int:
    """Return how many processes are worth forking on this machine, or 0."""
    cores = len(os.sched_getaffinity(0))
    return min(_MAX_PROCESSES, cores // 2) if cores >= _MIN_CORES else 0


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
        self._process_ids: dict[Connection, int] = {}
        # A process gets a task only when it has none, or each side might wait for the other to read.
        self._idle: list[Connection] = []
        self._logged: set[str] = set()

    def map(self, tasks: Iterable[_Task]) -> Iterator[_Value]:
        """Yield each task's result in order, or raise its error. Raises DetectorError if a process dies.

        Unless it is run to its end, the pool can only be closed.
        """
        running: dict[Connection, int] = {}
        replies: dict[int, _Reply] = {}
        next_due = 0

        def collect() -> Iterator[_Value]:
            nonlocal next_due
            ready = wait(list(running))
            for connection in [each for each in running if each in ready]:
                replies[running.pop(connection)] = self._receive(connection)
            while next_due in replies:
                yield self._unpack(replies.pop(next_due))
                next_due += 1

        for number, task in enumerate(tasks):
            if not self._idle and len(self._process_ids) < self._max_processes:
                self._fork()
            if not self._process_ids:
                yield self._function(task)
                continue
            while not self._idle or len(replies) >= _RESULTS_PER_PROCESS * len(self._process_ids):
                yield from collect()
            connection = self._idle.pop()
            running[connection] = number
            # If the process has died, reading its reply says so.
            with suppress(OSError):
                connection.send(task)
        while running:
            yield from collect()

    def close(self) -> None:
        """End the processes, whatever they are doing."""
        for process_id in self._process_ids.values():
            os.kill(process_id, signal.SIGKILL)
        for connection in list(self._process_ids):
            self._reap(connection)

    def _fork(self) -> None:
        """Add an idle process. If the system has no room for it, make do with those that there are."""
        parent = os.getpid()
        # It is for both sides: one reads a bag's chunks, and the other decodes frames.
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
        try:
            ours, theirs = Pipe()
            # An interrupt must neither unwind the child's copy of the stack, nor come before its id is kept.
            with theirs, defer_stop(), warnings.catch_warnings():
                # Python warns of any other thread, such as the one that waits for a signal.
                warnings.simplefilter("ignore", DeprecationWarning)
                process_id = os.fork()
                if not process_id:
                    _serve(self._function, theirs, parent)
                self._process_ids[ours] = process_id
                self._idle.append(ours)
        except OSError:
            self._max_processes = len(self._process_ids)

    def _receive(self, connection: Connection) -> _Reply:
        try:
            reply: _Reply = connection.recv()
        except (EOFError, OSError):
            raise DetectorError(f"one of the evaluation's processes {self._reap(connection)}") from None
        self._idle.append(connection)
        return reply

    def _reap(self, connection: Connection) -> str:
        """Wait for a process to end, and return how it has."""
        process_id = self._process_ids.pop(connection)
        connection.close()
        try:
            _, status = os.waitpid(process_id, 0)
        except ChildProcessError:
            # The program was started with SIGCHLD ignored.
            return "has ended"
        return describe_exit(os.waitstatus_to_exitcode(status))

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


def _serve(function: Callable[[Any], object], connection: Connection, parent: int) -> NoReturn:
    """Answer tasks until this process is killed. It never returns, since all that would clean up is the parent's."""
    try:
        records = _prepare_child(parent)
        while True:
            task = connection.recv()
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
