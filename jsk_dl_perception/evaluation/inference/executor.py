"""Making a `Run` of a recording, and the `Executor` interface: for this machine here, and for Dask in cluster.py."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Protocol, TypeVar

from jsk_dl_perception.datasets.playback import Playback, open_playback
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.forking import useful_process_count
from jsk_dl_perception.evaluation.inference.detector import DetectorConfig, DetectorInfo, FixedBackendDetector
from jsk_dl_perception.evaluation.inference.loop import process_frames
from jsk_dl_perception.evaluation.inference.run import Run, RunBuilder
from jsk_dl_perception.evaluation.inference.shapes import NO_SHAPES
from jsk_dl_perception.evaluation.inference.tracking import RecordingTracker
from jsk_dl_perception.progress import with_progress

# Threads finish fewer frames before processes have made up for their start.
_MIN_FRAMES_FOR_PROCESSES = 500

Value = TypeVar("Value")
#: Each recording, as it is finished, with its result or with the error that says what is wrong with it.
Outcomes = Iterator[tuple[Recording, Value | InputError]]


def run_recording(
    recording: Recording,
    detector: FixedBackendDetector | None,
    topic: str | None,
    show_progress: bool = True,
    max_processes: int = 0,
) -> Run:
    """Open a recording, and return what `run_playback` makes of it."""
    with open_playback(recording, topic) as playback:
        return run_playback(playback, detector, show_progress, max_processes)


def run_playback(
    playback: Playback, detector: FixedBackendDetector | None, show_progress: bool = True, max_processes: int = 0
) -> Run:
    """Decode every frame, and detect in it if there is a detector. Raises InputError if no frame can be read.

    Up to `max_processes` are forked where that is faster. The run is the same, apart from its latencies.
    """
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
    process_count = max_processes if detector and _suits_processes(playback, detector) else 0
    with closing(process_frames(frames, detector, process_count)) as results:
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


def _suits_processes(playback: Playback, detector: FixedBackendDetector) -> bool:
    # Pixels would take longer to send to a process, or back for the tracker, than it saves.
    if not playback.has_compressed_images or detector.info.identity.tracking:
        return False
    # Photos come in many shapes, and each further connection would keep its last few on the GPU.
    if playback.recording.kind == "images" and detector.loads_for_each_size:
        return False
    return (playback.length or 0) >= _MIN_FRAMES_FOR_PROCESSES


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
        run = partial(run_recording, detector=self._detector, topic=topic, max_processes=useful_process_count())
        return self.map(run, recordings)

    def map(self, task: Callable[[Recording], Value], recordings: Sequence[Recording]) -> Outcomes[Value]:
        """Run a task that needs no model on each recording."""
        return ((recording, result_or_error(task, recording)) for recording in recordings)

    def close(self) -> None:
        """Release the model."""
        if self._detector:
            self._detector.close()
