"""The interface of an engine, and the types that pass through it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.backends import Backend
from jsk_dl_perception.engines.results import Result
from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.ignore_mask import IgnoreMask
from jsk_dl_perception.models.prompts import Prompt
from jsk_dl_perception.settings import Rectangle

if TYPE_CHECKING:
    from jsk_dl_perception.models.model import Model

MAX_BATCH_SIZE = 8


class NotFiniteError(DetectorError):
    """The network answered NaN, which must not pass for an empty scene."""

    def __init__(self, precision: str) -> None:
        advice = "its values may be too large for fp16" if precision == "fp16" else "check its weights"
        super().__init__(f"the model's output is not finite; {advice}")


@dataclass(frozen=True)
class DetectionParams:
    """The settings that may differ from one frame to the next."""

    score_thresh: float
    nms_thresh: float
    max_detections: int
    multi_label: bool = False
    #: The ids of the classes to keep. None keeps all.
    classes: Sequence[int] | None = None
    priority: int = 0
    agnostic_nms: bool = False
    #: For an open-vocabulary model: a row for each prompt, which the worker adds. Only the sample job has none.
    prompt_embeddings: NDArray[np.float32] | None = field(default=None, compare=False)
    #: The worker reads these three, and the engines do not. With `prompts_only` it encodes them, and runs no frame.
    tile_size: int = 0
    prompts: tuple[Prompt, ...] = ()
    prompts_only: bool = False
    #: These three stay in the client.
    label_names: tuple[str, ...] = ()
    roi: Rectangle | None = None
    ignore_mask: IgnoreMask | None = None

    def class_mask(self, class_count: int) -> NDArray[np.bool_]:
        """Return, for each class, whether it is kept."""
        if self.classes is None:
            return np.ones(class_count, bool)
        return np.isin(np.arange(class_count), self.classes)


Job = tuple[Frame, DetectionParams]
#: What a runner that has to wait for its device may iterate over meanwhile. Each item is a frame of a later batch,
#: whose pixels will not change, or None if there is none yet.
Upcoming = Iterable[Frame | None]


def sample_job() -> Job:
    """Return a frame and parameters for trying a model out."""
    # Patches of colour reach more of a network than a flat frame does.
    patches = np.random.default_rng(0).integers(0, 256, (15, 20, 3), np.uint8)
    frame = Frame(patches.repeat(16, axis=0).repeat(16, axis=1), "bgr8")
    return frame, DetectionParams(score_thresh=0, nms_thresh=1, max_detections=16)


@dataclass(frozen=True)
class BackendInfo:
    """How a prepared model runs, in the words that users see."""

    device: str
    precision: str
    #: The name of the back end.
    name: str
    #: A sentence for the log, such as which library runs the convolutions.
    summary: str
    #: What a GPU engine has left to the CPU, in words, and how many convolutions that holds.
    cpu_part: str = ""
    cpu_convolutions: int = 0
    #: Set where the model's size follows the frame's, but the runner is right for this one canvas only.
    only_size: Sequence[int] | None = None


class Runner(Protocol):
    """A model that is ready for frames."""

    backend: BackendInfo
    #: The most frames in a batch.
    capacity: int

    def run(self, frame: Frame, params: DetectionParams) -> Result:
        """Return the frame's detections on the model's canvas, best first."""

    def run_batch(self, jobs: Sequence[Job], upcoming: Upcoming = ()) -> list[Result]:
        """Return exactly what `run` gives for each frame."""


class Engine(Protocol):
    """Runs models on one device. Its constructor takes the device's index.

    The worker's serving thread runs frames and pins memory. Its loading thread does everything else.
    """

    def resolve(self, backend: Backend) -> Backend:
        """Return the back end that one with the precision `auto` stands for on this device. Others stay as they are."""

    def load_libraries(self, backend: Backend) -> None:
        """Load what a back end needs beyond the engine itself, such as cuDNN, unless that has been done."""

    def prepare(self, model: "Model", backend: Backend, cpu_threads: int = 1) -> Runner:
        """Make a model ready for frames."""

    def check_health(self) -> None:
        """Raise if the device has met an error from which only a new process recovers. Any thread may call it."""

    def release_memory(self) -> None:
        """Give the system back the memory of the runners that have been dropped."""

    def pin(self, memory: NDArray[Any]) -> None:
        """Prepare for frames that will arrive in this memory."""

    def unpin(self, memory: NDArray[Any]) -> None:
        """Let go of memory that is about to be unmapped."""


class GpuRunner(Runner, Protocol):
    """A runner whose `capacity` can grow while it serves frames."""

    def add_batch_size(self) -> bool:
        """Prepare and check a batch of one more frame. Return False, and do nothing, if there is to be none."""


class GpuEngine(Engine, Protocol):
    """An engine above the last resort. Its workers are lost more often, so it helps the next one to start quickly."""

    @staticmethod
    def preload(backend: Backend) -> None:
        """Load a back end's libraries as far as that can be done without touching the GPU."""

    def compile(self, model: "Model", backend: Backend) -> "Model":
        """Do the part of `prepare` that runs nothing on the GPU. The result can be pickled, and given to `prepare`."""

    def prepare(self, model: "Model", backend: Backend, cpu_threads: int = 1, defer_batches: bool = False) -> GpuRunner:
        """Make a model ready for frames. With `defer_batches` it takes one at a time, until `add_batch_size`."""
