"""The head of exports that select their own boxes: YOLOv10, YOLO26, Ultralytics' RT-DETR, and any with NMS inside."""

from functools import cached_property
from itertools import product
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.graph.ir import Builder, attributes
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.heads.base import (
    UNIT_RANGE,
    Head,
    Predictions,
    as_rows,
    scale_to_canvas,
    scores_by_class,
    unknown_class_count,
    xywh_to_corners,
)
from jsk_dl_perception.models.heads.nms_cut import NmsCut, find_nms_cut
from jsk_dl_perception.models.heads.nms_trials import NmsForm
from jsk_dl_perception.models.heads.trial import (
    FRACTIONS,
    BoxForm,
    MisreadError,
    check_boxes,
    check_class_ids,
    check_scores,
)
from jsk_dl_perception.models.heads.yolo import ULTRALYTICS_INPUT, check_upright
from jsk_dl_perception.models.model import NO_NMS, Decoded

# The columns of a row, after the four of its box.
_SCORE = 4
_CLASS_ID = 5
FINISHED_COLUMNS = 6
# The nodes through which a top-k selection reads its candidates.
_CANDIDATE_READERS = ("Flatten", "Gather", "GatherElements", "ReduceMax", "Reshape")


class _Candidates(NamedTuple):
    """The tensors inside an export from which it selects: boxes [1, N, 4] and scores [1, N, class_count]."""

    boxes: str
    scores: str
    class_count: int
    #: [1, N, value_count], for a head that reads the values after the class id.
    values: str | None


class EndToEnd(Head):
    """[1, N, 6]: a box, a score and a class id in each row."""

    name = "finished"
    box_form: ClassVar[BoxForm] = "corners"

    @property
    def value_count(self) -> int:
        """How many values after the class id it reads."""
        return 0

    def fits(self) -> bool:
        return self.export.matrix.columns >= FINISHED_COLUMNS

    def has_usual_shape(self) -> bool:
        return self.export.matrix.columns <= FINISHED_COLUMNS + 1

    def is_certain(self) -> bool:
        export = self.export
        return len(export.output_shapes) == 1 and export.matrix.columns == FINISHED_COLUMNS and self.selects_its_boxes()

    def selects_its_boxes(self) -> bool:
        """Return whether the metadata or the structure shows that each row is a box that the export has selected."""
        export = self.export
        if export.is_finished_by_metadata:
            return True
        if not export.postprocessing_nodes("TopK", "NonMaxSuppression"):
            return False
        return (self._joins_class_id_last() or self._candidates is not None) and not self.objection

    def check(self) -> None:
        if not self._is_rt_detr():
            check_upright(self)
        rows = self.export.matrix_values
        # Exports pad with rows of 0 or of -1.
        rows = rows[~np.isin(rows, (0, -1)).all(axis=1)]
        if self.export.matrix.columns == FINISHED_COLUMNS + 1 and not self.value_count and not rows[:, 0].any():
            raise MisreadError("the first of its seven columns may be the image's index", "export it without NMS")
        rows = rows[~np.isin(rows[:, _SCORE], (0, -1)) | (rows[:, _CLASS_ID] % 1 > 0)]
        check_scores(rows[:, _SCORE])
        check_class_ids(rows[:, _CLASS_ID])
        if self._is_rt_detr():
            check_boxes(rows[:, :4], "centres and sizes", FRACTIONS)
        else:
            check_boxes(rows[:, :4], self.box_form, self.export.size)

    def assumed_input(self) -> InputSpec:
        return InputSpec(std=UNIT_RANGE) if self._is_rt_detr() else ULTRALYTICS_INPUT

    def decode(self, builder: Builder) -> Decoded:
        return self.read(builder).decoded

    def read(self, builder: Builder) -> Predictions:
        """Add the nodes that give boxes, scores and further values."""
        output = self.export.matrix
        if not self._candidates and (cut := self._find_nms_cut()):
            decoded, values = cut.decode(builder)
            return Predictions(decoded, decoded.boxes, values)
        if self._candidates:
            # The graph is cut before its selection, which ours then makes on the GPU.
            class_count = self._candidates.class_count
            boxes = as_rows(builder, self._candidates.boxes, 4)
            scores = as_rows(builder, self._candidates.scores, class_count)
            values = as_rows(builder, self._candidates.values, self.value_count) if self._candidates.values else ""
            box_limit = output.rows
        else:
            class_count = self.export.class_count or self._class_count()
            rows = as_rows(builder, output.name, output.columns)
            boxes = builder.slice(rows, 0, 4)
            class_ids = builder.slice(rows, _CLASS_ID, _CLASS_ID + 1)
            scores = scores_by_class(builder, class_ids, builder.slice(rows, _SCORE, _SCORE + 1), range(class_count))
            values = builder.slice(rows, FINISHED_COLUMNS, output.columns)
            box_limit = None
        if self._is_rt_detr():
            boxes = scale_to_canvas(builder, xywh_to_corners(builder, boxes))
        decoded = Decoded(boxes, scores, class_count, NO_NMS, nms_in_file=True, box_limit=box_limit)
        return Predictions(decoded, boxes, values)

    def _find_nms_cut(self) -> NmsCut | None:
        export = self.export
        if self._is_rt_detr():
            return None
        form = NmsForm(
            export.class_count or self._class_count(),
            frame=export.size,
            value_count=self.value_count,
            is_oriented=self.box_form != "corners",
        )
        columns = FINISHED_COLUMNS + self.value_count
        return find_nms_cut(export, form, [export.matrix.name], lambda output: output[0, :, :columns])

    def _is_rt_detr(self) -> bool:
        """RT-DETR's boxes are centres and sizes from 0 to 1, and its frames are stretched."""
        return bool(self.export.nodes("GridSample"))

    def _joins_class_id_last(self) -> bool:
        """Return whether the class id, which alone is cast from integers, is seen to follow box and score."""
        for concat in self.export.postprocessing_nodes("Concat"):
            if len(concat.input) in (3, 4):
                is_cast = [self.export.producer(name).op_type == "Cast" for name in concat.input[:3]]
                if is_cast == [False, False, True]:
                    return True
        return False

    @cached_property
    def _trial(self) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        """The output's rows in a run on noise, and `inner_matrices` in the same run."""
        export = self.export
        names = list(dict.fromkeys(node.input[0] for node in export.postprocessing_nodes(*_CANDIDATE_READERS)))
        output, *values = export.run_on_noise([export.matrix.name, *names])
        matrices = {
            name: value[0].astype(output.dtype)
            for name, value in zip(names, values, strict=True)
            if value.dtype.kind == "f" and value.ndim == 3 and value.size
        }
        return output[0], matrices

    @property
    def inner_matrices(self) -> dict[str, NDArray[Any]]:
        """The tensors [1, N, columns] from which the export may select, by name. It costs a run of the network."""
        return self._trial[1] if self.export.postprocessing_nodes("TopK", "NonMaxSuppression") else {}

    @cached_property
    def _candidates(self) -> _Candidates | None:
        """The tensors of which the output is just the top k, as a run on noise proves."""
        export = self.export
        selects_top_k = export.postprocessing_nodes("TopK") and not export.postprocessing_nodes("NonMaxSuppression")
        if not selects_top_k or export.matrix.columns != FINISHED_COLUMNS + self.value_count:
            return None
        rows, matrices = self._trial
        value_names: list[str | None] = [*matrices] if self.value_count else [None]
        for boxes, scores, values in product(matrices, matrices, value_names):
            if _is_top_k_of(rows, matrices[boxes], matrices[scores], matrices[values] if values else None):
                return _Candidates(boxes, scores, class_count=matrices[scores].shape[1], values=values)
        return None

    def _class_count(self) -> int:
        names = self.export.metadata("names")
        if isinstance(names, dict | list):
            return len(names)
        argmaxes = self.export.postprocessing_nodes("ArgMax")
        if len(argmaxes) != 1:
            raise unknown_class_count()
        scores = self.export.run_on_noise(argmaxes[0].input)[0]
        return int(scores.shape[attributes(argmaxes[0]).get("axis", 0)])


def _is_top_k_of(rows: NDArray[Any], boxes: NDArray[Any], scores: NDArray[Any], values: NDArray[Any] | None) -> bool:
    """Return whether the rows hold the best scores of [N, classes] in order, with their classes, boxes and values."""
    if values is None:
        values = boxes[:, :0]
    if boxes.shape != (len(scores), 4) or values.shape != (len(scores), rows.shape[1] - FINISHED_COLUMNS):
        return False
    best_scores = np.sort(scores, axis=None)[::-1][: len(rows)]
    if not np.array_equal(best_scores, rows[:, _SCORE]):
        return False
    if not ((rows[:, _CLASS_ID] >= 0) & (rows[:, _CLASS_ID] < scores.shape[1])).all():
        return False
    candidates = np.hstack([boxes, values])
    for row in rows:
        with_that_score = candidates[scores[:, int(row[_CLASS_ID])] == row[_SCORE]]
        if not (with_that_score == np.delete(row, [_SCORE, _CLASS_ID])).all(axis=1).any():
            return False
    return True
