"""3D boxes from 2D boxes and a depth image."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.geometry3d.camera import Camera, Floats, Pose, at_unit_depth, same_aspect
from jsk_dl_perception.images.depth import Depth

# About this many depths are sampled along each side of a box.
_SAMPLES_PER_SIDE = 32
# The points, as fractions of a box's side, at which the side is followed through the lens.
_ALONG_SIDE = np.linspace(0, 1, 9)
# No depth camera sees nearer or further, in metres.
_MIN_DEPTH = 0.02
_MAX_DEPTH = 1000.0
# A flat surface still gets a box that can be drawn.
_MIN_THICKNESS = 0.01
# The histogram of depths has bins of 1%, and is blurred by 3%. Surfaces a tenth of their distance apart stay apart.
_BIN_WIDTH = 0.01
_BLUR = np.exp(-0.5 * (np.arange(-9, 10) / 3) ** 2)
# A surface that is nearer than the object, but covers less of the box than this, is taken for an occluder.
_MIN_FOREGROUND_SHARE = 0.25
# How much less a depth at the box's edge counts than one at its centre.
_EDGE_DISCOUNT = 0.75


@dataclass(frozen=True)
class DepthImage:
    """A depth image. Without `camera` it is aligned to the colours. `pose` takes its points to the colour frame."""

    metres: Depth
    camera: Camera | None = None
    pose: Pose = field(default_factory=Pose)

    @cached_property
    def min_depth(self) -> float:
        """A lower bound, in practice, of the depths in it."""
        sparse = self.metres[::4, ::4]
        return 0.9 * float(sparse[_is_valid(sparse)].min(initial=_MAX_DEPTH))


@dataclass(frozen=True)
class DepthView:
    """What one frame needs for 3D: its camera, its depth image, and the transform to the frame of the 3D boxes."""

    camera: Camera
    depth: DepthImage
    to_target: Pose = field(default_factory=Pose)


def locate_boxes(found: Detections, view: DepthView) -> Detections:
    """Return the detections with their 3D boxes, which are NaN for a detection without a valid depth.

    A centre is on the ray through the middle of its 2D box, at the depth of the object's visible surface. A box has the
    camera's orientation. Raises InputError if depth without its own calibration has another aspect ratio.
    """
    depth, scale = _alignment(view.depth, view.camera)
    centres = np.full((len(found), 3), np.nan)
    sizes = np.full((len(found), 3), np.nan)
    for index, box in enumerate(found.boxes.astype(np.float64)):
        sides = view.camera.unproject(_outline(box)).reshape(4, -1, 2)
        # The middle of each side is where an object touches its box. A distortion model may fail in the very corners.
        middles = sides[:, len(_ALONG_SIDE) // 2]
        low = middles[[0, 1], [0, 1]]
        high = middles[[2, 3], [0, 1]]
        if not (low < high).all():
            continue
        if scale:
            depths, off_centre = _aligned_depths(depth.metres, box * (*scale, *scale))
        else:
            depths, off_centre = _registered_depths(depth, sides)
        if len(depths):
            z, thickness = _foreground(depths, off_centre)
            centres[index] = (*(z * (low + high) / 2), z)
            sizes[index] = (*(z * (high - low)), max(thickness, _MIN_THICKNESS))
    rotations = np.where(np.isnan(sizes[:, :1]), np.nan, view.to_target.rotation)
    return replace(found, centres_3d=view.to_target.apply(centres), sizes_3d=sizes, rotations_3d=rotations)


def _alignment(depth: DepthImage, camera: Camera) -> tuple[DepthImage, tuple[float, float] | None]:
    """Return the depth image, and the scale from colour pixels to its own, or None if it must be registered."""
    if depth.camera not in (None, camera):
        return depth, None
    height, width = depth.metres.shape
    if not same_aspect((width, height), camera.size):
        raise InputError(
            f"the depth image is {width}x{height} and the colour image {camera.size[0]}x{camera.size[1]}, "
            "so it needs its own calibration in depth_camera_info"
        )
    if depth.pose.is_identity:
        return depth, (width / camera.size[0], height / camera.size[1])
    # A camera that has moved between the two images no longer has them aligned.
    return replace(depth, camera=camera.resized((width, height))), None


def _outline(box: Floats) -> Floats:
    """Return points along the left, top, right and bottom side."""
    left, top, right, bottom = box
    starts = np.array([(left, top), (left, top), (right, top), (left, bottom)])
    lengths = np.array([(0, bottom - top), (right - left, 0)] * 2)
    return np.asarray(starts[:, None] + lengths[:, None] * _ALONG_SIDE[:, None]).reshape(-1, 2)


def _is_valid(depths: NDArray[Any]) -> NDArray[np.bool_]:
    return (depths > _MIN_DEPTH) & (depths < _MAX_DEPTH)


def _sample(metres: Depth, window: Floats, max_samples: Floats | int) -> tuple[Floats, Floats]:
    """Return the valid depths on a grid of up to `max_samples` a side in a window, and their pixels' centres."""
    height, width = metres.shape
    low = np.clip(np.round(window[:2]), 0, (width - 1, height - 1)).astype(int)
    high = np.clip(np.round(window[2:]), low + 1, (width, height)).astype(int)
    # A box that is nearly all hole, or depth projected from a lidar, needs a second pass over every pixel.
    for step in (np.ceil((high - low) / max_samples).astype(int), np.ones(2, int)):
        first = low + (high - low - 1) % step // 2
        grid = metres[first[1] : high[1] : step[1], first[0] : high[0] : step[0]]
        rows, columns = np.nonzero(_is_valid(grid))
        if len(rows) >= _SAMPLES_PER_SIDE:
            break
    return grid[rows, columns].astype(np.float64), np.stack([columns, rows], axis=1) * step + first + 0.5


def _aligned_depths(metres: Depth, box: Floats) -> tuple[Floats, Floats]:
    """Return the depths in a box, and how far off its centre each is: from 0 in the middle to 1 on the edge."""
    depths, pixels = _sample(metres, box, _SAMPLES_PER_SIDE)
    offsets = np.abs((2 * pixels - box[:2] - box[2:]) / (box[2:] - box[:2]))
    return depths, np.minimum(np.maximum(offsets[:, 0], offsets[:, 1]), 1)


def _registered_depths(depth: DepthImage, sides: Floats) -> tuple[Floats, Floats]:
    """Return what `_aligned_depths` does, for depth from another camera. `sides` are the rays of the box's outline."""
    assert depth.camera
    left, top, right, bottom = (side[np.isfinite(side[:, 0])] for side in sides)
    # Only the window of the depth image that can fall into the box is registered.
    rays = at_unit_depth(np.concatenate([left, top, right, bottom]))
    frustum = depth.pose.apply_inverse(np.concatenate([rays * depth.min_depth, rays * _MAX_DEPTH]))
    # A distortion model folds back outside its field of view.
    frustum_rays = np.clip(frustum[:, :2] / np.maximum(frustum[:, 2:], 1e-6), *depth.camera.field_of_view)
    frustum_pixels = depth.camera.project(frustum_rays)
    low = frustum_pixels.min(axis=0) - 1
    high = frustum_pixels.max(axis=0) + 1
    widening = (high - low) / (np.ptp(frustum_pixels[len(rays) :], axis=0) + 2)
    depths, pixels = _sample(depth.metres, np.concatenate([low, high]), _SAMPLES_PER_SIDE * np.minimum(widening, 8))
    if not len(depths):
        return depths, depths

    points = depth.pose.apply(at_unit_depth(depth.camera.unproject(pixels)) * depths[:, None])
    points = points[points[:, 2] > _MIN_DEPTH]
    z = points[:, 2]
    x = points[:, 0] / z
    y = points[:, 1] / z
    x1, x2 = (np.interp(y, side[:, 1], side[:, 0]) for side in (left, right))
    y1, y2 = (np.interp(x, side[:, 0], side[:, 1]) for side in (top, bottom))
    off_centre = np.maximum(np.abs((2 * x - x1 - x2) / (x2 - x1)), np.abs((2 * y - y1 - y2) / (y2 - y1)))
    inside = off_centre <= 1
    return z[inside], off_centre[inside]


def _foreground(depths: Floats, off_centre: Floats) -> tuple[float, float]:
    """Return the median depth and the thickness of the nearest large surface.

    Surfaces are the peaks of the histogram of log depths.
    """
    order = np.argsort(depths)
    depths = depths[order]
    weights = 1 - _EDGE_DISCOUNT * off_centre[order] ** 2
    bins = (np.log(depths / depths[0]) / _BIN_WIDTH).astype(int) + len(_BLUR) // 2
    slope = np.diff(np.convolve(np.bincount(bins, weights), _BLUR))[len(_BLUR) // 2 :]
    valleys = np.flatnonzero((slope[:-1] <= 0) & (slope[1:] > 0)) + 1
    surfaces = valleys.searchsorted(bins, "right")
    shares = np.bincount(surfaces, weights) / weights.sum()
    chosen = surfaces == np.argmax(shares >= min(_MIN_FOREGROUND_SHARE, shares.max()))
    cumulative = np.cumsum(weights[chosen])
    front, median, back = depths[chosen][cumulative.searchsorted(cumulative[-1] * np.array([0.05, 0.5, 0.95]))]
    return float(median), float(back - front)
