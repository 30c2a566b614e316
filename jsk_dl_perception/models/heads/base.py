"""What a head is, and the nodes that several heads need."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.heads.export import Export
from jsk_dl_perception.models.model import PIXELS, ExtraOutput, corners

UNCOUNTED = "its classes cannot be counted from its outputs; set `class_count` in a descriptor"


@dataclass(frozen=True)
class Decoded:
    """The tensors that a head's nodes end in, and the settings that come with it."""

    boxes: str
    scores: str
    class_count: int
    nms_thresh: float
    box_limit: int | None = None
    # Whether the file settles `nms_thresh`, by its own value or by needing no NMS.
    nms_in_file: bool = False
    # Other per-box outputs, by name. The engines gather the kept rows, which arrive in `Detections.extras`.
    extras: Mapping[str, ExtraOutput] = field(default_factory=dict)


@dataclass(frozen=True)
class Head:
    """`fits` says whether the outputs can be this head's; `certain`, whether nothing speaks against it.

    `input` gives the form that its makers train with. A `flexible` head is right at every input size.
    `float_resize` is that of its canvas.
    """

    input: Callable[[Export], InputSpec]
    fits: Callable[[Export], bool]
    decode: Callable[[Builder, Export], Decoded]
    certain: Callable[[Export], bool] = lambda _: True
    flexible: bool = False
    float_resize: bool = False


def rows_of(builder: Builder, tensor: str, columns: int) -> str:
    """The tensor as float32 [N, columns]."""
    return builder.op("Reshape", builder.to_float(tensor), [-1, columns])


def corners_of(builder: Builder, rows: str) -> str:
    """Corner boxes from rows that start with a centre and a size."""
    return corners(builder, builder.slice(rows, 0, 2), builder.slice(rows, 2, 4))


def in_pixels(builder: Builder, boxes: str, y_first: bool = False) -> str:
    """Corner boxes on the canvas, from corners that run from 0 to 1."""
    if y_first:
        boxes = builder.op("Concat", *(builder.slice(boxes, column, column + 1) for column in (1, 0, 3, 2)), axis=1)
    return builder.op("Mul", boxes, builder.to_float(builder.op("Gather", builder.op("Shape", PIXELS), [2, 1, 2, 1])))


def by_class(builder: Builder, ids: str, scores: str, classes: range, boxes: str | None = None) -> str:
    """Scores [N, classes] from ids and scores [N, 1]. With `boxes`, the rows of one box are merged into its best."""
    op = builder.op

    def where_zero(difference: str) -> str:
        return builder.to_float(op("Less", op("Abs", difference), 1e-9))

    table = op("Mul", where_zero(op("Sub", ids, np.array(classes, np.float32))), scores)
    if boxes:
        gaps = op("Sub", op("Reshape", boxes, [-1, 1, 4]), boxes)
        table = op("MatMul", where_zero(builder.reduce("Max", op("Abs", gaps), 2, keep=False)), table)
        table = op("Mul", table, where_zero(op("Sub", builder.reduce("Max", table, 1), scores)))
    # An id past the count gives 0 / 0 here, which the engines report, where it would otherwise vanish.
    return op("Div", table, builder.to_float(op("Less", ids, classes.stop - 0.5)))
