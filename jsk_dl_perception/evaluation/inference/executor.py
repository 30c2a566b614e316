"""Run recordings in this process: the inference loop, and the `Executor` interface, which cluster.py has for Dask.

On a GPU many frames are in flight at once, apart from a sample that runs alone so that its latency can be measured.
"""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol, TypeVar

from jsk_dl_perception.datasets.playback import Playback, RecordedFrame, open_playback
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.detector import DetectorConfig, DetectorInfo, FixedBackendDetector
from jsk_dl_perception.evaluation.inference.run import Run, RunBuilder
from jsk_dl_perception.evaluation.inference.shapes import NO_SHAPES
from jsk_dl_perception.evaluation.inference.tracking import RecordingTracker
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.progress import with_progress

# The first frames are timed, and then one after each interval.
_FIRST_TIMED_FRAMES = 20
_TIMING_INTERVAL = 256
_MAX_THREADS = 8
# A thread takes a chunk of frames at once, since each hand-over between threads costs as much as a frame's Python.
_MAX_CHUNK_SIZE = 4
# One chunk runs while the next waits.
_CHUNKS_PER_THREAD = 2
_MAX_PIXELS_IN_FLIGHT = 20e6

Value = TypeVar("Value")
#: Each recording, as it is finished, with its result or with the error that says what is wrong with it.
Outcomes = Iterator[tuple[Recording, Value | InputError]]


class FrameResult(NamedTuple):
    """What came of one frame."""

    recorded: RecordedFrame
    #: Width and height, or zeros if there are no pixels.
    size: tuple[int, int] = (0, 0)
    found: Detections | None = None
    #: NaN unless the frame ran alone.
    latency_ms: float = math.nan
    #: Why the frame cannot be decoded.
    error: str | None = None
    #: If the run is tracked, the frame's pixels and the detections for the tracker.
    to_track: tuple[Frame, Detections] | None = None


def run_recording(
    recording: Recording, detector: FixedBackendDetector | None, topic: str | None, show_progress: bool = True
) -> Run:
    """Open a recording, and return what `run_playback` makes of it."""
    with open_playback(recording, topic) as playback:
        return run_playback(playback, detector, show_progress)


def run_playback(playback: Playback, detector: FixedBackendDetector | None, show_progress: bool = True) -> Run:
    """Decode every frame, and detect in it if there is a detector. Raises InputError if no frame can be read."""
    recording = playback.recording
    frames = playback.frames()
    if show_progress:
        frames = with_progress(frames, recording.path.name, playback.length)
    builder = RunBuilder(
        recording,
        topic=playback.topic.name if playback.topic else None,
        names=detector.info.identity.names if detector else (),
        shapes=detector.info.identity.shapes if detector else NO_SHAPES,
    )
    tracker = RecordingTracker(detector) if detector and detector.info.identity.tracking else None
    with closing(process_frames(frames, detector)) as results:
        for result in results:
            builder.append(
                result.found,
                tag=result.recorded.tag,
                size=result.size,
                stamp=result.recorded.stamp,
                time=result.recorded.time,
                ms=result.latency_ms,
                skip_reason=result.error,
                tracked=tracker.track(result.recorded, result.to_track) if tracker else None,
            )
    run = builder.build()
    run.add_losses(playback.losses)
    if not run.frames["done"].any():
        raise InputError(f"no frame of {recording.path} can be read: {'; '.join(run.skipped[:1] + run.losses)}")
    return run


def process_frames(
    frames: Iterable[RecordedFrame], detector: FixedBackendDetector | None
) -> Generator[FrameResult, None, None]:
    """Yield each frame's result, in order."""
    remaining = iter(frames)
    # On the CPU all frames run alone, since the engine's threads are busy as it is.
    on_gpu = detector is not None and detector.info.device != "cpu"
    max_frame_pixels = 1
    for frame in islice(remaining, _FIRST_TIMED_FRAMES if on_gpu else None):
        result = _process(frame, detector, timed=True)
        yield result
        max_frame_pixels = max(max_frame_pixels, math.prod(result.size))

    with closing(_ChunkPool(detector, max_frame_pixels)) as pool:
        while True:
            yield from pool.process(islice(remaining, _TIMING_INTERVAL))
            timed_frame = next(remaining, None)
            if timed_frame is None:
                return
            yield _process(timed_frame, detector, timed=True)


class _ChunkPool:
    """Threads that process chunks of frames. The larger the frames, the fewer are in flight."""

    def __init__(self, detector: FixedBackendDetector | None, frame_pixels: int) -> None:
        self._detector = detector
        max_running_frames = max(1, int(_MAX_PIXELS_IN_FLIGHT / frame_pixels / _CHUNKS_PER_THREAD))
        thread_count = min(_MAX_THREADS, len(os.sched_getaffinity(0)), max_running_frames)
        self._chunk_size = min(_MAX_CHUNK_SIZE, max_running_frames // thread_count)
        self._max_pending = _CHUNKS_PER_THREAD * thread_count
        self._threads = ThreadPoolExecutor(thread_count)

    def process(self, frames: Iterator[RecordedFrame]) -> Iterator[FrameResult]:
        """Yield each frame's result in order, untimed. When it ends, no frame is in flight."""
        pending = deque[Future[list[FrameResult]]]()
        while chunk := list(islice(frames, self._chunk_size)):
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


def _process(recorded: RecordedFrame, detector: FixedBackendDetector | None, timed: bool) -> FrameResult:
    if not recorded.has_pixels:
        return FrameResult(recorded)
    try:
        frame = recorded.decode(detector.info.identity.pixel_range if detector else "auto")
    except InputError as error:
        return FrameResult(recorded, error=str(error))
    if detector is None:
        return FrameResult(recorded, frame.size)
    to_track = (frame, detector.detect_for_tracking(frame)) if detector.info.identity.tracking else None
    if not timed:
        return FrameResult(recorded, frame.size, detector.detect(frame), to_track=to_track)
    detector.warm_up(frame)
    start = time.perf_counter()
    found = detector.detect(frame)
    return FrameResult(recorded, frame.size, found, latency_ms=1000 * (time.perf_counter() - start), to_track=to_track)


class Executor(Protocol):
    """Runs work on recordings. A bad recording's error is an outcome, and any other failure raises DetectorError."""

    #: Whether the work runs in this process, where it may draw a progress bar.
    is_local: bool

    def load(self, config: DetectorConfig) -> DetectorInfo:
        """Load the model that `detect` then runs."""

    def detect(self, recordings: Sequence[Recording], topic: str | None) -> Outcomes[Run]:
        """Run the model on each recording."""

    def map(self, task: Callable[[Recording], Value], recordings: Sequence[Recording]) -> Outcomes[Value]:
        """Run a task that needs no model on each recording."""

    def close(self) -> None:
        """Give up what is still running."""


def result_or_error(task: Callable[[Recording], Value], recording: Recording) -> Value | InputError:
    """Return the task's result, or the error that says what is wrong with the recording."""
    try:
        return task(recording)
    except InputError as error:
        # A new one, since the traceback would keep the recording's frames in memory.
        return InputError(str(error))
    except OSError as error:
        return InputError(f"cannot read {error.filename or recording.path}: {error.strerror}")


class LocalExecutor:
    """An `Executor` that takes one recording after another, in this process."""

    is_local = True

    def __init__(self) -> None:
        self._detector: FixedBackendDetector | None = None

    def load(self, config: DetectorConfig) -> DetectorInfo:
        """Load the model that `detect` then runs."""
        self._detector = FixedBackendDetector(config)
        return self._detector.info

    def detect(self, recordings: Sequence[Recording], topic: str | None) -> Outcomes[Run]:
        """Run the model on each recording."""
        return self.map(partial(run_recording, detector=self._detector, topic=topic), recordings)

    def map(self, task: Callable[[Recording], Value], recordings: Sequence[Recording]) -> Outcomes[Value]:
        """Run a task that needs no model on each recording."""
        return ((recording, result_or_error(task, recording)) for recording in recordings)

    def close(self) -> None:
        """Release the model."""
        if self._detector:
            self._detector.close()
