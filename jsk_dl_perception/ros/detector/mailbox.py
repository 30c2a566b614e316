"""A hand-over between two threads that holds one frame: the newest."""

import math
import threading
import time
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Mailbox(Generic[Item]):
    """Gives out at most `max_rate` items a second, where that is above 0."""

    def __init__(self, max_rate: float) -> None:
        self._max_rate = max_rate
        self._changed = threading.Condition()
        self._item: Item | None = None
        self._closed = False
        self._taken_at = -math.inf
        self._idle = threading.Event()

    def put(self, item: Item, afresh: bool = False) -> bool:
        """Leave an item, which is due at once if `afresh`. True if it replaced one that was never taken."""
        with self._changed:
            if afresh:
                self._taken_at = -math.inf
            replaced = self._item is not None
            self._item = item
            self._idle.clear()
            self._changed.notify()
        return replaced

    def take(self) -> Item | None:
        """Wait for an item that is due. None once the mailbox is closed."""
        with self._changed:
            while not self._closed:
                early = self._taken_at + 1 / self._max_rate - time.monotonic() if self._max_rate else 0
                if self._item is not None and early <= 0:
                    item = self._item
                    self._item = None
                    self._taken_at = time.monotonic()
                    return item
                self._idle.set()
                self._changed.wait(None if self._item is None else min(early, 60))
        return None

    def await_idle(self, seconds: float) -> None:
        """Wait until the taker has nothing to do, but no longer than this."""
        self._idle.wait(seconds)

    def limit(self, max_rate: float) -> None:
        """Change the rate, for the item that waits too."""
        with self._changed:
            self._max_rate = max_rate
            self._changed.notify()

    def close(self) -> None:
        """Make `take` return None."""
        with self._changed:
            self._closed = True
            self._changed.notify()
