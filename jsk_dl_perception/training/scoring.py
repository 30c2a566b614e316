"""The AP of the network in training. Resizing, NMS and the metrics are those of `jsk-dl eval`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.datasets.labels.annotations import Table
from jsk_dl_perception.datasets.labels.classes import ClassMapping
from jsk_dl_perception.engines.base import DetectionParams, Result
from jsk_dl_perception.engines.nms import postprocess
from jsk_dl_perception.evaluation.inference.detector import AP_MAX_DETECTIONS, AP_SCORE_THRESH
from jsk_dl_perception.evaluation.inference.run import DETECTION_DTYPE
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth
from jsk_dl_perception.evaluation.scoring.matching import FrameMatcher, match_frames
from jsk_dl_perception.evaluation.scoring.scores import compute_scores
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import fit_to_canvas, preprocess
from jsk_dl_perception.models.model import Model
from jsk_dl_perception.training.data.examples import Example, as_run
from jsk_dl_perception.training.trainer import Trainer

_LIKELY_ENOUGH = 2000


@dataclass(frozen=True)
class Scorer:
    """`beat` says that the device has answered, and whether it is asked again soon."""

    names: list[str]
    batch_size: int
    pool: Executor
    beat: Callable[[bool], None]

    def score(self, learner: Trainer, examples: Sequence[Example]) -> dict[str, Any]:
        """COCO's AP and AP50, in all and for each class."""
        run = as_run([each.path for each in examples], [each.size for each in examples], self.names)
        found = list(self._detect(learner, examples))
        objects = [each.objects for each in examples]
        run.detections = np.concatenate(found)
        run.frames["end"] = np.cumsum(list(map(len, found)))
        numbers = np.arange(len(examples))
        frames = np.stack([np.zeros_like(numbers), numbers], axis=1)
        truth = GroundTruth(frames, np.cumsum(list(map(len, objects))), np.concatenate(objects), self.names)
        same = {name: index for index, name in enumerate(self.names)}
        marker = FrameMatcher([run], truth, ClassMapping(self.names, same, same, [], []), working=0.5, iou=0.5)
        metrics = compute_scores(match_frames(marker, numbers), AP_SCORE_THRESH).metrics
        per_class = [{key: each[key] for key in ("name", "objects", "AP", "AP50")} for each in metrics["per_class"]]
        self.beat(True)
        return {"AP": metrics["AP"], "AP50": metrics["AP50"], "per_class": per_class}

    def _detect(self, learner: Trainer, examples: Sequence[Example]) -> Iterator[Table]:
        model = learner.model
        for start in range(0, len(examples), self.batch_size):
            some = examples[start : start + self.batch_size]
            canvases = self.pool.map(lambda each: preprocess(Frame(each.pixels(), "bgr8"), model.canvas), some)
            for example, boxes, scores in zip(some, *learner.detect(np.stack(list(canvases))), strict=True):
                rows = _select(boxes, scores, model)
                table = np.empty(len(rows), DETECTION_DTYPE)
                table["box"] = fit_to_canvas(example.size, model.canvas).to_source(rows["box"])
                table["score"] = rows["score"]
                table["name"] = rows["class_id"]
                yield table[(table["box"][:, 2:] > table["box"][:, :2]).all(axis=1)]
            self.beat(start + self.batch_size < len(examples))


def _select(boxes: Array, scores: Array, model: Model) -> Result:
    query = DetectionParams(AP_SCORE_THRESH, model.nms_thresh, AP_MAX_DETECTIONS, multi_label=True)
    flat = scores.ravel()
    # A young network scores most of its boxes above the floor. If the best fill the list, the rest cannot count.
    if len(flat) > _LIKELY_ENOUGH and (floor := np.partition(flat, -_LIKELY_ENOUGH)[-_LIKELY_ENOUGH]) > AP_SCORE_THRESH:
        rows = postprocess(boxes, scores, replace(query, score_thresh=floor), model.nms_rules)
        if len(rows) == AP_MAX_DETECTIONS:
            return rows
    return postprocess(boxes, scores, query, model.nms_rules)
