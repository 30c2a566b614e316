"""COCO's twelve figures, from pycocotools.

It is fed a little at a time, since it keeps several Python objects for each detection that it is given.
"""

import io
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.boxes import area as box_area
from jsk_dl_perception.datasets.labels.annotations import CROWD, DIFFICULT, Table

FIGURES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
PARAMS: Any = Params("bbox")
#: For each range of area, one bit for each IoU. `rank` is the place among the frame's detections of its class.
FIELDS = [("rank", "u1"), ("matched", "u2", 4), ("ignored", "u2", 4)]
BITS = 1 << np.arange(len(PARAMS.iouThrs), dtype=np.uint16)
_RANGES = np.array(PARAMS.areaRng)
# A box that overlaps no object this much is matched at no IoU, so pycocotools need not try it.
_NEAR = 0.49
_BATCH = 2000
_LARGE = 20_000
# The ranges of area and the limits on detections that the twelve use.
_CASES = ((0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (3, 2))


class Matcher:
    """Fills in FIELDS of the marks, and counts the objects of each class in each range of area."""

    def __init__(self, marks: Table, class_count: int) -> None:
        self.objects = np.zeros((class_count, len(_RANGES)), np.int64)
        self._marks = marks
        self._classes = list[int]()
        self._truth = list[dict[str, Any]]()
        self._found = list[dict[str, Any]]()

    def add(self, start: int, found: Table, objects: Table, overlap: Array) -> None:
        """Take a frame, whose marks begin at `start`. `overlap` is 0 between classes."""
        marks = self._marks[start : start + len(found)]
        names = found["name"]
        sizes = box_area(found["box"].astype(np.float64))[:, None]
        order = np.argsort(names, kind="stable")
        ranks = np.arange(len(found)) - np.searchsorted(names[order], names[order])
        marks["rank"][order] = ranks.clip(max=PARAMS.maxDets[-1])
        marks["ignored"] = BITS.sum() * ((sizes < _RANGES[:, 0]) | (sizes > _RANGES[:, 1]))
        near = (overlap >= _NEAR).any(axis=1) & (marks["rank"] < PARAMS.maxDets[-1])
        # To pycocotools each class of each frame is an image.
        images = {name: len(self._classes) + place for place, name in enumerate(set(objects["name"].tolist()))}
        self._classes += images
        for row in objects:
            entry = _entry(row, images, len(self._truth)) | {"iscrowd": int(row["kind"] == CROWD)}
            # An object outside every range of area is ignored, as a difficult one must be.
            area = -1 if row["kind"] == DIFFICULT else entry["area"] if np.isnan(row["area"]) else row["area"]
            self._truth.append(entry | {"area": area})
        self._found += [_entry(found[index], images, start + index) for index in np.flatnonzero(near).tolist()]
        if len(self._truth) + len(self._found) > _BATCH:
            self.flush()

    def flush(self) -> None:
        """Match what has been added. Call it after the last frame."""
        if not self._classes:
            return
        with redirect_stdout(io.StringIO()):
            evaluation = COCOeval(self._dataset(self._truth), self._dataset(self._found), "bbox")
            evaluation.evaluate()
        for image in evaluation.evalImgs:
            size = PARAMS.areaRng.index(image["aRng"])
            rows = np.array(image["dtIds"], np.int64) - 1
            self.objects[self._classes[image["image_id"]], size] += np.count_nonzero(image["gtIgnore"] == 0)
            self._marks["matched"][rows, size] = BITS @ (image["dtMatches"] > 0)
            self._marks["ignored"][rows, size] = BITS @ image["dtIgnore"]
        self._classes = []
        self._truth = []
        self._found = []

    def _dataset(self, entries: list[dict[str, Any]]) -> Any:
        dataset: Any = COCO()
        images = [{"id": number} for number in range(len(self._classes))]
        dataset.dataset = {"images": images, "categories": [{"id": 1}], "annotations": entries}
        dataset.createIndex()
        return dataset


def _entry(row: Any, images: dict[int, int], number: int) -> dict[str, Any]:
    left, top, right, bottom = row["box"].tolist()
    box = [left, top, right - left, bottom - top]
    # To pycocotools an id of 0 means "no match".
    ids = {"id": number + 1, "image_id": images[int(row["name"])], "category_id": 1}
    return ids | {"bbox": box, "area": box[2] * box[3], "score": float(row["score"])}


@dataclass(frozen=True)
class Accumulated:
    """As pycocotools has them: by IoU, [point of recall,] class, range of area and limit. -1 is "no objects"."""

    precision: Array
    recall: Array

    def figures(self) -> dict[str, float | None]:
        """The twelve. One for which there is no object is None."""
        evaluation: Any = COCOeval(iouType="bbox")
        evaluation.eval = {"precision": self.precision, "recall": self.recall}
        with redirect_stdout(io.StringIO()):
            evaluation.summarize()
        return {
            name: float(value) if value >= 0 else None for name, value in zip(FIGURES, evaluation.stats, strict=True)
        }


def accumulate(marks: Table, objects: Array) -> Accumulated:
    """Precision and recall from the marks, with the counts that `Matcher` made."""
    recall = -np.ones((len(BITS), *objects.shape, len(PARAMS.maxDets)))
    precision = -np.ones((len(BITS), len(PARAMS.recThrs), *recall.shape[1:]))
    for name in np.flatnonzero(objects.any(axis=1)):
        rows = np.flatnonzero(marks["name"] == name)
        rows = rows[np.argsort(-marks["score"][rows], kind="stable")]
        for size, limit in _CASES:
            chosen = rows[marks["rank"][rows] < PARAMS.maxDets[limit]]
            for ious, result in _accumulate(
                marks["matched"][chosen, size], marks["ignored"][chosen, size], objects[name, size]
            ):
                precision[ious, :, name, size, limit] = result["precision"][:, :, 0, 0, 0]
                recall[ious, name, size, limit] = result["recall"][:, 0, 0, 0]
    return Accumulated(precision, recall)


def _accumulate(matched: Array, ignored: Array, objects: int) -> Iterator[tuple[slice, Any]]:
    """For one class, whose detections are best first."""
    step = 1 if len(matched) > _LARGE else len(BITS)
    for ious in (slice(first, first + step) for first in range(0, len(BITS) if objects else 0, step)):
        bits = BITS[ious]
        # Neither what is ignored nor the false alarms after the last hit change any figure.
        counts = ~ignored & bits.sum(dtype=np.uint16)
        counts[np.flatnonzero(matched & counts).max(initial=-1) + 1 :] = 0
        rows = np.flatnonzero(counts)
        evaluation: Any = COCOeval(iouType="bbox")
        params = evaluation._paramsEval = evaluation.params
        params.imgIds = [0]
        params.catIds = [1]
        params.areaRng = params.areaRng[:1]
        params.iouThrs = params.iouThrs[ious]
        params.maxDets = [len(rows)]
        image = {"dtMatches": matched[rows] & bits[:, None], "dtIgnore": ignored[rows] & bits[:, None]}
        evaluation.evalImgs = [image | {"dtScores": -rows, "gtIgnore": np.zeros(objects, bool)}]
        with redirect_stdout(io.StringIO()):
            evaluation.accumulate()
        yield ious, evaluation.eval
