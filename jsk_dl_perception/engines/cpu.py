"""The CPU engine: ONNX Runtime."""

from collections.abc import Sequence
from typing import Any

import onnx
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import BackendInfo, DetectionParams, EngineOptions, Job, Result
from jsk_dl_perception.engines.nms import postprocess
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.graph.traversal import attributes
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import preprocess
from jsk_dl_perception.models.model import PIXELS, Model


def _with_faster_softmax(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime takes a softmax over channels one cell at a time, which is a tenth of YOLOv8n's time."""
    builder = Builder(model)
    nodes = model.graph.node
    convolved = {name for node in nodes if node.op_type == "Conv" for name in node.input[:1]}
    slow = {n.output[0] for n in nodes if n.op_type == "Softmax" and attributes(n).get("axis") == 1} & convolved
    if not slow or builder.opset < 13:
        return model
    for node in nodes:
        if slow.isdisjoint(node.output):
            builder.nodes.append(node)
        else:
            powers = builder.op("Exp", builder.op("Sub", node.input[0], builder.reduce("Max", node.input[0], 1)))
            builder.op("Div", powers, builder.reduce("Sum", powers, 1), output=node.output[0])
    return builder.finish(model.graph.input, model.graph.output)


class CpuRunner:
    """A model in an ONNX Runtime session."""

    # One frame keeps every thread busy, so a batch would gain nothing.
    capacity = 1

    def __init__(self, model: Model, threads: int) -> None:
        self.backend = BackendInfo("cpu", "fp32", "cpu", f"ONNX Runtime with {threads} thread{'s' * (threads > 1)}")
        self._canvas = model.canvas
        self._suppression = model.nms_rules
        self._extras = list(model.extras)
        self._session = open_session(_with_faster_softmax(model.graph), threads)

    def run(self, frame: Frame, query: DetectionParams) -> Result:
        """The frame's detections on the model's canvas, best first."""
        boxes, scores, *extras = self._session.run({PIXELS: preprocess(frame, self._canvas)[None]})
        return postprocess(boxes, scores, query, self._suppression, extras=dict(zip(self._extras, extras, strict=True)))

    def run_batch(self, jobs: Sequence[Job]) -> list[Result]:
        """What `run` gives for each frame."""
        return [self.run(*job) for job in jobs]


class CpuEngine:
    """Runs every model, anywhere."""

    def prepare(self, model: Model, options: EngineOptions) -> CpuRunner:
        """Make a model ready."""
        return CpuRunner(model, options.cpu_threads)

    def tidy(self) -> None:
        """A session frees its memory as it goes."""

    def pin(self, memory: NDArray[Any]) -> None:
        """The CPU reads any memory as it is."""

    def unpin(self, memory: NDArray[Any]) -> None:
        """Nothing was pinned."""
