"""SSD's heads: plain scores and boxes, TFLite's, and that of TensorFlow's detection API."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder, ancestors, attributes, walk_nodes
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.heads.base import (
    Head,
    SelectedOutputs,
    as_rows,
    scale_to_canvas,
    scores_by_class,
    unknown_class_count,
)
from jsk_dl_perception.models.heads.nms_cut import find_nms_cut
from jsk_dl_perception.models.heads.nms_trials import NmsForm
from jsk_dl_perception.models.heads.trial import (
    FRACTIONS,
    MisreadError,
    Values,
    check_boxes,
    check_boxes_of_cells,
    check_class_ids,
    check_scores,
    first_axis,
    is_last_column_background,
)
from jsk_dl_perception.models.model import NO_NMS, Decoded, NmsRules

_NMS = "NonMaxSuppression"
# What the background of an empty scene scores at least.
_MIN_BACKGROUND_SCORE = 0.1


class Ssd(Head):
    """Two outputs: boxes [1, N, 4] with corners from 0 to 1, and scores [1, N, 1 + classes], the background first."""

    name = "ssd"

    def fits(self) -> bool:
        return self._boxes_and_scores is not None

    def is_certain(self) -> bool:
        # Without an Exp and a Softmax the outputs are offsets or logits, which would give wrong boxes and no error.
        assert self._boxes_and_scores
        boxes, scores = self._boxes_and_scores
        decodes_boxes = any(node.op_type == "Exp" for node in ancestors(self.export.proto.graph.node, [boxes]))
        return decodes_boxes and self._is_softmax(scores) and not self.objection

    def check(self) -> None:
        assert self._boxes_and_scores
        boxes, scores = self._boxes_and_scores
        check_boxes_of_cells(self.export.rows_on_noise(boxes, 4), "corners", FRACTIONS)
        score_values = self.export.rows_on_noise(scores, self.export.output_shapes[scores][2])
        check_scores(score_values)
        if is_last_column_background(score_values) and np.median(score_values[:, 0]) < _MIN_BACKGROUND_SCORE:
            raise MisreadError("its scores have the background last", "export it with the background first")

    def assumed_input(self) -> InputSpec:
        return InputSpec(mean=(127, 127, 127), std=(128, 128, 128))

    def decode(self, builder: Builder) -> Decoded:
        assert self._boxes_and_scores
        boxes, scores = self._boxes_and_scores
        columns = self.export.output_shapes[scores][2]
        foreground = builder.slice(as_rows(builder, scores, columns), 1, columns)
        boxes = scale_to_canvas(builder, as_rows(builder, boxes, 4))
        return Decoded(boxes, foreground, class_count=columns - 1, nms_thresh=0.3)

    @cached_property
    def _boxes_and_scores(self) -> tuple[str, str] | None:
        """The names of the two outputs, or None if they do not fit or cannot be told apart."""
        shapes = self.export.output_shapes
        if len(shapes) != 2 or any(len(shape) != 3 for shape in shapes.values()):
            return None
        boxes = [name for name in shapes if shapes[name][2] == 4]
        if len(boxes) == 2:
            # With three classes and the background both have four columns. Then a name or the Softmax must tell.
            boxes = [name for name in shapes if "box" in name.lower()]
            if len(boxes) != 1:
                boxes = [name for name in shapes if not self._is_softmax(name)]
        if len(boxes) != 1:
            return None
        (scores,) = shapes.keys() - boxes
        _, rows, columns = shapes[scores]
        return (boxes[0], scores) if rows == shapes[boxes[0]][1] and columns > 1 else None

    def _is_softmax(self, tensor: str) -> bool:
        return self.export.producer(tensor).op_type == "Softmax"


class TfliteSsd(Head):
    """An SSD that was converted from TFLite, which ends in one NMS node for all classes."""

    name = "tflite_ssd"

    def fits(self) -> bool:
        # Boxes, classes, scores and their count.
        return len(self.export.proto.graph.output) == 4 and self.export.nms is not None

    def is_certain(self) -> bool:
        # Later exports of YOLOv6 have these outputs too, with boxes in pixels.
        return not self.objection

    def check(self) -> None:
        boxes, scores = self._nms_inputs
        check_scores(scores)
        check_boxes(boxes[0], "corners", FRACTIONS)
        if first_axis(boxes[0], "corners") == "x":
            raise MisreadError("its boxes have x before y, unlike TensorFlow's", "export it without NMS")

    def assumed_input(self) -> InputSpec:
        if self.export.image.is_uint8:
            return InputSpec()
        # TensorFlow's float models for TFLite take values from -1 to 1.
        return InputSpec(mean=(127.5, 127.5, 127.5), std=(127.5, 127.5, 127.5))

    def decode(self, builder: Builder) -> Decoded:
        # The graph is cut before its NMS, so that ours runs in its place: on the GPU, and with live thresholds.
        nms = self.export.nms
        assert nms
        boxes, scores = nms.input[:2]
        class_count = self._nms_inputs[1].shape[1]
        iou_threshold = self.export.constant(nms.input[3]) if len(nms.input) > 3 else None
        if iou_threshold is None or attributes(nms).get("center_point_box"):
            raise InputError("its NonMaxSuppression is not that of a TFLite SSD, with corner boxes and fixed settings")
        scores = as_rows(builder, builder.op("Transpose", scores, perm=[0, 2, 1]), class_count)
        return Decoded(
            boxes=scale_to_canvas(builder, as_rows(builder, boxes, 4), y_first=True),
            scores=scores,
            class_count=class_count,
            # It is a float32, whose last digits would show in reports.
            nms_thresh=round(iou_threshold.item(), 6),
            nms_in_file=True,
            box_limit=max(shape[1] for shape in self.export.output_shapes.values() if len(shape) > 1),
        )

    @cached_property
    def _nms_inputs(self) -> list[Values]:
        """The NMS node's boxes [1, N, 4] and scores [1, classes, N] for a frame of noise."""
        assert self.export.nms
        return self.export.run_on_noise(self.export.nms.input[:2])


class TfDetectionApi(Head):
    """A model of TensorFlow's detection API, which runs its own NMS and counts its classes from 1."""

    name = "tf_detection_api"

    def fits(self) -> bool:
        return self._outputs is not None

    def check(self) -> None:
        assert self._outputs
        scores = self.export.rows_on_noise(self._outputs.scores, 1)
        check_scores(scores)
        is_found = scores[:, 0] > 0
        check_boxes(self.export.rows_on_noise(self._outputs.boxes, 4)[is_found], "corners", FRACTIONS)
        check_class_ids(self.export.rows_on_noise(self._outputs.class_ids, 1)[is_found], first=1)

    def assumed_input(self) -> InputSpec:
        return InputSpec()

    def decode(self, builder: Builder) -> Decoded:
        assert self._outputs
        class_count = self.export.class_count or self._class_count()
        form = NmsForm(class_count, frame=FRACTIONS, multi_label=True, clips=True)
        if cut := find_nms_cut(self.export, form, self._outputs, SelectedOutputs.to_rows):
            decoded, _ = cut.decode(builder)
            rules = NmsRules(built_in=replace(cut.nms, clip_to=cut.nms.clip_to and self.export.size))
            return replace(decoded, boxes=scale_to_canvas(builder, decoded.boxes, y_first=True), nms_rules=rules)
        boxes = as_rows(builder, self._outputs.boxes, 4)
        class_ids = as_rows(builder, self._outputs.class_ids, 1)
        scores = as_rows(builder, self._outputs.scores, 1)
        scores = scores_by_class(builder, class_ids, scores, range(1, class_count + 1), boxes)
        boxes = scale_to_canvas(builder, boxes, y_first=True)
        return Decoded(boxes, scores, class_count, NO_NMS, nms_in_file=True)

    @cached_property
    def _outputs(self) -> SelectedOutputs | None:
        boxes = self._output_named("detection_boxes")
        class_ids = self._output_named("detection_classes")
        scores = self._output_named("detection_scores")
        if boxes and class_ids and scores:
            return SelectedOutputs(boxes, class_ids, scores)
        return None if boxes or class_ids or scores else self._find_renamed_outputs()

    def _output_named(self, name: str) -> str | None:
        """Return the output that has this name, with or without TensorFlow's `:0`."""
        return next((value.name for value in self.export.proto.graph.output if value.name.split(":")[0] == name), None)

    def _find_renamed_outputs(self) -> SelectedOutputs | None:
        export = self.export
        if not any(node.op_type == _NMS for node in walk_nodes(export.nodes("Loop"))):
            return None
        # The count, the scores, the classes and the boxes.
        if sorted(map(len, export.output_shapes.values())) != [1, 2, 2, 3]:
            return None
        # The classes still show as whole numbers from 1, which scores are not.
        values = export.output_values
        _, scores, class_ids, boxes = sorted(values, key=lambda name: (values[name].ndim, values[name].min(initial=1)))
        are_class_ids = (values[class_ids] >= 1).all() and not (values[class_ids] % 1).any()
        if are_class_ids and (values[scores] < 1).any() and values[boxes].shape[2] == 4:
            return SelectedOutputs(boxes, class_ids, scores)
        return None

    def _class_count(self) -> int:
        # TensorFlow 2 also gives every class's score, with the background's.
        all_scores = self._output_named("detection_multiclass_scores")
        if all_scores:
            return self.export.output_shapes[all_scores][-1] - 1
        # TensorFlow 1 has one NMS node for each class.
        nms_count = sum(node.op_type == _NMS for node in walk_nodes(self.export.proto.graph.node))
        if not nms_count:
            raise unknown_class_count()
        return nms_count
