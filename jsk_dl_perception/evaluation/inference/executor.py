"""The interface for running work on each recording, and its implementation in this process. cluster.py has Dask's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol, TypeVar

from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.detector import DetectorConfig, DetectorInfo, FixedBackendDetector
from jsk_dl_perception.evaluation.inference.loop import run_recording
from jsk_dl_perception.evaluation.inference.run import Run

Value = TypeVar("Value")
#: Each recording, as it is finished, with its result or with the error that says what is wrong with it.
Outcomes = Iterator[tuple[Recording, Value | InputError]]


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
