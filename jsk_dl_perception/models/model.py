"""The one model form that every importer yields and every engine runs."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from ..images.geometry import Canvas
from .builder import Builder
from .descriptor import Input

PIXELS, BOXES, SCORES = "jsk_dl/pixels", "jsk_dl/boxes", "jsk_dl/scores"


@dataclass(frozen=True)
class Model:
    """A graph from PIXELS to BOXES and SCORES, and what goes with it.

    PIXELS is the painted canvas, uint8 [1, height, width, 3]. BOXES is [N, 4]: x1, y1, x2, y2 on the canvas.
    SCORES is [N, class_count], foreground only. Thresholds and NMS are the engine's work.
    """

    graph: onnx.ModelProto
    canvas: Canvas
    class_count: int
    nms_thresh: float
    names: list[str] | None = None
    # The most boxes that the model's own post-processing lets through.
    box_limit: int | None = None


def canvas_of(form: Input) -> Canvas:
    """The canvas of an input whose size is settled."""
    assert form.size
    return Canvas(form.size, form.channels or "rgb", form.resize or "stretch", 114 if form.pad is None else form.pad)


def normalise(builder: Builder, form: Input) -> str:
    """Add the nodes from PIXELS to `(pixel - mean) / std`, float32 and NCHW."""
    tensor = builder.op("Transpose", builder.to_float(PIXELS), perm=[0, 3, 1, 2])
    if form.mean and any(form.mean):
        tensor = builder.op("Sub", tensor, np.reshape(form.mean, (1, 3, 1, 1)).astype("f4"))
    if form.std and set(form.std) != {1}:
        tensor = builder.op("Div", tensor, np.reshape(form.std, (1, 3, 1, 1)).astype("f4"))
    return tensor


def corners(builder: Builder, centres: str, sizes: str) -> str:
    """Corner boxes [N, 4] from centres and sizes [N, 2]."""
    half = builder.op("Mul", sizes, 0.5)
    return builder.op("Concat", builder.op("Sub", centres, half), builder.op("Add", centres, half), axis=1)


def close_graph(builder: Builder, canvas: Canvas, boxes: str, scores: str) -> onnx.ModelProto:
    """Give the graph its input and its two outputs."""
    builder.op("Identity", boxes, output=BOXES)
    builder.op("Identity", scores, output=SCORES)
    sides: tuple[int | str, ...] = ("height", "width") if canvas.resize == "short_side" else canvas.size[::-1]
    return builder.finish(
        [helper.make_tensor_value_info(PIXELS, TensorProto.UINT8, [1, *sides, 3])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in (BOXES, SCORES)],
    )
