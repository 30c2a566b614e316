"""`Tracker`: one id for an object for as long as it is seen, by the method of BoT-SORT (Aharon et al., 2022)."""

import math
import threading
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import NO_TRACK, Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import check_size
from jsk_dl_perception.images.pixel_range import to_8_bits
from jsk_dl_perception.settings import USUAL_THRESHOLDS, ModelThresholds, ProcessorSettings
from jsk_dl_perception.tracking.association import UNMATCHED, Association, Candidates, Mask
from jsk_dl_perception.tracking.camera_motion import Viewpoint
from jsk_dl_perception.tracking.observations import Observations
from jsk_dl_perception.tracking.overlaps import Indices
from jsk_dl_perception.tracking.states import TrackStates
from jsk_dl_perception.tracking.tracks import Tracks

# The scores and votes here are for the usual models. For one that scores lower, `_score_scale` scales them.
_MIN_TRACKED_SCORE = 0.1
# A detection counts as high-scoring from this far below the score that gives an id at once.
_HIGH_SCORE_MARGIN = 0.1
# The least buffered IoU of a match: for a low-scoring detection, a high-scoring one, and that with a new track.
_LOW_SCORE_IOU = 0.5
_HIGH_SCORE_IOU = 0.2
_UNCONFIRMED_IOU = 0.1
# A detection of another class must have this IoU with the track, and differ by at most so many grey levels.
_OTHER_CLASS_IOU = 0.5
_OTHER_CLASS_COLOUR = 30
# An object that comes back into view must be within this share of its distance from where its track is.
_MAX_RETURN_ERROR = 0.25
# The least and the most frames in a row in which a weak box must be published to get an id.
_STEADY_FRAMES = (3, 30)
# Between them it takes so many for each unit of its scores' standard deviation, and far more as their mean falls.
_FRAMES_PER_DEVIATION = 40
_WEAKNESS_POWER = 4
# How far a detection moves its track's appearance. One that scores unusually low often shows an occluder, and does not.
_APPEARANCE_RATE = 0.1
_CHANNEL_AXES = ((), (1,), (2,), (3,), (4,))


def min_tracked_score(thresholds: ModelThresholds) -> float:
    """Return the score that a model's detection must be above to continue a track, unless it is published."""
    return _MIN_TRACKED_SCORE * _score_scale(thresholds)


def _score_scale(thresholds: ModelThresholds) -> float:
    """Return how high a model's scores run, as a share of a usual model's."""
    return thresholds.track / USUAL_THRESHOLDS.track


class Tracker:
    """The tracks of one camera. Ids count from 1, and none is given twice.

    The arguments are described in docs/settings.md. Raises InputError for a bad one.
    docs/python.md lists the members that are public. The others are for the package's own use.
    """

    def __init__(self, *, track_thresh: float | None = None, track_timeout: float | None = 2.0) -> None:
        self.settings = ProcessorSettings.parse({"track_thresh": track_thresh, "track_timeout": track_timeout})
        #: The positions and velocities in 3D. Whoever locates the detections updates them.
        self.states = TrackStates()
        self._lock = threading.Lock()
        # Those of the model of the frame that is being tracked.
        self._thresholds = USUAL_THRESHOLDS
        self._last_id = 0
        self._sequence_key: object = None
        self._tracks = Tracks((0, 0), self.states)
        self._label_names: Sequence[str] = ()
        # The model's id of each class that it has detected.
        self._class_ids: dict[str, int] = {}

    def update(
        self, found: Detections, pixels: NDArray[Any], seconds: float, *, sequence: Hashable = None
    ) -> Detections:
        """Return the same detections with `track_ids`, which has -1 for those that belong to no track.

        A tracked one has its track's class. `pixels` is the frame that they were found in, and `seconds` is when it was
        taken, on any clock. All tracks end when `sequence` or the frame's size changes. Raises InputError for a bad
        frame, box or time.
        """
        tracked, _ = self._track(found, pixels, seconds, sequence, viewpoint=None)
        return tracked

    def configure(self, settings: ProcessorSettings, label_names: Sequence[str]) -> None:
        """Take the settings of the next frames, and the names of their model's classes."""
        self.settings = settings
        if label_names is not self._label_names:
            self._label_names = label_names
            self._class_ids = {}

    def report(
        self, found: Detections, pixels: NDArray[Any], seconds: float, sequence: Hashable, viewpoint: Viewpoint | None
    ) -> Detections:
        """Do what `update` does, with the camera's pose if it is known, and return only the detections to publish."""
        tracked, repeats = self._track(found, pixels, seconds, sequence, viewpoint)
        is_published = tracked.scores > np.float32(found.thresholds.resolve_score(self.settings.score_thresh))
        if not self.settings.multi_label:
            is_published[repeats] = False
        return tracked[is_published]

    def _track(
        self, found: Detections, pixels: NDArray[Any], seconds: float, sequence: Hashable, viewpoint: Viewpoint | None
    ) -> tuple[Detections, Indices]:
        """Return the tracked detections, and the indices of those that repeat a tracked object under another class."""
        _check_input(found, pixels, seconds)
        if pixels.dtype == np.uint16:
            pixels = to_8_bits(pixels.reshape(*pixels.shape[:2], -1), self.settings.pixel_range)
        height, width = pixels.shape[:2]
        view = np.minimum(self.settings.roi or (0, 0, width, height), (width, height) * 2).astype(np.float64)
        with self._lock:
            self._thresholds = found.thresholds
            lowest = min(min_tracked_score(found.thresholds), self._published_score)
            (usable,) = (found.scores > np.float32(lowest)).nonzero()
            tracked = found if len(usable) == len(found) else found[usable]
            if (sequence, width, height) != self._sequence_key:
                self._sequence_key = (sequence, width, height)
                self._tracks = Tracks((width, height), self.states)
            tracks = self._tracks
            seen = Observations.of(tracked, tracks.classes.numbers_of(tracked.labels), pixels, view)
            tracks.predict(seconds, self.settings.track_timeout, pixels, seen.boxes, viewpoint)
            track_of = self._update_tracks(seen, self._associate(seen, tracked, viewpoint))
            result = self._with_tracks(found, usable, seen, track_of)
            # A track that is not confirmed ends with the first frame that should show it and does not.
            alive = tracks.are_confirmed
            alive[track_of[track_of != UNMATCHED]] = True
            if not alive.all():
                tracks.keep(alive | ((tracks.rows["id"] != NO_TRACK) & ~tracks.should_be_visible))
        return result

    @property
    def _published_score(self) -> float:
        return self._thresholds.resolve_score(self.settings.score_thresh)

    @property
    def _sure_score(self) -> float:
        """The score above which a box gets an id at once."""
        return self._thresholds.track if self.settings.track_thresh is None else self.settings.track_thresh

    @property
    def _high_score(self) -> float:
        return self._sure_score - _HIGH_SCORE_MARGIN * _score_scale(self._thresholds)

    def _associate(self, seen: Observations, found: Detections, viewpoint: Viewpoint | None) -> Indices:
        """Return the index of each detection's track, or UNMATCHED."""
        tracks = self._tracks
        predicted = Candidates(tracks.filter.boxes, tracks.rows["is_cut"], tracks.rows["appearance"])
        pairs = Association(predicted, Candidates(seen.boxes, seen.is_cut, seen.features))
        possible = ~tracks.rows["is_out_of_view"][pairs.tracks] & ~seen.is_duplicate[pairs.detections]
        if viewpoint:
            # The depth of a sliver at the image's edge is often the background's.
            is_whole = ~seen.is_cut[pairs.detections].any(axis=1)
            possible &= ~self._are_apart_in_3d(pairs, possible & is_whole, found, viewpoint)
        same_class = possible & seen.have_class(pairs.detections, tracks.classes.settled[pairs.tracks])
        confirmed = tracks.are_confirmed[pairs.tracks]
        scores = seen.scores[pairs.detections]
        is_high = scores > self._high_score

        near = pairs.buffered_iou > np.where(is_high, _HIGH_SCORE_IOU, _LOW_SCORE_IOU)
        pairs.match(same_class & confirmed & near, scores)
        near = pairs.buffered_iou > np.where(is_high, _UNCONFIRMED_IOU, _LOW_SCORE_IOU)
        pairs.match(same_class & ~confirmed & near, scores)
        pairs.match(possible & (pairs.iou > _OTHER_CLASS_IOU) & (pairs.colour_distance < _OTHER_CLASS_COLOUR), scores)
        return pairs.track_of

    def _are_apart_in_3d(self, pairs: Association, chosen: Mask, found: Detections, viewpoint: Viewpoint) -> Mask:
        """Return the chosen pairs whose track has been out of view, and whose detection's depth puts it elsewhere."""
        apart = np.zeros(len(chosen), bool)
        rows = self._tracks.rows
        (returning,) = (chosen & rows["has_left_view"][pairs.tracks]).nonzero()
        if viewpoint.locate and len(returning):
            track_ids = rows["id"][pairs.tracks[returning]]
            expected, _ = self.states.predict(track_ids, self._tracks.now, viewpoint.fixed_frame)
            errors = np.linalg.norm(viewpoint.locate(found[pairs.detections[returning]]) - expected, axis=1)
            distances = np.linalg.norm(expected - viewpoint.pose.translation, axis=1)
            apart[returning] = errors > _MAX_RETURN_ERROR * distances
        return apart

    def _update_tracks(self, seen: Observations, track_of: Indices) -> Indices:
        """Correct the matched tracks and start new ones. Return `track_of` with those too."""
        tracks = self._tracks
        (matched,) = (track_of != UNMATCHED).nonzero()
        indices = track_of[matched]
        change = seen.features[matched] - tracks.rows["appearance"][indices]
        is_good = seen.scores[matched] >= np.minimum(self._high_score, tracks.rows["mean_score"][indices])
        tracks.rows["appearance"][indices] += _APPEARANCE_RATE * is_good[:, None] * change
        # The edges of a box are less sure where it overlaps another, and where its score is low.
        scaled_scores = np.minimum(seen.scores / _score_scale(self._thresholds), 1)
        uncertainty = seen.occlusion[matched] + (1 - scaled_scores[matched]) ** 2
        tracks.correct(indices, seen.boxes[matched], seen.is_cut[matched], uncertainty)

        min_score = self.settings.track_thresh
        if min_score is None:
            min_score = min(self._published_score, self._thresholds.track)
        (new,) = ((track_of == UNMATCHED) & (seen.scores > np.float32(min_score)) & ~seen.is_duplicate).nonzero()
        if len(new):
            track_of[new] = tracks.add(seen.boxes[new], seen.is_cut[new], seen.classes[new], seen.features[new])

        (hits,) = (track_of != UNMATCHED).nonzero()
        tracks.count_hits(track_of[hits], seen.scores[hits], self._published_score)
        self._give_ids(track_of[hits], seen.scores[hits])
        (voters,) = (track_of[seen.best] != UNMATCHED).nonzero()
        tracks.classes.vote(track_of[seen.best[voters]], seen.classes[voters], scaled_scores[voters])
        return track_of

    def _give_ids(self, indices: Indices, scores: NDArray[np.float32]) -> None:
        """Give an id to those of these tracks that have none, and are now sure or steady."""
        rows = self._tracks.rows
        without_id = rows["id"][indices] == NO_TRACK
        if not without_id.any():
            return
        indices = indices[without_id]
        weakness = (self._sure_score / rows["mean_score"][indices]) ** _WEAKNESS_POWER
        deviation = np.sqrt(rows["score_variance"][indices]) / _score_scale(self._thresholds)
        needed = _FRAMES_PER_DEVIATION * deviation * weakness
        is_steady = rows["published_in_a_row"][indices] >= needed.clip(*_STEADY_FRAMES)
        chosen = indices[is_steady | (scores[without_id] > np.float32(self._sure_score))]
        rows["id"][chosen] = self._last_id + 1 + np.arange(len(chosen))
        self._last_id += len(chosen)

    def _with_tracks(
        self, found: Detections, usable: Indices, seen: Observations, track_of: Indices
    ) -> tuple[Detections, Indices]:
        """Return what `_track` does. `usable` are those that `seen` describes."""
        tracks = self._tracks
        track_of, is_repeat = self._choose_among_duplicates(seen, track_of)
        (detections,) = (track_of != UNMATCHED).nonzero()
        indices = track_of[detections]
        ids = tracks.rows["id"][indices]
        track_ids = np.full(len(found), NO_TRACK, np.int64)
        track_ids[usable[detections]] = ids

        self._class_ids.update(zip(found.labels, found.class_ids.tolist(), strict=True))
        labels = list(found.labels)
        class_ids = found.class_ids.copy()
        settled = tracks.classes.settled[indices]
        for place in ((settled != seen.classes[detections]) & (ids != NO_TRACK)).nonzero()[0].tolist():
            # A new model may not have the class.
            if (name := tracks.classes.names[settled[place]]) in self._class_ids:
                row = usable[detections[place]]
                labels[row] = name
                class_ids[row] = self._class_ids[name]
        return replace(found, track_ids=track_ids, labels=labels, class_ids=class_ids), usable[is_repeat]

    def _choose_among_duplicates(self, seen: Observations, track_of: Indices) -> tuple[Indices, Mask]:
        """Move each track to its object's box of the settled class, if that is published.

        Returns the new `track_of`, and which boxes are left over from an object that has an id.
        """
        tracks = self._tracks
        if not seen.is_duplicate.any():
            return track_of, seen.is_duplicate
        owners = track_of[seen.best]
        is_owned = owners != UNMATCHED
        (candidates,) = (seen.is_duplicate & is_owned & (seen.scores > self._published_score)).nonzero()
        fitting = candidates[seen.classes[candidates] == tracks.classes.settled[owners[candidates]]]
        fitting = fitting[np.unique(owners[fitting], return_index=True)[1]]
        chosen = track_of.copy()
        chosen[seen.best[fitting]] = UNMATCHED
        chosen[fitting] = owners[fitting]
        is_owned[is_owned] = tracks.rows["id"][owners[is_owned]] != NO_TRACK
        return chosen, is_owned & (chosen == UNMATCHED)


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
