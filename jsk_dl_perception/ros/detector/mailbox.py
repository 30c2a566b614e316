"""Handing the newest frame from one thread to another."""

import math
import threading
import time
from typing import Generic, TypeVar

Item = TypeVar("Item")
# A tiny `max_rate` would ask for a timeout that is too long for a lock.
_MAX_WAIT_SECONDS = 60


class Mailbox(Generic[Item]):
    """Holds one item, which a newer one replaces. It gives out at most `max_rate` a second, where that is above 0."""

    def __init__(self, max_rate: float) -> None:
        self._max_rate = max_rate
        self._changed = threading.Condition()
        self._item: Item | None = None
        self._closed = False
        self._taken_at = -math.inf

    def put(self, item: Item, reset_rate_limit: bool = False) -> bool:
        """Leave an item, and return whether it replaced one that was never taken."""
        with self._changed:
            if reset_rate_limit:
                self._taken_at = -math.inf
            replaced = self._item is not None
            self._item = item
            self._changed.notify()
        return replaced

    def take(self) -> Item | None:
        """Wait until there is an item and the rate allows it, and return it. Return None once the mailbox is closed."""
        with self._changed:
            while not self._closed:
                delay = self._taken_at + 1 / self._max_rate - time.monotonic() if self._max_rate else 0
                if self._item is not None and delay <= 0:
                    item = self._item
                    self._item = None
                    self._taken_at = time.monotonic()
                    return item
                self._changed.wait(None if self._item is None else min(delay, _MAX_WAIT_SECONDS))
        return None

    def set_max_rate(self, max_rate: float) -> None:
        """Change the rate, also for the item that is waiting."""
        with self._changed:
            self._max_rate = max_rate
            self._changed.notify()

    def close(self) -> None:
        """Make `take` return None."""
        with self._changed:
            self._closed = True
            self._changed.notify()
