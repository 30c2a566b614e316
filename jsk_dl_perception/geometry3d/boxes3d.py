"""3D boxes from a frame's detections and a depth image."""

import math
from dataclasses import replace

import numpy as np

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.camera import Camera, Floats
from jsk_dl_perception.geometry3d.regions import Region, region_of
from jsk_dl_perception.geometry3d.sampling import DepthSampler, DepthView
from jsk_dl_perception.geometry3d.surfaces import foreground

# About this many depths are sampled along each side of a box, and up to so many for a thin object across it.
_SAMPLES_PER_SIDE = 32
_MAX_SAMPLES_PER_SIDE = 256
# With fewer than this inside a mask or a rotated box, the finest grid is tried.
_ENOUGH_SAMPLES = 16
# A flat surface still gets a box that can be drawn.
_MIN_THICKNESS = 0.01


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
    for index in range(len(found)):
        region = region_of(found, index)
        centre, size = _extent_at_unit_depth(region.extent, view.camera)
        if (size > 0).all() and (surface := _visible_surface(region, sampler)):
            z, thickness = surface
            centres[index] = (*(z * centre), z)
            sizes[index] = (*(z * size), max(thickness, _MIN_THICKNESS))
            rotations[index] = _turn_about_z(view.to_target.rotation, float(region.extent[4]))
    return replace(found, centres_3d=view.to_target.apply(centres), sizes_3d=sizes, rotations_3d=rotations)


def _extent_at_unit_depth(box: Floats, camera: Camera) -> tuple[Floats, Floats]:
    """Return the centre's ray, and the width and the height at z = 1, of an oriented box. NaN if the lens has none."""
    cos = math.cos(box[4])
    sin = math.sin(box[4])
    axes = np.array([(cos, sin), (-sin, cos)])
    # The middle of each side is where an object touches its box. A distortion model may fail in the very corners.
    to_sides = axes * box[2:4, None] / 2
    middles = camera.unproject(box[:2] + np.concatenate([-to_sides, to_sides]))
    low, high = (middles.reshape(2, 2, 2) * axes).sum(axis=2)
    return (low + high) / 2 @ axes, high - low


def _visible_surface(region: Region, sampler: DepthSampler) -> tuple[float, float] | None:
    """Return the depth and the thickness of the object in a region, or None if it has no valid depth."""
    left, top, right, bottom = region.bounds
    per_side = round(_SAMPLES_PER_SIDE * math.sqrt((right - left) * (bottom - top) / region.area))
    # The first grid can pass between the thin parts of an object, or find only its holes and what is round it.
    for density in (min(per_side, _MAX_SAMPLES_PER_SIDE), _MAX_SAMPLES_PER_SIDE):
        depths, pixels = sampler.in_box(region.bounds, density)
        weights = region.weights(pixels)
        inside = weights > 0
        if inside.all() or np.count_nonzero(inside) >= _ENOUGH_SAMPLES:
            break
    return foreground(depths[inside], weights[inside], at_gaps_only=region.is_tight) if inside.any() else None


def _turn_about_z(quaternion: tuple[float, float, float, float], angle: float) -> tuple[float, float, float, float]:
    """Return a rotation that is turned about its own z axis, from x toward y."""
    x, y, z, w = quaternion
    cos = math.cos(angle / 2)
    sin = math.sin(angle / 2)
    return x * cos + y * sin, y * cos - x * sin, z * cos + w * sin, w * cos - z * sin
