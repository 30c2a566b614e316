"""The order in which waiting frames are served."""

from collections import deque
from collections.abc import Callable
from itertools import islice, zip_longest
from typing import Generic, TypeVar

Job = TypeVar("Job")


class Scheduler(Generic[Job]):
    """Clients take turns, so one with many frames in flight delays another by one batch at most."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[Job]] = {}
        self._last: str | None = None

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, client: str, job: Job) -> None:
        """Queue a job behind the client's earlier ones."""
        self._queues.setdefault(client, deque()).append(job)

    def take(self) -> Job:
        """The next job."""
        # The client served last goes to the back only now, behind those that arrived while it was being served.
        if self._last in self._queues:
            self._queues[self._last] = self._queues.pop(self._last)
        self._last, queue = next(iter(self._queues.items()))
        if len(queue) == 1:
            del self._queues[self._last]
        return queue.popleft()

    def take_along(self, fits: Callable[[Job], bool], most: int) -> list[Job]:
        """Up to `most` jobs that fit, out of turn: the first of each client, then the second, and so on."""
        if not self._queues:
            return []
        fitting = [[(client, job) for job in queue if fits(job)] for client, queue in self._queues.items()]
        taken = list(islice((entry for entries in zip_longest(*fitting) for entry in entries if entry), most))
        for client, job in taken:
            self._queues[client].remove(job)
            if not self._queues[client]:
                del self._queues[client]
        return [job for _, job in taken]
