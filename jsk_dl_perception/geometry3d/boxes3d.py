"""From boxes and a depth image to boxes in space."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.camera import Camera, points_of, same_shape
from jsk_dl_perception.images.depth import Depth
from jsk_dl_perception.tracking.kalman import Floats

# Telling an object from what is seen past it, by the depths inside its box.

# Depths are counted in steps of 1%, and blurred by 3%. Surfaces about a tenth of their distance apart then stay apart.
_STEP, _BLUR = 0.01, np.exp(-0.5 * (np.arange(-9, 10) / 3) ** 2)
# What is nearer than the object but has less of the box than this is taken to be in its way.
_LEAST_SHARE = 0.25
# How much less a point at the box's edge counts than one at its centre.
_EDGE = 0.75


def foreground(depths: Floats, outward: Floats) -> tuple[float, float]:
    """The median depth of the nearest large surface, and how deep that surface is.

    `outward` says where each depth was seen: from 0 at the box's centre to 1 on its edge.
    """
    order = np.argsort(depths)
    depths, weights = depths[order], 1 - _EDGE * outward[order] ** 2
    steps = (np.log(depths / depths[0]) / _STEP).astype(int) + len(_BLUR) // 2
    slope = np.diff(np.convolve(np.bincount(steps, weights), _BLUR))[len(_BLUR) // 2 :]
    valleys = np.flatnonzero((slope[:-1] <= 0) & (slope[1:] > 0)) + 1
    surfaces = valleys.searchsorted(steps, "right")
    shares = np.bincount(surfaces, weights) / weights.sum()
    chosen = surfaces == np.argmax(shares >= min(_LEAST_SHARE, shares.max()))
    so_far = np.cumsum(weights[chosen])
    front, middle, back = depths[chosen][so_far.searchsorted(so_far[-1] * np.array([0.05, 0.5, 0.95]))]
    return float(middle), float(back - front)


# The depths that are read along a side of a box, and the points at which a side is followed through the lens.
_SAMPLES, _SIDE = 32, np.linspace(0, 1, 9)
# No depth camera sees nearer or further, in metres.
_NEAREST, _FURTHEST = 0.02, 1000.0
# A flat surface still gets a box that can be drawn.
_THINNEST = 0.01
_UNALIGNED = "the depth image is {} and the colour image {}, so it needs its own calibration in depth_camera_info"


@dataclass(frozen=True)
class Pose:
    """Turns points by a quaternion x, y, z, w, and then moves them."""

    rotation: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 1.0)
    translation: tuple[float, float, float] = (0.0, 0.0, 0.0)

    @property
    def is_still(self) -> bool:
        """Whether it moves a point at 1 m by less than about 0.1 mm."""
        return max(map(abs, (*self.rotation[:3], *self.translation))) < 5e-5

    @cached_property
    def _matrix(self) -> Floats:
        x, y, z, w = np.divide(self.rotation, np.linalg.norm(self.rotation))
        cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        return np.asarray(np.eye(3) + 2 * w * cross + 2 * cross @ cross)

    def apply(self, points: Floats) -> Floats:
        """For points of shape [N, 3]."""
        # Not `@`, for which BLAS may start a thread on every core.
        return np.asarray(np.einsum("ij,nj->ni", self._matrix, points) + self.translation)

    def undo(self, points: Floats) -> Floats:
        """The reverse of `apply`."""
        return np.asarray(np.einsum("ji,nj->ni", self._matrix, points - self.translation))


@dataclass(frozen=True)
class Boxes3D:
    """The boxes that have a depth. `indices` are theirs among all, and each has the `rotation` of the camera."""

    indices: list[int]
    centres: Floats
    sizes: Floats
    rotation: tuple[float, float, float, float]


@dataclass(frozen=True)
class DepthImage:
    """With no `camera` it has the pixels of the colour image. `pose` takes its points to the colour camera's frame."""

    metres: Depth
    camera: Camera | None = None
    pose: Pose = Pose()

    @cached_property
    def nearest(self) -> float:
        """About the least depth in it."""
        sparse = self.metres[::4, ::4]
        return 0.9 * float(sparse[_measured(sparse)].min(initial=_FURTHEST))


def locate_boxes(boxes: NDArray[Any], camera: Camera, depth: DepthImage, to_target: Pose) -> Boxes3D:
    """Each centre is on the ray through the middle of its box, at the depth of the object's visible surface."""
    indices, centres, sizes = [], [], []
    if aligned := depth.camera in (None, camera):
        size = depth.metres.shape[1], depth.metres.shape[0]
        scale = same_shape(size, camera.size, _UNALIGNED)
        # A camera that has moved between the two images no longer has them aligned.
        if not (aligned := depth.pose.is_still):
            depth = replace(depth, camera=camera.resized(size))
    for index, box in enumerate(boxes.astype(np.float64)):
        sides = camera.rays(_outline(box)).reshape(4, -1, 2)
        # The middle of each side, where an object touches its box. A lens's model may fail in the very corners.
        low, high = sides[[0, 1], len(_SIDE) // 2, [0, 1]], sides[[2, 3], len(_SIDE) // 2, [0, 1]]
        if not (low < high).all():
            continue
        depths, outward = _aligned(depth.metres, box * (scale * 2)) if aligned else _registered(depth, sides)
        if len(depths):
            z, deep = foreground(depths, outward)
            indices.append(index)
            centres.append((*(z * (low + high) / 2), z))
            sizes.append((*(z * (high - low)), max(deep, _THINNEST)))
    return Boxes3D(
        indices, to_target.apply(np.reshape(centres, (-1, 3))), np.reshape(sizes, (-1, 3)), to_target.rotation
    )


def _outline(box: Floats) -> Floats:
    """Points along the left, top, right and bottom side."""
    left, top, right, bottom = box
    starts = np.array([(left, top), (left, top), (right, top), (left, bottom)])
    lengths = np.array([(0, bottom - top), (right - left, 0)] * 2)
    return np.asarray(starts[:, None] + lengths[:, None] * _SIDE[:, None]).reshape(-1, 2)


def _measured(depths: NDArray[Any]) -> NDArray[np.bool_]:
    return (depths > _NEAREST) & (depths < _FURTHEST)


def _read(metres: Depth, window: Floats, most: Any) -> tuple[Floats, Floats]:
    """The measurements at up to `most` places across and down a window, with the middles of their pixels."""
    height, width = metres.shape
    low = np.clip(np.round(window[:2]), 0, (width - 1, height - 1)).astype(int)
    high = np.clip(np.round(window[2:]), low + 1, (width, height)).astype(int)
    # A box that is nearly all hole, or depth projected from a lidar, needs every pixel.
    for step in (np.ceil((high - low) / most).astype(int), np.ones(2, int)):
        first = low + (high - low - 1) % step // 2
        part = metres[first[1] : high[1] : step[1], first[0] : high[0] : step[0]]
        rows, columns = np.nonzero(_measured(part))
        if len(rows) >= _SAMPLES:
            break
    return part[rows, columns].astype(np.float64), np.stack([columns, rows], axis=1) * step + first + 0.5


def _aligned(metres: Depth, box: Floats) -> tuple[Floats, Floats]:
    depths, pixels = _read(metres, box, _SAMPLES)
    across, down = np.abs((2 * pixels - box[:2] - box[2:]) / (box[2:] - box[:2])).T
    return depths, np.minimum(np.maximum(across, down), 1)


def _registered(depth: DepthImage, sides: Floats) -> tuple[Floats, Floats]:
    """Only the part of the depth image that can fall into the box is carried over to the colour camera."""
    assert depth.camera
    left, top, right, bottom = known = [side[np.isfinite(side[:, 0])] for side in sides]
    rays = points_of(np.concatenate(known))
    points = depth.pose.undo(np.concatenate([rays * depth.nearest, rays * _FURTHEST]))
    # A lens's model folds back outside its field.
    seen = depth.camera.pixels(np.clip(points[:, :2] / np.maximum(points[:, 2:], 1e-6), *depth.camera.field))
    low, high = seen.min(axis=0) - 1, seen.max(axis=0) + 1
    widening = (high - low) / (np.ptp(seen[len(rays) :], axis=0) + 2)
    depths, pixels = _read(depth.metres, np.concatenate([low, high]), _SAMPLES * np.minimum(widening, 8))
    if not len(depths):
        return depths, depths
    points = depth.pose.apply(points_of(depth.camera.rays(pixels)) * depths[:, None])
    points = points[points[:, 2] > _NEAREST]
    x, y, z = points[:, 0] / points[:, 2], points[:, 1] / points[:, 2], points[:, 2]
    x1, x2 = (np.interp(y, side[:, 1], side[:, 0]) for side in (left, right))
    y1, y2 = (np.interp(x, side[:, 0], side[:, 1]) for side in (top, bottom))
    outward = np.maximum(np.abs((2 * x - x1 - x2) / (x2 - x1)), np.abs((2 * y - y1 - y2) / (y2 - y1)))
    return z[outward <= 1], outward[outward <= 1]
