"""A page of shared memory on which the worker's threads say what they are doing, and the supervisor's reading of it.

A crashed or hung process cannot speak, so this is how a fault finds its cause. It costs a frame no system call.
"""

import mmap
import struct
from typing import NamedTuple

from jsk_dl_perception.processes import timeout_scale

_RECORD = struct.Struct("=Qd?239p")
PAGE_BYTES = 2 * _RECORD.size
SERVING = 0
LOADING = 1
STARTING = "starting up"
_STARTING_SECONDS = 120.0
# The serving thread checks in every second, but may have a large frame's memory to pin.
_IDLE_SECONDS = 10.0
# Libraries hold the GIL while they load, which holds up a frame.
_BESIDE_LOADING_SECONDS = 30.0


class _Record(NamedTuple):
    serial: int
    seconds: float
    busy: bool
    subject: bytes


def clipped(subject: str) -> str:
    """A subject as the supervisor will read it."""
    data = subject.encode(errors="replace")
    return (data if len(data) < 239 else data[:40] + b"..." + data[-195:]).decode(errors="ignore")


class Activity:
    """One thread's record."""

    def __init__(self, page: mmap.mmap, thread: int) -> None:
        self._page = page
        self._offset = thread * _RECORD.size
        self._serial = 0
        self._subject = b""

    def begin(self, subject: str | None, seconds: float) -> None:
        """Say that the thread is at a `clipped` subject, or at none, and is hung if it still is after `seconds`."""
        self._subject = (subject or "").encode()
        self._write(seconds, True)

    def rest(self) -> None:
        """Say that the thread is alive and waiting for work."""
        self._write(_IDLE_SECONDS, False)

    def _write(self, seconds: float, busy: bool) -> None:
        self._serial += 1
        _RECORD.pack_into(self._page, self._offset, self._serial, seconds, busy, self._subject)


class Watchdog:
    """The supervisor's side. It is made before the worker starts."""

    def __init__(self, page: mmap.mmap) -> None:
        self._page = page
        self._scale = timeout_scale()
        _RECORD.pack_into(page, LOADING * _RECORD.size, 0, _STARTING_SECONDS, True, STARTING.encode())
        self._seen = self._read()
        self._still = [0.0, 0.0]

    def overdue(self, elapsed: float) -> float:
        """Let time pass. Gives the limit in seconds that the worker has overrun, or 0."""
        serving, loading = records = self._read()
        for thread, (record, seen) in enumerate(zip(records, self._seen, strict=True)):
            # What the loading thread had in hand may have held up the other.
            moved = record.serial != seen.serial or loading.serial != self._seen[LOADING].serial
            self._still[thread] = 0.0 if moved else self._still[thread] + elapsed
        self._seen = records
        if not loading.busy:
            limits = {SERVING: serving.seconds}
        elif serving.busy:
            limits = {LOADING: loading.seconds, SERVING: serving.seconds + _BESIDE_LOADING_SECONDS}
        else:
            limits = {LOADING: loading.seconds}
        scaled = {thread: limit * self._scale for thread, limit in limits.items()}
        return next((limit for thread, limit in scaled.items() if self._still[thread] > limit), 0.0)

    def suspects(self) -> list[str]:
        """What the worker was at, or else the model that it served last."""
        records = self._read()
        subjects = [r.subject for r in records if r.busy and r.subject] or [records[SERVING].subject]
        return [subject.decode(errors="ignore") for subject in dict.fromkeys(subjects) if subject]

    @property
    def loading(self) -> bool:
        """Whether the worker is starting, or its loading thread is at work."""
        return self._read()[LOADING].busy

    @property
    def has_served(self) -> bool:
        """Whether the worker has got as far as a frame."""
        return bool(self._read()[SERVING].subject)

    def _read(self) -> list[_Record]:
        return [_Record(*fields) for fields in _RECORD.iter_unpack(self._page[:PAGE_BYTES])]
