"""The worker's faults: the watchdog that finds the task at fault, and the counter that blocks it with a back-off.

A crashed or hung process cannot speak, so its threads write their tasks on a page of shared memory, which the
supervisor reads. That costs a frame no system call.

A task is a description such as `testing cudnn-fp16` or `running model.onnx on cuda-fp32`.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from typing import NamedTuple

from jsk_dl_perception.processes import timeout_scale

_MAX_TASK_BYTES = 238
# The layout of a `_Record`. The task's length takes one more byte.
_RECORD = struct.Struct(f"=Qd?{_MAX_TASK_BYTES + 1}p")
PAGE_BYTES = 2 * _RECORD.size
#: The worker's two threads, as the numbers of their records.
SERVING_THREAD = 0
LOADING_THREAD = 1
#: The task of a worker that has not said anything yet.
STARTUP_TASK = "starting up"
_STARTUP_SECONDS = 120.0
# The serving thread checks in every second, but may have a large frame's memory to pin.
_IDLE_SECONDS = 10.0
# Libraries hold the GIL while they load, which holds up a frame.
_EXTRA_SECONDS_WHILE_LOADING = 30.0

#: Failures that are further apart than this are not counted together.
FORGET_SECONDS = 600.0
_FAULTS_TO_BLOCK = 3
_FIRST_WAIT_SECONDS = 15.0
_MAX_WAIT_SECONDS = 3600.0
# More doublings than any wait needs, and too few to overflow.
_MAX_DOUBLINGS = 20


class _Record(NamedTuple):
    #: It changes at every write, which shows that the thread is alive.
    serial: int
    limit_seconds: float
    busy: bool
    #: The present task, or the last one if the thread is idle.
    task: bytes


def shorten_task(task: str) -> str:
    """Return a task's description as the supervisor will read it. A long one loses its middle."""
    data = task.encode(errors="replace")
    if len(data) > _MAX_TASK_BYTES:
        start = data[:40] + b"..."
        data = start + data[len(start) - _MAX_TASK_BYTES :]
    # The cut may have split a character.
    return data.decode(errors="ignore")


class Heartbeat:
    """Writes the record of one of the worker's threads."""

    def __init__(self, page: mmap.mmap, thread: int) -> None:
        self._page = page
        self._offset = thread * _RECORD.size
        self._serial = 0
        self._task = b""

    def begin(self, task: str, limit_seconds: float) -> None:
        """Say that the thread is at a task, and is hung if it still is after the limit.

        The task must be short enough (see `shorten_task`). If it is empty, a fault is counted against none.
        """
        self._task = task.encode()
        self._write(limit_seconds, busy=True)

    def idle(self) -> None:
        """Say that the thread is alive and waiting for work."""
        self._write(_IDLE_SECONDS, busy=False)

    def _write(self, limit_seconds: float, busy: bool) -> None:
        self._serial += 1
        _RECORD.pack_into(self._page, self._offset, self._serial, limit_seconds, busy, self._task)


class Watchdog:
    """Reads both records for the supervisor. It must be made before the worker starts."""

    def __init__(self, page: mmap.mmap) -> None:
        self._page = page
        self._scale = timeout_scale()
        startup = _Record(serial=0, limit_seconds=_STARTUP_SECONDS, busy=True, task=STARTUP_TASK.encode())
        _RECORD.pack_into(page, LOADING_THREAD * _RECORD.size, *startup)
        self._last_records = self._read()
        self._silent_seconds = [0.0, 0.0]

    def overrun_limit(self, elapsed_seconds: float) -> float:
        """Let time pass. Return the limit in seconds that a thread has overrun, or 0 if none has."""
        records = self._read()
        changed = [new.serial != old.serial for new, old in zip(records, self._last_records, strict=True)]
        self._last_records = records
        for thread in (SERVING_THREAD, LOADING_THREAD):
            # What the loading thread had in hand may have held up the other.
            if changed[thread] or changed[LOADING_THREAD]:
                self._silent_seconds[thread] = 0.0
            else:
                self._silent_seconds[thread] += elapsed_seconds
        for thread, limit in _time_limits(*records).items():
            if self._silent_seconds[thread] > limit * self._scale:
                return limit * self._scale
        return 0.0

    def suspected_tasks(self) -> list[str]:
        """Return the tasks that the worker was at, or else the model that it served last."""
        records = self._read()
        tasks = [record.task for record in records if record.busy and record.task] or [records[SERVING_THREAD].task]
        return [task.decode(errors="ignore") for task in dict.fromkeys(tasks) if task]

    @property
    def is_loading(self) -> bool:
        """Whether the worker is starting, or its loading thread is at work."""
        return self._read()[LOADING_THREAD].busy

    @property
    def has_served(self) -> bool:
        """Whether the worker has got as far as a frame."""
        return bool(self._read()[SERVING_THREAD].task)

    def _read(self) -> list[_Record]:
        return [_Record(*fields) for fields in _RECORD.iter_unpack(self._page[:PAGE_BYTES])]


def _time_limits(serving: _Record, loading: _Record) -> dict[int, float]:
    """Return the seconds for which each thread that is watched now may be silent."""
    if not loading.busy:
        return {SERVING_THREAD: serving.limit_seconds}
    limits = {LOADING_THREAD: loading.limit_seconds}
    if serving.busy:
        limits[SERVING_THREAD] = serving.limit_seconds + _EXTRA_SECONDS_WHILE_LOADING
    return limits


class Block(NamedTuple):
    """Until when, on the monotonic clock, a task must not be tried, and why."""

    until: float
    reason: str


#: The blocked tasks.
Blocklist = dict[str, Block]


def back_off(failures: int) -> float:
    """Return the seconds to wait after this many failures in a row."""
    return float(min(_FIRST_WAIT_SECONDS * 2 ** min(failures - 1, _MAX_DOUBLINGS), _MAX_WAIT_SECONDS))


@dataclass
class _FaultHistory:
    count: int = 0
    blocked_until: float = -math.inf
    reason: str = ""


class FaultCounter:
    """Blocks a task at its third fault, and for twice as long at each one after that."""

    def __init__(self) -> None:
        self._histories: dict[str, _FaultHistory] = {}

    def record(self, task: str, reason: str, now: float, *, block_at_once: bool = False) -> None:
        """Count a fault. `block_at_once` is for one that takes too long to be worth seeing three times."""
        self._histories = {
            name: history for name, history in self._histories.items() if now < history.blocked_until + FORGET_SECONDS
        }
        history = self._histories.setdefault(task, _FaultHistory())
        history.count += 1
        if block_at_once:
            history.count = max(history.count, _FAULTS_TO_BLOCK)
            history.reason = reason
        else:
            history.reason = f"{history.count} faults, and in the last {reason}"
        times_blocked = history.count - _FAULTS_TO_BLOCK + 1
        history.blocked_until = now + back_off(times_blocked) if times_blocked > 0 else now

    def blocklist(self, now: float) -> Blocklist:
        """Return the tasks that are blocked now."""
        return {
            task: Block(history.blocked_until, history.reason)
            for task, history in self._histories.items()
            if now < history.blocked_until
        }
