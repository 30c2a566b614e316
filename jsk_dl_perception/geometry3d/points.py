"""Each object's own depth points, at the depth image's resolution."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.camera import Floats, at_unit_depth
from jsk_dl_perception.geometry3d.lens_tables import Floats32, rays_at
from jsk_dl_perception.geometry3d.regions import Regions
from jsk_dl_perception.geometry3d.sampling import DepthSampler, DepthView
from jsk_dl_perception.geometry3d.segmentation import Segments, segment_objects
from jsk_dl_perception.geometry3d.surfaces import Bools
from jsk_dl_perception.oriented_boxes import enclosing_boxes

_SAMPLES_PER_SIDE = 40
# Boxes that together cover more depth pixels than this, which takes many that overlap, are thinned out evenly.
_MAX_PIXELS = 1 << 22
# Between its samples, a surface may come nearer or recede by so many times their spacing.
_SLACK_CELLS = 3
# So many widths of its rim inside a mask, a point is the object's even if it lies in the table's plane.
_SURE_INSET = 2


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
                parts.append(_points_of(segments, index, *sampler.in_box(bounds[row], per_side), view))
    return ObjectPoints(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def _points_of(segments: Segments, index: int, depths: Floats, pixels: Floats, view: DepthView) -> ObjectPoints:
    """Return those of the depths in one object's box that are its own."""
    grids = segments.grids
    rays = at_unit_depth(np.stack(rays_at(view.camera, *pixels.T.astype(np.float32)), axis=1).astype(np.float64))
    rows, columns = grids.cells_at(index, pixels)
    cells = np.clip(rows, 0, grids.side - 1) * grids.side + np.clip(columns, 0, grids.side - 1)
    tolerance = segments.planes.tolerances[index]
    on_plane = np.zeros(len(depths), np.bool_)
    for a, b, c in segments.planes.vectors[index].tolist():
        on_plane |= np.abs((a * rays[:, 0] + b * rays[:, 1] + c) * depths - 1) < tolerance
    if grids.regions.has_mask[index]:
        insets = grids.regions.mask_insets(index, pixels)
        inside = insets > 0
        is_sure = insets >= _SURE_INSET
    else:
        inside = grids.inside[index].take(cells)
        is_sure = np.zeros(len(depths), np.bool_)

    samples = grids.depths[index].reshape(grids.side, -1)
    own = segments.is_object[index].reshape(samples.shape)
    slack = float(1 + _SLACK_CELLS * grids.cell_sizes[index].max() + tolerance / 2)
    is_near_own = _is_like_neighbours(depths, cells, samples, own, slack)
    # A thin part may have no sample. It is the object's if it is at the object's depth, and is nothing else's.
    others = (samples > 0) & ~(segments.is_attached[index] | segments.on_plane[index]).reshape(samples.shape)
    front, back = np.quantile(samples[own], (0.02, 0.98))
    is_thin_part = (depths > front / slack) & (depths < back * slack)
    is_thin_part &= ~_is_like_neighbours(depths, cells, samples, others, slack)
    is_own = (is_near_own | is_thin_part) & (~on_plane | is_sure | segments.is_flat[index])
    chosen = np.flatnonzero(inside & is_own & view.is_in_range(depths) & ~np.isnan(rays[:, 0]))

    points = view.to_target.apply(rays[chosen] * depths[chosen, None]).astype(np.float32)
    whole_pixels = np.minimum(pixels[chosen], np.subtract(view.camera.size, 1)).astype(np.int32)
    return ObjectPoints(points, whole_pixels, np.full(len(chosen), grids.rows[index], np.int32))


def _is_like_neighbours(
    depths: Floats, cells: NDArray[np.intp], samples: Floats32, members: Bools, slack: float
) -> Bools:
    """Return which depths lie among those of the members round their cells of a grid, give or take a factor."""
    neighbourhood = np.ones((3, 3), np.uint8)
    nearest = cv2.erode(np.where(members, samples, np.float32(np.inf)), neighbourhood) / slack
    furthest = cv2.dilate(np.where(members, samples, np.float32(0)), neighbourhood) * slack
    return np.asarray((depths > nearest.take(cells)) & (depths < furthest.take(cells)))
