"""Choosing which of the surfaces in a box or a mask is the object.

A box fits its object. So the object fills the box and ends with it, while the table, the background and a thing in
front go on outside, into the grid's outermost ring.
"""

from functools import cache

import numpy as np

from jsk_dl_perception.geometry3d.camera import Floats
from jsk_dl_perception.geometry3d.grids import MARGIN_CELLS, Grids, ring_of
from jsk_dl_perception.geometry3d.planes import PLANE_COUNT
from jsk_dl_perception.geometry3d.surfaces import Bools, Labels

#: Something goes on outside a box if it has this share of the ring's samples that a strip across the box would have.
MIN_LEAK = 0.4
# What a surface that fills the whole ring counts, where one that ends with the box counts 1 more. Masks are trusted.
_BACKGROUND_WORTH = 0.08
_BACKGROUND_WORTH_IN_MASK = 1.5
# What a surface counts that can hardly be the object.
_UNLIKELY_WORTH = 0.03
_INTRUDER_WORTH_IN_MASK = 0.3
# A plane with less than this share of a box or a mask is hardly a flat object.
_MIN_FLAT_SHARE = 0.4
# A surface is narrow if it spans less than this share of the box in some direction.
_NARROW_SPAN = 0.55
# What a round object spans of its box's two sides and two diagonals.
_FULL_SPANS = np.array([1, 1, 0.7, 0.7])[:, None, None]
# A surface keeps to one side if it spans so much more of the box there than on the other.
_MIN_ASYMMETRY = 0.25
# The shapes are not looked at if the winner has this share.
_SURE_SHARE = 0.6


def choose_surfaces(grids: Grids, labels: Labels, too_near: Bools | None) -> Labels:
    """Return each object's label among those [N, G * G] of its samples, or 0 if it has none.

    Label 0 is no measurement, the planes come next, and then all other surfaces. `too_near` are the samples that
    `min_depth` has taken away.
    """
    count = len(labels)
    label_count = max(int(labels.max()), PLANE_COUNT) + 1
    unique = labels + np.arange(count)[:, None] * label_count
    weights = np.bincount(unique.ravel(), grids.weights.ravel(), count * label_count).reshape(count, -1)
    total_weights = weights.sum(axis=1, keepdims=True)
    shares = weights / total_weights
    in_ring = np.bincount(unique.take(ring_of(grids.side), axis=1).ravel(), None, shares.size).reshape(count, -1)
    ring_shares = in_ring / np.maximum(in_ring[:, 1:].sum(axis=1, keepdims=True), 1)
    has_mask = grids.regions.has_mask
    background_worth = np.where(has_mask, _BACKGROUND_WORTH_IN_MASK, _BACKGROUND_WORTH)[:, None]
    scores = np.fmax(shares * ((1 - ring_shares) ** 2 + background_worth), 0)
    scores[:, 0] = 0
    is_plane = np.arange(label_count) <= PLANE_COUNT
    scores[is_plane & (shares < _MIN_FLAT_SHARE)] *= _UNLIKELY_WORTH
    if too_near is not None:
        # If the object itself is too near, what is seen round it must not take its place.
        is_mostly_near = (grids.weights * too_near).sum(axis=1, keepdims=True) > total_weights / 2
        leaks = in_ring > MIN_LEAK * shares * (grids.side - 2 * MARGIN_CELLS)
        scores[is_mostly_near & (is_plane | leaks)] = 0

    # A winner that fills most of its box cannot be narrow.
    is_doubtful = shares[np.arange(count), scores.argmax(axis=1)] < _SURE_SHARE
    if is_doubtful.any():
        in_region = labels[is_doubtful] * grids.inside[is_doubtful]
        spans, intrudes = _measure_shapes(in_region, in_ring[is_doubtful], grids.side)
        intruder_worth = np.where(has_mask[is_doubtful], _INTRUDER_WORTH_IN_MASK, _UNLIKELY_WORTH)[:, None]
        scores[is_doubtful] *= np.where(is_plane, 1, np.where(intrudes, intruder_worth, spans))
    return np.asarray(scores.argmax(axis=1))


def _measure_shapes(labels: Labels, in_ring: Labels, side: int) -> tuple[Floats, Bools]:
    """Return [N, labels]: the least share of the box that each surface spans, and whether it intrudes from outside.

    An intruder is narrow, and goes on outside the box or keeps to one side of it.
    """
    count, label_count = in_ring.shape
    box_side = side - 2 * MARGIN_CELLS
    in_box = labels.reshape(count, side, side)[:, MARGIN_CELLS:-MARGIN_CELLS, MARGIN_CELLS:-MARGIN_CELLS]
    unique = in_box.reshape(count, 1, -1) + np.arange(count)[:, None, None] * label_count
    # For each of four directions and its two halves, the places that each surface reaches.
    is_reached = np.zeros((4, 2, box_side // 2, count, label_count), np.bool_)
    is_reached.ravel()[_places(box_side) * in_ring.size + unique] = True
    first, second = is_reached.sum(axis=2).swapaxes(0, 1) / box_side
    spans = ((first + second) / _FULL_SPANS).min(axis=0).clip(1 / box_side, 1)
    is_aside = ((first * second == 0) | (np.abs(first - second) >= _MIN_ASYMMETRY))[:2].any(axis=0)
    sizes = np.bincount(unique.ravel(), None, in_ring.size).reshape(in_ring.shape)
    return spans, (spans < _NARROW_SPAN) & (is_aside | (in_ring * box_side > MIN_LEAK * sizes))


@cache
def _places(box_side: int) -> Labels:
    """Return [4, box_side ** 2]: each sample's place along the box's sides and diagonals, numbered consecutively."""
    rows, columns = np.indices((box_side, box_side)).reshape(2, -1)
    places = np.array([rows, columns, (rows + columns) // 2, (rows - columns + box_side) // 2])
    return np.asarray(places + np.arange(4)[:, None] * box_side)
