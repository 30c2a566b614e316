"""Estimate the camera's motion from its images: sparse optical flow on the background of a thumbnail."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.camera import Floats

Grey = NDArray[Any]
Points = NDArray[np.float32]
# The thumbnail's longer side is at most this. The lengths below are in its pixels.
_THUMBNAIL_SIDE = 192
_MIN_THUMBNAIL_SIDE = 32
_MAX_CORNERS = 64
_CORNER_DISTANCE = 10
_MIN_CORNER_QUALITY = 0.005
# Corners are used again for up to so many frames, while enough of them agree.
_MAX_CORNER_AGE = 3
_ENOUGH_CORNERS = 32
_FLOW_WINDOW = (8, 8)
_PYRAMID_LEVELS = 2
_FLOW_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03)
# An object's outline also gives corners just outside its box.
_BOX_MARGIN = np.array([-3, -3, 3, 3])
# The camera is still if most corners have changed by less than this share of their contrast.
_STILL_CHANGE = 0.08
# That is not even asked after a frame that has shifted by this much.
_STILL_SHIFT = 0.25
_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)
_INLIER_DISTANCE = 1.0
_MIN_INLIERS = 8
# The share of the corners that must agree: of the background's, and of all where objects leave too little background.
_MIN_BACKGROUND_AGREEMENT = 0.25
_MIN_OVERALL_AGREEMENT = 0.7
# With less agreement than this, the flow is tried again from a better start.
_GOOD_AGREEMENT = 0.6
# A homography is less stable than a similarity transform, so it is used only if it has so many times the inliers.
_HOMOGRAPHY_GAIN = 1.25
# Inliers that spread less than this share of the frame, as a standard deviation, may all be on one moving thing.
_MIN_SPREAD = 1 / 8
# No part of the frame changes its area by more than this factor.
_MAX_AREA_CHANGE = 5


@dataclass(frozen=True)
class _Keyframe:
    """The frame that the next is compared with. It is kept while the camera is still, so that slow motion adds up."""

    thumbnail: Grey
    corners: Points
    min_agreement: float
    #: For how many frames these corners have been followed.
    age: int = 0

    def is_same_view(self, thumbnail: Grey) -> bool:
        """Return whether the camera has not moved since."""
        change = cv2.boxFilter(cv2.absdiff(self.thumbnail, thumbnail), -1, _NEIGHBOURHOOD.shape)
        unchanged = self._at_corners(change) <= self._still_changes
        return 2 * int(np.count_nonzero(unchanged)) > len(unchanged)

    @cached_property
    def _still_changes(self) -> Floats:
        contrast = cv2.morphologyEx(self.thumbnail, cv2.MORPH_GRADIENT, _NEIGHBOURHOOD)
        return np.asarray(_STILL_CHANGE * self._at_corners(contrast))

    def _at_corners(self, image: Grey) -> NDArray[np.uint8]:
        columns, rows = self.corners.astype(np.intp).T
        return np.asarray(image.take(rows * image.shape[1] + columns, mode="clip"))


class _Fit(NamedTuple):
    homography: Floats
    #: The share of the corners that move as it says, where those are now, and their mean shift.
    agreement: float
    inliers: Points
    shift: Floats


class ImageMotion:
    """Follows the frames of one camera. They are 8-bit, and all have one size."""

    def __init__(self) -> None:
        self._keyframe: _Keyframe | None = None
        # The next keyframe's thumbnail and boxes. Its corners are found only once they are needed.
        self._pending: tuple[Grey, Floats] | None = None
        self._last_shift: Floats = np.zeros(2)

    def skip(self, pixels: NDArray[Any], boxes: Floats) -> None:
        """Take a frame whose motion is not needed."""
        thumbnail, scale = _thumbnail(pixels)
        self._pending = (thumbnail, boxes * scale)
        self._last_shift = np.zeros(2)

    def estimate(self, pixels: NDArray[Any], boxes: Floats) -> Floats | None:
        """Return the homography [3, 3] from the last frame's pixels to this one's.

        `boxes` are the objects, which may move by themselves. Returns None if the camera is still, or if the frames do
        not show how it has moved.
        """
        thumbnail, scale = _thumbnail(pixels)
        if self._pending:
            self._keyframe = _make_keyframe(*self._pending)
            self._pending = None
        keyframe = self._keyframe
        expected_shift = self._last_shift
        self._last_shift = np.zeros(2)
        if keyframe and math.hypot(*expected_shift) < _STILL_SHIFT and keyframe.is_same_view(thumbnail):
            return None
        fit = _find_motion(keyframe, thumbnail, expected_shift) if keyframe else None
        if keyframe and fit and keyframe.age < _MAX_CORNER_AGE and len(fit.inliers) >= _ENOUGH_CORNERS:
            self._keyframe = _Keyframe(thumbnail, fit.inliers, keyframe.min_agreement, keyframe.age + 1)
        else:
            self._pending = (thumbnail, boxes * scale)
        if fit is None:
            return None
        self._last_shift = fit.shift
        to_thumbnail = np.array([scale, scale, 1])
        return np.asarray(fit.homography * to_thumbnail / to_thumbnail[:, None])


def _thumbnail(pixels: NDArray[Any]) -> tuple[Grey, float]:
    """Return a small grey copy of a frame, and its scale."""
    # Converting and averaging all of a frame's pixels would take longer than everything else here.
    step = math.ceil(max(pixels.shape[:2]) / (2 * _THUMBNAIL_SIDE))
    sample = pixels[::step, ::step]
    if sample.ndim == 3:
        # Green is most of the brightness. In a YUV frame, the first channel is.
        sample = sample[..., 1 if sample.shape[2] > 2 else 0]
    return cv2.pyrDown(np.ascontiguousarray(sample)), 1 / (2 * step)


def _make_keyframe(thumbnail: Grey, boxes: Floats) -> _Keyframe | None:
    """Find the corners to follow. Return None if there are too few."""
    if min(thumbnail.shape) < _MIN_THUMBNAIL_SIDE:
        return None
    # At half the size this takes a quarter of the time, and the flow does not need them exact.
    found = cv2.goodFeaturesToTrack(cv2.pyrDown(thumbnail), _MAX_CORNERS, _MIN_CORNER_QUALITY, _CORNER_DISTANCE / 2)
    if found is None or len(found) < _MIN_INLIERS:
        return None
    corners = 2 * found.reshape(-1, 2).astype(np.float32)
    x, y = corners.T[:, :, None]
    left, top, right, bottom = (boxes + _BOX_MARGIN).T
    on_background = ~((x > left) & (x < right) & (y > top) & (y < bottom)).any(axis=1)
    min_agreement = _MIN_OVERALL_AGREEMENT
    if np.count_nonzero(on_background) >= 2 * _MIN_INLIERS:
        corners = corners[on_background]
        min_agreement = _MIN_BACKGROUND_AGREEMENT
    return _Keyframe(thumbnail, corners, min_agreement)


def _find_motion(keyframe: _Keyframe, thumbnail: Grey, expected_shift: Floats) -> _Fit | None:
    fit = _fit_flow(keyframe, thumbnail, expected_shift)
    if fit is None or fit.agreement < _GOOD_AGREEMENT:
        # Optical flow reaches about a tenth of the frame from where it starts, and phase correlation nearly half.
        shift = _phase_correlation(keyframe.thumbnail, thumbnail)
        if np.abs(shift - expected_shift).max() > _FLOW_WINDOW[0] / 2:
            retry = _fit_flow(keyframe, thumbnail, shift)
            if retry and (fit is None or retry.agreement > fit.agreement):
                fit = retry
    return fit if fit and fit.agreement >= keyframe.min_agreement else None


def _phase_correlation(before: Grey, after: Grey) -> Floats:
    """Return the shift between two thumbnails."""
    first, second = (cv2.pyrDown(each).astype(np.float32) for each in (before, after))
    window = np.sqrt(np.abs(cv2.createHanningWindow(first.shape[::-1], cv2.CV_32F)))
    shift, _ = cv2.phaseCorrelate(first - first.mean(), second - second.mean(), window)
    return np.asarray(2 * np.nan_to_num(shift))


def _fit_flow(keyframe: _Keyframe, thumbnail: Grey, shift: Floats) -> _Fit | None:
    """Follow the corners into a thumbnail, starting from this shift, and fit a transform to them."""
    start = (keyframe.corners + shift).astype(np.float32)
    in_view = ((start >= 0) & (start < thumbnail.shape[::-1])).all(axis=1)
    corners = keyframe.corners[in_view]
    if len(corners) < _MIN_INLIERS:
        return None
    moved, status, _ = cv2.calcOpticalFlowPyrLK(
        keyframe.thumbnail,
        thumbnail,
        corners,
        start[in_view],
        winSize=_FLOW_WINDOW,
        maxLevel=_PYRAMID_LEVELS,
        criteria=_FLOW_CRITERIA,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    followed = status.ravel() == 1
    before = corners[followed]
    after = moved[followed]
    if len(before) < _MIN_INLIERS:
        return None
    homography, is_inlier = _fit_transform(before, after, thumbnail.shape)
    inliers = after[is_inlier]
    if len(inliers) < _MIN_INLIERS:
        return None
    centre, deviations = cv2.meanStdDev(inliers[None])
    if math.hypot(*deviations.flat) < _MIN_SPREAD * max(thumbnail.shape):
        return None
    mean_shift = centre.ravel() - cv2.mean(before[is_inlier][None])[:2]
    return _Fit(homography, len(inliers) / len(corners), inliers, mean_shift)


def _fit_transform(before: Points, after: Points, shape: tuple[int, ...]) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the transform that most of the points follow, as a homography, and which of them do."""
    best: Floats = np.eye(3)
    inliers = np.zeros(len(before), bool)
    affine, mask = cv2.estimateAffinePartial2D(before, after, ransacReprojThreshold=_INLIER_DISTANCE, maxIters=200)
    if affine is not None and _is_plausible(similarity := np.concatenate([affine, best[2:]]), shape):
        best = np.asarray(similarity, np.float64)
        inliers = mask.ravel() == 1
    needed = _HOMOGRAPHY_GAIN * np.count_nonzero(inliers)
    if needed < len(before):
        # When a camera with a wide lens turns, the frame's edges move much faster than its middle.
        homography, mask = cv2.findHomography(before, after, cv2.RHO, _INLIER_DISTANCE, maxIters=200)
        if homography is not None and np.count_nonzero(mask) > needed and _is_plausible(homography, shape):
            return np.asarray(homography, np.float64), mask.ravel() == 1
    return best, inliers


def _is_plausible(homography: NDArray[Any], shape: tuple[int, ...]) -> bool:
    """Return whether a camera could do this between two frames."""
    height, width = shape
    along_x, along_y, constant = homography[2].tolist()
    determinant = cv2.determinant(homography)
    # The determinant over the cube of a point's divisor is the change of area there.
    cubes = [(along_x * x + along_y * y + constant) ** 3 for x in (0, width) for y in (0, height)]
    return all(0 < cube / _MAX_AREA_CHANGE < determinant < cube * _MAX_AREA_CHANGE for cube in cubes)
