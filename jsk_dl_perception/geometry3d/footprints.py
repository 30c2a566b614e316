"""The rectangle that an object covers on the ground, from the points of the side that the camera sees.

Two shapes are fitted. A solid of revolution, such as a can, a bowl or a ball, has an axis that tells how far its hidden
half reaches. Anything else gets the rectangle whose sides its points lie closest to.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.lens_tables import Floats32
from jsk_dl_perception.geometry3d.surfaces import Bools, count_true, quantiles

# The shapes are fitted to so many of an object's points.
_FIT_POINTS = 192
# A solid of revolution has one radius in each of so many slices of its height.
_SLICES = 12
# A point that is further from a shape than this share of the object's size, as on a handle, counts no worse.
_OUTLIER_SHARE = 0.06
# Nearly all points reach to within this share of a circle's radius from its edge, as the camera sees it.
_EDGE_SHARE = 0.14
# A circle that is wider than the points on both sides is shrunk, but by no more than this factor.
_MAX_SHRINKING = 1.6
# The yaws that are tried first, and then those round the best so far.
_YAW_STEP = np.pi / 2 / 10
_YAW_SEARCH = (np.arange(10) * _YAW_STEP, np.linspace(-0.6, 0.6, 7) * _YAW_STEP)
# This share of the points may stick out on each side.
_STRAY_SHARE = 0.004


class Footprints(NamedTuple):
    """N rectangles: centres and sizes [N, 2], and the angle [N] from the x axis to the first side."""

    centres: Floats32
    sizes: Floats32
    yaws: Floats32


def fit_footprints(points: Floats32, members: Bools, on_outline: Bools) -> Footprints:
    """Return the footprints of the members [N, S] of points [3, N, S]. The camera is at the origin.

    The shapes are fitted to those `on_outline`: on the object's sides, and on the edge of its top.
    """
    x, y, z = points.reshape(3, -1).take(_spread_evenly(on_outline), axis=1)
    width = np.hypot(np.ptp(x, axis=1), np.ptp(y, axis=1))[:, None]
    outlier_distance = _OUTLIER_SHARE * width
    yaws, rectangle_errors = _fit_rectangles(x, y, outlier_distance)
    axes, radii, round_errors = _fit_revolutions(x, y, z, outlier_distance)
    axes, radii, is_plausible = _narrow_to_silhouettes(x, y, axes, radii)
    is_round = (round_errors < rectangle_errors) & is_plausible
    yaws[is_round] = 0

    cos = np.cos(yaws)
    sin = np.sin(yaws)
    along = points[0] * cos[:, None] + points[1] * sin[:, None]
    across = points[1] * cos[:, None] - points[0] * sin[:, None]
    low, high = np.stack([quantiles(each, members, (_STRAY_SHARE, 1 - _STRAY_SHARE)) for each in (along, across)], 2)
    low[is_round] = np.minimum(low, axes - radii[:, None])[is_round]
    high[is_round] = np.maximum(high, axes + radii[:, None])[is_round]
    along, across = (low + high).T / 2
    centres = np.stack([along * cos - across * sin, along * sin + across * cos], axis=1)
    sizes = high - low
    is_crosswise = (sizes[:, 1] > sizes[:, 0]) & ~is_round
    sizes[is_crosswise] = sizes[is_crosswise, ::-1]
    yaws[is_crosswise] += np.pi / 2
    return Footprints(centres, sizes, np.where(yaws > np.pi / 2, yaws - np.pi, yaws))


def _narrow_to_silhouettes(
    x: Floats32, y: Floats32, axes: Floats32, radii: Floats32
) -> tuple[Floats32, Floats32, Bools]:
    """Return circles that are no wider than the objects look, and whether the objects can be round at all.

    The front of an oval bottle or of a person fits too large a circle, and a flat face a huge one.
    """
    middles = np.stack([x.mean(axis=1), y.mean(axis=1)], axis=1)
    distances = np.hypot(*middles.T)
    forward = middles / distances[:, None]
    sideways = (y - axes[:, 1:]) * forward[:, :1] - (x - axes[:, :1]) * forward[:, 1:]
    # One side may be hidden.
    (reach,) = quantiles(np.abs(sideways), np.isfinite(sideways), [0.97])
    narrowed = np.minimum(radii, reach / (1 - _EDGE_SHARE))
    is_convex = (axes * forward).sum(axis=1) > distances
    is_seen = np.ptp(sideways, axis=1) > narrowed
    is_plausible = is_seen & (radii <= narrowed * np.where(is_convex, _MAX_SHRINKING, 1 + _EDGE_SHARE))
    # The side that was seen stays where it is.
    shifts = np.where(is_convex, narrowed - radii, radii - narrowed)
    return axes + forward * shifts[:, None], narrowed, is_plausible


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
    """Return the yaw of the rectangle round each row of points that they are closest to, and their mean distance."""
    rows = np.arange(len(x))
    best = np.zeros(len(x), np.float32)
    for offsets in _YAW_SEARCH:
        yaws = best[:, None] + offsets.astype(np.float32)
        directions = np.stack([yaws, yaws + np.float32(np.pi / 2)])[..., None]
        places = np.cos(directions) * x[:, None] + np.sin(directions) * y[:, None]
        to_side = np.minimum(places - places.min(axis=3, keepdims=True), places.max(axis=3, keepdims=True) - places)
        errors = np.minimum(np.minimum(*to_side), outlier_distance[:, None]).mean(axis=2)
        best = yaws[rows, errors.argmin(axis=1)]

    # The rectangle lies round the noise and not in its middle, which must not count against it.
    along, across = to_side[:, rows, errors.argmin(axis=1)]
    distances = np.minimum(along, across)
    (gap,) = quantiles(distances, distances >= 0, [0.5])
    return best, np.minimum(np.abs(distances - gap[:, None]), outlier_distance).mean(axis=1)


def _fit_revolutions(
    x: Floats32, y: Floats32, z: Floats32, outlier_distance: Floats32
) -> tuple[Floats32, Floats32, Floats32]:
    """Return the axis [N, 2] and the greatest radius of each row's solid of revolution, and its points' mean distance.

    On circles round (a, b), x^2 + y^2 = 2 a x + 2 b y + c, where only c differs between slices.
    """
    count = len(x)
    heights = z - z.min(axis=1, keepdims=True)
    slices = (heights * _SLICES / (heights.max(axis=1, keepdims=True) + 1e-4)).astype(np.intp)
    slices = slices.clip(0, _SLICES - 1) + np.arange(count)[:, None] * _SLICES
    weights = np.ones(x.shape)

    def slice_means(values: NDArray[Any]) -> NDArray[Any]:
        sums = np.bincount(slices.ravel(), (weights * values).ravel())
        return np.asarray((sums / np.bincount(slices.ravel(), weights.ravel())).take(slices))

    for _ in range(3):
        centred = np.stack([each - slice_means(each) for each in (x, y, (x * x + y * y) / 2)], axis=1)
        products = (centred[:, :2] * weights[:, None]) @ centred.swapaxes(1, 2)
        axes = np.linalg.solve(products[..., :2] + 1e-9 * np.eye(2), products[..., 2:])[..., 0]
        distances = np.sqrt((x - axes[:, :1]) ** 2 + (y - axes[:, 1:]) ** 2)
        radii = slice_means(distances)
        errors = np.abs(distances - radii)
        weights = 1 / (1 + (2 * errors / (outlier_distance + 1e-6)) ** 2) ** 2
    (radius,) = quantiles(radii.astype(np.float32), radii >= 0, [0.95])
    return axes.astype(np.float32), radius, np.minimum(errors, outlier_distance).mean(axis=1)
