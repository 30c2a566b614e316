"""Reading the depths at points or in a box of the colour image, from depth that is aligned to it or is registered."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.geometry3d.camera import Camera, Floats, Pose, at_unit_depth, same_aspect
from jsk_dl_perception.geometry3d.lens_tables import Floats32, pixels_at, rays_at
from jsk_dl_perception.geometry3d.registration import Registration, smallest_area
from jsk_dl_perception.images.depth import MAX_DEPTH, MIN_DEPTH, Depth, is_measured, read_pixels

# With fewer valid depths than this, a grid has missed too much.
_MIN_SAMPLES = 32
# The points, as fractions of a box's side, at which the side is followed through the lens.
_ALONG_SIDE = np.linspace(0, 1, 9)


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
        return 0.9 * float(sparse[is_measured(sparse)].min(initial=MAX_DEPTH))


@dataclass(frozen=True)
class DepthView:
    """What one frame needs for 3D: its camera, its depth image, and the transform to the frame of the 3D boxes."""

    camera: Camera
    depth: DepthImage
    to_target: Pose = field(default_factory=Pose)
    #: Depths outside this range, in metres, are ignored.
    min_depth: float | None = None
    max_depth: float | None = None

    @cached_property
    def registration(self) -> Registration | None:
        """The depth as the colour camera sees it, or None if it is aligned. It needs no detections."""
        depth, scale = _alignment(self.depth, self.camera)
        if scale:
            return None
        assert depth.camera
        with np.errstate(all="ignore"):
            return Registration(depth.metres, depth.camera, depth.pose, self.camera)

    def is_in_range(self, depths: NDArray[Any]) -> NDArray[np.bool_]:
        """Return which depths lie from `min_depth` to `max_depth`."""
        return (depths >= np.float32(self.min_depth or 0)) & (depths <= np.float32(self.max_depth or np.inf))


class Samples(NamedTuple):
    """Valid depths [N], along the colour camera's z axis, and where each is in the colour image."""

    depths: Floats32
    x: Floats32
    y: Floats32

    def are_in(self, box: Floats) -> NDArray[np.bool_]:
        """Return which of them lie in a box."""
        left, top, right, bottom = box.tolist()
        return np.asarray((self.x >= left) & (self.y >= top) & (self.x <= right) & (self.y <= bottom))

    def select(self, chosen: NDArray[np.bool_]) -> "Samples":
        """Return some of them."""
        return Samples(self.depths[chosen], self.x[chosen], self.y[chosen])


class DepthSampler:
    """Samples one frame's depth. Raises InputError if depth without its own calibration has another aspect ratio."""

    def __init__(self, view: DepthView) -> None:
        self.view = view
        self._camera = view.camera
        self._depth, self._scale = _alignment(view.depth, view.camera)
        height, width = view.depth.metres.shape
        #: The side of a depth pixel at z = 1.
        self.pixel_size = 1 / min((self._depth.camera or view.camera.resized((width, height))).focal_length)
        #: `at_pixels` may miss an object with less than this area at z = 1. `in_box` does not.
        self.smallest_area = smallest_area(self._depth.camera) if self._depth.camera and not self._scale else 0.0

    def at_pixels(self, x: Floats32, y: Floats32) -> tuple[Floats32, Floats32, Floats32]:
        """Return the rays' x and y at these points [N, S] of the colour image, and the depths on them, or NaN."""
        if not self._scale:
            assert self.view.registration
            ray_x, ray_y = rays_at(self._camera, x, y)
            return ray_x, ray_y, self.view.registration.depths_on(ray_x, ray_y)
        scale_x, scale_y = self._scale
        columns = np.floor(x * scale_x)
        rows = np.floor(y * scale_y)
        # A depth belongs to the ray through the middle of its pixel, and is of no use where the lens has none.
        ray_x, ray_y = rays_at(self._camera, (columns + 0.5) / scale_x, (rows + 0.5) / scale_y)
        return ray_x, ray_y, read_pixels(self._depth.metres, columns, rows) + 0 * ray_x

    def in_box(self, box: Floats, per_side: float) -> Samples:
        """Return the valid depths on a grid over a box, with about `per_side` points along each side."""
        if not self._scale:
            return _register(self._depth, self._camera, box, per_side)
        depths, x, y = _sample_grid(self._depth.metres, box * (*self._scale, *self._scale), per_side)
        return Samples(depths, x / self._scale[0], y / self._scale[1])


def transform_rays(pose: Pose, x: Floats32, y: Floats32, depths: Floats32) -> list[Floats32]:
    """Return the x, y and z, in another frame, of the points at these depths on rays."""
    rows = zip(pose.matrix.tolist(), map(float, pose.translation), strict=True)
    return [(a * x + b * y + c) * depths + shift for (a, b, c), shift in rows]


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


def _sample_grid(metres: Depth, window: Floats, max_samples: Floats | float) -> Samples:
    """Return the valid depths on a grid of up to `max_samples` a side in a window, and their pixels' centres."""
    height, width = metres.shape
    low = np.clip(np.round(window[:2]), 0, (width - 1, height - 1)).astype(int)
    high = np.clip(np.round(window[2:]), low + 1, (width, height)).astype(int)
    # A box that is nearly all hole, or depth projected from a lidar, needs a second pass over every pixel.
    for step in (np.ceil((high - low) / max_samples).astype(int), np.ones(2, int)):
        first = low + (high - low - 1) % step // 2
        grid = metres[first[1] : high[1] : step[1], first[0] : high[0] : step[0]]
        is_valid = is_measured(grid)
        if np.count_nonzero(is_valid) >= _MIN_SAMPLES:
            break
    columns, rows = (np.arange(first[axis], high[axis], step[axis], dtype=np.float32) + 0.5 for axis in (0, 1))
    x = np.broadcast_to(columns, grid.shape).astype(np.float32, copy=False)
    y = np.broadcast_to(rows[:, None], grid.shape).astype(np.float32, copy=False)
    return Samples(grid.astype(np.float32, copy=False), x, y).select(is_valid)


def _outline(box: Floats) -> Floats:
    """Return points along the left, top, right and bottom side."""
    left, top, right, bottom = box
    starts = np.array([(left, top), (left, top), (right, top), (left, bottom)])
    lengths = np.array([(0, bottom - top), (right - left, 0)] * 2)
    return np.asarray(starts[:, None] + lengths[:, None] * _ALONG_SIDE[:, None]).reshape(-1, 2)


def _register(depth: DepthImage, camera: Camera, box: Floats, per_side: float) -> Samples:
    """Return the samples of another camera's depth that fall into a box of this camera's image."""
    assert depth.camera
    nothing = Samples(*np.zeros((3, 0), np.float32))
    outline = camera.unproject(_outline(box))
    outline = outline[np.isfinite(outline[:, 0])]
    if not len(outline):
        return nothing
    # Only the window of the depth image that can fall into the box is registered.
    corners = at_unit_depth(outline)
    frustum = depth.pose.apply_inverse(np.concatenate([corners * depth.min_depth, corners * MAX_DEPTH]))
    # A distortion model folds back outside its field of view.
    frustum_rays = np.clip(frustum[:, :2] / np.maximum(frustum[:, 2:], 1e-6), *depth.camera.field_of_view)
    frustum_pixels = depth.camera.project(frustum_rays)
    low = frustum_pixels.min(axis=0) - 1
    high = frustum_pixels.max(axis=0) + 1
    widening = (high - low) / (np.ptp(frustum_pixels[len(corners) :], axis=0) + 2)
    depths, x, y = _sample_grid(depth.metres, np.concatenate([low, high]), per_side * np.minimum(widening, 8))
    x, y, z = transform_rays(depth.pose, *rays_at(depth.camera, x, y), depths)
    in_front: Floats32 = np.maximum(z, np.float32(MIN_DEPTH))
    samples = Samples(z, *pixels_at(camera, x / in_front, y / in_front))
    return samples.select(samples.are_in(box) & (z > MIN_DEPTH))
