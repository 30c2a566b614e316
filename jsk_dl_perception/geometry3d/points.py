"""Each object's own depth points, at the depth image's resolution."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.lens_tables import Floats32, rays_at
from jsk_dl_perception.geometry3d.regions import Regions
from jsk_dl_perception.geometry3d.sampling import DepthSampler, DepthView, Samples, transform_rays
from jsk_dl_perception.geometry3d.segmentation import Segments, segment_objects
from jsk_dl_perception.geometry3d.surfaces import Bools
from jsk_dl_perception.oriented_boxes import enclosing_boxes

_SAMPLES_PER_SIDE = 32
# Boxes that together cover more depth pixels than this, which takes many that overlap, are thinned out evenly.
_MAX_PIXELS = 1 << 22
# Between its samples, a surface may come nearer or recede by so many times their spacing.
_SLACK_CELLS = 3
# So many widths of its rim inside a mask, a point is the object's even in the table's plane, as a bowl's bottom is.
_SURE_INSET = 2
# An object's range of depths leaves out this share of its samples at each end.
_OUTLIER_SHARE = 0.02


class ObjectPoints(NamedTuple):
    """The points of all objects of a frame, one object after another."""

    #: [M, 3], in the target frame.
    points: Floats32
    #: [M, 2]: the column and the row of each in the colour image.
    pixels: NDArray[np.int32]
    #: [M]: each one's row in the detections.
    instances: NDArray[np.int32]


def object_points(found: Detections, view: DepthView) -> ObjectPoints:
    """Return the points in each object's mask or box, less its support, the background and what stands in front.

    Raises InputError if depth without its own calibration has another aspect ratio.
    """
    sampler = DepthSampler(view)
    parts = [ObjectPoints(np.zeros((0, 3), np.float32), np.zeros((0, 2), np.int32), np.zeros(0, np.int32))]
    with np.errstate(all="ignore"):
        regions = Regions.of(found)
        bounds = np.clip(enclosing_boxes(regions.extents), 0, np.tile(view.camera.size, 2))
        # In pixels of the depth image.
        sides = (bounds[:, 2:] - bounds[:, :2]) / view.camera.focal_length / sampler.pixel_size
        thinning = math.sqrt(np.nansum(np.abs(sides.prod(axis=1))) / _MAX_PIXELS)
        for segments in segment_objects(regions, sampler, _SAMPLES_PER_SIDE):
            for index in np.flatnonzero(segments.is_object.any(axis=1)).tolist():
                row = segments.grids.rows[index]
                per_side = math.sqrt(sides[row].prod()) / thinning + 1 if thinning > 1 else max(view.depth.metres.shape)
                parts.append(_points_of(segments, index, sampler.in_box(bounds[row], per_side), view))
    return ObjectPoints(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def _points_of(segments: Segments, index: int, samples: Samples, view: DepthView) -> ObjectPoints:
    """Return those of the samples in one object's box that are its own."""
    grids = segments.grids
    depths = samples.depths
    ray_x, ray_y = rays_at(view.camera, samples.x, samples.y)
    cells, _ = grids.cells_at(index, samples.x, samples.y)
    tolerance = float(segments.planes.tolerances[index])
    on_plane = np.zeros(len(depths), np.bool_)
    if not segments.is_flat[index]:
        for a, b, c in segments.planes.vectors[index].tolist():
            on_plane |= np.abs((a * ray_x + b * ray_y + c) * depths - 1) < tolerance
    if grids.regions.has_mask[index]:
        insets = grids.regions.mask_insets(index, samples.x, samples.y)
        is_candidate = (insets > 0) & ~on_plane | (insets >= _SURE_INSET)
    else:
        is_candidate = grids.inside[index].take(cells) & ~on_plane

    grid = grids.depths[index].reshape(grids.side, -1)
    own = segments.is_object[index].reshape(grid.shape)
    slack = 1 + _SLACK_CELLS * float(grids.cell_sizes[index].max()) + tolerance / 2
    # A thin part may have no sample. It is the object's if it is at the object's depth, and is nothing else's.
    others = (grid > 0) & ~(segments.is_attached[index] | segments.on_plane[index]).reshape(grid.shape)
    ordered = np.sort(grid[own])
    outliers = int(_OUTLIER_SHARE * len(ordered))
    front = ordered[outliers] / slack
    back = ordered[-1 - outliers] * slack
    is_thin_part = (depths > front) & (depths < back)
    is_thin_part &= ~_is_like_neighbours(depths, cells, grid, others, slack)
    is_own = is_thin_part | _is_like_neighbours(depths, cells, grid, own, slack)
    chosen = is_candidate & is_own & view.is_in_range(depths) & ~np.isnan(ray_x)

    points = np.stack(transform_rays(view.to_target, ray_x[chosen], ray_y[chosen], depths[chosen]), axis=1)
    width, height = view.camera.size
    columns = samples.x[chosen].astype(np.int32).clip(0, width - 1)
    rows = samples.y[chosen].astype(np.int32).clip(0, height - 1)
    return ObjectPoints(points, np.stack([columns, rows], axis=1), np.full(len(points), grids.rows[index], np.int32))


def _is_like_neighbours(
    depths: Floats32, cells: NDArray[np.intp], samples: Floats32, members: Bools, slack: float
) -> Bools:
    """Return which depths lie among those of the members round their cells of a grid, give or take a factor."""
    neighbourhood = np.ones((3, 3), np.uint8)
    nearest = cv2.erode(np.where(members, samples, np.float32(np.inf)), neighbourhood) / slack
    furthest = cv2.dilate(np.where(members, samples, np.float32(0)), neighbourhood) * slack
    return np.asarray((depths > nearest.take(cells)) & (depths < furthest.take(cells)))
