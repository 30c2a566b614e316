"""The AP of the network in training. Resizing, NMS and the metrics are those of `jsk-dl eval`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..engines.base import Query, Rows
from ..engines.selection import select
from ..evaluation.labels.base import Table
from ..evaluation.labels.classes import Classes
from ..evaluation.metrics.figures import figures
from ..evaluation.metrics.marking import Marker, mark
from ..evaluation.metrics.overlap import Array
from ..evaluation.run import DETECTION
from ..evaluation.steady import BOXES_A_FRAME, LOW_SCORE
from ..evaluation.truth import Truth
from ..images.encodings import Frame
from ..images.geometry import paint, place
from ..models.model import Model
from .data.examples import Example, as_run
from .learner import Learner

_LIKELY_ENOUGH = 2000


@dataclass(frozen=True)
class Scorer:
    """`beat` says that the device has answered, and whether it is asked again soon."""

    names: list[str]
    batch_size: int
    pool: Executor
    beat: Callable[[bool], None]

    def score(self, learner: Learner, examples: Sequence[Example]) -> dict[str, Any]:
        """COCO's AP and AP50, in all and for each class."""
        run = as_run([each.path for each in examples], [each.size for each in examples], self.names)
        found, objects = list(self._detect(learner, examples)), [each.objects for each in examples]
        run.detections, run.frames["end"] = np.concatenate(found), np.cumsum(list(map(len, found)))
        numbers = np.arange(len(examples))
        frames = np.stack([np.zeros_like(numbers), numbers], axis=1)
        truth = Truth(frames, np.cumsum(list(map(len, objects))), np.concatenate(objects), self.names)
        same = {name: index for index, name in enumerate(self.names)}
        marker = Marker([run], truth, Classes(self.names, same, same, [], []), working=0.5, iou=0.5)
        metrics = figures(mark(marker, numbers), LOW_SCORE).metrics
        per_class = [{key: each[key] for key in ("name", "objects", "AP", "AP50")} for each in metrics["per_class"]]
        self.beat(True)
        return {"AP": metrics["AP"], "AP50": metrics["AP50"], "per_class": per_class}

    def _detect(self, learner: Learner, examples: Sequence[Example]) -> Iterator[Table]:
        model = learner.model
        for start in range(0, len(examples), self.batch_size):
            some = examples[start : start + self.batch_size]
            canvases = self.pool.map(lambda each: paint(Frame(each.pixels(), "bgr8"), model.canvas), some)
            for example, boxes, scores in zip(some, *learner.detect(np.stack(list(canvases))), strict=True):
                rows = _select(boxes, scores, model)
                table = np.empty(len(rows), DETECTION)
                table["box"] = place(example.size, model.canvas).to_source(rows[:, :4])
                table["score"], table["name"] = rows[:, 4], rows[:, 5]
                yield table[(table["box"][:, 2:] > table["box"][:, :2]).all(axis=1)]
            self.beat(start + self.batch_size < len(examples))


def _select(boxes: Array, scores: Array, model: Model) -> Rows:
    query, flat = Query(LOW_SCORE, model.nms_thresh, BOXES_A_FRAME, multi_label=True), scores.ravel()
    # A young network scores most of its boxes above the floor. If the best fill the list, the rest cannot count.
    if len(flat) > _LIKELY_ENOUGH and (floor := np.partition(flat, -_LIKELY_ENOUGH)[-_LIKELY_ENOUGH]) > LOW_SCORE:
        rows = select(boxes, scores, replace(query, score_thresh=floor), model.suppression)
        if len(rows) == BOXES_A_FRAME:
            return rows
    return select(boxes, scores, query, model.suppression)
