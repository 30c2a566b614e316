"""The heads of DETR and its successors: each object query gives logits, and a centre and a size from 0 to 1."""

from functools import cached_property

import numpy as np

from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.heads.base import (
    UNIT_RANGE,
    Head,
    as_rows,
    keep_best_class,
    scale_to_canvas,
    xywh_to_corners,
)
from jsk_dl_perception.models.heads.trial import (
    FRACTIONS,
    MisreadError,
    Values,
    check_boxes,
    check_logits,
    check_scores,
)
from jsk_dl_perception.models.model import NO_NMS, Decoded

IMAGENET_INPUT = InputSpec(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
SHORT_SIDE_INPUT = InputSpec(size=(1333, 800), resize="short_side")
# COCO's ids run from 1 to 90, so a model that is trained on them never uses its first column.
_COCO_COLUMNS = 91
# The share of queries that is taken for all of them.
_NEARLY_ALL = 0.95
# By how much the logit of "no object" leads in a trained DETR that sees nothing.
_NO_OBJECT_LEAD = 2
# What a trained sigmoid's logits stay below when it sees nothing.
_LOW_LOGIT = -1
_OTHER_HEAD = "the head detr has a softmax, and rt_detr a sigmoid"


def used_class_columns(columns: int, class_count: int | None) -> range:
    """Return which of the columns that stand for classes are in use. `class_count` is the descriptor's."""
    has_coco_ids = columns == _COCO_COLUMNS and class_count != _COCO_COLUMNS
    return range(1 if has_coco_ids else 0, columns)


def softmax_scores(builder: Builder, logits: str, classes: range) -> str:
    """Add the nodes that make scores of logits whose last column is "no object"."""
    scores = builder.slice(builder.op("Softmax", logits, axis=1), classes.start, classes.stop)
    # A query stands for one object.
    return keep_best_class(builder, scores)


class _ObjectQueries(Head):
    """Two outputs: boxes [1, queries, 4] and logits [1, queries, columns]."""

    any_size = True

    def fits(self) -> bool:
        return self._boxes_and_logits is not None

    @cached_property
    def _boxes_and_logits(self) -> tuple[str, str] | None:
        """The names of the two outputs, or None if they do not fit."""
        shapes = self.export.output_shapes

        def unlikeness_to_boxes(name: str) -> tuple[bool, ...]:
            return shapes[name][2] != 4, "box" not in name, self.export.producer(name).op_type != "Sigmoid"

        # An export from transformers may give hidden states too.
        if "pred_boxes" in shapes and "logits" in shapes:
            boxes = "pred_boxes"
            logits = "logits"
        elif len(shapes) == 2 and all(len(shape) == 3 for shape in shapes.values()):
            boxes, logits = sorted(shapes, key=unlikeness_to_boxes)
        else:
            return None
        return (boxes, logits) if len(shapes[logits]) == 3 and shapes[boxes] == (*shapes[logits][:2], 4) else None

    def _check_queries(self) -> Values:
        """Check the boxes and the logits of a trial run, and return the logits."""
        assert self._boxes_and_logits
        boxes, logits = self._boxes_and_logits
        check_boxes(self.export.rows_on_noise(boxes, 4), "centres and sizes", FRACTIONS)
        values = self.export.rows_on_noise(logits, self.export.output_shapes[logits][2])
        check_logits(values)
        return values

    def _has_detr_output_names(self) -> bool:
        names = self.export.output_shapes
        return "pred_boxes" in names and ("logits" in names or "pred_logits" in names)


class Detr(_ObjectQueries):
    """DETR, which scores with a softmax over the classes and "no object"."""

    name = "detr"

    def is_certain(self) -> bool:
        assert self._boxes_and_logits
        boxes, _ = self._boxes_and_logits
        export = self.export
        has_detr_structure = bool(export.nodes("MatMul", "Attention")) and export.producer(boxes).op_type == "Sigmoid"
        # The successors that score with a sigmoid all refine their boxes from reference points, through a logarithm.
        return (self._has_detr_output_names() or has_detr_structure) and not export.nodes("Log", "GridSample")

    def check(self) -> None:
        logits = self._check_queries()
        if np.mean(logits.max(axis=1) < _LOW_LOGIT) > _NEARLY_ALL and not _ends_in_no_object(logits):
            raise MisreadError(
                'its logits are all low, with no column for "no object", so they are for a sigmoid', _OTHER_HEAD
            )

    def assumed_input(self) -> InputSpec:
        return IMAGENET_INPUT

    def decode(self, builder: Builder) -> Decoded:
        assert self._boxes_and_logits
        boxes, logits = self._boxes_and_logits
        _, query_count, columns = self.export.output_shapes[logits]
        classes = used_class_columns(columns - 1, self.export.class_count)
        scores = softmax_scores(builder, as_rows(builder, logits, columns), classes)
        boxes = _canvas_boxes(builder, as_rows(builder, boxes, 4))
        return Decoded(boxes, scores, len(classes), NO_NMS, nms_in_file=True, box_limit=query_count)


class RtDetr(_ObjectQueries):
    """RT-DETR and the others that score each class with a sigmoid."""

    name = "rt_detr"

    def fits(self) -> bool:
        return super().fits() or self._has_joined_output()

    def is_certain(self) -> bool:
        export = self.export
        # Deformable DETR samples its maps too, but is trained on normalised pixels. Only it has group norm.
        if export.nodes("InstanceNormalization", "GroupNormalization"):
            return False
        if self._has_detr_output_names() and export.nodes("GridSample") and export.nodes("MaxPool"):
            return True
        return self._has_joined_output()

    def check(self) -> None:
        if self._has_joined_output():
            check_boxes(self.export.matrix_values[:, :4], "centres and sizes", FRACTIONS)
            check_scores(self.export.matrix_values[:, 4:])
            return
        logits = self._check_queries()
        if np.mean(logits[:, -1] > 0) > _NEARLY_ALL and _ends_in_no_object(logits):
            raise MisreadError('its logits end in a column for "no object", so they are for a softmax', _OTHER_HEAD)

    def assumed_input(self) -> InputSpec:
        return InputSpec(std=UNIT_RANGE)

    def decode(self, builder: Builder) -> Decoded:
        if self._has_joined_output():
            return self._decode_joined_output(builder)
        assert self._boxes_and_logits
        boxes, logits = self._boxes_and_logits
        _, query_count, columns = self.export.output_shapes[logits]
        classes = used_class_columns(columns, self.export.class_count)
        scores = builder.op("Sigmoid", builder.slice(as_rows(builder, logits, columns), classes.start, classes.stop))
        boxes = _canvas_boxes(builder, as_rows(builder, boxes, 4))
        return Decoded(boxes, scores, len(classes), NO_NMS, nms_in_file=True, box_limit=query_count)

    def _has_joined_output(self) -> bool:
        """Before 8.4, Ultralytics' RT-DETR gave one row for each query: its box, then its scores."""
        export = self.export
        if len(export.output_shapes) != 1 or export.matrix.columns <= 4 or not export.nodes("GridSample"):
            return False
        return not export.postprocessing_nodes("TopK", "ArgMax", "NonMaxSuppression")

    def _decode_joined_output(self, builder: Builder) -> Decoded:
        name, query_count, columns = self.export.matrix
        rows = as_rows(builder, name, columns)
        boxes = _canvas_boxes(builder, rows)
        scores = builder.slice(rows, 4, columns)
        return Decoded(boxes, scores, columns - 4, NO_NMS, nms_in_file=True, box_limit=query_count)


def _ends_in_no_object(logits: Values) -> bool:
    """Return whether the last column leads the others by far in most queries."""
    others = logits[:, :-1]
    return bool(others.size and np.median(logits[:, -1] - others.max(axis=1)) > _NO_OBJECT_LEAD)


def _canvas_boxes(builder: Builder, rows: str) -> str:
    return scale_to_canvas(builder, xywh_to_corners(builder, rows))
