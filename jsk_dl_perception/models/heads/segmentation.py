"""YOLO's segmentation heads. One output holds prototype masks, and each box has a weight for each of them."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.extras import MASK_WEIGHTS
from jsk_dl_perception.models.heads.base import Predictions
from jsk_dl_perception.models.heads.tasks import EndToEndTask, TaskHead, YoloV8Task
from jsk_dl_perception.models.heads.trial import MisreadError, Values, are_scores, check_scores
from jsk_dl_perception.models.heads.yolo import BOX_AND_OBJECTNESS_COLUMNS, BOX_COLUMNS, YoloV5
from jsk_dl_perception.models.model import Decoded, ExtraOutput


class _Prototypes(NamedTuple):
    name: str
    number: int


class _Segmentation(TaskHead):
    task = "segment"

    @cached_property
    def prototypes(self) -> _Prototypes:
        """The one output [1, number, height, width] whose square cells tile the input. Without one, the number is 0."""
        width, height = self.export.size
        found = [
            _Prototypes(name, shape[1])
            for name, shape in self.export.output_shapes.items()
            if len(shape) == 4 and shape[3] * height == shape[2] * width
        ]
        return found[0] if len(found) == 1 else _Prototypes("", 0)

    def check_values(self, values: Values) -> None:
        """Check that the last values are mask weights, and not the scores of a detector with a second output."""
        if not self.export.task and are_scores(values):
            raise MisreadError("its last values are scores, not mask weights", "export it with its metadata")

    def with_task_outputs(self, builder: Builder, predictions: Predictions) -> Decoded:
        weights = ExtraOutput(predictions.values, (self.prototypes.number,))
        return replace(predictions.decoded, extras={MASK_WEIGHTS: weights}, prototypes=self.prototypes.name)


class YoloV5Segmentation(_Segmentation, YoloV5):
    """[1, predictions, 5 + classes + weights] and the prototypes."""

    name = "yolov5_seg"

    @property
    def class_count(self) -> int:
        """The number of scores after the objectness."""
        return self.export.matrix.columns - BOX_AND_OBJECTNESS_COLUMNS - self.prototypes.number

    def fits(self) -> bool:
        return self.export.task in (None, self.task) and self.prototypes.number > 0 and self.class_count > 0

    def is_certain(self) -> bool:
        return self.has_three_anchors() and not self.objection

    def check(self) -> None:
        super().check()
        rows = self.export.matrix_values
        check_scores(rows[:, BOX_COLUMNS : -self.prototypes.number])
        self.check_values(rows[:, -self.prototypes.number :])

    def decode(self, builder: Builder) -> Decoded:
        return self.with_task_outputs(builder, self.read(builder, self.class_count))


class YoloV8Segmentation(_Segmentation, YoloV8Task):
    """[1, 4 + classes + weights, cells] and the prototypes."""

    name = "yolov8_seg"

    @property
    def value_count(self) -> int:
        return self.prototypes.number

    def fits(self) -> bool:
        return super().fits() and self.prototypes.number > 0


class EndToEndSegmentation(_Segmentation, EndToEndTask):
    """[1, N, 6 + weights] and the prototypes."""

    name = "finished_seg"

    def fits(self) -> bool:
        return super().fits() and self.prototypes.number == self.value_count
