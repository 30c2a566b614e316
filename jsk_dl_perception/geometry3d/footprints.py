"""The rectangle that an object covers on the ground, from the points of the side that the camera sees.

Two shapes are fitted. A solid of revolution, such as a can, a bowl or a ball, has an axis that tells how far its hidden
half reaches. Anything else gets the rectangle whose sides its points lie closest to.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.clouds import STRAY_SHARE
from jsk_dl_perception.geometry3d.lens_tables import Floats32
from jsk_dl_perception.geometry3d.surfaces import Bools, count_true, quantiles

# The shapes are fitted to so many of an object's points.
_FIT_POINTS = 128
# A solid of revolution has one radius in each of so many slices of its height.
_SLICES = 12
# It is fitted so many times, each with less weight on the points that were far from the last fit.
_REWEIGHTINGS = 3
# Its greatest radius is this quantile of its points'.
_RADIUS_QUANTILE = 0.96
# A point that is further from a shape than this share of the object's size, as on a handle, counts no worse.
_OUTLIER_SHARE = 0.06
# A round object has so many points more than 57 degrees round it, counted from the line of sight, and out to a share of
# its greatest radius.
_MIN_FLANK_POINTS = 3
_FLANK_TANGENT = 1.55
_FLANK_SHARE = 0.72
# So many points may lie outside each side of a rectangle.
_STRAY_POINTS = 2
# The yaws that are tried first, and then those round the best so far.
_YAW_STEP = np.pi / 2 / 10
_YAW_SEARCH = (np.arange(10, dtype="f4") * _YAW_STEP, np.linspace(-0.6, 0.6, 7, dtype="f4") * _YAW_STEP)


class Footprints(NamedTuple):
    """N rectangles: centres and sizes [N, 2], and the angle [N] from the x axis to the first side."""

    centres: Floats32
    sizes: Floats32
    yaws: Floats32

    def cover(self, x: Floats32, y: Floats32, margins: Floats32) -> Bools:
        """Return which of each rectangle's points [N, S] lie in it, or within its margin [N] of it."""
        along, across = _turn(x - self.centres[:, :1], y - self.centres[:, 1:], self.yaws[:, None])
        limits = self.sizes / 2 + margins[:, None]
        return np.asarray((np.abs(along) < limits[:, :1]) & (np.abs(across) < limits[:, 1:]))


def fit_footprints(points: Floats32, members: Bools, on_outline: Bools) -> Footprints:
    """Return the footprints of the members [N, S] of points [3, N, S]. The camera is at the origin.

    The shapes are fitted to those `on_outline`: on the object's sides, and on the edge of its top.
    """
    x, y, z = points.reshape(3, -1).take(_spread_evenly(on_outline), axis=1)
    width = np.hypot(np.ptp(x, axis=1), np.ptp(y, axis=1))[:, None]
    outlier_distance = _OUTLIER_SHARE * width
    yaws, rectangle_errors = _fit_rectangles(x, y, outlier_distance)
    axes, radii, round_errors = _fit_revolutions(x, y, z, outlier_distance)
    is_round = (round_errors < rectangle_errors) & _reach_flanks(x, y, axes, radii)
    yaws[is_round] = 0

    along, across = _turn(points[0], points[1], yaws[:, None])
    low, high = np.stack([quantiles(each, members, (STRAY_SHARE, 1 - STRAY_SHARE)) for each in (along, across)], 2)
    low[is_round] = np.minimum(low, axes - radii[:, None])[is_round]
    high[is_round] = np.maximum(high, axes + radii[:, None])[is_round]
    along, across = (low + high).T / 2
    centres = np.stack(_turn(along, across, -yaws), axis=1)
    sizes = high - low
    is_crosswise = (sizes[:, 1] > sizes[:, 0]) & ~is_round
    sizes[is_crosswise] = sizes[is_crosswise, ::-1]
    yaws[is_crosswise] += np.pi / 2
    return Footprints(centres, sizes, np.where(yaws > np.pi / 2, yaws - np.pi, yaws))


def _turn(x: Floats32, y: Floats32, yaws: Floats32) -> tuple[Floats32, Floats32]:
    """Return the coordinates of points in axes that are turned by these angles."""
    cos = np.cos(yaws)
    sin = np.sin(yaws)
    return x * cos + y * sin, y * cos - x * sin


def _reach_flanks(x: Floats32, y: Floats32, axes: Floats32, radii: Floats32) -> Bools:
    """Return whether each row of points reaches round its axis [N, 2] as far as a round object's would.

    A flat face, an oval bottle and a person fit a circle too, but only the middle of one that is too large.
    """
    forward, sideways = _turn(x - axes[:, :1], y - axes[:, 1:], np.arctan2(y[:, :1], x[:, :1]))
    on_flank = np.abs(sideways) > np.maximum(_FLANK_TANGENT * np.abs(forward), _FLANK_SHARE * radii[:, None])
    return count_true(on_flank) >= _MIN_FLANK_POINTS


def _spread_evenly(members: Bools) -> NDArray[np.intp]:
    """Return the flat indices [N, _FIT_POINTS] of members from all over each row. Few are taken several times."""
    # A row without members takes any other point, and gets no footprint later.
    indices = np.append(np.flatnonzero(members), 0)
    counts = count_true(members)
    # Steps by the golden ratio do not fall into line with the grid's columns.
    shares = np.arange(_FIT_POINTS) * (np.sqrt(5) - 1) / 2 % 1
    ranks = (shares * counts[:, None]).astype(np.intp) + (counts.cumsum() - counts)[:, None]
    return np.asarray(indices.take(ranks))


def _fit_rectangles(x: Floats32, y: Floats32, outlier_distance: Floats32) -> tuple[Floats32, Floats32]:
    """Return the yaw of the rectangle round each row of points that they are closest to, and their summed distance."""
    rows = np.arange(len(x))
    points = np.stack([x, y], axis=1)
    best = np.zeros(len(x), np.float32)
    for offsets in _YAW_SEARCH:
        yaws = best[:, None] + offsets
        cos = np.cos(yaws)
        sin = np.sin(yaws)
        # [2, N, yaws, points]: along the rectangle and across it. BLAS uses no threads for so few.
        places = np.array([(cos, sin), (-sin, cos)]).transpose(0, 2, 3, 1) @ points
        ordered = np.sort(places)
        low = ordered[..., _STRAY_POINTS, None]
        high = ordered[..., -1 - _STRAY_POINTS, None]
        to_side = np.minimum(places - low, high - places)
        distances = np.abs(np.minimum(*to_side))
        choices = np.minimum(distances, outlier_distance[:, None]).sum(axis=2).argmin(axis=1)
        best = yaws[rows, choices]

    # The rectangle lies round the noise and not in its middle, which must not count against it.
    ordered = np.sort(distances[rows, choices])
    errors = np.abs(ordered - ordered[:, _FIT_POINTS // 2, None])
    return best, np.minimum(errors, outlier_distance).sum(axis=1)


def _fit_revolutions(
    x: Floats32, y: Floats32, z: Floats32, outlier_distance: Floats32
) -> tuple[Floats32, Floats32, Floats32]:
    """Return each row's solid of revolution: its axis [N, 2], its greatest radius, and its points' summed distance.

    On circles round (a, b), (x^2 + y^2) / 2 = a x + b y + c, where only c differs between slices.
    """
    heights = z - z.min(axis=1, keepdims=True)
    slices = np.floor(heights * _SLICES / (heights.max(axis=1, keepdims=True) + 1e-4))
    in_slice = (slices[:, None] == np.arange(_SLICES, dtype=np.float32)[:, None]).astype(np.float32)
    # Small numbers keep their precision when they are squared.
    origins = np.stack([x[:, 0], y[:, 0]], axis=1)
    x = x - origins[:, :1]
    y = y - origins[:, 1:]
    terms = np.stack([x, y, (x * x + y * y) / 2], axis=1)
    weights = np.ones_like(x)
    for _ in range(_REWEIGHTINGS):
        # A row of values times this gives each slice's weighted mean.
        averaging = (in_slice * weights[:, None] / (in_slice @ weights[..., None] + 1e-9)).swapaxes(1, 2)
        centred = terms - terms @ averaging @ in_slice
        (xx, xy, xr), (_, yy, yr) = ((centred[:, :2] * weights[:, None]) @ centred.swapaxes(1, 2)).transpose(1, 2, 0)
        axes = np.array([xr * yy - yr * xy, yr * xx - xr * xy]) / (xx * yy - xy * xy)
        distances = np.sqrt((x - axes[0, :, None]) ** 2 + (y - axes[1, :, None]) ** 2)
        radii = (distances[:, None] @ averaging @ in_slice)[:, 0]
        errors = np.abs(distances - radii)
        weights = 1 / (1 + (2 * errors / outlier_distance) ** 2) ** 2
    greatest = np.sort(radii)[:, int(_RADIUS_QUANTILE * _FIT_POINTS)]
    return axes.T + origins, greatest, np.minimum(errors, outlier_distance).sum(axis=1)
