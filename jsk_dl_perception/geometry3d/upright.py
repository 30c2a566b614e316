"""Upright 3D boxes round whole objects: standing on their support, and turned about the target frame's z axis."""

from dataclasses import replace

import numpy as np

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.boxes3d import MIN_THICKNESS
from jsk_dl_perception.geometry3d.camera import Floats
from jsk_dl_perception.geometry3d.clouds import Clouds, make_clouds
from jsk_dl_perception.geometry3d.footprints import Footprints, fit_footprints
from jsk_dl_perception.geometry3d.grids import Grids
from jsk_dl_perception.geometry3d.lens_tables import Floats32, pixels_at
from jsk_dl_perception.geometry3d.regions import Regions
from jsk_dl_perception.geometry3d.sampling import DepthSampler, DepthView
from jsk_dl_perception.geometry3d.segmentation import segment_objects
from jsk_dl_perception.geometry3d.surfaces import Bools, count_true, quantiles

_SAMPLES_PER_SIDE = 28
# The support is looked for this far round the footprint: a share of its diagonal, and metres.
_SURROUND_SHARE = 0.15
_SURROUND = 0.015
_MIN_SUPPORT_SAMPLES = 5
# A support is level between these quantiles of its heights. The lower ones may be its sides, or the table beside it.
_LEVEL_QUANTILES = (0.45, 0.6, 0.75)
# A ledge lies in this lowest share of the object.
_MAX_LEDGE_SHARE = 0.3
# It is so many times the noise above the table, which a foot that is blended into the table is not.
_MIN_LEDGE_NOISES = 6
# An object touches what is no further below it than so many times the noise, and this share of its height.
_TOUCH_NOISES = 3
_TOUCH_SHARE = 0.05


def locate_upright(found: Detections, view: DepthView) -> Detections:
    """Return the detections with boxes round the whole objects, which are NaN for one without a valid depth.

    The target frame's z axis must point up. A round object has a yaw of 0, and any other has x along its longer side.
    Raises InputError if depth without its own calibration has another aspect ratio.
    """
    sampler = DepthSampler(view)
    centres = np.full((len(found), 3), np.nan)
    sizes = np.full((len(found), 3), np.nan)
    yaws = np.full(len(found), np.nan)
    with np.errstate(all="ignore"):
        for segments in segment_objects(Regions.of(found), sampler, _SAMPLES_PER_SIDE):
            rows = segments.grids.rows
            centres[rows], sizes[rows], yaws[rows] = _fit_boxes(make_clouds(segments, sampler), segments.grids, view)
    is_missing = ~np.isfinite(centres + sizes).all(axis=1)
    centres[is_missing] = sizes[is_missing] = yaws[is_missing] = np.nan
    rotations = np.stack([0 * yaws, 0 * yaws, np.sin(yaws / 2), np.cos(yaws / 2)], axis=1)
    return replace(found, centres_3d=centres + view.to_target.translation, sizes_3d=sizes, rotations_3d=rotations)


def _fit_boxes(clouds: Clouds, grids: Grids, view: DepthView) -> tuple[Floats, Floats, Floats32]:
    """Return the boxes' centres, which start at the camera, their sizes and their yaws."""
    footprints = fit_footprints(clouds.points, clouds.body, clouds.on_outline)
    touching_gap = _TOUCH_NOISES * clouds.noise + _TOUCH_SHARE * (clouds.top - clouds.lowest)
    supports = _support_heights(clouds, footprints, touching_gap)
    bases = np.column_stack([footprints.centres, supports])
    stands = (clouds.lowest - supports < touching_gap) | _are_hidden(bases, clouds, grids, view)
    bottoms = np.where(stands & (supports < clouds.top), supports, clouds.lowest)
    sizes = np.maximum(np.column_stack([footprints.sizes, clouds.top - bottoms]), MIN_THICKNESS, dtype=np.float64)
    return np.column_stack([footprints.centres, bottoms + sizes[:, 2] / 2]), sizes, footprints.yaws


def _support_heights(clouds: Clouds, footprints: Footprints, touching_gap: Floats32) -> Floats32:
    """Return the height of what is under each object, or NaN if nothing is in sight."""
    x, y, heights = clouds.points
    # A plane is the most exact, and is known even if something hides up to half of the object.
    floors = (2 * clouds.lowest - clouds.top - touching_gap)[:, None]
    is_under = (clouds.levels < (clouds.lowest + 2 * clouds.noise)[:, None]) & (clouds.levels > floors)
    supports = np.fmax.reduce(np.where(is_under, clouds.levels, np.float32(np.nan)), axis=1)

    # The top of what an object is stacked on may be too small for a plane.
    reach = np.hypot(*footprints.sizes.T) * (0.5 + _SURROUND_SHARE) + _SURROUND
    is_near = (x - footprints.centres[:, :1]) ** 2 + (y - footprints.centres[:, 1:]) ** 2 < reach[:, None] ** 2
    around = is_near & ~clouds.members & (heights < (clouds.lowest + clouds.noise)[:, None])
    lower, nearby, upper, highest = quantiles(heights, around, (*_LEVEL_QUANTILES, 1))
    # What is not level, such as a wall or the side of a can, bears the object at its highest point at most.
    nearby = np.where(upper - lower < clouds.noise, nearby, np.minimum(highest, clouds.lowest))
    is_higher = (count_true(around) >= _MIN_SUPPORT_SAMPLES) & ~(nearby < supports + touching_gap)
    supports[is_higher] = nearby[is_higher]

    # Without a mask, a bit of that counts as the object. It is a level ledge round the footprint, and goes on beyond.
    ledge = clouds.members & ~footprints.cover(x, y, clouds.noise)
    lower, middle, upper = quantiles(heights, ledge, _LEVEL_QUANTILES)
    beyond = is_near & ~clouds.members & (np.abs(heights - middle[:, None]) < clouds.noise[:, None] / 2)
    is_ledge = (np.minimum(count_true(ledge), count_true(beyond)) >= _MIN_SUPPORT_SAMPLES) & (
        upper - lower < clouds.noise
    )
    is_ledge &= middle < clouds.lowest + _MAX_LEDGE_SHARE * (clouds.top - clouds.lowest)
    is_ledge &= ~(middle < supports + _MIN_LEDGE_NOISES * clouds.noise)
    return np.asarray(np.where(is_ledge, middle, supports))


def _are_hidden(bases: Floats32, clouds: Clouds, grids: Grids, view: DepthView) -> Bools:
    """Return whether each object's point [N, 3] on its support is hidden. It is seen under an object that hangs."""
    x, y, z = np.einsum("ij,ni->jn", view.to_target.matrix.astype(np.float32), bases)
    columns, rows = pixels_at(view.camera, x / z, y / z)
    cells, _ = grids.cells_at(slice(None), columns, rows)
    heights_there = clouds.points[2, np.arange(len(bases)), cells]
    width, height = view.camera.size
    is_in_view = (columns > 0) & (columns < width) & (rows > 0) & (rows < height)
    return np.asarray(is_in_view & ~(heights_there < bases[:, 2] + clouds.noise))
