"""The YOLO heads that give a prediction for every cell of a feature pyramid, and leave NMS to their caller."""

import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.heads.base import UNIT_RANGE, Export, Head, as_rows, xywh_to_corners
from jsk_dl_perception.models.model import Decoded, corner_boxes

ULTRALYTICS_INPUT = InputSpec(std=UNIT_RANGE, resize="letterbox")
_YOLOX_INPUT = InputSpec(channels="bgr", resize="letterbox_top_left")
_YOLOX_NMS_THRESH = 0.65
# The strides of the feature pyramids that such models have.
_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
# A prediction starts with a centre and a size. Before YOLOv8, the objectness stands between those and the class scores.
_BOX_COLUMNS = 4
_BOX_AND_OBJECTNESS_COLUMNS = 5
# How far a score may lie outside 0 to 1.
_SCORE_TOLERANCE = 0.05


class Yolox(Head):
    """YOLOX as Megvii exports it: [1, cells, 5 + classes], with offsets and logarithms in units of the stride."""

    name = "yolox"

    def fits(self) -> bool:
        return _has_yolox_shape(self.export)

    def is_certain(self) -> bool:
        # Raw and decoded YOLOX have the same shape. Only the arithmetic after the last convolution differs.
        return not self.export.postprocessing_nodes("Exp", "Pow", "Sub", "Softmax")

    def assumed_input(self) -> InputSpec:
        return _YOLOX_INPUT

    def decode(self, builder: Builder) -> Decoded:
        output = self.export.matrix
        grid = _pyramid_grid(self.export.size, output.rows)
        assert grid is not None
        cells = grid[:, :2]
        strides = grid[:, 2:]
        rows = as_rows(builder, output.name, output.columns)
        centres = builder.op("Mul", builder.op("Add", builder.slice(rows, 0, 2), cells), strides)
        sizes = builder.op("Mul", builder.op("Exp", builder.slice(rows, 2, 4)), strides)
        class_count = output.columns - _BOX_AND_OBJECTNESS_COLUMNS
        scores = _scores_times_objectness(builder, rows, class_count)
        return Decoded(corner_boxes(builder, centres, sizes), scores, class_count, nms_thresh=_YOLOX_NMS_THRESH)


class _PixelsAndObjectness(Head):
    """[1, predictions, 5 + classes]: a centre and a size in pixels, the objectness, and the class scores."""

    nms_thresh: ClassVar[float]

    def fits(self) -> bool:
        return self.export.matrix.columns > _BOX_AND_OBJECTNESS_COLUMNS

    def decode(self, builder: Builder) -> Decoded:
        output = self.export.matrix
        class_count = _class_count(self.export, output.columns - _BOX_AND_OBJECTNESS_COLUMNS)
        rows = as_rows(builder, output.name, output.columns)
        centres = builder.slice(rows, 0, 2)
        sizes = builder.slice(rows, 2, 4)
        scores = _scores_times_objectness(builder, rows, class_count)
        return Decoded(corner_boxes(builder, centres, sizes), scores, class_count, self.nms_thresh)


class DecodedYolox(_PixelsAndObjectness):
    """YOLOX that was exported with its box decoding inside."""

    name = "yolox_decoded"
    nms_thresh = _YOLOX_NMS_THRESH

    def is_certain(self) -> bool:
        export = self.export
        return (
            _has_yolox_shape(export) and bool(export.postprocessing_nodes("Exp")) and _gives_pixels_and_scores(export)
        )

    def assumed_input(self) -> InputSpec:
        return _YOLOX_INPUT


class YoloV5(_PixelsAndObjectness):
    """YOLOv5 and the others with three anchors in each cell."""

    name = "yolov5"
    nms_thresh = 0.45
    _ANCHORS = 3

    def is_certain(self) -> bool:
        export = self.export
        # Older exports also give each level's raw map, with five axes. Prototype masks have four.
        if any(len(shape) not in (3, 5) for shape in export.output_shapes.values()):
            return False
        if _pyramid_grid(export.size, export.matrix.rows / self._ANCHORS) is None:
            return False
        return _gives_pixels_and_scores(export)

    def assumed_input(self) -> InputSpec:
        return ULTRALYTICS_INPUT


class YoloV8(Head):
    """YOLOv8 and its successors: [1, 4 + classes, cells], with a centre and a size in pixels."""

    name = "yolov8"

    def fits(self) -> bool:
        return self.export.matrix.rows > _BOX_COLUMNS

    def is_certain(self) -> bool:
        export = self.export
        # With its last nodes cut off, an end-to-end model has this shape too, but corners for centres and sizes.
        if export.metadata("end2end") is True:
            return False
        last_node = export.producer(export.matrix.name)
        if last_node.op_type == "Cast":
            last_node = export.producer(last_node.input[0])
        # Pose and oriented-box exports have the same shape, but join a third part to the boxes and scores.
        if last_node.op_type == "Concat" and len(last_node.input) > 2:
            return False
        if len(export.output_shapes) > 1 or _pyramid_grid(export.size, export.matrix.columns) is None:
            return False
        return _gives_pixels_and_scores(export, transposed=True)

    def assumed_input(self) -> InputSpec:
        return ULTRALYTICS_INPUT

    def decode(self, builder: Builder) -> Decoded:
        output = self.export.matrix
        class_count = _class_count(self.export, output.rows - _BOX_COLUMNS, transposed=True)
        rows = as_rows(builder, builder.op("Transpose", output.name, perm=[0, 2, 1]), columns=output.rows)
        boxes = xywh_to_corners(builder, rows)
        scores = builder.slice(rows, _BOX_COLUMNS, _BOX_COLUMNS + class_count)
        return Decoded(boxes, scores, class_count, nms_thresh=0.7)


def _pyramid_grid(size: tuple[int, int], cell_count: float) -> NDArray[np.float32] | None:
    """Return the column, row and stride of each cell of the feature pyramid that has this many cells, or None."""
    width, height = size
    for strides in _PYRAMIDS:
        levels = [(stride, math.ceil(height / stride), math.ceil(width / stride)) for stride in strides]
        if sum(rows * columns for _, rows, columns in levels) == cell_count:
            cells = [(x, y, stride) for stride, rows, columns in levels for y, x in np.ndindex(rows, columns)]
            return np.array(cells, np.float32)
    return None


def _has_yolox_shape(export: Export) -> bool:
    if len(export.output_shapes) != 1 or export.matrix.columns <= _BOX_AND_OBJECTNESS_COLUMNS:
        return False
    return _pyramid_grid(export.size, export.matrix.rows) is not None


def _gives_pixels_and_scores(export: Export, transposed: bool = False) -> bool:
    """Return whether the metadata or a run on noise shows boxes in pixels, followed by nothing but scores.

    Keypoints and mask weights are no scores, and raw boxes no pixels. `transposed` has a column for each prediction.
    """
    if export.metadata("task") == "detect":
        return True
    matrix: NDArray[Any] = export.output_values[export.matrix.name][0]
    rows = matrix.T if transposed else matrix
    boxes_are_normalised = 0 < np.abs(rows[:, :_BOX_COLUMNS]).max() < 2
    scores_leave_range = (np.abs(rows[:, _BOX_COLUMNS:] - 0.5) > 0.5 + _SCORE_TOLERANCE).any()
    return not (boxes_are_normalised or scores_leave_range)


def _class_count(export: Export, value_count: int, transposed: bool = False) -> int:
    """Return how many of the `value_count` values after a box are class scores. Keypoints may follow them."""
    if export.class_count:
        return min(export.class_count, value_count)
    if not _gives_pixels_and_scores(export, transposed):
        raise InputError(
            "its output is not boxes in pixels and scores from 0 to 1; "
            "if keypoints or masks follow the scores, set `class_count` in a descriptor"
        )
    return value_count


def _scores_times_objectness(builder: Builder, rows: str, class_count: int) -> str:
    class_scores = builder.slice(rows, _BOX_AND_OBJECTNESS_COLUMNS, _BOX_AND_OBJECTNESS_COLUMNS + class_count)
    return builder.op("Mul", class_scores, builder.slice(rows, _BOX_COLUMNS, _BOX_AND_OBJECTNESS_COLUMNS))
