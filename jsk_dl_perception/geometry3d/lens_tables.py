"""Between pixels and rays for thousands of points at once. A lens's distortion is interpolated from a table.

`Camera.project` and `Camera.unproject` are exact, and these are within about a tenth of a pixel of them.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.camera import Camera, Floats

Floats32 = NDArray[np.float32]
_TABLE_SIDE = 192
# OpenCV's remap takes fewer than 32768 rows and columns.
_REMAP_COLUMNS = 1024
# A fisheye's rays grow without bound toward 90 degrees. This one is at 80.
_MAX_RAY = 5.7


def rays_at(camera: Camera, x: Floats32, y: Floats32) -> tuple[Floats32, Floats32]:
    """Return the x and y at z = 1 of the rays through pixels. With distortion, they are NaN outside the image."""
    if camera.distortion:
        return _ray_table(camera).interpolate(x, y)
    (fx, fy), (cx, cy) = camera.focal_length, camera.principal_point
    return (x - np.float32(cx)) / np.float32(fx), (y - np.float32(cy)) / np.float32(fy)


def pixels_at(camera: Camera, x: Floats32, y: Floats32) -> tuple[Floats32, Floats32]:
    """Return the pixels that rays fall on. With distortion, they are NaN outside the field of view."""
    if camera.distortion:
        return _pixel_table(camera).interpolate(x, y)
    (fx, fy), (cx, cy) = camera.focal_length, camera.principal_point
    return x * np.float32(fx) + np.float32(cx), y * np.float32(fy) + np.float32(cy)


class _Table(NamedTuple):
    """The two values of a function of x and y, on a grid that starts at `origin`."""

    values: Floats32
    origin: Floats32
    spacing: Floats32

    def interpolate(self, x: Floats32, y: Floats32) -> tuple[Floats32, Floats32]:
        cells = np.zeros((2, x.size // _REMAP_COLUMNS + 1, _REMAP_COLUMNS), np.float32)
        for axis, coordinates in enumerate((x, y)):
            # fmax moves NaN outside the table.
            positions = (coordinates.ravel() - self.origin[axis]) / self.spacing[axis]
            np.fmax(positions, -2, out=cells[axis].ravel()[: x.size])
        first, second = (
            cv2.remap(values, cells[0], cells[1], cv2.INTER_LINEAR, borderValue=(np.nan,)).ravel()[: x.size]
            for values in self.values
        )
        return np.asarray(first.reshape(x.shape), np.float32), np.asarray(second.reshape(x.shape), np.float32)


def _tabulate(function: Callable[[Floats], Floats], low: Floats, high: Floats) -> _Table:
    """Return a function's table from `low` to `high`, and one step beyond."""
    spacing = np.maximum(high - low, 1e-6) / (_TABLE_SIDE - 3)
    steps = np.indices((_TABLE_SIDE, _TABLE_SIDE))[::-1].reshape(2, -1).T - 1
    values = function(np.ascontiguousarray(low + steps * spacing)).T.reshape(2, _TABLE_SIDE, _TABLE_SIDE)
    return _Table(np.ascontiguousarray(values, np.float32), (low - spacing).astype("f4"), spacing.astype("f4"))


@lru_cache(maxsize=16)
def _ray_table(camera: Camera) -> _Table:
    return _tabulate(camera.unproject, np.zeros(2), np.array(camera.size, np.float64))


@lru_cache(maxsize=16)
def _pixel_table(camera: Camera) -> _Table:
    # A distortion model folds back outside its field of view.
    low, high = np.clip(camera.field_of_view, -_MAX_RAY, _MAX_RAY)
    return _tabulate(camera.project, low, high)
