"""Camera geometry: between pixels and rays through a lens, and rigid transforms between frames."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError

Floats = NDArray[np.float64]
_FISHEYE_MODELS = ("equidistant", "fisheye", "kannala_brandt")
_POLYNOMIAL_MODELS = ("plumb_bob", "rational_polynomial", "")
_MAX_COEFFICIENTS = 14
# OpenCV's default of five iterations leaves pixels of error at the edge of a wide lens.
_UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 0.01)
# OpenCV 5 has merged the two.
_undistort_points: Any = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)
_ASPECT_TOLERANCE = 0.02


@dataclass(frozen=True)
class Pose:
    """A rigid transform: a rotation by the quaternion x, y, z, w, and then a translation."""

    rotation: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 1.0)
    translation: tuple[float, float, float] = (0.0, 0.0, 0.0)

    @property
    def is_identity(self) -> bool:
        """Whether it moves a point at 1 m by less than about 0.1 mm."""
        return max(map(abs, (*self.rotation[:3], *self.translation))) < 5e-5

    def apply(self, points: Floats) -> Floats:
        """Transform points [N, 3]."""
        # Not `@`, for which BLAS may start a thread on every core.
        return np.asarray(np.einsum("ij,nj->ni", self.matrix, points) + self.translation)

    def apply_inverse(self, points: Floats) -> Floats:
        """Transform points [N, 3] back."""
        return np.asarray(np.einsum("ji,nj->ni", self.matrix, points - self.translation))

    @cached_property
    def matrix(self) -> Floats:
        """[3, 3]: the rotation."""
        length = math.hypot(*self.rotation) or math.nan
        x, y, z, w = (part / length for part in self.rotation)
        halves = [
            (0.5 - y * y - z * z, x * y - z * w, x * z + y * w),
            (x * y + z * w, 0.5 - x * x - z * z, y * z - x * w),
            (x * z - y * w, y * z + x * w, 0.5 - x * x - y * y),
        ]
        return np.asarray(2 * np.array(halves))


@dataclass(frozen=True)
class Camera:
    """The intrinsics for images of one size.

    A pixel's corner has whole coordinates, as in a box. A ray is its x and y at z = 1 in the optical frame.
    """

    size: tuple[int, int]
    focal_length: tuple[float, float]
    principal_point: tuple[float, float]
    distortion: tuple[float, ...] = ()
    fisheye: bool = False

    def unproject(self, pixels: Floats) -> Floats:
        """Return the rays [N, 2] through pixels [N, 2]. A ray is NaN where the distortion model has none."""
        if not self.distortion:
            return (pixels - self.principal_point) / self.focal_length
        arguments = (pixels[:, None], self._matrix, np.array(self.distortion))
        if self.fisheye:
            undistorted = cv2.fisheye.undistortPoints(*arguments)
        else:
            undistorted = _undistort_points(*arguments, R=None, P=None, criteria=_UNDISTORT_CRITERIA)
        rays = np.asarray(undistorted, np.float64).reshape(-1, 2)
        reprojection_error = np.abs(self.project(rays) - pixels).max(axis=1)
        rays[~(reprojection_error < 1)] = np.nan
        return rays

    def project(self, rays: Floats) -> Floats:
        """Return the pixels [N, 2] that rays [N, 2] fall on."""
        if not self.distortion:
            return rays * self.focal_length + self.principal_point
        project_points = cv2.fisheye.projectPoints if self.fisheye else cv2.projectPoints
        points = at_unit_depth(rays)[:, None]
        no_motion = np.zeros(3)
        pixels, _ = project_points(points, no_motion, no_motion, self._matrix, np.array(self.distortion))
        return np.asarray(pixels, np.float64).reshape(-1, 2)

    @lru_cache(maxsize=8)  # noqa: B019  The result is kept for its cached `field_of_view`, and is small.
    def resized(self, size: tuple[int, int]) -> "Camera":
        """Return the camera of the same view in images of another size."""
        scale_x = size[0] / self.size[0]
        scale_y = size[1] / self.size[1]
        focal_length = (self.focal_length[0] * scale_x, self.focal_length[1] * scale_y)
        principal_point = (self.principal_point[0] * scale_x, self.principal_point[1] * scale_y)
        return replace(self, size=size, focal_length=focal_length, principal_point=principal_point)

    @cached_property
    def field_of_view(self) -> Floats:
        """[2, 2]: the least x and y of its rays, and the greatest."""
        grid = np.stack(np.meshgrid(*(np.linspace(0, side, 33) for side in self.size)), axis=-1)
        rays = np.concatenate([self.unproject(grid.reshape(-1, 2)), [(0, 0)]])
        return np.array([np.nanmin(rays, axis=0), np.nanmax(rays, axis=0)])

    @cached_property
    def _matrix(self) -> Floats:
        fx, fy = self.focal_length
        cx, cy = self.principal_point
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])


@dataclass(frozen=True)
class Calibration:
    """The content of a sensor_msgs/CameraInfo. `origin` names it in errors. `roi` is left, top, width and height."""

    origin: str
    size: tuple[int, int]
    k: tuple[float, ...]
    p: tuple[float, ...] = (0,) * 12
    d: tuple[float, ...] = ()
    model: str = "plumb_bob"
    roi: tuple[int, int, int, int] = (0, 0, 0, 0)

    def camera(self, size: tuple[int, int], rectified: bool) -> Camera:
        """Return the camera for images of this size. K and D describe a raw image, and P a rectified one.

        Raises InputError if the camera is not calibrated, or if the calibration is for another aspect ratio.
        """
        if rectified and self.p[0]:
            fx, cx, fy, cy = (self.p[index] for index in (0, 2, 5, 6))
        else:
            fx, cx, fy, cy = (self.k[index] for index in (0, 2, 4, 5))
        if not (fx > 0 and fy > 0 and all(map(math.isfinite, (fx, fy, cx, cy, *self.d)))):
            state = f"has focal lengths {fx:g} and {fy:g}, or a value that is no number"
            if not any(self.k):
                state = "is all zero"
            raise InputError(f"{self.origin}: K {state}, so the camera is not calibrated; run camera_calibration")
        whole_size = self.size if all(self.size) else size
        left, top, width, height = self.roi if all(self.roi[2:]) else (0, 0, *whole_size)
        # Binning, and a driver that scales its frames but not its calibration, keep the aspect ratio.
        if not same_aspect(size, (width, height)):
            raise InputError(f"the image is {size[0]}x{size[1]}, but {self.origin} is for {width}x{height}")
        scale_x = size[0] / width
        scale_y = size[1] / height
        # CameraInfo counts from the middle of the first pixel.
        principal_point = ((cx + 0.5 - left) * scale_x, (cy + 0.5 - top) * scale_y)
        distortion, fisheye = ((), False) if rectified else self._distortion()
        return Camera(size, (fx * scale_x, fy * scale_y), principal_point, distortion, fisheye)

    def _distortion(self) -> tuple[tuple[float, ...], bool]:
        """Return the coefficients in the number that OpenCV takes, and whether they are a fisheye lens's."""
        padded = (*self.d, *[0.0] * _MAX_COEFFICIENTS)
        if self.model in _FISHEYE_MODELS and not any(self.d[4:]):
            return padded[:4], True
        if not any(self.d):
            return (), False
        if self.model in _POLYNOMIAL_MODELS and len(self.d) <= _MAX_COEFFICIENTS:
            return padded[:_MAX_COEFFICIENTS], False
        raise InputError(
            f"{self.origin}: the distortion model {self.model!r} with {len(self.d)} numbers is not known; "
            "use plumb_bob, rational_polynomial or equidistant, or a rectified image"
        )


def at_unit_depth(rays: Floats) -> Floats:
    """Return the points [N, 3] of rays [N, 2] at z = 1."""
    points = np.ones((len(rays), 3))
    points[:, :2] = rays
    return points


def same_aspect(size: tuple[int, int], other: tuple[int, int]) -> bool:
    """Return whether two image sizes have the same aspect ratio, apart from rounding."""
    return abs((size[0] / other[0]) / (size[1] / other[1]) - 1) <= _ASPECT_TOLERANCE
