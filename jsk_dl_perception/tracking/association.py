"""Associating detections with tracks: IoU decides which pairs are possible, and colour helps to choose among them."""

from typing import NamedTuple

import lap
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.boxes import iou
from jsk_dl_perception.geometry3d.camera import Floats
from jsk_dl_perception.tracking.appearance import colour_distance
from jsk_dl_perception.tracking.overlaps import Indices, overlapping_pairs

Mask = NDArray[np.bool_]
UNMATCHED = -1
# Buffered IoU: boxes grow by this much of their size on each side, since at a robot's frame rates they may not touch.
_BUFFER = 0.3
_TO_BUFFERED = (1 + _BUFFER) * np.eye(4) - _BUFFER * np.roll(np.eye(4), 2, axis=0)
# The share of the buffered IoU in a pair's similarity. The rest is the plain IoU.
_BUFFERED_WEIGHT = 0.1
# A mean difference of this many grey levels divides a pair's similarity by e.
_COLOUR_SCALE = 30
# A detector ends a box within this share of the image's longer side from the edge that cuts its object.
_EDGE_TOLERANCE = 0.005
# The solver's time grows with the cube of its size, so a larger problem is solved greedily.
_MAX_SOLVER_SIZE = 400


class Candidates(NamedTuple):
    """The boxes of one side of an association, which of their sides are cut, and their appearance."""

    boxes: Floats
    is_cut: Mask
    features: Floats


def cut_sides(boxes: Floats, view: Floats) -> Mask:
    """Return [N, 4]: whether a box's left, top, right and bottom side lie on the edge of the rectangle `view`."""
    return np.asarray(np.abs(boxes - view) < _EDGE_TOLERANCE * (view[2:] - view[:2]).max())


def complete_boxes(boxes: Floats, is_cut: Mask, expected: Floats) -> Floats:
    """Return boxes with their cut sides moved out to the expected boxes' size.

    An object that leaves the image would otherwise seem to shrink, and to move at half its speed.
    """
    if not is_cut.any():
        return boxes
    missing = np.maximum(expected[:, 2:] - expected[:, :2] - (boxes[:, 2:] - boxes[:, :2]), 0)
    # Where opposite sides are cut, they share it.
    missing /= 1 + (is_cut[:, :2] & is_cut[:, 2:])
    return np.asarray(boxes + is_cut * np.concatenate([-missing, missing], axis=1))


class Association:
    """The matching of one frame's detections to the tracks, made in several rounds. Each is matched at most once.

    Only the pairs that overlap are kept, as parallel arrays.
    """

    def __init__(self, predicted: Candidates, detected: Candidates) -> None:
        tracks, detections = overlapping_pairs(_buffered(predicted.boxes), _buffered(detected.boxes))
        #: Each pair's track and detection.
        self.tracks = tracks
        self.detections = detections
        visible = detected.boxes[detections]
        expected = complete_boxes(predicted.boxes[tracks], predicted.is_cut[tracks], visible)
        whole = complete_boxes(visible, detected.is_cut[detections], expected)
        self.iou, self.buffered_iou = iou(
            np.array([expected, _buffered(expected)]), np.array([whole, _buffered(whole)])
        )
        self.colour_distance = colour_distance(predicted.features[tracks], detected.features[detections])
        overlap = _BUFFERED_WEIGHT * self.buffered_iou + (1 - _BUFFERED_WEIGHT) * self.iou
        self._similarity = overlap * np.exp(self.colour_distance / -_COLOUR_SCALE)
        #: Which pairs have neither been matched yet.
        self.are_free: Mask = np.ones(len(tracks), bool)
        #: Each track's detection and each detection's track, or UNMATCHED.
        self.detection_of = np.full(len(predicted.boxes), UNMATCHED)
        self.track_of = np.full(len(detected.boxes), UNMATCHED)

    def match(self, pairs: Mask, weights: NDArray[np.float32]) -> None:
        """Among these pairs, match the tracks and detections that are still free, for the highest total similarity.

        `weights` has a factor for each pair's similarity.
        """
        (candidates,) = (self.are_free & pairs).nonzero()
        if not len(candidates):
            return
        rows = self.tracks[candidates]
        columns = self.detections[candidates]
        # Most pairs have no competitor, and need no solver.
        contested = np.bincount(rows)[rows] + np.bincount(columns)[columns] > 2
        if contested.any():
            similarity = (self._similarity * weights)[candidates[contested]]
            self._record(*_solve_assignment(rows[contested], columns[contested], similarity))
            rows = rows[~contested]
            columns = columns[~contested]
        self._record(rows, columns)
        self.are_free = (self.detection_of[self.tracks] == UNMATCHED) & (self.track_of[self.detections] == UNMATCHED)

    def _record(self, tracks: Indices, detections: Indices) -> None:
        self.detection_of[tracks] = detections
        self.track_of[detections] = tracks


def _solve_assignment(rows: Indices, columns: Indices, similarity: Floats) -> tuple[Indices, Indices]:
    """Return the pairs, among those given, with the highest total similarity."""
    (tracks,) = np.bincount(rows).nonzero()
    (detections,) = np.bincount(columns).nonzero()
    size = max(len(tracks), len(detections))
    if size > _MAX_SOLVER_SIZE:
        return _solve_greedily(rows, columns, similarity)
    cost = np.zeros((size, size))
    cost_rows = tracks.searchsorted(rows)
    cost_columns = detections.searchsorted(columns)
    cost[cost_rows, cost_columns] = -similarity
    # The solver also assigns pairs that were not given, whose cost is 0.
    column_of_row, _ = lap.lapjv(cost, return_cost=False)
    chosen = column_of_row[cost_rows] == cost_columns
    return rows[chosen], columns[chosen]


def _solve_greedily(rows: Indices, columns: Indices, similarity: Floats) -> tuple[Indices, Indices]:
    """Take the most similar pair that is still free, again and again."""
    order = np.argsort(-similarity)
    column_of: dict[int, int] = {}
    taken: set[int] = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in column_of and column not in taken:
            column_of[row] = column
            taken.add(column)
    return np.fromiter(column_of.keys(), np.intp), np.fromiter(column_of.values(), np.intp)


def _buffered(boxes: Floats) -> Floats:
    return np.asarray(boxes @ _TO_BUFFERED)
