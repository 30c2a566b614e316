"""The scheduler, which chooses the worker's next batch."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Generic, TypeVar

_Job = TypeVar("_Job")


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

    def __iter__(self) -> Iterator[_Job]:
        return chain.from_iterable(queue.jobs for queue in self._queues.values())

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
