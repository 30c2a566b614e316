"""The order in which waiting frames are served."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Generic, TypeVar

Job = TypeVar("Job")


@dataclass
class _Client(Generic[Job]):
    jobs: deque[Job] = field(default_factory=deque)
    priority: int = 0
    waited: int = 0


class Scheduler(Generic[Job]):
    """Clients take turns, so one with many frames in flight delays another by one batch at most.

    A higher priority goes first, but each turn that a client waits raises its own by one, so none is starved.
    """

    def __init__(self) -> None:
        self._clients: dict[str, _Client[Job]] = {}
        self._last: str | None = None

    def __bool__(self) -> bool:
        return bool(self._clients)

    def add(self, client: str, job: Job, priority: int = 0) -> None:
        """Queue a job behind the client's earlier ones."""
        self._clients.setdefault(client, _Client()).jobs.append(job)
        self._clients[client].priority = priority

    def take(self) -> Job:
        """The next job."""
        # The client served last goes to the back only now, behind those that arrived while it was being served.
        if self._last in self._clients:
            self._clients[self._last] = self._clients.pop(self._last)
        self._last = max(self._clients, key=lambda name: self._clients[name].priority + self._clients[name].waited)
        for name, client in self._clients.items():
            client.waited = 0 if name == self._last else client.waited + 1
        return self._remove(self._last, self._clients[self._last].jobs[0])

    def take_along(self, fits: Callable[[Job], bool], most: int) -> list[Job]:
        """Up to `most` jobs that fit, out of turn: the first of each client, then the second, and so on."""
        if not self._clients:
            return []
        clients = sorted(self._clients.items(), key=lambda entry: -entry[1].priority)
        fitting = [[(name, job) for job in client.jobs if fits(job)] for name, client in clients]
        taken = islice((entry for entries in zip_longest(*fitting) for entry in entries if entry), most)
        return [self._remove(name, job) for name, job in taken]

    def _remove(self, name: str, job: Job) -> Job:
        self._clients[name].jobs.remove(job)
        if not self._clients[name].jobs:
            del self._clients[name]
        return job
