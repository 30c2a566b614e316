"""Between a camera's pixels and its rays, through its lens."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import cv2
import numpy as np

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.tracking.kalman import Floats

_FISHEYE = ("equidistant", "fisheye", "kannala_brandt")
_POLYNOMIAL = ("plumb_bob", "rational_polynomial", "")
# OpenCV's default of five rounds leaves pixels of error at the edge of a wide lens.
_ROUNDS = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 0.01
# OpenCV 5 has merged the two.
_undistort: Any = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)


@dataclass(frozen=True)
class Camera:
    """A pixel's corner has whole coordinates, as in a box. A ray is its x and y at z = 1 in the optical frame."""

    size: tuple[int, int]
    focus: tuple[float, float]
    centre: tuple[float, float]
    distortion: tuple[float, ...] = ()
    fisheye: bool = False

    def rays(self, pixels: Floats) -> Floats:
        """For points of shape [N, 2]. NaN where the lens's model has no ray."""
        bent = (pixels - self.centre) / self.focus
        if not self.distortion:
            return bent
        lens = pixels[:, None], self._matrix, np.array(self.distortion)
        undistorted = (
            cv2.fisheye.undistortPoints(*lens) if self.fisheye else _undistort(*lens, R=None, P=None, criteria=_ROUNDS)
        )
        rays = np.asarray(undistorted, np.float64).reshape(-1, 2)
        rays[~(np.abs(self.pixels(rays) - pixels).max(axis=1) < 1)] = np.nan
        return rays

    def pixels(self, rays: Floats) -> Floats:
        """Undo `rays`."""
        if not self.distortion:
            return rays * self.focus + self.centre
        project = cv2.fisheye.projectPoints if self.fisheye else cv2.projectPoints
        points, still = points_of(rays)[:, None], np.zeros(3)
        return np.asarray(
            project(points, still, still, self._matrix, np.array(self.distortion))[0], np.float64
        ).reshape(-1, 2)

    @lru_cache(maxsize=8)  # noqa: B019  It is kept for its `field`, and is small.
    def resized(self, size: tuple[int, int]) -> "Camera":
        """The camera of the same view in images of another size."""
        x, y = size[0] / self.size[0], size[1] / self.size[1]
        focus, centre = ((across * x, down * y) for across, down in (self.focus, self.centre))
        return replace(self, size=size, focus=focus, centre=centre)

    @cached_property
    def field(self) -> Floats:
        """The least and the greatest x and y of its rays."""
        grid = np.stack(np.meshgrid(*(np.linspace(0, side, 33) for side in self.size)), axis=-1)
        rays = np.concatenate([self.rays(grid.reshape(-1, 2)), [(0, 0)]])
        return np.array([np.nanmin(rays, axis=0), np.nanmax(rays, axis=0)])

    @cached_property
    def _matrix(self) -> Floats:
        return np.array([[self.focus[0], 0, self.centre[0]], [0, self.focus[1], self.centre[1]], [0, 0, 1]])


@dataclass(frozen=True)
class Calibration:
    """A sensor_msgs/CameraInfo. `origin` names it in errors, and `roi` is its left, top, width and height."""

    origin: str
    size: tuple[int, int]
    k: tuple[float, ...]
    p: tuple[float, ...] = (0,) * 12
    d: tuple[float, ...] = ()
    model: str = "plumb_bob"
    roi: tuple[int, int, int, int] = (0, 0, 0, 0)

    def camera(self, size: tuple[int, int], rectified: bool) -> Camera:
        """The camera of images of this size. K and D describe a raw image, and P a rectified one."""
        k, p = self.k, self.p
        fx, cx, fy, cy = (p[0], p[2], p[5], p[6]) if rectified and p[0] else (k[0], k[2], k[4], k[5])
        if not (fx > 0 and fy > 0 and all(map(math.isfinite, (fx, fy, cx, cy, *self.d)))):
            state = (
                "is all zero" if not any(k) else f"has focal lengths {fx:g} and {fy:g}, or a value that is no number"
            )
            raise InputError(f"{self.origin}: K {state}, so the camera is not calibrated; run camera_calibration")
        left, top, *whole = self.roi if all(self.roi[2:]) else (0, 0, *(self.size if all(self.size) else size))
        # Binning, and a driver that scales its frames but not its calibration, keep the shape.
        x, y = same_shape(size, (whole[0], whole[1]), f"the image is {{}}, but {self.origin} is for {{}}")
        # CameraInfo counts from the middle of the first pixel.
        centre = (cx + 0.5 - left) * x, (cy + 0.5 - top) * y
        return Camera(size, (fx * x, fy * y), centre, *(() if rectified else self._lens()))

    def _lens(self) -> tuple[tuple[float, ...], bool]:
        if self.model in _FISHEYE and not any(self.d[4:]):
            return (*self.d, 0.0, 0.0, 0.0, 0.0)[:4], True
        if not any(self.d):
            return (), False
        if self.model in _POLYNOMIAL and len(self.d) <= 14:
            return (*self.d, *[0.0] * 14)[:14], False
        raise InputError(
            f"{self.origin}: the distortion model {self.model!r} with {len(self.d)} numbers is not known; "
            "use plumb_bob, rational_polynomial or equidistant, or a rectified image"
        )


def points_of(rays: Floats) -> Floats:
    """Where they are at z = 1."""
    points = np.ones((len(rays), 3))
    points[:, :2] = rays
    return points


def same_shape(size: tuple[int, int], other: tuple[int, int], complaint: str) -> tuple[float, float]:
    """How many times wider and higher the first is. Unless those agree, the complaint is raised with both sizes."""
    x, y = size[0] / other[0], size[1] / other[1]
    if abs(x / y - 1) > 0.02:
        raise InputError(complaint.format(*(f"{width}x{height}" for width, height in (size, other))))
    return x, y
