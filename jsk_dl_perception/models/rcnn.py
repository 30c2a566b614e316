"""What all R-CNNs share: anchors, box decoding, the scores of the box head, and the ends of the mask head.

The operators that choose proposals and pool features in them are in graph/regions.py. Boxes are x1, y1, x2, y2.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto, helper

from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.model import BOX_MASKS, KEPT_BOXES, KEPT_CLASS_IDS, MaskHead

#: Detectron's limit, which torchvision and ChainerCV's FPN have too.
DETECTRON_MAX_GROWTH = math.log(1000 / 16)


@dataclass(frozen=True)
class BoxCoder:
    """How a network's four deltas move a box: by a share of its size, and by the logarithm of its growth."""

    #: What the deltas of x, y, width and height are divided by.
    weights: tuple[float, ...] = (1, 1, 1, 1)
    #: The largest logarithm.
    max_growth: float = DETECTRON_MAX_GROWTH

    def decode(self, builder: Builder, references: str, deltas: str) -> str:
        """Add the nodes that move anchors or proposals [..., 4] by deltas [..., 4]."""
        op = builder.op
        near, far = _halves(builder, references)
        sizes = op("Sub", far, near)
        shifts, growths = _halves(builder, op("Div", deltas, np.array(self.weights, np.float32)))
        centres = op("Add", op("Mul", shifts, sizes), op("Add", near, op("Mul", sizes, 0.5)))
        half_sizes = op("Mul", op("Exp", op("Min", growths, self.max_growth)), op("Mul", sizes, 0.5))
        return op("Concat", op("Sub", centres, half_sizes), op("Add", centres, half_sizes), axis=-1)

    def class_boxes(self, builder: Builder, proposals: str, deltas: str, class_count: int) -> str:
        """Add each class's box [R * class_count, 4], from the box head's deltas, which start with the background's."""
        deltas = builder.slice(builder.op("Reshape", deltas, [-1, 1 + class_count, 4]), 1, 1 + class_count)
        boxes = self.decode(builder, builder.op("Reshape", proposals, [-1, 1, 4]), deltas)
        return builder.op("Reshape", boxes, [-1, 4])


def _halves(builder: Builder, rows: str) -> tuple[str, str]:
    return builder.slice(rows, 0, 2, axis=-1), builder.slice(rows, 2, 4, axis=-1)


def grid_anchors(builder: Builder, feature_map: str, stride: int, offset: float, sizes: ArrayLike) -> str:
    """Add an anchor of each of `sizes` (width, height) for each cell, in the order of `rows_per_anchor`.

    The first cell's centre is at `offset`. The nodes follow the map's size, and fold to a constant at a fixed one.
    """
    op = builder.op

    def cell_numbers(axis: int) -> str:
        return builder.to_float(op("Range", 0, op("Gather", op("Shape", feature_map), axis), 1))

    x = op("Mul", op("Reshape", cell_numbers(3), [1, -1, 1, 1]), np.array([stride, 0, stride, 0], np.float32))
    y = op("Mul", op("Reshape", cell_numbers(2), [-1, 1, 1, 1]), np.array([0, stride, 0, stride], np.float32))
    half_sizes = np.asarray(sizes) / 2
    first_cell = offset + np.hstack([-half_sizes, half_sizes])
    return op("Reshape", op("Add", op("Add", x, y), first_cell), [-1, 4])


def image_extent(builder: Builder, image: str) -> str:
    """Add the width, height, width and height of an image [1, channels, height, width], as floats."""
    return builder.to_float(builder.op("Gather", builder.op("Shape", image), [3, 2, 3, 2]))


def clip_boxes(builder: Builder, boxes: str, extent: str) -> str:
    """Add the nodes that keep boxes between 0 and `extent`, which is as `image_extent` gives it."""
    return builder.op("Min", builder.op("Max", boxes, 0.0), extent)


def class_scores(builder: Builder, logits: str, factors: str, class_count: int) -> str:
    """Add the scores [R, class_count] of logits that start with the background's. `factors` are `select_proposals`'."""
    scores = builder.slice(builder.op("Softmax", logits, axis=1), 1, 1 + class_count)
    return builder.op("Mul", scores, builder.op("Reshape", factors, [-1, 1]))


def zero_where_less(builder: Builder, scores: str, values: str, limit: float) -> str:
    """Add the nodes that set a score to 0 where a value is under the limit. NaN stays, for the engines to report."""
    return builder.op("Mul", scores, builder.op("Where", builder.op("Less", values, limit), 0.0, 1.0))


def short_sides(builder: Builder, boxes: str, class_count: int) -> str:
    """Add the shorter side of each of `BoxCoder.class_boxes`, in the shape of the scores."""
    near, far = _halves(builder, boxes)
    sides = builder.op("Sub", far, near)
    shorter = builder.op("Min", builder.slice(sides, 0, 1), builder.slice(sides, 1, 2))
    return builder.op("Reshape", shorter, [-1, class_count])


def name_features(builder: Builder, tensors: Sequence[str]) -> list[str]:
    """Give the tensors that a mask head reads names that none of its own can have, and return those."""
    return [builder.op("Identity", tensor, output=f"jsk_dl/features/{index}") for index, tensor in enumerate(tensors)]


def finish_mask_head(
    builder: Builder, logits: str, features: Sequence[str], *, has_background: bool, covers_far_corner: bool = True
) -> MaskHead:
    """Return the mask head whose layers end in logits [K, classes, side, side]. It keeps each box's own class."""
    op = builder.op
    channels = op("Cast", op("Add", KEPT_CLASS_IDS, float(has_background)), to=TensorProto.INT64)
    sides = builder.slice(op("Shape", logits), 2, 4, axis=0)
    indices = op("Expand", op("Reshape", channels, [-1, 1, 1, 1]), op("Concat", [1, 1], sides, axis=0))
    masks = op("Sigmoid", op("GatherElements", logits, indices, axis=1))
    op("Reshape", masks, op("Concat", [-1], sides, axis=0), output=BOX_MASKS)
    shapes: dict[str, list[str | int] | None] = {KEPT_BOXES: ["kept", 4], KEPT_CLASS_IDS: ["kept"]}
    shapes |= dict.fromkeys(features)
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    graph = builder.finish(inputs, [helper.make_tensor_value_info(BOX_MASKS, TensorProto.FLOAT, ["kept", None, None])])
    return MaskHead(graph, tuple(features), covers_far_corner)
