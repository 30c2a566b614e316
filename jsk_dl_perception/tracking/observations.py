"""What one frame's detections tell the tracker."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.boxes import iou
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.camera import Floats
from jsk_dl_perception.tracking.appearance import appearance_features
from jsk_dl_perception.tracking.association import Mask, cut_sides
from jsk_dl_perception.tracking.overlaps import Indices, overlapping_pairs

# Boxes of different classes whose IoU is above this show one object.
_DUPLICATE_IOU = 0.8
# A box that scores less than this share of its neighbour is not taken to occlude it.
_OCCLUDER_SCORE = 0.75


@dataclass(frozen=True)
class Observations:
    """Parallel arrays with one row for each detection."""

    boxes: Floats
    scores: NDArray[np.float32]
    classes: Indices
    features: Floats
    #: [N, 4]: which sides of the box the edge of the image cuts.
    is_cut: Mask
    #: The index of the best box that shows the same object, which is its own unless it is a duplicate.
    best: Indices
    #: Its highest IoU with the box of another object, of which the detector is at least about as sure.
    occlusion: Floats

    @classmethod
    def of(cls, found: Detections, classes: Indices, pixels: NDArray[np.uint8], view: Floats) -> "Observations":
        """Describe detections of these classes, which were looked for in the rectangle `view` of a frame."""
        boxes = found.boxes.astype(np.float64)
        first, second = overlapping_pairs(boxes, boxes)
        distinct = first != second
        first = first[distinct]
        second = second[distinct]
        ious = iou(boxes[first], boxes[second])
        same_object = (ious > _DUPLICATE_IOU) & (classes[first] != classes[second])
        best = _best_of_groups(found.scores, first[same_object], second[same_object])
        occludes = ~same_object & (found.scores[second] > _OCCLUDER_SCORE * found.scores[first])
        occlusion = np.zeros(len(boxes))
        np.maximum.at(occlusion, first[occludes], ious[occludes])
        return cls(
            boxes, found.scores, classes, appearance_features(pixels, boxes), cut_sides(boxes, view), best, occlusion
        )

    @cached_property
    def is_duplicate(self) -> Mask:
        """Whether a better box of another class shows the same object."""
        return np.asarray(self.best != np.arange(len(self.best)))

    def have_class(self, detections: Indices, classes: Indices) -> Mask:
        """Return whether each of these detections, or one of its duplicates, has the class beside it."""
        result = self.classes[detections] == classes
        duplicates = self.is_duplicate
        if duplicates.any():
            count = len(self.best)
            result |= np.isin(classes * count + detections, (self.classes * count + self.best)[duplicates])
        return np.asarray(result)


def _best_of_groups(scores: NDArray[np.float32], first: Indices, second: Indices) -> Indices:
    """Return the best box that each is joined to by these pairs, each of which is given both ways."""
    if not len(first):
        return np.arange(len(scores))
    order = np.argsort(-scores, kind="stable")
    best_ranks = np.argsort(order)
    np.minimum.at(best_ranks, first, best_ranks[second])
    best = order[best_ranks]
    while (best != best[best]).any():
        best = best[best]
    return best
