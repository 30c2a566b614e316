"""Which of the depths in a box or a mask are the object's own.

A box fits its object. So the object fills the box and ends with it, while the table, the background and a thing in
front go on outside.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from jsk_dl_perception.geometry3d.grids import MARGIN_CELLS, Grids, ring_of, sample_grids
from jsk_dl_perception.geometry3d.lens_tables import Floats32
from jsk_dl_perception.geometry3d.planes import PLANE_COUNT, Planes, fit_planes
from jsk_dl_perception.geometry3d.regions import Regions
from jsk_dl_perception.geometry3d.sampling import DepthSampler
from jsk_dl_perception.geometry3d.surfaces import Bools, Labels, label_components, label_surfaces

# What a surface that fills the whole ring counts, where one that ends with the box counts 1 more. Masks are trusted.
_BACKGROUND_WORTH = 0.08
_BACKGROUND_WORTH_IN_MASK = 1.5
# What a surface counts that can hardly be the object, and one that lies beyond `max_depth`.
_UNLIKELY_WORTH = 0.03
# A plane with less than this share of a region is hardly a flat object.
_MIN_FLAT_SHARE = 0.4
# A surface is narrow if it spans less than this share of the box in some direction.
_NARROW_SPAN = 0.55
# A part goes on outside the box if it has this share of the ring's samples that a strip across the box would have.
_MIN_LEAK = 0.4
# Parts that go on outside are left out if the rest is at least this share of the surface.
_MIN_CONFINED_SHARE = 0.35
# Neighbours are joined unless their depths differ by more than so many times their distance across the view.
_MAX_SLOPE = 4.0
# A flat object with a mask may rise from its plane by this share of its size, as a plate does.
_FLAT_RELIEF = 0.15


@dataclass(frozen=True)
class Segments:
    """The samples of N objects, sorted out. Arrays are [N, G, G], unless they say otherwise."""

    grids: Grids
    planes: Planes
    on_plane: Bools
    #: The object's own samples in its box or mask. An object without depth has none.
    is_object: Bools
    #: Those, and the samples of the same parts that a box or a mask that is too small has missed.
    is_attached: Bools
    #: [N]: whether the object lies in one of its planes, as a sheet of paper or a poster does.
    is_flat: Bools
    #: [N, G, G - 1] and [N, G - 1, G]: whether the surface goes on to the next sample without a step.
    joins_right: Bools
    joins_below: Bools


def segment_objects(regions: Regions, sampler: DepthSampler, box_side: int) -> Iterator[Segments]:
    """Yield the objects' samples in batches. NaN is used for what is unknown, so call it with warnings turned off."""
    for grids in sample_grids(regions, sampler, box_side):
        yield _segment(grids, sampler)


def _segment(grids: Grids, sampler: DepthSampler) -> Segments:
    view = sampler.view
    count, side, _ = shape = grids.depths.shape
    too_near = grids.depths < np.float32(view.min_depth or 0)
    grids.depths[too_near] = np.nan
    depths = grids.depths.reshape(count, -1)
    planes = fit_planes(grids)
    offsets = np.abs(planes.offsets(grids.rays.reshape(count, 3, -1), depths))
    on_first, on_second = (offsets < 1).swapaxes(0, 1)
    on_plane = on_first | on_second

    # Label 0 is no measurement, the planes come next, and then the surfaces of all other depths.
    other_depths = depths.copy()
    other_depths[on_plane] = np.nan
    labels = label_surfaces(other_depths, grids.weights.reshape(count, -1) + np.float32(0.1))
    labels += ((labels > 0) | on_second).view(np.uint8) * np.uint8(PLANE_COUNT)
    labels[on_first] = 1
    chosen = _choose_surfaces(grids, labels, too_near)
    is_flat = (chosen > 0) & (chosen <= PLANE_COUNT)
    on_surface = (labels == np.where(chosen > 0, chosen, -1)[:, None]).reshape(shape)

    off_plane = other_depths.reshape(count, side, side)
    joins_right, joins_below = _joins(grids, off_plane, planes.tolerances, sampler)
    components, component_count = label_components(off_plane > 0, joins_right, joins_below)
    is_attached = _whole_parts(grids, on_surface, components, component_count)
    for index in np.flatnonzero(is_flat).tolist():
        is_attached[index] = on_surface[index] & grids.inside[index]
        if grids.regions.has_mask[index]:
            size = grids.regions.extents[index, 2:4].min() / min(view.camera.focal_length)
            relief = offsets[index, chosen[index] - 1].reshape(side, side) * planes.tolerances[index]
            is_attached[index] |= (relief < _FLAT_RELIEF * size) & (grids.weights[index] > 0)

    is_object = is_attached & grids.inside
    if view.max_depth:
        # The far depths had their say, so that an object out of range is not mistaken for something before it.
        in_range = view.is_in_range(grids.depths)
        in_range[2 * (is_object & in_range).sum(axis=(1, 2)) < is_object.sum(axis=(1, 2))] = False
        is_object &= in_range
        is_attached &= in_range
    return Segments(grids, planes, on_plane.reshape(shape), is_object, is_attached, is_flat, joins_right, joins_below)


def _choose_surfaces(grids: Grids, labels: Labels, too_near: Bools) -> Labels:
    """Return each object's label among those [N, G * G] of its samples, or 0 if it has none."""
    count = len(labels)
    label_count = max(int(labels.max()), PLANE_COUNT) + 1
    unique = labels + np.arange(count)[:, None] * label_count
    shares = np.bincount(unique.ravel(), grids.weights.ravel(), count * label_count).reshape(count, -1)
    total_weights = shares.sum(axis=1, keepdims=True)
    shares = shares / total_weights
    in_ring = np.bincount(unique.take(ring_of(grids.side), axis=1).ravel(), None, shares.size).reshape(count, -1)
    ring_shares = in_ring / np.maximum(in_ring[:, 1:].sum(axis=1, keepdims=True), 1)
    has_mask = grids.regions.has_mask[:, None]
    scores = shares * ((1 - ring_shares) ** 2 + np.where(has_mask, _BACKGROUND_WORTH_IN_MASK, _BACKGROUND_WORTH))

    is_unlikely = np.zeros(scores.shape, np.bool_)
    if not has_mask.all():
        is_unlikely = _are_intruders(unique, in_ring, grids.side) & ~has_mask
    is_unlikely[:, : PLANE_COUNT + 1] = shares[:, : PLANE_COUNT + 1] < _MIN_FLAT_SHARE
    scores[is_unlikely] *= _UNLIKELY_WORTH
    if too_near.any():
        # If the object itself is too near, what is seen round it must not take its place.
        is_hidden = (grids.weights * too_near).sum(axis=(1, 2))[:, None] > total_weights / 2
        is_background = (ring_shares > 0.5) | (np.arange(label_count) <= PLANE_COUNT) & (shares < _MIN_FLAT_SHARE / 2)
        scores[is_hidden & is_background] = 0
    scores[:, 0] = 0
    return np.asarray(np.fmax(scores, 0).argmax(axis=1))


def _are_intruders(unique: Labels, in_ring: Labels, side: int) -> Bools:
    """Return [N, labels]: which surfaces are narrow, and go on outside the box or keep to one side of it."""
    box_side = side - 2 * MARGIN_CELLS
    in_box = unique.reshape(-1, side, side)[:, MARGIN_CELLS:-MARGIN_CELLS, MARGIN_CELLS:-MARGIN_CELLS]
    in_box = in_box.reshape(len(unique), 1, -1)
    # For each surface and direction, a histogram of the places along it.
    bins = in_box * (4 * box_side) + _directions(box_side)
    profiles = np.bincount(bins.ravel(), None, in_ring.size * 4 * box_side).reshape(*in_ring.shape, 4, box_side)
    halves = (profiles > 0).reshape(*in_ring.shape, 4, 2, -1).sum(axis=4)
    is_narrow = (halves.sum(axis=3) < _NARROW_SPAN * box_side).any(axis=2)
    is_aside = (halves == 0).any(axis=(2, 3))
    leaks = in_ring * box_side > _MIN_LEAK * profiles[:, :, 0].sum(axis=2)
    return np.asarray(is_narrow & (leaks | is_aside))


@cache
def _directions(box_side: int) -> Labels:
    """Return [4, box_side ** 2]: each sample's place along the box's sides and diagonals, numbered consecutively."""
    rows, columns = np.indices((box_side, box_side)).reshape(2, -1)
    places = np.array([rows, columns, (rows + columns) // 2, (rows - columns + box_side) // 2])
    return np.asarray(places + np.arange(4)[:, None] * box_side)


def _joins(grids: Grids, depths: Floats32, tolerances: Floats32, sampler: DepthSampler) -> tuple[Bools, Bools]:
    """Return whether each sample is on one smooth surface with the next to the right, and with the next below."""
    cell_sizes = grids.regions.extents[:, 2:4] / (grids.side - 2 * MARGIN_CELLS) / sampler.view.camera.focal_length
    steps = _MAX_SLOPE * np.maximum(cell_sizes, sampler.pixel_size) + tolerances[:, None] / 2
    across, down = steps.astype(np.float32).T[..., None, None]
    logarithms = np.log(depths)
    joins_right = np.abs(logarithms[:, :, 1:] - logarithms[:, :, :-1]) < across
    return joins_right, np.abs(logarithms[:, 1:] - logarithms[:, :-1]) < down


def _whole_parts(grids: Grids, on_surface: Bools, components: Labels, component_count: int) -> Bools:
    """Return the chosen surfaces, with the rest of each connected part, and without the parts of other things."""
    count = len(components)
    on_surface = on_surface & grids.inside
    in_region = np.bincount(components[grids.inside], None, component_count)
    chosen = np.bincount(components[on_surface], None, component_count)
    in_ring = np.bincount(
        components.reshape(count, -1).take(ring_of(grids.side), axis=1).ravel(), None, component_count
    )
    is_confined = in_ring * (grids.side - 2 * MARGIN_CELLS) < _MIN_LEAK * in_region
    parts = (is_confined & (4 * chosen > in_region)).take(components)
    # An object that touches its neighbour goes on outside its box too.
    touches = (parts & on_surface).sum(axis=(1, 2)) < _MIN_CONFINED_SHARE * on_surface.sum(axis=(1, 2))
    parts[touches] |= on_surface[touches]
    return np.asarray(parts)
