"""The tracks of one sequence of frames, and where each is expected next."""

import math

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.boxes import area
from jsk_dl_perception.detections import NO_TRACK
from jsk_dl_perception.geometry3d.camera import Floats
from jsk_dl_perception.tracking.appearance import APPEARANCE_SIZE
from jsk_dl_perception.tracking.association import Mask, complete_boxes
from jsk_dl_perception.tracking.camera_motion import Viewpoint, warp_boxes
from jsk_dl_perception.tracking.classes import ClassVotes
from jsk_dl_perception.tracking.image_motion import ImageMotion
from jsk_dl_perception.tracking.kalman import KalmanFilter
from jsk_dl_perception.tracking.overlaps import Indices
from jsk_dl_perception.tracking.states import TrackStates

# The mean of a track's scores follows about the last ten.
_MIN_SCORE_RATE = 0.1
_ROW = np.dtype(
    [
        # NO_TRACK until it is given one.
        ("id", "i8"),
        ("seen_at", "f8"),
        # The number of its detections.
        ("hits", "i8"),
        # The mean and the variance of their scores, and how many of the last ones in a row were published.
        ("mean_score", "f8"),
        ("score_variance", "f8"),
        ("published_in_a_row", "i8"),
        ("appearance", "f8", APPEARANCE_SIZE),
        # The sides beyond which it may go on, since the edge of the image has cut them in all of its boxes.
        ("is_cut", "?", 4),
        # Its box in the fixed frame, as `Viewpoint.to_world` gives it.
        ("side_middles", "f8", (4, 3)),
        # The camera's pose puts it outside the image. It then has no box, and only `side_middles` says where it is.
        ("is_out_of_view", "?"),
        # It has been outside the image since it was last seen.
        ("has_left_view", "?"),
    ],
    align=True,
)
# NumPy copies plain bytes ten times as fast as it does fields.
_RAW_ROW = np.dtype((np.void, _ROW.itemsize))


class Tracks:
    """Parallel arrays with one row for each track. `states` has the positions in 3D of those that have one."""

    def __init__(self, frame_size: tuple[int, int], states: TrackStates) -> None:
        self.rows: NDArray[np.void] = np.zeros(0, _ROW)
        self.filter = KalmanFilter()
        self.classes = ClassVotes()
        self.now = -math.inf
        self._frame_size = frame_size
        self._states = states
        self._image_motion = ImageMotion()
        # The last frame's viewpoint, and the fixed frame of the last one that had any.
        self._viewpoint: Viewpoint | None = None
        self._fixed_frame = ""

    @property
    def are_confirmed(self) -> Mask:
        """Whether each has an id, and a second detection to give it a velocity."""
        return np.asarray((self.rows["id"] != NO_TRACK) & (self.rows["hits"] > 1))

    @property
    def should_be_visible(self) -> Mask:
        """Whether each is expected wholly inside the image."""
        boxes = self.filter.boxes
        is_inside = ((boxes[:, :2] >= 0) & (boxes[:, 2:] <= self._frame_size)).all(axis=1)
        return np.asarray(is_inside & ~self.rows["is_out_of_view"])

    def add(self, boxes: Floats, is_cut: Mask, classes: Indices, features: Floats) -> Indices:
        """Start tracks that have no id yet, and return their indices."""
        new = np.zeros(len(boxes), _ROW)
        new["id"] = NO_TRACK
        new["is_cut"] = is_cut
        new["appearance"] = features
        self.rows = np.concatenate([self.rows.view(_RAW_ROW), new.view(_RAW_ROW)]).view(_ROW)
        self.filter.add(boxes)
        self.classes.add(classes)
        return np.arange(len(self.rows) - len(new), len(self.rows))

    def correct(self, indices: Indices, boxes: Floats, is_cut: Mask, uncertainty: Floats) -> None:
        """Update these tracks with their detected boxes. `uncertainty` is 0 for a sure box that stands alone."""
        was_cut = self.rows["is_cut"][indices]
        if was_cut.any() or is_cut.any():
            # That more or less of an object is in view is no motion.
            expected = complete_boxes(self.filter.boxes[indices], was_cut, boxes)
            self.filter.move(indices, expected)
            self.rows["is_cut"][indices] = was_cut & is_cut
            whole = complete_boxes(boxes, is_cut, expected)
            uncertainty = uncertainty + 1 - area(boxes) / np.maximum(area(whole), 1e-9)
            boxes = whole
        self.filter.correct(indices, boxes, uncertainty)

    def count_hits(self, indices: Indices, scores: NDArray[np.float32], score_thresh: float) -> None:
        """Note that these tracks have been detected with these scores."""
        rows = self.rows
        rows["seen_at"][indices] = self.now
        rows["has_left_view"][indices] = False
        rows["hits"][indices] += 1
        rate = np.maximum(1 / rows["hits"][indices], _MIN_SCORE_RATE)
        change = scores - rows["mean_score"][indices]
        rows["mean_score"][indices] += rate * change
        rows["score_variance"][indices] = (1 - rate) * (rows["score_variance"][indices] + rate * change**2)
        is_published = scores > np.float32(score_thresh)
        rows["published_in_a_row"][indices] = (rows["published_in_a_row"][indices] + 1) * is_published

    def keep(self, mask: Mask) -> None:
        """End the tracks that the mask does not select."""
        if not mask.all():
            self.rows = self.rows.view(_RAW_ROW)[mask].view(_ROW)
            self.filter.keep(mask)
            self.classes.keep(mask)

    def predict(
        self, seconds: float, timeout: float, pixels: NDArray[np.uint8], boxes: Floats, viewpoint: Viewpoint | None
    ) -> None:
        """End the tracks that have timed out, and move the others to a new frame, which has these detected boxes."""
        before = self.now
        # A frame that is a little late takes no time.
        self.now = max(seconds, before)
        self.keep(self.now - self.rows["seen_at"] <= timeout)
        if viewpoint and viewpoint.fixed_frame != self._fixed_frame:
            self.keep(~self.rows["is_out_of_view"])
            self._fixed_frame = viewpoint.fixed_frame
            self._viewpoint = None
        previous = self._viewpoint
        self._viewpoint = viewpoint
        if not len(self.rows):
            self._image_motion.skip(pixels, boxes)
            return

        homography = None
        if previous and viewpoint and viewpoint.explains_motion_from(previous):
            self._image_motion.skip(pixels, boxes)
        else:
            homography = self._image_motion.estimate(pixels, boxes)
        if viewpoint:
            self._predict_in_world(before, homography, previous, viewpoint)
        else:
            self._predict_in_image(before, homography)

    def _predict_in_image(self, before: float, homography: Floats | None) -> None:
        self.filter.predict(self.now - before)
        if homography is not None:
            self.filter.move(slice(None), warp_boxes(self.filter.boxes, homography, self._frame_size))

    def _predict_in_world(
        self, before: float, homography: Floats | None, previous: Viewpoint | None, viewpoint: Viewpoint
    ) -> None:
        """Carry the boxes into the fixed frame, and from there into the new image."""
        rows = self.rows
        positions, velocities = self._states.predict(rows["id"], before, viewpoint.fixed_frame)
        # While a track is unseen, its velocity in metres is a better guide than that in pixels.
        coasting = rows["is_out_of_view"] | ((rows["seen_at"] < before) & ~np.isnan(positions[:, 0]))
        self.filter.stop(coasting)
        self._predict_in_image(before, homography)
        # A homography has already taken the boxes into the new image.
        source = previous if previous and homography is None else viewpoint
        had_box = ~rows["is_out_of_view"]
        if had_box.any():
            rows["side_middles"][had_box] = source.to_world(self.filter.boxes[had_box], positions[had_box])
        rows["side_middles"][coasting] += velocities[coasting, None] * (self.now - before)
        boxes, in_view = viewpoint.to_image(rows["side_middles"])
        self.filter.move(in_view, boxes[in_view])
        rows["is_out_of_view"] = ~in_view
        rows["has_left_view"] |= ~in_view
