"""HOTA, IDF1 and MOTA of tracks, computed by the motrics library under MOTChallenge's rules."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import compress
from typing import Any, NamedTuple

import lap
import numpy as np

from jsk_dl_perception.boxes import Array, pairwise_iou

#: From this IoU on, IDF1 and MOTA match a box to an object. HOTA averages over thresholds of its own.
MIN_IOU = 0.5


class TrackRows(NamedTuple):
    """The boxes of one sequence, a row for each object in each frame. No id may appear twice in a frame."""

    #: Integers [N] that grow with time. The rows may be in any order.
    frames: Array
    #: Integers [N].
    track_ids: Array
    #: [N, 4]: x1, y1, x2, y2.
    boxes: Array


@dataclass(frozen=True)
class TrackScores:
    """The counts that the metrics are made of. Those of HOTA have a value for each of its IoU thresholds."""

    objects: int
    boxes: int
    false_positives: int
    false_negatives: int
    id_switches: int
    id_true_positives: int
    hota_true_positives: Array
    #: The association accuracy, summed over the true positives.
    association: Array

    @property
    def hota(self) -> float:
        """The geometric mean of detection and association accuracy."""
        return float(np.sqrt(self._detection_accuracies * self._association_accuracies).mean())

    @property
    def detection_accuracy(self) -> float:
        """HOTA's DetA."""
        return float(self._detection_accuracies.mean())

    @property
    def association_accuracy(self) -> float:
        """HOTA's AssA."""
        return float(self._association_accuracies.mean())

    @property
    def idf1(self) -> float:
        """The F1 score of the boxes, when each object may keep only one track."""
        return 2 * self.id_true_positives / max(1, self.objects + self.boxes)

    @property
    def mota(self) -> float:
        """One less the errors for each labelled box. It can be negative."""
        errors = self.false_positives + self.false_negatives + self.id_switches
        return (self.objects - errors) / max(1, self.objects)

    @property
    def _detection_accuracies(self) -> Array:
        union = self.objects + self.boxes - self.hota_true_positives
        return np.asarray(self.hota_true_positives / np.maximum(1, union))

    @property
    def _association_accuracies(self) -> Array:
        return np.asarray(self.association / np.maximum(1, self.hota_true_positives))


def score_tracks(
    truth: TrackRows,
    tracks: TrackRows,
    is_ignored: Array | None = None,
    is_crowd: Array | None = None,
    is_dropped: Array | None = None,
) -> TrackScores:
    """Score the tracks of one sequence against its ground truth.

    An object that `is_ignored` marks need not be found, and the box that matches it is no error, as with MOTChallenge's
    distractors. One that `is_crowd` marks excuses every unmatched box that lies mostly inside it. One that
    `is_dropped` marks need not be found either, but excuses nothing.
    """
    # Here, so that an install from before it was in the `eval` extra still scores detections.
    import motrics

    unmarked = np.zeros(len(truth.frames), bool)
    is_ignored, is_crowd, is_dropped = (
        unmarked if each is None else each for each in (is_ignored, is_crowd, is_dropped)
    )
    excuses = (is_ignored | is_crowd) & ~is_dropped
    object_ids = []
    track_ids = []
    object_boxes = []
    track_boxes = []
    for objects, found in _rows_by_frame(truth.frames, tracks.frames):
        if len(found) and excuses[objects].any():
            excused = _excused(truth.boxes[objects], excuses[objects], is_crowd[objects], tracks.boxes[found])
            found = found[~excused]
        objects = objects[~(excuses[objects] | is_dropped[objects])]
        object_ids.append(truth.track_ids[objects].astype(np.int64).tolist())
        track_ids.append(tracks.track_ids[found].astype(np.int64).tolist())
        object_boxes.append(truth.boxes[objects].astype(np.float64))
        track_boxes.append(tracks.boxes[found].astype(np.float64))

    hota = motrics.compute_hota(object_ids, object_boxes, track_ids, track_boxes)
    candidates = _identity_candidates(object_ids, track_ids, map(pairwise_iou, object_boxes, track_boxes))
    is_candidate = [[track in candidates for track in of_frame] for of_frame in track_ids]
    candidate_ids = [list(compress(ids, kept)) for ids, kept in zip(track_ids, is_candidate, strict=True)]
    candidate_boxes = [boxes[np.array(kept, bool)] for boxes, kept in zip(track_boxes, is_candidate, strict=True)]
    identity = motrics.compute_identity(object_ids, object_boxes, candidate_ids, candidate_boxes, MIN_IOU)
    matches = list(_clear_matches(object_ids, track_ids, map(pairwise_iou, object_boxes, track_boxes)))
    clear = motrics.compute_clear_from_similarity(object_ids, track_ids, matches, MIN_IOU)
    true_positives = np.array(hota.hota_tp_alphas)
    return TrackScores(
        objects=hota.num_gt,
        boxes=hota.num_pred,
        false_positives=clear.num_false_positives,
        false_negatives=clear.num_misses,
        id_switches=clear.num_switches,
        id_true_positives=identity.idtp,
        hota_true_positives=true_positives,
        association=true_positives * hota.assa_alphas,
    )


def combine_scores(parts: Sequence[TrackScores]) -> TrackScores:
    """Return the scores of one or more sequences or classes together. As in TrackEval, their counts are added."""
    sums: list[Any] = [sum(counts) for counts in zip(*map(astuple, parts), strict=True)]
    return TrackScores(*sums)


def _rows_by_frame(first: Array, second: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the row numbers of two tables for each frame that either has, in the order of time."""
    frames = np.union1d(first, second)

    def split(column: Array) -> list[Array]:
        order = np.argsort(column, kind="stable")
        return np.split(order, np.searchsorted(column[order], frames[1:]))

    yield from zip(split(first), split(second), strict=True)


def _excused(objects: Array, excuses: Array, is_crowd: Array, boxes: Array) -> Array:
    """Return which of a frame's boxes belong to an object that excuses them, or to a crowd."""
    shares_inside = pairwise_iou(boxes, objects[is_crowd], is_crowd[is_crowd])
    excused = np.asarray((shares_inside > MIN_IOU).any(axis=1))
    rows, columns = _assign(pairwise_iou(objects[~is_crowd], boxes))
    excused[columns] = excuses[~is_crowd][rows]
    return excused


def _identity_candidates(object_ids: list[list[int]], track_ids: list[list[int]], ious: Iterable[Array]) -> set[int]:
    """Return the tracks that IDF1 may give to an object: those that fit several, and the longest of each one's others.

    motrics takes memory by the square of the number of tracks, and a long recording has tens of thousands.
    """
    frame_counts = Counter[tuple[int, int]]()
    for objects, tracks, frame_ious in zip(object_ids, track_ids, ious, strict=True):
        frame_counts.update((objects[row], tracks[column]) for row, column in np.argwhere(frame_ious >= MIN_IOU))
    object_counts = Counter(track for _, track in frame_counts)
    longest: dict[int, int] = {}
    for (each, track), _ in frame_counts.most_common():
        if object_counts[track] == 1:
            longest.setdefault(each, track)
    return {track for track, count in object_counts.items() if count > 1} | set(longest.values())


def _clear_matches(
    object_ids: list[list[int]], track_ids: list[list[int]], ious: Iterable[Array]
) -> Iterator[list[list[bool]]]:
    """Yield for each frame which pairs of object and box MOTA counts as matched. Those of the frame before come first.

    motrics 0.3 would rather make one more pair than keep a match, and so counts id switches that TrackEval does not.
    """
    previous: dict[int, int] = {}
    for objects, tracks, frame_ious in zip(object_ids, track_ids, ious, strict=True):
        is_match = np.zeros(frame_ious.shape, bool)
        if is_match.size:
            continues = np.array([[previous.get(each) == track for track in tracks] for each in objects])
            rows, columns = _assign(frame_ious, bonus=continues * len(objects))
            is_match[rows, columns] = True
            previous = {objects[row]: tracks[column] for row, column in zip(rows, columns, strict=True)}
        yield is_match.tolist()


def _assign(ious: Array, bonus: Array | int = 0) -> tuple[Array, Array]:
    """Return the rows and columns of the pairs, each of MIN_IOU or more, that have the largest sum of IoU and bonus."""
    if not ious.size:
        return np.zeros(0, int), np.zeros(0, int)
    gains = np.where(ious >= MIN_IOU, ious + bonus, 0)
    columns = lap.lapjv(-gains, extend_cost=True)[1]
    rows = np.flatnonzero(columns >= 0)
    rows = rows[gains[rows, columns[rows]] > 0]
    return rows, columns[rows]
