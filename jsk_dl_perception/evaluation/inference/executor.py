"""Who does the work on each recording: this process, or a cluster."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from jsk_dl_perception.datasets.playback import open_playback
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.detector import Description, Setup, SteadyDetector
from jsk_dl_perception.evaluation.inference.run import Run, read_through

Result = TypeVar("Result")
#: Each recording, as it is finished, with its result or with what is wrong with it.
Outcomes = Iterator[tuple[Recording, Result | InputError]]


class Executor(Protocol):
    """A bad recording is an outcome. Any other failure raises DetectorError."""

    def load(self, setup: Setup) -> Description:
        """Load the model that `detect` then runs."""

    def detect(self, recordings: Sequence[Recording], topic: str | None) -> Outcomes[Run]:
        """Run the model on each recording."""

    def each(self, work: Callable[[Recording], Result], recordings: Sequence[Recording]) -> Outcomes[Result]:
        """Do work that needs no model."""

    def close(self) -> None:
        """Give up what is still running."""


def attempt(work: Callable[[Recording], Result], recording: Recording) -> Result | InputError:
    """The work's result, or what is wrong with the recording."""
    try:
        return work(recording)
    except InputError as error:
        # A new one, since the traceback would keep the recording's frames in memory.
        return InputError(str(error))
    except OSError as error:
        return InputError(f"cannot read {error.filename or recording.path}: {error.strerror}")


def detect_in(recording: Recording, detector: SteadyDetector | None, topic: str | None, quietly: bool = False) -> Run:
    """Open a recording and read it through."""
    with open_playback(recording, topic) as playback:
        return read_through(playback, detector, quietly)


class LocalExecutor:
    """One recording after another."""

    def __init__(self) -> None:
        self._detector: SteadyDetector | None = None

    def load(self, setup: Setup) -> Description:
        """Load the model."""
        self._detector = SteadyDetector(setup)
        return self._detector.description

    def detect(self, recordings: Sequence[Recording], topic: str | None) -> Outcomes[Run]:
        """Run the model on each recording."""
        return self.each(lambda recording: detect_in(recording, self._detector, topic), recordings)

    def each(self, work: Callable[[Recording], Result], recordings: Sequence[Recording]) -> Outcomes[Result]:
        """Do the work."""
        return ((recording, attempt(work, recording)) for recording in recordings)

    def close(self) -> None:
        """Release the model."""
        if self._detector:
            self._detector.close()
