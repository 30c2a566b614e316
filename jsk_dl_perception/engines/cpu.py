"""The CPU engine: ONNX Runtime."""

from typing import Any

from numpy.typing import NDArray

from ..images.encodings import Frame
from ..images.geometry import paint
from ..models.model import PIXELS, Model
from ..models.sessions import open_session
from .base import Backend, Options, Query, Rows
from .selection import select


class CpuRunner:
    """A model in an ONNX Runtime session."""

    def __init__(self, model: Model, threads: int) -> None:
        self.backend = Backend("cpu", "fp32", "cpu", f"ONNX Runtime with {threads} thread{'s' * (threads > 1)}")
        self._canvas, self._suppression = model.canvas, model.suppression
        self._session = open_session(model.graph, threads)

    def run(self, frame: Frame, query: Query) -> Rows:
        """The frame's detections on the model's canvas, best first."""
        boxes, scores = self._session.run({PIXELS: paint(frame, self._canvas)[None]})
        return select(boxes, scores, query, self._suppression)


class CpuEngine:
    """Runs every model, anywhere."""

    def prepare(self, model: Model, options: Options) -> CpuRunner:
        """Make a model ready."""
        return CpuRunner(model, options.cpu_threads)

    def tidy(self) -> None:
        """A session frees its memory as it goes."""

    def pin(self, memory: NDArray[Any]) -> None:
        """The CPU reads any memory as it is."""

    def unpin(self, memory: NDArray[Any]) -> None:
        """Nothing was pinned."""
