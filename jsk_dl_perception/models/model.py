"""The one model form that every importer yields and every engine runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.descriptor import InputSpec, Provenance

PIXELS = "jsk_dl/pixels"
BOXES = "jsk_dl/boxes"
SCORES = "jsk_dl/scores"
# A second input of `Model.padded`: float32 [2], the width and the height that the frame takes of the canvas.
EXTENT = "jsk_dl/extent"
# ITU-R BT.601 in OpenCV's fixed point, which float32 holds exactly.
_LUMA = np.array([9798, 19235, 3735]) / 32768


@dataclass(frozen=True)
class NmsRules:
    """How a model's own tool departs from plain NMS. 0 turns either off."""

    # DIoU-NMS takes the centres' squared distance, over that of the far corners and to this power, off the IoU.
    distance_power: float = 0.0
    # Only this many of each class's best candidates take part.
    class_limit: int = 0


@dataclass(frozen=True)
class Model:
    """A graph from PIXELS to BOXES and SCORES, and what goes with it.

    PIXELS is the painted canvas, [1, height, width, 3]. BOXES is [N, 4]: x1, y1, x2, y2 on the canvas.
    SCORES is [N, class_count], foreground only. Thresholds and NMS are the engine's work.
    """

    graph: onnx.ModelProto
    canvas: Canvas
    class_count: int
    nms_thresh: float
    names: list[str] | None = None
    # The most boxes that the model's own post-processing lets through.
    box_limit: int | None = None
    nms_rules: NmsRules = NmsRules()
    provenance: Provenance | None = None
    # For `short_side`: builds a graph of one size that gives the same result for a frame in its top left corner.
    padded: Callable[[], onnx.ModelProto] | None = None
    # The head's other per-box outputs, with the shape of one box's values. They follow SCORES in the graph's outputs.
    extras: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class ExtraOutput:
    """A per-box output that a head declares beside boxes and scores: a tensor [N, *shape] with the boxes' rows."""

    tensor: str
    shape: tuple[int, ...] = ()


def extra_output(name: str) -> str:
    """Return the name, in the graph, of one of `Model.extras`."""
    return f"jsk_dl/extras/{name}"


def make_canvas(form: InputSpec, float_resize: bool = False) -> Canvas:
    """The canvas of an input whose size is settled."""
    assert form.size
    order = "bgr" if form.channels == "bgr" else "rgb"
    return Canvas(form.size, order, form.resize or "stretch", 114 if form.pad is None else form.pad, float_resize)


def normalise(builder: Builder, form: InputSpec) -> str:
    """Add the nodes from PIXELS to `(pixel - mean) / std`, float32 and NCHW."""
    tensor = builder.op("Transpose", builder.to_float(PIXELS), perm=[0, 3, 1, 2])
    if form.channels == "grey":
        tensor = builder.op("Floor", builder.op("Conv", tensor, _LUMA.reshape(1, 3, 1, 1), [0.5]))
    if form.mean and any(form.mean):
        tensor = builder.op("Sub", tensor, _per_channel(form.mean[: form.depth]))
    if form.std and set(form.std) != {1}:
        tensor = builder.op("Div", tensor, _per_channel(form.std[: form.depth]))
    return tensor


def _per_channel(values: Sequence[float]) -> NDArray[np.float32]:
    # ONNX Runtime does this before the transposition, where three values take many times as long as one.
    return np.reshape(values if len(set(values)) > 1 else values[:1], (1, -1, 1, 1)).astype(np.float32)


def corners(builder: Builder, centres: str, sizes: str) -> str:
    """Corner boxes [N, 4] from centres and sizes [N, 2]."""
    half = builder.op("Mul", sizes, 0.5)
    return builder.op("Concat", builder.op("Sub", centres, half), builder.op("Add", centres, half), axis=1)


def finish_graph(
    builder: Builder, canvas: Canvas, boxes: str, scores: str, extras: Mapping[str, ExtraOutput] | None = None
) -> onnx.ModelProto:
    """Give the graph its input and its outputs: BOXES, SCORES and the extras."""
    builder.op("Identity", boxes, output=BOXES)
    builder.op("Identity", scores, output=SCORES)
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in (BOXES, SCORES)]
    for name, extra in (extras or {}).items():
        builder.op("Reshape", builder.to_float(extra.tensor), [-1, *extra.shape], output=extra_output(name))
        outputs.append(helper.make_tensor_value_info(extra_output(name), TensorProto.FLOAT, [None, *extra.shape]))
    sides: tuple[int | str, ...] = ("height", "width") if canvas.resize == "short_side" else canvas.size[::-1]
    return builder.finish(
        [
            helper.make_tensor_value_info(
                PIXELS, TensorProto.FLOAT if canvas.float_resize else TensorProto.UINT8, [1, *sides, 3]
            )
        ],
        outputs,
    )


FILE = "file"  # TEMPORARY
DESCRIPTOR = "descriptor"  # TEMPORARY
ASSUMPTION = "assumption"  # TEMPORARY
