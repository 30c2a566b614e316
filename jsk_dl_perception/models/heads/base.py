"""`Head`, and the decoding nodes that several heads share."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.descriptor import InputSpec, Provenance
from jsk_dl_perception.models.heads.export import Export
from jsk_dl_perception.models.heads.trial import MisreadError, Values
from jsk_dl_perception.models.model import PIXELS, Decoded, Model, build_model, corner_boxes

#: The `std` of a network that takes pixels from 0 to 1.
UNIT_RANGE = (255, 255, 255)
_ZERO_TOLERANCE = 1e-9


class Head(ABC):
    """One way to read an export's outputs."""

    #: The value of `head` in a descriptor.
    name: ClassVar[str]
    #: What it gives beside boxes, in the words of Ultralytics' metadata.
    task: ClassVar[str] = "detect"
    #: Whether its nodes are right at every input size.
    any_size: ClassVar[bool] = False
    #: Whether its own tool resizes frames in float32, and not in 8 bits.
    float_resize: ClassVar[bool] = False

    def __init__(self, export: Export) -> None:
        self.export = export

    @abstractmethod
    def fits(self) -> bool:
        """Return whether the outputs can be this head's. The other methods are called only if they can."""

    def is_certain(self) -> bool:
        """Return whether nothing in the file speaks against this head. If something does, a descriptor must name it."""
        return True

    def has_usual_shape(self) -> bool:
        """Return whether the outputs, beyond fitting, are shaped as such models' usually are."""
        return True

    def is_likely(self) -> bool:
        """Return whether a refusal may suggest this head."""
        return not self.objection

    @abstractmethod
    def check(self) -> None:
        """Raise MisreadError if a trial run shows that the outputs are not what `decode` takes them for."""

    @cached_property
    def objection(self) -> MisreadError | None:
        """What `check` finds wrong, or None."""
        try:
            self.check()
        except MisreadError as error:
            return error.with_traceback(None)
        return None

    @abstractmethod
    def assumed_input(self) -> InputSpec:
        """Return the preprocessing that such models are trained with, where it differs from plain RGB, stretched."""

    @abstractmethod
    def decode(self, builder: Builder) -> Decoded:
        """Add the nodes from the export's tensors to boxes and scores. Raises InputError if a fact is missing."""

    def build(self, builder: Builder, canvas: Canvas, provenance: Provenance) -> Model:
        """Return the model. The builder holds the nodes from the canvas to the export's outputs."""
        return build_model(builder, canvas, self.decode(builder), provenance)


class Predictions(NamedTuple):
    """An export's rows, split into their parts."""

    #: Their boxes and scores.
    decoded: Decoded
    #: [N, 4]: the boxes in the export's own form.
    box_columns: str
    #: [N, values]: what follows the scores, such as keypoints.
    values: str


class SelectedOutputs(NamedTuple):
    """The names of the outputs of an export that has run its own NMS."""

    boxes: str
    class_ids: str
    scores: str

    @staticmethod
    def to_rows(boxes: Values, class_ids: Values, scores: Values) -> Values:
        """Return the outputs' values as rows of a box, a score and a class id, which then counts from 0."""
        return np.column_stack([boxes.reshape(-1, 4), scores.ravel(), class_ids.ravel() - 1]).astype(boxes.dtype)


def unknown_class_count() -> InputError:
    """Return the error for an export that does not show how many classes it has."""
    return InputError("its classes cannot be counted from its outputs; set `class_count` in a descriptor")


def as_rows(builder: Builder, tensor: str, columns: int) -> str:
    """Add the nodes that make a tensor float32 [N, columns]."""
    return builder.op("Reshape", builder.to_float(tensor), [-1, columns])


def with_zero_row(builder: Builder, tensor: str, columns: int) -> str:
    """Add the nodes of `as_rows`, and a row that scores 0. It spares later nodes empty tensors, which some refuse."""
    return builder.op("Concat", as_rows(builder, tensor, columns), [[0.0] * columns], axis=0)


def swap_x_and_y(builder: Builder, boxes: str) -> str:
    """Add the nodes that make x1, y1, x2, y2 of y1, x1, y2, x2."""
    columns = [builder.slice(boxes, column, column + 1) for column in (1, 0, 3, 2)]
    return builder.op("Concat", *columns, axis=1)


def xywh_to_corners(builder: Builder, rows: str) -> str:
    """Add the nodes that make boxes of rows that start with a centre and a size."""
    return corner_boxes(builder, centres=builder.slice(rows, 0, 2), sizes=builder.slice(rows, 2, 4))


def scale_to_canvas(builder: Builder, boxes: str, y_first: bool = False) -> str:
    """Add the nodes that make boxes in the canvas's pixels of corners that run from 0 to 1."""
    if y_first:
        boxes = swap_x_and_y(builder, boxes)
    width_height_twice = builder.op("Gather", builder.op("Shape", PIXELS), [2, 1, 2, 1])
    return builder.op("Mul", boxes, builder.to_float(width_height_twice))


def keep_best_class(builder: Builder, scores: str) -> str:
    """Add the nodes that zero all but the best of each box's scores [N, classes], so `multi_label` has no effect."""
    return builder.op("Mul", scores, builder.op("Hardmax", scores, axis=1))


def scores_by_class(builder: Builder, class_ids: str, scores: str, classes: range, boxes: str | None = None) -> str:
    """Add the nodes that make scores [N, len(classes)] of class ids and scores [N, 1].

    With `boxes`, the rows that have the same box are merged into the best of them.
    """
    op = builder.op

    def is_zero(tensor: str) -> str:
        return builder.to_float(op("Less", op("Abs", tensor), _ZERO_TOLERANCE))

    one_hot = is_zero(op("Sub", class_ids, np.array(classes, np.float32)))
    class_scores = op("Mul", one_hot, scores)
    if boxes:
        differences = op("Sub", op("Reshape", boxes, [-1, 1, 4]), boxes)
        same_box = is_zero(builder.reduce("Max", op("Abs", differences), 2, keep=False))
        merged = op("MatMul", same_box, class_scores)
        is_best_row = is_zero(op("Sub", builder.reduce("Max", merged, 1), scores))
        class_scores = op("Mul", merged, is_best_row)
    # An id past the count gives 0 / 0 here, which the engines report, where it would otherwise vanish.
    return op("Div", class_scores, builder.to_float(op("Less", class_ids, classes.stop - 0.5)))
