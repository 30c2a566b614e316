"""One id for an object for as long as it is seen, by the method of ByteTrack (Zhang et al., ECCV 2022)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detector import Detections
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.tracking.association import COLOURS, Association, Flags, colours_of, crowding_of
from jsk_dl_perception.tracking.kalman import Floats, KalmanFilter

# A box that scores above this can carry a track through a bad moment, even if it is too weak to be reported.
_WEAKEST = 0.1
# A box counts as strong from a little below the score that starts a track.
_MARGIN = 0.1
# The least IoU with a track for a strong box, for a weak one, and where the track has no speed yet.
_STRONG_IOU, _WEAK_IOU, _SECOND_SIGHT_IOU = 0.2, 0.5, 0.1
# How far a strong box moves its track's colours. A weak one often shows something else in front.
_RECOLOURING = 0.1
_TRACK = np.dtype(
    [("id", "i8"), ("kind", "i8"), ("seen_at", "f8"), ("colours", "f8", COLOURS), ("confirmed", "?")],
    align=True,
)


def detection_threshold(settings: Mapping[str, Any]) -> float:
    """The `score_thresh` for a detector, whose boxes go through `Tracker.follow` if `track` is set."""
    return float(min(settings["score_thresh"], _WEAKEST) if settings["track"] else settings["score_thresh"])


class Tracker:
    """The tracks of one camera. Ids count from 1, and none is given twice."""

    def __init__(self) -> None:
        self._last_id = 0
        # Classes go by name, so that tracks outlast a change of model.
        self._kinds: dict[str, int] = {}
        self._view: object = None
        self._forget()

    def _forget(self) -> None:
        self._tracks: NDArray[Any] = np.zeros(0, _TRACK)
        self._motions, self._now = KalmanFilter(), -math.inf

    def follow(
        self, frame: Frame, found: Detections, seconds: float, settings: Mapping[str, Any], sequence: object = None
    ) -> tuple[Detections, list[int]]:
        """The boxes above `score_thresh`, and their ids; 0 is no track. A new sequence or size ends all tracks."""
        if (view := (sequence, frame.size)) != self._view:
            self._view = view
            self._forget()
        self._advance(seconds, settings["track_timeout"])
        ids = self._assign(frame, found, settings["track_thresh"])
        count = int(np.count_nonzero(found.scores > np.float32(settings["score_thresh"])))
        best = Detections(found.boxes[:count], found.scores[:count], found.class_ids[:count], found.labels[:count])
        return best, ids[:count].tolist()

    def _advance(self, seconds: float, timeout: float) -> None:
        # A frame that is a little late takes no time.
        before, self._now = self._now, max(seconds, self._now)
        self._keep(self._now - self._tracks["seen_at"] <= timeout)
        if len(self._tracks):
            self._motions.advance(self._now - before)

    def _assign(self, frame: Frame, found: Detections, start_score: float) -> NDArray[np.int64]:
        count = int(np.count_nonzero(found.scores > _WEAKEST))
        tracks, boxes, scores = self._tracks, found.boxes[:count].astype(np.float64), found.scores[:count]
        kinds = np.array([self._kinds.setdefault(name, len(self._kinds)) for name in found.labels[:count]], np.int64)
        colours, strong = colours_of(frame.pixels, boxes), scores > start_score - _MARGIN
        pairing = Association(
            (self._motions.boxes, tracks["colours"]), (boxes, colours), tracks["kind"][:, None] == kinds
        )
        pairing.pair(tracks["confirmed"], strong, _STRONG_IOU)
        pairing.pair(tracks["confirmed"], ~strong, _WEAK_IOU)
        pairing.pair(~tracks["confirmed"], strong, _SECOND_SIGHT_IOU)

        seen = np.flatnonzero(pairing.box_of >= 0)
        ids, its = np.zeros(len(found), np.int64), pairing.box_of[seen]
        ids[its], tracks["seen_at"][seen], tracks["confirmed"][seen] = tracks["id"][seen], self._now, True
        tracks["colours"][seen] += _RECOLOURING * strong[its, None] * (colours[its] - tracks["colours"][seen])
        self._motions.correct(seen, boxes[its], crowding_of(boxes, strong)[its])
        self._keep(tracks["confirmed"])
        if len(new := np.flatnonzero((scores > start_score) & (pairing.track_of < 0))):
            ids[new] = self._start(boxes[new], kinds[new], colours[new])
        return ids

    def _start(self, boxes: Floats, kinds: NDArray[np.int64], colours: Floats) -> Any:
        new = np.zeros(len(boxes), _TRACK)
        new["id"], new["kind"], new["colours"] = self._last_id + 1 + np.arange(len(new)), kinds, colours
        new["seen_at"] = self._now
        self._last_id, self._tracks = self._last_id + len(new), np.concatenate([self._tracks, new])
        self._motions.add(boxes)
        return new["id"]

    def _keep(self, kept: Flags) -> None:
        if not kept.all():
            self._tracks = self._tracks[kept]
            self._motions.keep(kept)
