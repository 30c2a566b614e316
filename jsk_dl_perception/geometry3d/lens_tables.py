"""Between pixels and rays for thousands of points at once. A lens's distortion is interpolated from a table.

`Camera.project` and `Camera.unproject` are exact, and these are within about a tenth of a pixel of them.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.camera import Camera, Floats

Floats32 = NDArray[np.float32]
_TABLE_SIDE = 192
_REMAP_COLUMNS = 1024
# A fisheye's rays grow without bound toward 90 degrees. This one is at 80.
_MAX_RAY = 5.7


def rays_at(camera: Camera, x: Floats32, y: Floats32) -> tuple[Floats32, Floats32]:
    """Return the x and y at z = 1 of the rays through pixels. With distortion, they are NaN outside the image."""
    if camera.distortion:
        return _ray_table(camera).interpolate(x, y)
    fx, fy = camera.focal_length
    cx, cy = camera.principal_point
    return (x - cx) / fx, (y - cy) / fy


def pixels_at(camera: Camera, x: Floats32, y: Floats32) -> tuple[Floats32, Floats32]:
    """Return the pixels that rays fall on. With distortion, they are NaN outside the field of view."""
    if camera.distortion:
        return _pixel_table(camera).interpolate(x, y)
    fx, fy = camera.focal_length
    cx, cy = camera.principal_point
    return x * fx + cx, y * fy + cy


class _Table(NamedTuple):
    """The two values [rows, columns, 2] of a function of x and y, on a grid that starts at `origin`."""

    values: Floats32
    origin: tuple[float, float]
    spacing: tuple[float, float]

    def interpolate(self, x: Floats32, y: Floats32) -> tuple[Floats32, Floats32]:
        if x.ndim != 2:
            # OpenCV takes fewer than 32768 rows and columns.
            shape = (x.size // _REMAP_COLUMNS + 1, _REMAP_COLUMNS)
            first, second = self.interpolate(np.resize(x, shape), np.resize(y, shape))
            return first.ravel()[: x.size], second.ravel()[: x.size]
        columns = (x - self.origin[0]) / self.spacing[0]
        rows = (y - self.origin[1]) / self.spacing[1]
        values: Any = cv2.remap(self.values, columns, rows, cv2.INTER_LINEAR, borderValue=(np.nan, np.nan))
        return values[..., 0].copy(), values[..., 1].copy()


def _tabulate(function: Callable[[Floats], Floats], low: Floats, high: Floats) -> _Table:
    """Return a function's table from `low` to `high`, and two steps beyond."""
    spacing = np.maximum(high - low, 1e-6) / (_TABLE_SIDE - 5)
    steps = np.indices((_TABLE_SIDE, _TABLE_SIDE))[::-1].reshape(2, -1).T - 2
    values = function(np.ascontiguousarray(low + steps * spacing)).reshape(_TABLE_SIDE, _TABLE_SIDE, 2)
    # On ARM, OpenCV takes a NaN for 0.
    values[0] = np.nan
    values[:, 0] = np.nan
    return _Table(values.astype(np.float32), tuple((low - 2 * spacing).tolist()), tuple(spacing.tolist()))


@lru_cache(maxsize=16)
def _ray_table(camera: Camera) -> _Table:
    return _tabulate(camera.unproject, np.zeros(2), np.array(camera.size, np.float64))


@lru_cache(maxsize=16)
def _pixel_table(camera: Camera) -> _Table:
    # A distortion model folds back outside its field of view.
    low, high = np.clip(camera.field_of_view, -_MAX_RAY, _MAX_RAY)
    return _tabulate(camera.project, low, high)
