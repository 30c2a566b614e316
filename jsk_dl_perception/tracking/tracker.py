"""`Tracker`: one id for an object for as long as it is seen, by the method of ByteTrack (Zhang et al., ECCV 2022)."""

import math
import threading
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import NO_TRACK, Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import check_size
from jsk_dl_perception.settings import TrackingSettings
from jsk_dl_perception.tracking.association import (
    APPEARANCE_SIZE,
    UNMATCHED,
    Association,
    Mask,
    appearance_features,
    occlusion_of,
)
from jsk_dl_perception.tracking.kalman import Floats, KalmanFilter

#: A detection must score above this to continue a track.
MIN_TRACKED_SCORE = 0.1
# A detection counts as high-scoring from this far below the score that starts a track.
_HIGH_SCORE_MARGIN = 0.1
# The least buffered IoU of a match: for a high-scoring detection, a low-scoring one, and a track without a velocity.
_HIGH_SCORE_IOU = 0.2
_LOW_SCORE_IOU = 0.5
_UNCONFIRMED_IOU = 0.1
# How far a high-scoring detection moves its track's appearance. A low-scoring one often shows an occluder.
_APPEARANCE_RATE = 0.1
_CHANNEL_AXES = ((), (1,), (2,), (3,), (4,))
# A track is confirmed by its second detection.
_TRACK_DTYPE = np.dtype(
    [("id", "i8"), ("class", "i8"), ("seen_at", "f8"), ("appearance", "f8", APPEARANCE_SIZE), ("confirmed", "?")],
    align=True,
)


class Tracker:
    """The tracks of one camera. Ids count from 1, and none is given twice.

    The arguments are described in docs/settings.md. Raises InputError for a bad one.
    """

    def __init__(self, *, track_thresh: float | None = 0.7, track_timeout: float | None = 2.0) -> None:
        self.settings = TrackingSettings.parse({"track_thresh": track_thresh, "track_timeout": track_timeout})
        self._lock = threading.Lock()
        self._last_id = 0
        # Classes go by name, so that tracks outlast a change of model.
        self._class_numbers: dict[str, int] = {}
        self._start_sequence(None)

    def update(
        self, found: Detections, pixels: NDArray[Any], seconds: float, *, sequence: Hashable = None
    ) -> Detections:
        """Return the same detections with `track_ids`, which has -1 for those that belong to no track.

        `pixels` is the frame that they were found in, and `seconds` is when it was taken, on any clock. All tracks end
        when `sequence` or the frame's size changes. Raises InputError for a bad frame, box or time.
        """
        _check_input(found, pixels, seconds)
        with self._lock:
            key = (sequence, pixels.shape[:2])
            if key != self._sequence_key:
                self._start_sequence(key)
            self._predict(seconds)
            track_ids = np.full(len(found), NO_TRACK, np.int64)
            usable = found.scores > MIN_TRACKED_SCORE
            track_ids[usable] = self._associate(found if usable.all() else found[usable], pixels)
        return replace(found, track_ids=track_ids)

    def _start_sequence(self, key: object) -> None:
        self._sequence_key = key
        self._tracks: NDArray[Any] = np.zeros(0, _TRACK_DTYPE)
        self._filter = KalmanFilter()
        self._now = -math.inf

    def _predict(self, seconds: float) -> None:
        """End the tracks that have timed out, and move the others to this time."""
        before = self._now
        # A frame that is a little late takes no time.
        self._now = max(seconds, before)
        self._keep(self._now - self._tracks["seen_at"] <= self.settings.track_timeout)
        if len(self._tracks):
            self._filter.predict(self._now - before)

    def _associate(self, found: Detections, pixels: NDArray[Any]) -> NDArray[np.int64]:
        """Update the tracks with the detections, start new ones, and return each detection's track id."""
        tracks = self._tracks
        boxes = found.boxes.astype(np.float64)
        numbers = self._class_numbers
        classes = np.array([numbers.setdefault(label, len(numbers)) for label in found.labels], np.int64)
        features = appearance_features(pixels, boxes)
        high_score = found.scores > self.settings.track_thresh - _HIGH_SCORE_MARGIN

        same_class = tracks["class"][:, None] == classes
        association = Association(self._filter.boxes, tracks["appearance"], boxes, features, same_class)
        association.match(tracks["confirmed"], high_score, _HIGH_SCORE_IOU)
        association.match(tracks["confirmed"], ~high_score, _LOW_SCORE_IOU)
        association.match(~tracks["confirmed"], high_score, _UNCONFIRMED_IOU)

        (matched,) = (association.detection_of != UNMATCHED).nonzero()
        detections = association.detection_of[matched]
        track_ids = np.full(len(found), NO_TRACK, np.int64)
        track_ids[detections] = tracks["id"][matched]
        tracks["seen_at"][matched] = self._now
        tracks["confirmed"][matched] = True
        change = features[detections] - tracks["appearance"][matched]
        tracks["appearance"][matched] += _APPEARANCE_RATE * high_score[detections, None] * change
        self._filter.correct(matched, boxes[detections], occlusion_of(boxes, high_score)[detections])
        self._keep(tracks["confirmed"])

        (new,) = ((found.scores > self.settings.track_thresh) & (association.track_of == UNMATCHED)).nonzero()
        if len(new):
            track_ids[new] = self._start_tracks(boxes[new], classes[new], features[new])
        return track_ids

    def _start_tracks(self, boxes: Floats, classes: NDArray[np.int64], features: Floats) -> NDArray[np.int64]:
        track_ids = self._last_id + 1 + np.arange(len(boxes), dtype=np.int64)
        self._last_id += len(boxes)
        new = np.zeros(len(boxes), _TRACK_DTYPE)
        new["id"] = track_ids
        new["class"] = classes
        new["appearance"] = features
        new["seen_at"] = self._now
        self._tracks = np.concatenate([self._tracks, new])
        self._filter.add(boxes)
        return track_ids

    def _keep(self, mask: Mask) -> None:
        if not mask.all():
            self._tracks = self._tracks[mask]
            self._filter.keep(mask)


def _check_input(found: Detections, pixels: NDArray[Any], seconds: float) -> None:
    """Refuse what would corrupt the tracks for every later frame."""
    if not isinstance(pixels, np.ndarray):
        raise InputError(f"the frame must be a NumPy array, not {type(pixels).__name__}")
    if pixels.dtype not in (np.uint8, np.uint16) or pixels.ndim < 2 or pixels.shape[2:] not in _CHANNEL_AXES:
        raise InputError(
            f"the frame must be uint8 or uint16, [H, W] or [H, W, 1 to 4], not {pixels.dtype} {list(pixels.shape)}"
        )
    check_size(pixels.shape[1], pixels.shape[0])
    if not math.isfinite(seconds):
        raise InputError(f"seconds must be a finite number, not {seconds}")
    if not np.isfinite(found.boxes).all():
        raise InputError("a box to track is not finite")
