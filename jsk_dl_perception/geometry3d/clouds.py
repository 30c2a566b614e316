"""The objects' samples as points with z up, and which of them can be trusted to give an object's shape.

Stereo and time-of-flight cameras blend an object's edge into what is behind it, and its foot into the table.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.lens_tables import Floats32
from jsk_dl_perception.geometry3d.sampling import DepthSampler
from jsk_dl_perception.geometry3d.segmentation import Segments
from jsk_dl_perception.geometry3d.surfaces import Bools, count_true, quantiles

#: This share of an object's points may stick out of its box on each side.
STRAY_SHARE = 0.004
# A plane is level if it slopes by less than 6 degrees.
_MIN_LEVEL_COSINE = 0.9945
# If less than this share of an object is under the largest plane, that is a reflection or the wrong depth of glass.
_MAX_UNDER_SHARE = 0.15
# The shares of an object's height that are its foot and its top.
_FOOT_SHARE = 0.12
_TOP_SHARE = 0.08
# A blended edge recedes by more than so many times its width, and sinks by more than this share of what its ray does.
_BLEND_SLOPE = 2.5
_BLEND_SINKING = 0.35
# Among the nearest or the furthest 14% of an object's points, a gap has under 2% of them. It is a share of the box's
# shorter side long, and at least so many metres.
_TAIL_SHARES = np.linspace(0, 0.14, 29)
_GAP_STEPS = 4
_GAP_SHARE = 1 / 8
_MIN_GAP = 0.01
_NEAR_GAP_FACTOR = 2.5


@dataclass(frozen=True)
class Clouds:
    """The points of N objects and their surroundings. They have the target frame's axes, and start at the camera."""

    #: [3, N, S].
    points: Floats32
    #: [N, S]: the object's own, those that give its footprint, and of those the ones on its sides or its top's edge.
    members: Bools
    body: Bools
    on_outline: Bools
    #: [N]: the heights of its lowest and highest point, and how far noise may move a point, in metres.
    lowest: Floats32
    top: Floats32
    noise: Floats32
    #: [N, planes]: the height of each of its planes under it, or NaN for one that is not level.
    levels: Floats32


def make_clouds(segments: Segments, sampler: DepthSampler) -> Clouds:
    """Return the points of these objects. The view's target frame has its z axis up."""
    grids = segments.grids
    rotation = sampler.view.to_target.matrix.astype(np.float32)
    depths = _smooth(segments)
    # With so few samples, BLAS uses no threads.
    points = np.ascontiguousarray((rotation @ grids.rays).swapaxes(0, 1)) * depths
    heights = points[2]
    members = segments.is_attached & _morph(cv2.MORPH_DILATE, segments.is_object, grids.side)
    middles = np.where(members, points, np.float32(0)).sum(axis=2).T / count_true(members)[:, None].astype(np.float32)
    distances = (middles * rotation[:, 2]).sum(axis=1)
    noise = segments.planes.tolerances * distances / 2

    levels = _levels(segments.planes.vectors @ rotation.T, middles)
    members = _keep_most(members, ~(heights < levels[:, :1] - noise[:, None]), 1 - _MAX_UNDER_SHARE)
    lowest, top = quantiles(heights, members, (STRAY_SHARE, 1 - STRAY_SHARE))
    foot = np.where(top - lowest > 3 * noise, lowest + _FOOT_SHARE * (top - lowest), lowest - noise)
    is_high = heights > (top - np.maximum(_TOP_SHARE * (top - lowest), noise))[:, None]

    body = _keep_most(members, heights > foot[:, None], 0.5)
    body = _keep_most(body, ~_is_blended(depths, heights, grids.side, grids.cell_sizes), 0.2)
    shorter_sides = grids.regions.extents[:, 2:4].min(axis=1) / min(sampler.view.camera.focal_length) * distances
    before, behind = _tails(points, body, np.maximum(_GAP_SHARE * shorter_sides, _MIN_GAP))
    # A top that is seen at a grazing angle has few samples, and is no tail.
    body &= ~before & (is_high | ~behind)
    on_outline = body & ~_morph(cv2.MORPH_ERODE, body & is_high, grids.side)
    return Clouds(points, members, body, on_outline, lowest, top, noise, levels)


def _smooth(segments: Segments) -> Floats32:
    """Return the depths [N, S], each averaged with its neighbours where the surface goes on to both sides."""
    depths = segments.grids.depths.flatten()
    for step, joins in ((1, segments.joins_right), (segments.grids.side, segments.joins_below)):
        means = (depths[: -2 * step] + depths[step:-step] + depths[2 * step :]) / 3
        np.copyto(depths[step:-step], means, where=joins.ravel()[: -2 * step] & joins.ravel()[step:-step])
    return depths.reshape(segments.grids.depths.shape)


def _morph(operation: int, members: Bools, side: int) -> Bools:
    """Erode or dilate grids by one sample."""
    stacked = members.view(np.uint8).reshape(-1, side)
    return np.asarray(cv2.morphologyEx(stacked, operation, np.ones((3, 3), np.uint8))).reshape(members.shape) > 0


def _keep_most(members: Bools, wanted: Bools, min_share: float) -> Bools:
    """Return the wanted members, but all members of an object of which less than this share is wanted."""
    kept = members & wanted
    too_few = count_true(kept) < min_share * count_true(members)
    kept[too_few] = members[too_few]
    return kept


def _levels(planes: Floats32, middles: Floats32) -> Floats32:
    """Return the heights of planes [N, P, 3] under or over points [N, 3], or NaN if they are no level support."""
    is_level = -planes[..., 2] > _MIN_LEVEL_COSINE * np.sqrt((planes**2).sum(axis=2))
    heights = (1 - (planes[..., :2] * middles[:, None, :2]).sum(axis=2)) / planes[..., 2]
    return np.where(is_level, heights, np.float32(np.nan))


def _is_blended(depths: Floats32, heights: Floats32, side: int, cell_sizes: Floats32) -> Bools:
    """Return which samples lie on a slope that runs nearly along their rays. A level top may be seen so, and stays."""
    is_blended = np.zeros(depths.shape, np.bool_)
    for step, cell_size in zip((1, side), cell_sizes.T, strict=True):
        receding = np.abs(depths[:, step:] / depths[:, :-step] - 1)
        sinking = np.abs(heights[:, step:] / heights[:, :-step] - 1)
        is_sound = (receding < _BLEND_SLOPE * cell_size[:, None]) | (sinking < _BLEND_SINKING * receding)
        is_blended[:, step:-step] |= ~(is_sound[:, step:] | is_sound[:, :-step])
    return is_blended


def _tails(points: Floats32, members: Bools, min_gaps: NDArray[np.floating]) -> tuple[Bools, Bools]:
    """Return which points lie beyond a gap before most members, and behind them, as a bit of a neighbour does."""
    ranges = np.sqrt(points[0] ** 2 + points[1] ** 2)
    marks = quantiles(ranges, members, np.concatenate([_TAIL_SHARES, 1 - _TAIL_SHARES])).reshape(2, -1, len(ranges))
    before, behind = np.abs(marks[:, _GAP_STEPS:] - marks[:, :-_GAP_STEPS])
    # The near rim of a bowl is sparse too, since it is seen from above.
    nearest = np.where(before > _NEAR_GAP_FACTOR * min_gaps, marks[0, _GAP_STEPS:], 0).max(axis=0)
    furthest = np.where(behind > min_gaps, marks[1, _GAP_STEPS:], np.inf).min(axis=0)
    return ranges < nearest[:, None], ranges > furthest[:, None]
