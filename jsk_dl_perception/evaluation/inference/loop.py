"""The inference loop: decoding a recording's frames and detecting in them, with the results in order.

On a GPU many frames are in flight at once, apart from a sample that runs alone so that its latency can be measured.
"""

import math
import os
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from jsk_dl_perception.datasets.playback import RecordedFrame
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.forking import ForkedPool
from jsk_dl_perception.evaluation.inference.detector import FixedBackendDetector
from jsk_dl_perception.evaluation.inference.run import PackedDetections
from jsk_dl_perception.images.encodings import Frame

_FIRST_TIMED_FRAMES = 20
_MAX_PIXELS_IN_FLIGHT = 20e6

_MAX_THREADS = 8
# A thread takes a chunk of frames at once, since each hand-over between threads costs as much as a frame's Python.
_MAX_CHUNK_SIZE = 4
# One chunk runs while the next waits.
_CHUNKS_PER_THREAD = 2

_FRAMES_PER_TASK = 16
# A process decodes one frame while the worker has the others.
_FRAMES_PER_PROCESS = 3


class FrameResult(NamedTuple):
    """What came of one frame."""

    #: Without its content, if it comes from another process.
    recorded: RecordedFrame
    #: Width and height, or zeros if there are no pixels.
    size: tuple[int, int] = (0, 0)
    found: PackedDetections | None = None
    #: NaN unless the frame ran alone.
    latency_ms: float = math.nan
    #: Why the frame cannot be decoded.
    error: str | None = None
    #: If the run is tracked, the frame's pixels and the detections for the tracker.
    to_track: tuple[Frame, Detections] | None = None


def process_frames(
    frames: Iterable[RecordedFrame], detector: FixedBackendDetector | None, max_processes: int = 0
) -> Generator[FrameResult, None, None]:
    """Yield each frame's result, in order. `max_processes` is only for compressed frames that are not tracked."""
    remaining = iter(frames)
    # On the CPU all frames run alone, since the engine's threads are busy as it is.
    on_gpu = detector is not None and detector.info.device != "cpu"
    max_frame_pixels = 1
    for frame in islice(remaining, _FIRST_TIMED_FRAMES if on_gpu else None):
        result = _process(frame, detector, timed=True)
        yield result
        max_frame_pixels = max(max_frame_pixels, math.prod(result.size))

    max_frames = int(_MAX_PIXELS_IN_FLIGHT / max_frame_pixels)
    # Larger frames spend their time in the decoder, which needs no GIL.
    use_processes = max_processes > 1 and max_frames // _CHUNKS_PER_THREAD > _MAX_THREADS
    if detector and use_processes:
        pool: _Processes | _Threads = _Processes(detector, min(max_processes, max_frames // _CHUNKS_PER_THREAD))
    else:
        pool = _Threads(detector, max_frames)
    with closing(pool):
        while True:
            yield from pool.process(islice(remaining, pool.untimed_frames))
            for _ in range(pool.timed_frames):
                timed_frame = next(remaining, None)
                if timed_frame is None:
                    return
                yield _process(timed_frame, detector, timed=True)


class _Threads:
    """Threads that process chunks of frames, with at most `max_frames` in flight."""

    #: How many frames in a row are given to it, and how many then run alone.
    untimed_frames = 256
    timed_frames = 1

    def __init__(self, detector: FixedBackendDetector | None, max_frames: int) -> None:
        self._detector = detector
        max_running_frames = max(1, max_frames // _CHUNKS_PER_THREAD)
        thread_count = min(_MAX_THREADS, len(os.sched_getaffinity(0)), max_running_frames)
        self._chunk_size = min(_MAX_CHUNK_SIZE, max_running_frames // thread_count)
        self._max_pending = _CHUNKS_PER_THREAD * thread_count
        self._threads = ThreadPoolExecutor(thread_count)

    def process(self, frames: Iterator[RecordedFrame]) -> Iterator[FrameResult]:
        """Yield each frame's result in order, untimed. When it ends, no frame is in flight."""
        pending = deque[Future[list[FrameResult]]]()
        for chunk in _chunks(frames, self._chunk_size):
            if len(pending) == self._max_pending:
                yield from pending.popleft().result()
            pending.append(self._threads.submit(self._process_chunk, chunk))
        while pending:
            yield from pending.popleft().result()

    def close(self) -> None:
        """Drop the chunks that have not begun, and do not wait for the others."""
        # A frame may be waiting for a new worker. Closing the detector ends that.
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _process_chunk(self, chunk: list[RecordedFrame]) -> list[FrameResult]:
        return [_process(frame, self._detector, timed=False) for frame in chunk]


class _Processes:
    """Like `_Threads`, but in forked processes, each of which has connections of its own to the worker."""

    # Letting them all finish and start again takes as long as hundreds of frames, so it is done more seldom.
    untimed_frames = 8192
    timed_frames = 4

    def __init__(self, detector: FixedBackendDetector, count: int) -> None:
        self._pool = ForkedPool(partial(_process_task, detector), count)

    def process(self, frames: Iterator[RecordedFrame]) -> Iterator[FrameResult]:
        """Yield each frame's result in order, untimed. When it ends, no frame is in flight."""
        return chain.from_iterable(self._pool.map(_chunks(map(RecordedFrame.picklable, frames), _FRAMES_PER_TASK)))

    def close(self) -> None:
        """End the processes."""
        self._pool.close()


def _process_task(detector: FixedBackendDetector, frames: list[RecordedFrame]) -> list[FrameResult]:
    identity = detector.info.identity
    results = []

    def decode_all() -> Iterator[Frame]:
        for recorded in frames:
            without_content = RecordedFrame(recorded.stamp, recorded.time, recorded.tag, content=None)
            try:
                frame = recorded.decode(identity.pixel_range)
            except InputError as error:
                results.append(FrameResult(without_content, error=str(error)))
            else:
                results.append(FrameResult(without_content, frame.size))
                yield frame

    all_found = detector.detect_many(decode_all(), _FRAMES_PER_PROCESS)
    packed = deque(PackedDetections.of(found, identity.shapes) for found in all_found)
    return [result if result.error else result._replace(found=packed.popleft()) for result in results]


def _chunks(frames: Iterator[RecordedFrame], size: int) -> Iterator[list[RecordedFrame]]:
    while chunk := list(islice(frames, size)):
        yield chunk


def _process(recorded: RecordedFrame, detector: FixedBackendDetector | None, timed: bool) -> FrameResult:
    if not recorded.has_pixels:
        return FrameResult(recorded)
    # A tracker needs the pixels after the thread has gone on to the next frame.
    allocate = detector.reuse_frame if detector and not detector.info.identity.tracking else None
    try:
        frame = recorded.decode(detector.info.identity.pixel_range if detector else "auto", allocate)
    except InputError as error:
        return FrameResult(recorded, error=str(error))
    if detector is None:
        return FrameResult(recorded, frame.size)
    identity = detector.info.identity
    to_track = (frame, detector.detect_for_tracking(frame)) if identity.tracking else None
    if timed:
        detector.warm_up(frame)
    start = time.perf_counter()
    found = detector.detect(frame)
    latency_ms = 1000 * (time.perf_counter() - start) if timed else math.nan
    return FrameResult(recorded, frame.size, PackedDetections.of(found, identity.shapes), latency_ms, to_track=to_track)
