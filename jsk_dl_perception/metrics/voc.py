"""Pascal VOC's matching, and the metrics that follow from it: AP, and precision, recall and F1 at a threshold."""

from typing import NamedTuple

import numpy as np

from jsk_dl_perception.boxes import Array

#: The outcome of matching a detection.
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = range(3)
#: The three forms of AP that Darknet's `-points` chooses between, with the recalls at which each samples precision.
# Each point is the nearest float to its fraction, as a recall is. Steps of 0.1 would pass 0.3 and 0.7 by a hair.
RECALL_POINTS = {"all_points": None, "11_points": np.arange(11) / 10, "101_points": np.arange(101) / 100}
_THRESHOLD_DIGITS = range(2, 10)


def match(ious: Array, is_crowd: Array, is_difficult: Array, iou_threshold: float) -> tuple[Array, Array]:
    """Return each detection's outcome, and the index of the object that it overlaps most.

    `ious` has a row for each detection, best first, and a column for each object. It is 0 between classes.
    A detection can match only the object that it overlaps most. If a better one has that, it is a false positive.
    """
    outcomes = np.full(len(ious), FALSE_POSITIVE, np.uint8)
    if not ious.size:
        return outcomes, np.zeros(len(ious), np.intp)
    single_ious = np.where(is_crowd, 0, ious)
    nearest = single_ious.argmax(axis=1)
    is_close = single_ious.max(axis=1) >= iou_threshold
    in_crowd = (ious[:, is_crowd] >= iou_threshold).any(axis=1)
    outcomes[in_crowd | (is_close & is_difficult[nearest])] = IGNORED
    candidates = np.flatnonzero(is_close & ~(is_crowd | is_difficult)[nearest])
    _, first_of_each_object = np.unique(nearest[candidates], return_index=True)
    outcomes[candidates[first_of_each_object]] = TRUE_POSITIVE
    return outcomes, nearest


def precision_recall_curve(scores: Array, outcomes: Array, object_count: int) -> tuple[Array, Array]:
    """Return the recall and the precision at each true positive of one class, best first."""
    ranked = outcomes[np.argsort(-scores, kind="stable")]
    detections_so_far = np.flatnonzero(ranked[ranked != IGNORED] == TRUE_POSITIVE) + 1
    true_positives = np.arange(1, len(detections_so_far) + 1)
    return true_positives / object_count, true_positives / detections_so_far


def average_precision(recall: Array, precision: Array, points: Array | None) -> Array:
    """Return the mean interpolated precision over `points` of recall, or over all recalls, along the last axis."""
    covered = recall if points is None else np.searchsorted(points, recall, side="right") / len(points)
    return np.asarray((_interpolate(precision) * np.diff(covered, prepend=0)).sum(axis=-1))


def precision_at(points: Array, recall: Array, precision: Array) -> Array:
    """Return the interpolated precision at points of recall. It is 0 at those that are never reached."""
    return np.asarray(np.append(_interpolate(precision), 0)[np.searchsorted(recall, points)])


def _interpolate(precision: Array) -> Array:
    """Return the best precision at each recall or any higher one, along the last axis."""
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]


class OperatingPoint(NamedTuple):
    """The counts for the detections that score above a threshold. A ratio that would divide by 0 is None."""

    threshold: float
    true_positives: int
    false_positives: int
    false_negatives: int

    @property
    def precision(self) -> float | None:
        """The share of the detections that are right."""
        return _ratio(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> float | None:
        """The share of the objects that were found."""
        return _ratio(self.true_positives, self.true_positives + self.false_negatives)

    @property
    def f1(self) -> float | None:
        """The harmonic mean of precision and recall."""
        return _ratio(2 * self.true_positives, 2 * self.true_positives + self.false_positives + self.false_negatives)


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


class ThresholdSweep:
    """Gives the operating points of the matched detections of one class, or of all classes together."""

    def __init__(self, scores: Array, outcomes: Array, object_count: int) -> None:
        self._true_scores = np.sort(scores[outcomes == TRUE_POSITIVE])
        self._false_scores = np.sort(scores[outcomes == FALSE_POSITIVE])
        self._object_count = object_count

    def at(self, threshold: float) -> OperatingPoint:
        """Return the operating point of the detections that score above the threshold."""
        true_positives = _count_above(self._true_scores, threshold)
        return OperatingPoint(
            threshold,
            true_positives=true_positives,
            false_positives=_count_above(self._false_scores, threshold),
            false_negatives=self._object_count - true_positives,
        )

    def best_f1(self, min_score: float) -> OperatingPoint | None:
        """Return the operating point with the best F1, or None if there is no true positive.

        Detections were kept only above `min_score`, so its threshold is never lower.
        """
        true_scores = self._true_scores
        false_scores = self._false_scores
        if not len(true_scores):
            return None
        # F1 peaks where the last detection that is kept is a true positive, so only their scores are tried.
        true_positives = len(true_scores) - np.searchsorted(true_scores, true_scores)
        false_positives = len(false_scores) - np.searchsorted(false_scores, true_scores)
        f1 = 2 * true_positives / (true_positives + false_positives + self._object_count)
        lowest_kept = true_scores[f1.argmax()]
        highest_dropped = max(
            float(scores[scores < lowest_kept].max(initial=min_score)) for scores in (true_scores, false_scores)
        )
        return self.at(_threshold_between(highest_dropped, float(lowest_kept)))


def _count_above(sorted_scores: Array, threshold: float) -> int:
    return len(sorted_scores) - int(np.searchsorted(sorted_scores, np.float32(threshold), side="right"))


def _threshold_between(dropped: float, kept: float) -> float:
    """Return the middle of two scores, with as few digits as keep it between them."""
    for digits in _THRESHOLD_DIGITS:
        middle = round((dropped + kept) / 2, digits)
        if np.float32(dropped) <= np.float32(middle) < np.float32(kept):
            return middle
    return dropped
