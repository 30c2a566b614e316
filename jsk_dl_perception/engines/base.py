"""What the worker asks of an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..errors import DetectorError
from ..images.encodings import Frame

if TYPE_CHECKING:
    from ..models.model import Model

# One row a detection: x1, y1, x2, y2, score, class id.
Rows = NDArray[np.float32]
COLUMNS = 6


class NotFiniteError(DetectorError):
    """The network answered NaN, which must not pass for an empty scene."""

    def __init__(self, precision: str) -> None:
        advice = "its values may be too large for fp16, so try fp32" if precision == "fp16" else "check its weights"
        super().__init__(f"the model's output is not finite; {advice}")


@dataclass(frozen=True)
class Options:
    """The settings that change how a model is prepared."""

    precision: str = "auto"
    use_cudnn: bool = True
    cpu_threads: int = 1


@dataclass(frozen=True)
class Query:
    """The settings that may differ from one frame to the next."""

    score_thresh: float
    nms_thresh: float
    max_detections: int
    multi_label: bool = False
    classes: Sequence[int] | None = None

    def wanted(self, class_count: int) -> NDArray[np.bool_]:
        """For each class, whether it is kept."""
        return np.ones(class_count, bool) if self.classes is None else np.isin(np.arange(class_count), self.classes)


@dataclass(frozen=True)
class Backend:
    """How a model runs, in the words that users see."""

    device: str
    precision: str
    # A sentence for the log, such as which library runs the convolutions.
    summary: str
    # What a GPU engine has left to the CPU, in words, and how many convolutions that holds.
    cpu_part: str = ""
    cpu_convolutions: int = 0


class Runner(Protocol):
    """A model that is ready for frames."""

    backend: Backend

    def run(self, frame: Frame, query: Query) -> Rows:
        """The frame's detections on the model's canvas, best first."""


class Engine(Protocol):
    """One device. `prepare` is called by the loading thread, and all else by the serving thread."""

    def prepare(self, model: "Model", options: Options) -> Runner:
        """Make a model ready. Raises GpuUnavailableError for one that only another device can run."""

    def pin(self, memory: NDArray[Any]) -> None:
        """Learn that frames will arrive in this memory."""

    def unpin(self, memory: NDArray[Any]) -> None:
        """Let go of memory that is about to be unmapped."""
