"""3D boxes on the visible surfaces of a frame's detections, from a depth image."""

from dataclasses import replace

import numpy as np

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.camera import Camera, Floats, at_unit_depth
from jsk_dl_perception.geometry3d.regions import Regions
from jsk_dl_perception.geometry3d.sampling import DepthSampler, DepthView
from jsk_dl_perception.geometry3d.segmentation import segment_objects
from jsk_dl_perception.geometry3d.surfaces import quantiles

_SAMPLES_PER_SIDE = 16
#: A flat surface still gets a box that can be drawn.
MIN_THICKNESS = 0.01


def locate_boxes(found: Detections, view: DepthView) -> Detections:
    """Return the detections with their 3D boxes, which are NaN for a detection without a valid depth.

    A centre is on the ray through the middle of the object's extent in the image, at the depth of its visible surface.
    A box has the camera's orientation, turned about the optical axis by the angle of an oriented box. Raises InputError
    if depth without its own calibration has another aspect ratio.
    """
    sampler = DepthSampler(view)
    centres = np.full((len(found), 3), np.nan)
    sizes = np.full((len(found), 3), np.nan)
    rotations = np.full((len(found), 4), np.nan)
    with np.errstate(all="ignore"):
        for segments in segment_objects(Regions.of(found), sampler, _SAMPLES_PER_SIDE):
            grids = segments.grids
            front, median, back = quantiles(grids.depths, segments.is_object & (grids.weights > 0), (0.05, 0.5, 0.95))
            rays, extents = _extents_at_unit_depth(grids.regions.extents, view.camera)
            centres[grids.rows] = at_unit_depth(rays) * median[:, None]
            sizes[grids.rows, :2] = extents * median[:, None]
            sizes[grids.rows, 2] = np.maximum(back - front, MIN_THICKNESS, dtype=np.float64)
            rotations[grids.rows] = _turn_about_z(view.to_target.rotation, grids.regions.extents[:, 4])
        is_missing = ~(sizes > 0).all(axis=1)
    centres[is_missing] = sizes[is_missing] = rotations[is_missing] = np.nan
    return replace(found, centres_3d=view.to_target.apply(centres), sizes_3d=sizes, rotations_3d=rotations)


def _extents_at_unit_depth(boxes: Floats, camera: Camera) -> tuple[Floats, Floats]:
    """Return the centres' rays, and the widths and heights at z = 1, of oriented boxes. NaN if the lens has none."""
    cos = np.cos(boxes[:, 4])
    sin = np.sin(boxes[:, 4])
    axes = np.array([(cos, sin), (-sin, cos)]).transpose(2, 0, 1)
    # The middle of each side is where an object touches its box. A distortion model may fail in the very corners.
    to_sides = axes * boxes[:, 2:4, None] / 2
    middles = camera.unproject((boxes[:, None, :2] + np.array([-to_sides, to_sides])).reshape(-1, 2))
    low, high = (middles.reshape(2, -1, 2, 2) * axes).sum(axis=3)
    return np.einsum("na,nak->nk", (low + high) / 2, axes), high - low


def _turn_about_z(quaternion: tuple[float, float, float, float], angles: Floats) -> Floats:
    """Return [N, 4]: a rotation that is turned about its own z axis by each angle, from x toward y."""
    x, y, z, w = quaternion
    halves = angles[:, None] / 2
    return np.asarray(np.cos(halves) * (x, y, z, w) + np.sin(halves) * (y, -x, w, -z))
