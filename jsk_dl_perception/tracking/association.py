"""Associating detections with tracks: IoU decides which pairs are possible, and colour helps to choose among them."""

from typing import Any

import cv2
import lap
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.boxes import iou, pairwise_iou
from jsk_dl_perception.tracking.kalman import Floats

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
UNMATCHED = -1
# Buffered IoU: boxes grow by this much of their size on each side, since at a robot's frame rates they may not touch.
_BUFFER = 0.3
# The share of the buffered IoU in a pair's similarity. The rest is the plain IoU.
_BUFFERED_WEIGHT = 0.1
# A mean difference of this many grey levels divides a pair's similarity by e.
_COLOUR_SCALE = 20
# Where a box's colours are sampled, as fractions of its size. Its edges are mostly background.
_SAMPLE_X = np.linspace(0.3, 0.7, 4)
_SAMPLE_Y = np.linspace(0.1, 0.9, 16)
_BANDS = 4
_SAMPLES_PER_BAND = len(_SAMPLE_X) * len(_SAMPLE_Y) // _BANDS
_MEAN_WEIGHTS = np.full(_SAMPLES_PER_BAND, 1 / _SAMPLES_PER_BAND)
APPEARANCE_SIZE = 3 * _BANDS
_NO_MAP: Any = None


def appearance_features(pixels: NDArray[Any], boxes: Floats) -> Floats:
    """Return [N, APPEARANCE_SIZE]: the mean colour of four bands of each box, from top to bottom, in 8-bit levels."""
    if not len(boxes):
        return np.zeros((0, APPEARANCE_SIZE))
    left, top, right, bottom = boxes.T[:, :, None]
    points = np.empty((len(boxes), len(_SAMPLE_Y), len(_SAMPLE_X), 2), np.int16)
    points[..., 0] = (left + (right - left) * _SAMPLE_X)[:, None]
    points[..., 1] = (top + (bottom - top) * _SAMPLE_Y)[:, :, None]
    # NumPy's indexing would take a fifth of the tracker's time.
    samples = cv2.remap(pixels, points.reshape(len(boxes), -1, 2), _NO_MAP, cv2.INTER_NEAREST)
    means = _MEAN_WEIGHTS @ samples.reshape(len(boxes) * _BANDS, _SAMPLES_PER_BAND, -1)
    if pixels.dtype == np.uint16:
        means /= 256
    colours = means[:, :3] if means.shape[1] > 2 else means[:, [0, 0, 0]]
    return np.asarray(colours).reshape(-1, APPEARANCE_SIZE)


def occlusion_of(boxes: Floats, occluders: Mask) -> Floats:
    """Return each box's highest IoU with another box that is among the `occluders`."""
    ious = pairwise_iou(boxes, boxes) * occluders
    np.fill_diagonal(ious, 0)
    return np.asarray(ious.max(axis=1, initial=0))


class Association:
    """The matching of one frame's detections to the tracks, made in several rounds. Each is matched at most once."""

    def __init__(
        self, predicted: Floats, track_features: Floats, detected: Floats, detection_features: Floats, allowed: Mask
    ) -> None:
        """Take the tracks' predicted boxes and the detected ones. `allowed` is [tracks, detections]."""
        buffered = pairwise_iou(_buffered(predicted), _buffered(detected)) * allowed
        # Only the pairs that overlap are kept, as parallel arrays.
        tracks, detections = np.nonzero(buffered)
        self._tracks = tracks
        self._detections = detections
        self._buffered_iou = buffered[tracks, detections]
        plain_iou = iou(predicted[tracks], detected[detections])
        colour_distance = np.abs(track_features[tracks] - detection_features[detections]).sum(axis=1)
        colour_similarity = np.exp(colour_distance / (-_COLOUR_SCALE * APPEARANCE_SIZE))
        overlap = _BUFFERED_WEIGHT * self._buffered_iou + (1 - _BUFFERED_WEIGHT) * plain_iou
        self._similarity = overlap * colour_similarity
        #: Each track's detection and each detection's track, or UNMATCHED.
        self.detection_of = np.full(len(predicted), UNMATCHED)
        self.track_of = np.full(len(detected), UNMATCHED)

    def match(self, tracks: Mask, detections: Mask, min_iou: float) -> None:
        """Match those of these tracks and detections that are still free, for the highest total similarity."""
        free_tracks = tracks & (self.detection_of == UNMATCHED)
        free_detections = detections & (self.track_of == UNMATCHED)
        free = free_tracks[self._tracks] & free_detections[self._detections]
        (candidates,) = (free & (self._buffered_iou > min_iou)).nonzero()
        if not len(candidates):
            return
        rows = self._tracks[candidates]
        columns = self._detections[candidates]
        # Most pairs have no competitor, and the solver's time grows with the cube of its size.
        contested = (np.bincount(rows)[rows] > 1) | (np.bincount(columns)[columns] > 1)
        self._record(rows[~contested], columns[~contested])
        if contested.any():
            similarity = self._similarity[candidates[contested]]
            self._record(*_solve_assignment(rows[contested], columns[contested], similarity))

    def _record(self, tracks: Indices, detections: Indices) -> None:
        self.detection_of[tracks] = detections
        self.track_of[detections] = tracks


def _solve_assignment(rows: Indices, columns: Indices, similarity: Floats) -> tuple[Indices, Indices]:
    """Return the pairs, among those given, with the highest total similarity."""
    (tracks,) = np.bincount(rows).nonzero()
    (detections,) = np.bincount(columns).nonzero()
    cost = np.zeros((len(tracks), len(detections)))
    cost[tracks.searchsorted(rows), detections.searchsorted(columns)] = -similarity
    _, chosen, _ = lap.lapjv(cost, extend_cost=True)
    # The solver also assigns pairs that were not given, whose cost is 0.
    given = (chosen >= 0) & (cost[np.arange(len(tracks)), chosen] < 0)
    return tracks[given], detections[chosen[given]]


def _buffered(boxes: Floats) -> Floats:
    margin = (boxes[:, 2:] - boxes[:, :2]) * _BUFFER
    return np.concatenate([boxes[:, :2] - margin, boxes[:, 2:] + margin], axis=1)
