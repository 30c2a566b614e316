"""Telling whether a pool of threads has a core for each, or other processes take them."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_STATISTICS = Path("/proc/stat")
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# The columns `idle`, `iowait` and `steal`. A hypervisor takes its share whatever the threads do.
_UNUSED_COLUMNS = (4, 5, 8)

# One busy process takes at least half of a core.
_BUSY_FROM_MISSING_CORES = 0.3
_FREE_UP_TO_MISSING_CORES = 0.15
# The time in runs that one judgement takes. Each time that the cores become busy, they must stay free for longer.
_WINDOW_SECONDS = 0.3
_MAX_WINDOW_SECONDS = 60.0
_WINDOW_GROWTH = 3


class Usage(NamedTuple):
    """The clock, and the time for which this process's cores have been its own or idle."""

    seconds: float
    available_seconds: float

    @classmethod
    def now(cls) -> "Usage":
        """Return the totals so far. Where the kernel does not tell of idle cores, there seem to be none."""
        cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        ticks = 0
        with suppress(OSError, IndexError, ValueError):
            rows = [line.split() for line in _STATISTICS.read_text().splitlines() if line.startswith("cpu")]
            ticks = sum(int(row[column]) for row in rows if row[0] in cores for column in _UNUSED_COLUMNS)
        return cls(time.monotonic(), time.process_time() + ticks / _TICKS_PER_SECOND)


class Contention:
    """Judges by the time in runs alone: what other processes do between them does no harm."""

    def __init__(self, threads: int) -> None:
        #: That is a robot's usual state, so it is assumed at first.
        self.is_busy = True
        self._threads = threads
        self._seconds_to_be_free = _WINDOW_SECONDS
        self._seconds = 0.0
        self._available_seconds = 0.0

    def add_run(self, start: Usage, end: Usage) -> None:
        """Count a run, which may change `is_busy`."""
        self._seconds += end.seconds - start.seconds
        self._available_seconds += end.available_seconds - start.available_seconds
        if self._seconds < _WINDOW_SECONDS:
            return
        missing_cores = self._threads - self._available_seconds / self._seconds
        if self.is_busy and missing_cores <= _FREE_UP_TO_MISSING_CORES:
            if self._seconds < self._seconds_to_be_free:
                return
            self.is_busy = False
        elif not self.is_busy and missing_cores >= _BUSY_FROM_MISSING_CORES:
            self.is_busy = True
            self._seconds_to_be_free = min(self._seconds_to_be_free * _WINDOW_GROWTH, _MAX_WINDOW_SECONDS)
        self._seconds = 0.0
        self._available_seconds = 0.0
