"""Keypoints in 3D, from a depth image.

A keypoint often lies on a hole, or just beside its thin limb, where the depth is the background's. So it takes the
depth of its object's pixels round it.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.camera import Camera, Floats, at_unit_depth
from jsk_dl_perception.geometry3d.lens_tables import Floats32
from jsk_dl_perception.geometry3d.sampling import DepthSampler, DepthView, Samples
from jsk_dl_perception.geometry3d.surfaces import label_surfaces
from jsk_dl_perception.images.skeletons import is_seen

_SAMPLES_PER_SIDE = 96
# How far round a keypoint its object is looked for: as a share of the object's longer side, and at least in pixels.
_RADIUS_SHARE = 0.04
_MIN_RADIUS = 5.0
# No part is further before or behind the middle of its object than this share of the object's longer side.
_REACH_SHARE = 0.75
# A surface behind the object is the background if it has this share of the depths just outside the object's box.
_MIN_BACKGROUND_SHARE = 0.2
# The nearest of the depths round a keypoint may be noise, so this share of them is passed over.
_FRONT_QUANTILE = 0.1
# Depths that differ by less than this share are of one part, however small the object is.
_DEPTH_NOISE = 0.02
# A keypoint has the median of so many depths.
_NEIGHBOURS = 5


def locate_keypoints(found: Detections, view: DepthView) -> Detections:
    """Return the detections with `keypoints_3d`, if they have keypoints.

    Each is on its ray, on the object's visible surface. It is NaN outside the frame or the view's range of depths, and
    where the object has no depth near it. Raises InputError if depth without its own calibration has another aspect
    ratio.
    """
    if found.keypoints is None:
        return found
    sampler = DepthSampler(view)
    points = np.full(found.keypoints.shape, np.nan)
    for index, keypoints in enumerate(found.keypoints.astype(np.float64)):
        # The detector moves a keypoint that is outside the frame onto its edge.
        in_frame = ((keypoints[:, :2] > 0) & (keypoints[:, :2] < view.camera.size)).all(axis=1)
        if in_frame.any():
            depths = _keypoint_depths(keypoints[in_frame], found.boxes[index].astype(np.float64), sampler, view.camera)
            depths[~view.is_in_range(depths)] = np.nan
            points[index, in_frame] = at_unit_depth(view.camera.unproject(keypoints[in_frame, :2])) * depths[:, None]
    return replace(found, keypoints_3d=view.to_target.apply(points.reshape(-1, 3)).reshape(points.shape))


def _keypoint_depths(keypoints: Floats, box: Floats, sampler: DepthSampler, camera: Camera) -> Floats:
    """Return the depth of each of one object's keypoints [K, 3], or NaN."""
    positions = keypoints[:, :2]
    longer_side = float((box[2:] - box[:2]).max())
    radius = max(_MIN_RADIUS, _RADIUS_SHARE * longer_side)
    low = np.maximum(np.minimum(box[:2], positions.min(axis=0)) - radius, 0)
    high = np.minimum(np.maximum(box[2:], positions.max(axis=0)) + radius, camera.size)
    samples = sampler.in_box(np.concatenate([low, high]), _SAMPLES_PER_SIDE)
    neighbourhoods = [_neighbours(samples, position, radius) for position in positions]

    fronts = np.array([_front(samples.depths[neighbours]) for neighbours in neighbourhoods])
    has_depth = np.isfinite(fronts)
    if not has_depth.any():
        return fronts
    trusted = has_depth & is_seen(keypoints)
    # Most keypoints are on the object even if most of its box is not.
    body_depth = _lower_median(fronts[trusted if trusted.any() else has_depth])
    metres_per_pixel = body_depth / min(camera.focal_length)
    in_reach = np.abs(samples.depths - body_depth) <= _REACH_SHARE * max(longer_side, radius) * metres_per_pixel
    on_object = in_reach & ~_is_background(samples, box, body_depth)
    tolerance = max(radius * metres_per_pixel, _DEPTH_NOISE * body_depth)
    candidates = (samples.depths[neighbours[on_object[neighbours]]] for neighbours in neighbourhoods)
    return np.array([_choose_depth(depths, body_depth, tolerance) for depths in candidates])


def _neighbours(samples: Samples, position: Floats, radius: float) -> NDArray[np.intp]:
    """Return the indices of the samples within a radius, the closest first."""
    in_rows = np.flatnonzero(np.abs(samples.y - position[1]) <= radius)
    distances = np.hypot(samples.x[in_rows] - position[0], samples.y[in_rows] - position[1])
    return in_rows[np.argsort(distances)[: np.count_nonzero(distances <= radius)]]


def _front(depths: Floats32) -> float:
    """Return the depth of the nearest surface among these, or NaN if there are none."""
    return float(np.sort(depths)[int(_FRONT_QUANTILE * len(depths))]) if len(depths) else np.nan


def _is_background(samples: Samples, box: Floats, body_depth: float) -> NDArray[np.bool_]:
    """Return which samples lie on or beyond a surface that is behind the object and goes on outside its box."""
    surfaces = label_surfaces(samples.depths[None])[0]
    body_surface = surfaces[np.abs(samples.depths - body_depth).argmin()]
    counts = np.bincount(surfaces[~samples.are_in(box)])
    large = np.flatnonzero(counts >= _MIN_BACKGROUND_SHARE * counts.sum())
    return np.asarray(surfaces >= large[large > body_surface].min(initial=surfaces.max() + 1))


def _choose_depth(depths: Floats32, body_depth: float, tolerance: float) -> float:
    """Return a keypoint's depth from those round it, which are sorted by their distance from it in the image."""
    if not len(depths):
        return np.nan
    closest = _lower_median(depths[:_NEIGHBOURS])
    if closest <= body_depth + tolerance:
        return closest
    # What is behind the body may be seen past the keypoint's own limb.
    return _lower_median(depths[np.abs(depths - _front(depths)) <= tolerance][:_NEIGHBOURS])


def _lower_median(depths: Floats | Floats32) -> float:
    """Return one of the depths, since the mean of two could lie between two surfaces."""
    return float(np.sort(depths)[(len(depths) - 1) // 2])
