"""A frame's copy into its slot. One core takes longer over it than a GPU over the network, so several share it."""

import os
import queue
import threading
from contextlib import suppress
from functools import cache
from itertools import pairwise

import numpy as np

from jsk_dl_perception.images.encodings import Pixels

# Below either, waking the helpers costs more than they save.
_LEAST_BYTES = 1_500_000
_CORES_A_HELPER = 2
# A third gained nothing.
_MOST_HELPERS = 2
_Job = tuple[list[tuple[Pixels, Pixels]], queue.SimpleQueue[None]]


def copy_pixels(target: Pixels, source: Pixels) -> None:
    """Copy between arrays of one shape. A part that no helper has begun in time is the caller's."""
    jobs, helpers = _helpers(os.getpid()) if source.nbytes >= _LEAST_BYTES else (None, 0)
    if jobs is None or not helpers:
        np.copyto(target, source)
        return
    # The caller starts first and so takes the last part, which is the largest.
    edges = [2 * len(source) * index // (2 * helpers + 3) for index in range(helpers + 1)]
    parts = [(target[top:bottom], source[top:bottom]) for top, bottom in pairwise([*edges, None])]
    done: queue.SimpleQueue[None] = queue.SimpleQueue()
    for _ in range(helpers):
        jobs.put((parts, done))
    _work((parts, done))
    for _ in edges:
        done.get()


def _work(job: _Job) -> None:
    parts, done = job
    with suppress(IndexError):
        while True:
            np.copyto(*parts.pop())
            done.put(None)


# A fork copies no thread, so each process has its own.
@cache
def _helpers(_: int) -> tuple[queue.SimpleQueue[_Job], int]:
    jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            _work(jobs.get())

    count = min(_MOST_HELPERS, len(os.sched_getaffinity(0)) // _CORES_A_HELPER - 1)
    for _ in range(count):
        threading.Thread(target=serve, name="copy", daemon=True).start()
    return jobs, max(count, 0)
