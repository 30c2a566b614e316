"""Upright 3D boxes round whole objects: standing on their support, and turned about the target frame's z axis."""

from dataclasses import replace

import cv2
import numpy as np

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.boxes3d import MIN_THICKNESS
from jsk_dl_perception.geometry3d.camera import Floats
from jsk_dl_perception.geometry3d.footprints import Footprints, fit_footprints
from jsk_dl_perception.geometry3d.lens_tables import Floats32
from jsk_dl_perception.geometry3d.regions import Regions
from jsk_dl_perception.geometry3d.sampling import DepthSampler, DepthView
from jsk_dl_perception.geometry3d.segmentation import Segments, segment_objects
from jsk_dl_perception.geometry3d.surfaces import Bools, quantiles

_SAMPLES_PER_SIDE = 36
# This share of an object's samples may lie above its box, or below.
_STRAY_SHARE = 0.004
# The lowest part of an object is left out of its footprint, since depth cameras blend it into its support.
_FOOT_SHARE = 0.12
# Samples within this share of an object's height from its top are on its top.
_TOP_SHARE = 0.08
# The support is looked for this far round the footprint: a share of its size, and metres.
_SURROUND_SHARE = 0.15
_SURROUND = 0.015
_MIN_SUPPORT_SAMPLES = 5
# A plane is level if it slopes by less than 10 degrees.
_MIN_LEVEL_COSINE = 0.985


def locate_upright(found: Detections, view: DepthView) -> Detections:
    """Return the detections with boxes round the whole objects, which are NaN for one without a valid depth.

    The target frame's z axis must point up. A box's x axis runs along its longer side. Raises InputError if depth
    without its own calibration has another aspect ratio.
    """
    sampler = DepthSampler(view)
    centres = np.full((len(found), 3), np.nan)
    sizes = np.full((len(found), 3), np.nan)
    yaws = np.full(len(found), np.nan)
    with np.errstate(all="ignore"):
        for segments in segment_objects(Regions.of(found), sampler, _SAMPLES_PER_SIDE):
            rows = segments.grids.rows
            centres[rows], sizes[rows], yaws[rows] = _fit_boxes(segments, view)
    rotations = np.stack([0 * yaws, 0 * yaws, np.sin(yaws / 2), np.cos(yaws / 2)], axis=1)
    return replace(found, centres_3d=centres + view.to_target.translation, sizes_3d=sizes, rotations_3d=rotations)


def _fit_boxes(segments: Segments, view: DepthView) -> tuple[Floats, Floats, Floats]:
    """Return centres, sizes and yaws. Here, points have the target frame's axes and the camera as their origin."""
    grids = segments.grids
    count = len(grids.rows)
    members = _solid_samples(segments)
    has_depth = members.any(axis=(1, 2))
    in_camera = (grids.rays * _smooth(segments)[:, None]).reshape(count, 3, -1)
    points = np.einsum("ij,njs->ins", view.to_target.matrix.astype(np.float32), in_camera)
    heights = points[2].reshape(members.shape)
    lowest, top = quantiles(heights, members, (_STRAY_SHARE, 1 - _STRAY_SHARE))
    (distance,) = quantiles(grids.depths, members, [0.5])
    noise = segments.planes.tolerances * distance / 2

    seen_height = top - lowest
    foot = np.where(seen_height > 3 * noise, lowest + _FOOT_SHARE * seen_height, -np.inf)
    body = members & (heights >= foot[:, None, None])
    on_top = body & (heights > (top - np.maximum(_TOP_SHARE * seen_height, noise))[:, None, None])
    on_outline = body & ~_morph(cv2.MORPH_ERODE, on_top)
    # The fit needs a point of every object.
    on_outline[~has_depth, 0, 0] = True
    footprints = fit_footprints(points, body.reshape(count, -1), on_outline.reshape(count, -1))
    bottom = _bottoms(segments, points, members.reshape(count, -1), footprints, lowest, top, noise, view)

    sizes = np.maximum(np.column_stack([footprints.sizes, top - bottom]), MIN_THICKNESS, dtype=np.float64)
    centres = np.column_stack([footprints.centres, bottom + sizes[:, 2] / 2])
    is_crosswise = (sizes[:, 1] > sizes[:, 0]) & (footprints.yaws != 0)
    sizes[is_crosswise] = sizes[is_crosswise][:, [1, 0, 2]]
    yaws = (footprints.yaws + np.pi / 2 * is_crosswise + np.pi / 2) % np.pi - np.pi / 2
    centres[~has_depth] = sizes[~has_depth] = yaws[~has_depth] = np.nan
    return centres, sizes, yaws


def _morph(operation: int, grids: Bools) -> Bools:
    """Erode or dilate grids [N, G, G] by one sample."""
    stacked = grids.view(np.uint8).reshape(-1, grids.shape[2])
    return np.asarray(cv2.morphologyEx(stacked, operation, np.ones((3, 3), np.uint8))).reshape(grids.shape) > 0


def _solid_samples(segments: Segments) -> Bools:
    """Return the objects' samples without the flying pixels at their edges, which are joined to too few others."""
    members = segments.is_attached & _morph(cv2.MORPH_DILATE, segments.is_object)
    across = np.zeros_like(members)
    across[:, :, 1:] = segments.joins_right
    across[:, :, :-1] |= segments.joins_right
    down = np.zeros_like(members)
    down[:, 1:] = segments.joins_below
    down[:, :-1] |= segments.joins_below
    solid = members & across & down
    # Sparse depth has no neighbours.
    is_sparse = 2 * solid.sum(axis=(1, 2)) < members.sum(axis=(1, 2))
    solid[is_sparse] = members[is_sparse]
    return solid


def _smooth(segments: Segments) -> Floats32:
    """Return the depths, each averaged with its neighbours where the surface goes on to both sides."""
    depths = segments.grids.depths.copy()
    for rows, joins in ((depths, segments.joins_right), (depths.swapaxes(1, 2), segments.joins_below.swapaxes(1, 2))):
        means = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 3
        np.copyto(rows[..., 1:-1], means, where=joins[..., :-1] & joins[..., 1:])
    return depths


def _bottoms(
    segments: Segments,
    points: Floats32,
    members: Bools,
    footprints: Footprints,
    lowest: Floats32,
    top: Floats32,
    noise: Floats32,
    view: DepthView,
) -> Floats32:
    """Return the height of each object's support, or of its lowest point if it is not seen to stand on any."""
    x = points[0] - footprints.centres[:, :1]
    y = points[1] - footprints.centres[:, 1:]
    reach = np.hypot(*footprints.sizes.T) * (0.5 + _SURROUND_SHARE) + _SURROUND
    below = ~members & (x * x + y * y < reach[:, None] ** 2) & (points[2] < (lowest + noise)[:, None])
    (support,) = quantiles(points[2], below, [0.6])

    # If something hides the object's foot, it stands on the level plane round it, unless that is far below.
    normals = segments.planes.vectors @ view.to_target.matrix.T
    is_level = -normals[..., 2] > _MIN_LEVEL_COSINE * np.linalg.norm(normals, axis=2)
    levels = (1 - (normals[..., :2] * footprints.centres[:, None]).sum(axis=2)) / normals[..., 2]
    is_close = (levels < (lowest + noise)[:, None]) & (levels > (2 * lowest - top)[:, None])
    level = np.fmax.reduce(np.where(is_level & is_close, levels, np.nan), axis=1)
    support = np.where(below.sum(axis=1) >= _MIN_SUPPORT_SAMPLES, support, level)

    # The support is seen under an object that hangs above it.
    base = np.column_stack([footprints.centres, support]) @ view.to_target.matrix
    rows, columns = segments.grids.cells_at(slice(None), view.camera.project(np.nan_to_num(base[:, :2] / base[:, 2:])))
    cells = np.clip([rows, columns], 0, segments.grids.side - 1)
    seen_there = points[2].reshape(segments.is_object.shape)[np.arange(len(base)), cells[0], cells[1]]
    is_hidden = ~(seen_there < support + noise)
    touches = lowest - support < 3 * noise + 0.05 * (top - lowest)
    return np.asarray(np.where((touches | is_hidden) & (support < top), support, lowest))
