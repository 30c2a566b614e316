"""COCO's twelve metrics, computed by pycocotools.

pycocotools keeps several Python objects for each detection that it is given. So it is fed a batch at a time, and
what it finds is kept in a compact table, from which it later accumulates precision and recall.
"""

import io
import math
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from jsk_dl_perception.boxes import Array, area
from jsk_dl_perception.detections import Detections

METRIC_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")

_PARAMS: Any = Params("bbox")
IOU_THRESHOLDS: Array = _PARAMS.iouThrs
RECALL_POINTS: Array = _PARAMS.recThrs
#: The most detections of one class in one frame that count.
MAX_DETECTIONS: int = _PARAMS.maxDets[-1]
#: The lowest and highest area of all, small, medium and large objects.
_AREA_RANGES = np.array(_PARAMS.areaRng)
#: The index of the range that holds every area.
ALL_AREAS = 0

#: The bit of each IoU threshold in the fields `matched` and `ignored`.
IOU_BITS = 1 << np.arange(len(IOU_THRESHOLDS), dtype=np.uint16)
_ALL_IOU_BITS = IOU_BITS.sum(dtype=np.uint16)
#: The fields of a table of matches, which has a row for each detection. `rank` is its place among its frame's
#: detections of its class. `matched` and `ignored` have a set of IOU_BITS for each range of area.
MATCH_FIELDS = [
    ("score", "f4"),
    ("class_id", "u4"),
    ("rank", "u1"),
    ("matched", "u2", len(_AREA_RANGES)),
    ("ignored", "u2", len(_AREA_RANGES)),
]

# A box that overlaps no object this much is matched at no IoU threshold, so pycocotools need not try it.
_MIN_USEFUL_IOU = 0.49
_BOXES_PER_BATCH = 2000
# A class with more detections is accumulated one IoU threshold at a time, to save memory.
_MANY_DETECTIONS = 20_000
# The pairs of a range of area and a limit on detections that the twelve metrics use, as indices.
_AREAS_AND_LIMITS = ((0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (3, 2))
# An object outside every range of area is ignored, as a difficult one must be.
_IGNORED_AREA = -1
# To pycocotools each class of each frame is an image, so one category is enough.
_CATEGORY_ID = 1


class Objects(NamedTuple):
    """One frame's ground truth, as parallel arrays."""

    boxes: Array
    class_ids: Array
    #: May be a mask's. NaN stands for the box's.
    areas: Array
    is_crowd: Array
    is_difficult: Array


class Matcher:
    """Matches frames by COCO's rule, and fills in the MATCH_FIELDS of a table."""

    def __init__(self, matches: Array, class_count: int) -> None:
        #: How many objects that count each class has in each range of area.
        self.object_counts = np.zeros((class_count, len(_AREA_RANGES)), np.int64)
        self._matches = matches
        # The batch: each of pycocotools' images' class, and the annotations and results in its format.
        self._image_classes: list[int] = []
        self._annotations: list[dict[str, Any]] = []
        self._results: list[dict[str, Any]] = []

    def add(self, first_row: int, found: Detections, objects: Objects, ious: Array) -> None:
        """Add a frame, whose detections are best first and take the table's rows from `first_row` on.

        `ious` has a row for each detection and a column for each object, and is 0 between classes.
        """
        rows = self._matches[first_row : first_row + len(found)]
        rows["score"] = found.scores
        rows["class_id"] = found.class_ids
        rows["rank"] = _rank_within_class(found.class_ids).clip(max=MAX_DETECTIONS)
        # A detection that matches nothing is ignored in the ranges that its own area is outside of.
        areas = area(found.boxes.astype(np.float64))[:, None]
        rows["ignored"] = np.where((areas < _AREA_RANGES[:, 0]) | (areas > _AREA_RANGES[:, 1]), _ALL_IOU_BITS, 0)

        image_ids = self._add_objects(objects)
        may_match = (ious >= _MIN_USEFUL_IOU).any(axis=1) & (rows["rank"] < MAX_DETECTIONS)
        for index in np.flatnonzero(may_match).tolist():
            result = _make_entry(first_row + index, image_ids[int(found.class_ids[index])], found.boxes[index].tolist())
            result["score"] = float(found.scores[index])
            self._results.append(result)
        if len(self._annotations) + len(self._results) > _BOXES_PER_BATCH:
            self.flush()

    def flush(self) -> None:
        """Match the frames that have been added. Call it after the last one."""
        if not self._image_classes:
            return
        with redirect_stdout(io.StringIO()):
            evaluation = COCOeval(self._make_dataset(self._annotations), self._make_dataset(self._results), "bbox")
            evaluation.evaluate()
        for image in evaluation.evalImgs:
            area_range = _PARAMS.areaRng.index(image["aRng"])
            class_id = self._image_classes[image["image_id"]]
            rows = np.array(image["dtIds"], np.int64) - 1
            self.object_counts[class_id, area_range] += np.count_nonzero(image["gtIgnore"] == 0)
            self._matches["matched"][rows, area_range] = IOU_BITS @ (image["dtMatches"] > 0)
            self._matches["ignored"][rows, area_range] = IOU_BITS @ image["dtIgnore"]
        self._image_classes = []
        self._annotations = []
        self._results = []

    def _add_objects(self, objects: Objects) -> dict[int, int]:
        """Add a frame's objects to the batch, and return the image id that each of their classes was given."""
        image_ids: dict[int, int] = {}
        columns = [column.tolist() for column in objects]
        for box, class_id, given_area, is_crowd, is_difficult in zip(*columns, strict=True):
            if class_id not in image_ids:
                image_ids[class_id] = len(self._image_classes)
                self._image_classes.append(class_id)
            annotation = _make_entry(len(self._annotations), image_ids[class_id], box)
            annotation["iscrowd"] = int(is_crowd)
            if is_difficult:
                annotation["area"] = _IGNORED_AREA
            elif not math.isnan(given_area):
                annotation["area"] = given_area
            self._annotations.append(annotation)
        return image_ids

    def _make_dataset(self, entries: list[dict[str, Any]]) -> Any:
        dataset: Any = COCO()
        images = [{"id": image_id} for image_id in range(len(self._image_classes))]
        dataset.dataset = {"images": images, "categories": [{"id": _CATEGORY_ID}], "annotations": entries}
        dataset.createIndex()
        return dataset


def _rank_within_class(class_ids: Array) -> Array:
    """Return how many earlier detections have each one's class."""
    order = np.argsort(class_ids, kind="stable")
    grouped = class_ids[order]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(grouped, grouped)
    return ranks


def _make_entry(index: int, image_id: int, box: list[float]) -> dict[str, Any]:
    """Return what pycocotools' annotations and results have in common."""
    left, top, right, bottom = box
    width = right - left
    height = bottom - top
    return {
        # To pycocotools an id of 0 means "no match".
        "id": index + 1,
        "image_id": image_id,
        "category_id": _CATEGORY_ID,
        "bbox": [left, top, width, height],
        "area": width * height,
    }


@dataclass(frozen=True)
class Accumulated:
    """Precision and recall as pycocotools has them, where -1 means that there is no object."""

    #: By IoU threshold, point of recall, class, range of area and limit on detections.
    precision: Array
    #: By IoU threshold, class, range of area and limit on detections.
    recall: Array

    @property
    def precision_curves(self) -> Array:
        """The precisions that make up AP, by IoU threshold, point of recall and class."""
        return self.precision[:, :, :, ALL_AREAS, -1]

    def summarise(self) -> dict[str, float | None]:
        """Return the twelve metrics by name. One for which there is no object is None."""
        evaluation: Any = COCOeval(iouType="bbox")
        evaluation.eval = {"precision": self.precision, "recall": self.recall}
        with redirect_stdout(io.StringIO()):
            evaluation.summarize()
        metrics = zip(METRIC_NAMES, evaluation.stats, strict=True)
        return {name: float(value) if value >= 0 else None for name, value in metrics}


def accumulate(matches: Array, object_counts: Array) -> Accumulated:
    """Compute precision and recall from the table and the counts that a `Matcher` made."""
    shape = (*object_counts.shape, len(_PARAMS.maxDets))
    recall = np.full((len(IOU_THRESHOLDS), *shape), -1.0)
    precision = np.full((len(IOU_THRESHOLDS), len(RECALL_POINTS), *shape), -1.0)
    for class_id in np.flatnonzero(object_counts.any(axis=1)).tolist():
        rows = rows_best_first(matches, class_id)
        for area_range, limit in _AREAS_AND_LIMITS:
            object_count = object_counts[class_id, area_range]
            if not object_count:
                continue
            counted = rows[matches["rank"][rows] < _PARAMS.maxDets[limit]]
            matched = matches["matched"][counted, area_range]
            ignored = matches["ignored"][counted, area_range]
            for thresholds, result in _accumulate_class(matched, ignored, object_count):
                precision[thresholds, :, class_id, area_range, limit] = result["precision"][:, :, 0, 0, 0]
                recall[thresholds, class_id, area_range, limit] = result["recall"][:, 0, 0, 0]
    return Accumulated(precision, recall)


def rows_best_first(matches: Array, class_id: int) -> Array:
    """Return the indices of one class's rows in a table of matches, by falling score."""
    rows = np.flatnonzero(matches["class_id"] == class_id)
    return rows[np.argsort(-matches["score"][rows], kind="stable")]


def _accumulate_class(matched: Array, ignored: Array, object_count: int) -> Iterator[tuple[slice, Any]]:
    """Yield slices of the IoU thresholds, with pycocotools' result for each. The detections are best first."""
    step = 1 if len(matched) > _MANY_DETECTIONS else len(IOU_THRESHOLDS)
    for first in range(0, len(IOU_THRESHOLDS), step):
        thresholds = slice(first, first + step)
        bits = IOU_BITS[thresholds]
        # Neither what is ignored nor the false positives after the last true positive change any metric.
        counted = ~ignored & bits.sum(dtype=np.uint16)
        last_true_positive = np.flatnonzero(matched & counted).max(initial=-1)
        rows = np.flatnonzero(counted[: last_true_positive + 1])

        # All the detections pass for those of one image.
        evaluation: Any = COCOeval(iouType="bbox")
        params = evaluation.params
        params.imgIds = [0]
        params.catIds = [_CATEGORY_ID]
        params.areaRng = params.areaRng[:1]
        params.iouThrs = params.iouThrs[thresholds]
        params.maxDets = [len(rows)]
        evaluation._paramsEval = params
        evaluation.evalImgs = [
            {
                "dtMatches": matched[rows] & bits[:, None],
                "dtIgnore": ignored[rows] & bits[:, None],
                "dtScores": -rows,
                "gtIgnore": np.zeros(object_count, bool),
            }
        ]
        with redirect_stdout(io.StringIO()):
            evaluation.accumulate()
        yield thresholds, evaluation.eval
