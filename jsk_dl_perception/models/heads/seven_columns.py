"""The head of exports that end in an NMS and give seven columns for each box, as YOLOv7's and YOLOv6's do."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from onnx import NodeProto

from jsk_dl_perception.graph.ir import Builder, ancestors
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.heads.base import Head, as_rows, scores_by_class, swap_x_and_y, with_zero_row
from jsk_dl_perception.models.heads.nms_cut import NmsCut, find_nms_cut
from jsk_dl_perception.models.heads.nms_trials import NmsForm
from jsk_dl_perception.models.heads.trial import MisreadError, Values, check_boxes, check_scores, first_axis
from jsk_dl_perception.models.heads.yolo import ULTRALYTICS_INPUT
from jsk_dl_perception.models.limits import MAX_BOXES
from jsk_dl_perception.models.model import NO_NMS, Decoded

_COLUMNS = 7
# After the image's index: the first column of the box, that of the class id and that of the score.
_YOLOV7_ORDER = (1, 5, 6)
_ORDERS = (_YOLOV7_ORDER, (1, 6, 5), (2, 1, 6), (3, 1, 2), (3, 2, 1))
# The nodes that read the boxes and the scores of all candidates, before and after the NMS.
_CANDIDATE_READERS = ("ArgMax", "Flatten", "Gather", "GatherElements", "GatherND", "Reshape", "Squeeze")


@dataclass(frozen=True)
class _Selection:
    """How an export comes from its candidates to its rows."""

    #: One of _ORDERS.
    order: tuple[int, int, int]
    #: The tensor of the candidates' corners, [1, N, 4], and its value in the trial run.
    boxes: str
    box_values: Values
    #: The tensor of their scores, and its value as [N, classes].
    scores: str
    score_values: Values
    #: Whether that tensor is [1, classes, N], and not [1, N, classes].
    classes_first: bool
    iou_threshold: float
    box_limit: int


class SevenColumns(Head):
    """[N, 7]: the image's index, and then corners in pixels, a class id and a score.

    Tools order these differently, so a trial run must show which column is which.
    """

    name = "finished"

    def fits(self) -> bool:
        outputs = self.export.proto.graph.output
        if len(outputs) != 1 or not self.export.nms:
            return False
        # The number of rows is not declared, and a run to find it would be wasted.
        declared = [dim.dim_value for dim in outputs[0].type.tensor_type.shape.dim]
        shape = declared if declared and declared[-1] else self.export.output_shapes[outputs[0].name]
        return len(shape) > 1 and shape[-1] == _COLUMNS

    def is_certain(self) -> bool:
        return not self.objection

    def check(self) -> None:
        selection = self._selection
        if selection is None:
            raise MisreadError(
                "its seven columns are not the image's index with the boxes, classes and scores that its NMS keeps",
                "export it without NMS",
            )
        check_scores(selection.score_values)
        width, height = self.export.size
        axis = first_axis(selection.box_values, "corners")
        check_boxes(selection.box_values, "corners", (height, width) if axis == "y" else (width, height))
        if selection.order != _YOLOV7_ORDER and axis is None:
            raise MisreadError("its boxes do not show whether x or y comes first", "export it without NMS")
        # Other tools append an NMS to any model. Of the YOLOs only YOLOX, which takes 0 to 255, has an Exp.
        if (selection.order != _YOLOV7_ORDER or self.export.nodes("Exp")) and not self.export.is_scale_stated:
            raise MisreadError(
                "it is not YOLOv7's export, so the pixels that it takes are unknown",
                "set `input.std`, `input.channels` and `input.resize` in a descriptor",
            )

    def assumed_input(self) -> InputSpec:
        # With --with-preprocess, YOLOv6 reverses the channels and scales the pixels itself.
        first_convolved = [node.input[0] for node in self.export.nodes("Conv")[:1]]
        preprocessing = {node.op_type for node in ancestors(self.export.proto.graph.node, first_convolved)}
        if preprocessing & {"Mul", "Div"}:
            return replace(ULTRALYTICS_INPUT, std=None, channels="bgr" if "Gather" in preprocessing else None)
        return ULTRALYTICS_INPUT

    def decode(self, builder: Builder) -> Decoded:
        selection = self._selection
        assert selection
        if self._keeps_classes_apart(selection):
            decoded = _cut_before_nms(builder, selection)
        elif cut := self._find_nms_cut(selection):
            decoded, _ = cut.decode(builder)
        else:
            decoded = self._read_rows(builder, selection)
        if first_axis(selection.box_values, "corners") == "y":
            return replace(decoded, boxes=swap_x_and_y(builder, decoded.boxes))
        return decoded

    def _keeps_classes_apart(self, selection: _Selection) -> bool:
        """Return whether a box suppresses only those of its own class, as in our NMS."""
        if selection.classes_first:
            return True
        # YOLOv7 shifts each box by a multiple of its class id, which is 0 for an NMS across classes.
        assert self.export.nms
        shifted = self.export.producer(self.export.nms.input[0])
        shifts = [self.export.producer(name) for name in shifted.input if name != selection.boxes]
        factors = [self.export.constant(name) for node in shifts if node.op_type == "Mul" for name in node.input]
        return shifted.op_type == "Add" and any(factor is not None and factor.all() for factor in factors)

    def _find_nms_cut(self, selection: _Selection) -> NmsCut | None:
        box, class_id, score = selection.order
        columns = [*range(box, box + 4), score, class_id]
        form = NmsForm(class_count=selection.score_values.shape[1], frame=self.export.size)
        output = self.export.proto.graph.output[0].name
        return find_nms_cut(self.export, form, [output], lambda rows: rows.reshape(-1, _COLUMNS)[:, columns])

    def _read_rows(self, builder: Builder, selection: _Selection) -> Decoded:
        """Add the nodes that read the export's own rows, so that its NMS stays."""
        box, class_id, score = selection.order
        class_count = selection.score_values.shape[1]
        rows = with_zero_row(builder, self.export.proto.graph.output[0].name, _COLUMNS)
        class_ids = builder.slice(rows, class_id, class_id + 1)
        scores = scores_by_class(builder, class_ids, builder.slice(rows, score, score + 1), range(class_count))
        return Decoded(builder.slice(rows, box, box + 4), scores, class_count, NO_NMS, nms_in_file=True)

    @cached_property
    def _selection(self) -> _Selection | None:
        """The candidates of which the output holds just those that the NMS picks, as a trial run proves."""
        export = self.export
        nms = export.nms
        if not nms or len(nms.input) < 4 or not all(nms.input[:4]):
            return None
        output = export.proto.graph.output[0].name
        # The readers' tensors come first, since the NMS's own boxes may be shifted.
        readers = export.postprocessing_nodes(*_CANDIDATE_READERS)
        names = list(dict.fromkeys([output, *(node.input[0] for node in readers), *nms.input[:4], nms.output[0]]))
        values = export.run_with_random_selection(names)
        return _find_selection(nms, output, dict(zip(names, values, strict=True))) if values else None


def _cut_before_nms(builder: Builder, selection: _Selection) -> Decoded:
    """Add the nodes that read the candidates, so that our NMS runs instead: on the GPU, and with live thresholds."""
    class_count = selection.score_values.shape[1]
    scores = builder.op("Transpose", selection.scores, perm=[0, 2, 1]) if selection.classes_first else selection.scores
    return Decoded(
        boxes=as_rows(builder, selection.boxes, 4),
        scores=as_rows(builder, scores, class_count),
        class_count=class_count,
        nms_thresh=selection.iou_threshold,
        nms_in_file=True,
        box_limit=selection.box_limit,
    )


def _find_selection(nms: NodeProto, output: str, values: dict[str, Values]) -> _Selection | None:
    """Find the order of columns, and the tensors among `values`, that give the output's rows, or return None."""
    nms_scores, rows_per_class, iou_threshold = (values[name] for name in nms.input[1:4])
    _, class_ids, picked = values[nms.output[0]].T
    _, nms_class_count, candidate_count = nms_scores.shape
    rows = values[output].reshape(-1, _COLUMNS)
    if len(rows) != len(picked) or rows[:, 0].any():
        return None
    picked_scores = nms_scores[0, class_ids, picked]
    matrices = {name: value[0] for name, value in values.items() if value.shape[:-1] == (1, candidate_count)}

    # The NMS gets either every class's scores, or only each box's best, whose class an ArgMax gives.
    scores = nms.input[1]
    score_values = nms_scores[0].T
    for name, matrix in matrices.items():
        if nms_class_count == 1 and matrix.shape[1] > 1 and _are_equal(matrix.max(axis=1), nms_scores[0, 0]):
            scores = name
            score_values = matrix
            class_ids = matrix[picked].argmax(axis=1)

    for order in _ORDERS:
        box, class_id, score = order
        if not (_are_equal(rows[:, class_id], class_ids) and _are_equal(rows[:, score], picked_scores)):
            continue
        for boxes, box_values in matrices.items():
            if _are_equal(rows[:, box : box + 4], box_values[picked]):
                return _Selection(
                    order,
                    boxes=boxes,
                    box_values=box_values.astype(np.float64),
                    scores=scores,
                    score_values=score_values,
                    classes_first=scores == nms.input[1],
                    # It is a float32, whose last digits would show in reports.
                    iou_threshold=round(iou_threshold.item(), 6),
                    box_limit=min(rows_per_class.item() * nms_class_count, MAX_BOXES),
                )
    return None


def _are_equal(first: Values, second: Values) -> bool:
    return np.array_equal(first, second, equal_nan=True)
