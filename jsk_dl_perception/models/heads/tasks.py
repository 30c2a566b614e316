"""What the heads of segmentation, pose and oriented boxes share: further values follow the scores in each row."""

from abc import abstractmethod

from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.heads.base import Head, Predictions
from jsk_dl_perception.models.heads.end_to_end import FINISHED_COLUMNS, EndToEnd
from jsk_dl_perception.models.heads.trial import Values, check_scores
from jsk_dl_perception.models.heads.yolo import BOX_COLUMNS, YoloV8, pyramid_grid
from jsk_dl_perception.models.model import Decoded


class TaskHead(Head):
    """A head that gives more than boxes."""

    @abstractmethod
    def with_task_outputs(self, builder: Builder, predictions: Predictions) -> Decoded:
        """Add the nodes that turn the values after the scores into extra outputs."""


class YoloV8Task(YoloV8, TaskHead):
    """[1, 4 + classes + values, cells]."""

    @property
    @abstractmethod
    def value_count(self) -> int:
        """How many values follow the scores."""

    @abstractmethod
    def check_values(self, values: Values) -> None:
        """Raise MisreadError if the values [cells, value_count] of a trial run are not the task's."""

    @property
    def class_count(self) -> int:
        """The number of scores."""
        return self.export.matrix.rows - BOX_COLUMNS - self.value_count

    def fits(self) -> bool:
        return super().fits() and self.export.task in (None, self.task) and self.class_count > 0

    def has_usual_shape(self) -> bool:
        return pyramid_grid(self.export.size, self.export.matrix.columns) is not None

    def is_certain(self) -> bool:
        if self.export.is_finished_by_metadata:
            return False
        if self.export.task:
            return self.has_usual_shape() or not self.objection
        return self.has_usual_shape() and not self.objection

    def check(self) -> None:
        super().check()
        rows = self.export.matrix_values.T
        check_scores(rows[:, BOX_COLUMNS : BOX_COLUMNS + self.class_count])
        self.check_values(rows[:, BOX_COLUMNS + self.class_count :])

    def decode(self, builder: Builder) -> Decoded:
        return self.with_task_outputs(builder, self.read(builder, self.class_count))


class EndToEndTask(EndToEnd, TaskHead):
    """[1, N, 6 + values]."""

    @property
    def value_count(self) -> int:
        return self.export.matrix.columns - FINISHED_COLUMNS

    def fits(self) -> bool:
        return self.export.task in (None, self.task) and self.value_count > 0

    def is_certain(self) -> bool:
        return self.selects_its_boxes()

    def decode(self, builder: Builder) -> Decoded:
        return self.with_task_outputs(builder, self.read(builder))
