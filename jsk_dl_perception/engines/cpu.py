"""The CPU engine: ONNX Runtime."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from jsk_dl_perception.engines.backends import CPU, Backend
from jsk_dl_perception.engines.base import BackendInfo, DetectionParams, Job, Upcoming
from jsk_dl_perception.engines.postprocessing import Postprocessor
from jsk_dl_perception.engines.results import Result
from jsk_dl_perception.graph.ir import Builder, attributes
from jsk_dl_perception.graph.onnx_runtime import import_onnxruntime
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import FRAME_SIZE, preprocess
from jsk_dl_perception.models.model import PIXELS, PROMPT_EMBEDDINGS, Model

# Before this opset, Softmax flattens its input and so means something else.
_SOFTMAX_ON_ONE_AXIS = 13


def _with_faster_softmax(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with each softmax over channels that feeds a convolution written out as plain operators.

    ONNX Runtime takes such a softmax one cell at a time, which is a tenth of YOLOv8n's time.
    """
    builder = Builder(model)
    nodes = model.graph.node
    convolved = {node.input[0] for node in nodes if node.op_type == "Conv" and node.input}
    softmaxes = {node.output[0] for node in nodes if node.op_type == "Softmax" and attributes(node).get("axis") == 1}
    slow = softmaxes & convolved
    if not slow or builder.opset < _SOFTMAX_ON_ONE_AXIS:
        return model
    for node in nodes:
        if slow.isdisjoint(node.output):
            builder.nodes.append(node)
        else:
            logits = node.input[0]
            powers = builder.op("Exp", builder.op("Sub", logits, builder.reduce("Max", logits, 1)))
            builder.op("Div", powers, builder.reduce("Sum", powers, 1), output=node.output[0])
    return builder.finish(model.graph.input, model.graph.output)


class CpuRunner:
    """A model in an ONNX Runtime session."""

    # One frame keeps every thread busy, so a batch would gain nothing.
    capacity = 1

    def __init__(self, model: Model, threads: int) -> None:
        summary = f"ONNX Runtime with {threads} {'threads' if threads > 1 else 'thread'}"
        self.backend = BackendInfo(device="cpu", precision=CPU.precision, name=CPU.name, summary=summary)
        self._canvas = model.canvas
        self._takes_frame_size = any(value.name == FRAME_SIZE for value in model.graph.graph.input)
        self._sample_embeddings = model.text_encoder.sample_embeddings() if model.text_encoder else None
        self._postprocessor = Postprocessor(model, threads)
        self._session = open_session(_with_faster_softmax(model.graph), threads)

    def run(self, frame: Frame, params: DetectionParams) -> Result:
        """Return the frame's detections on the model's canvas, best first."""
        inputs = {PIXELS: preprocess(frame, self._canvas)[None]}
        if self._takes_frame_size:
            inputs[FRAME_SIZE] = np.array(frame.size, np.float32)
        if self._sample_embeddings is not None:
            given = params.prompt_embeddings
            inputs[PROMPT_EMBEDDINGS] = self._sample_embeddings if given is None else given
        return self._postprocessor.run(self._session.run(inputs), frame.size, params)

    def run_batch(self, jobs: Sequence[Job], upcoming: Upcoming = ()) -> list[Result]:
        """Return what `run` gives for each frame."""
        return [self.run(*job) for job in jobs]


class CpuEngine:
    """The engine that runs every model, on every machine."""

    def __init__(self, index: int = 0) -> None:
        """Raise OnnxRuntimeError if ONNX Runtime does not start: NumPy in its place is too slow for whole frames."""
        import_onnxruntime()

    def resolve(self, backend: Backend) -> Backend:
        """Return the back end, whose precision is always FP32."""
        return backend

    def load_libraries(self, backend: Backend) -> None:
        """Do nothing: ONNX Runtime is all that it needs."""

    def prepare(self, model: Model, backend: Backend = CPU, cpu_threads: int = 1) -> CpuRunner:
        """Open a session for a model."""
        return CpuRunner(model, cpu_threads)

    def check_health(self) -> None:
        """Do nothing: no error outlasts the call that met it."""

    def release_memory(self) -> None:
        """Do nothing: a session frees its memory when it is dropped."""

    def pin(self, memory: NDArray[Any]) -> None:
        """Do nothing: the CPU reads any memory as it is."""

    def unpin(self, memory: NDArray[Any]) -> None:
        """Do nothing: nothing was pinned."""
