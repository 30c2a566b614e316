"""Frames through a detector: on a GPU many at once, but for a sample whose latency is measured."""

import math
import os
import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

from jsk_dl_perception.datasets.playback import RecordedFrame
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.detector import SteadyDetector

# The first frames run alone, and then one after each stretch.
_FIRST_ALONE = 20
_STRETCH = 256
# A thread takes a handful at once, since each hand-over between threads costs as much as a frame's Python.
_MOST_THREADS = 8
_HANDFUL = 4
_PIXELS_IN_FLIGHT = 20e6


class Outcome(NamedTuple):
    """`ms` is NaN unless the frame ran alone. `trouble` is why it cannot be read."""

    shot: RecordedFrame
    size: tuple[int, int] = (0, 0)
    found: Detections | None = None
    ms: float = math.nan
    trouble: str | None = None


def outcomes(shots: Iterable[RecordedFrame], detector: SteadyDetector | None) -> Generator[Outcome, None, None]:
    """Each shot's outcome, in order."""
    rest = iter(shots)
    largest = 1
    # The CPU engine's threads are busy as it is.
    for shot in islice(rest, _FIRST_ALONE if detector and detector.device != "cpu" else None):
        yield (outcome := _outcome(shot, detector, alone=True))
        largest = max(largest, math.prod(outcome.size))
    room = max(1, int(_PIXELS_IN_FLIGHT / largest / 2))
    threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)), room)
    handful = min(_HANDFUL, room // threads)
    pool = ThreadPoolExecutor(threads)
    running = deque[Future[list[Outcome]]]()
    try:
        while True:
            stretch = islice(rest, _STRETCH)
            while taken := list(islice(stretch, handful)):
                if len(running) == 2 * threads:
                    yield from running.popleft().result()
                running.append(pool.submit(_in_company, taken, detector))
            while running:
                yield from running.popleft().result()
            if (following := next(rest, None)) is None:
                return
            yield _outcome(following, detector, alone=True)
    finally:
        # A frame may be waiting for a new worker. Closing the detector ends that.
        pool.shutdown(wait=False, cancel_futures=True)


def _in_company(shots: list[RecordedFrame], detector: SteadyDetector | None) -> list[Outcome]:
    return [_outcome(shot, detector, alone=False) for shot in shots]


def _outcome(shot: RecordedFrame, detector: SteadyDetector | None, alone: bool) -> Outcome:
    if not shot.has_pixels:
        return Outcome(shot)
    try:
        frame = shot.frame()
    except InputError as error:
        return Outcome(shot, trouble=str(error))
    if detector is None:
        return Outcome(shot, frame.size)
    if alone:
        detector.warm_up(frame)
    start = time.perf_counter()
    found = detector.detect(frame.pixels, frame.layout)
    return Outcome(shot, frame.size, found, 1000 * (time.perf_counter() - start) if alone else math.nan)
