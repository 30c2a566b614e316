"""Waiting without sleeping, for as long as that pays. Waking a process takes a tenth as long as a small model."""

import time
from collections.abc import Callable
from typing import TypeVar

_Events = TypeVar("_Events")

# Two polls that are further apart show that another thread or process has needed the core.
_MAX_POLL_GAP_SECONDS = 0.0002
_MAX_SKIPS = 255


class Spinner:
    """Polls for a limited time. Each time that is in vain or keeps others waiting, it skips twice as many waits."""

    def __init__(self, limit_seconds: float) -> None:
        self._limit_seconds = limit_seconds
        self._penalty = 0
        self._skips = 0

    def wait(self, poll: Callable[[], _Events]) -> _Events | None:
        """Return the first true value of `poll`, or None if the caller had better sleep."""
        if self._skips:
            self._skips -= 1
            return None
        now = time.monotonic()
        deadline = now + self._limit_seconds
        while True:
            events = poll()
            last_poll = now
            now = time.monotonic()
            if now > deadline or now - last_poll > _MAX_POLL_GAP_SECONDS:
                self._skips = self._penalty
                self._penalty = min(2 * self._penalty + 1, _MAX_SKIPS)
                return events or None
            if events:
                self._penalty //= 2
                return events
