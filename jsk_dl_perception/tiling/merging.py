"""One detection for each object of a tiled frame. matching.py says which detections are one object."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.boxes import area, intersection, iou, overlapping_pairs
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.masks import Mask, PackedMasks
from jsk_dl_perception.oriented_boxes import (
    MIN_ORIENTED_IOU,
    enclosing_boxes,
    enclosing_oriented_box,
    pair_intersections,
)
from jsk_dl_perception.tiling.matching import Flags, Indices, Matches, Views, match_views

# A detection has no say over one that scores this many times as high.
_MAX_SCORE_RATIO = 4
# Of a doubted detection and another, one lies in the other if more than this share of it does.
_MAX_COVERED = 0.5
# Fragments that add up to more than this IoU with a better, uncut detection are pieces of that object.
_MAX_COPY_IOU = 0.7


class _Parts(NamedTuple):
    """The detections from which an object takes its shape."""

    #: None if it takes the shape of `uncut`.
    fragments: list[int] | None
    #: Its best detection that no seam has cut, if it has one.
    uncut: int | None
    #: Whether it ends at a seam, beyond which no view has found it.
    is_incomplete: bool = False


class _Doubts(NamedTuple):
    """For each object, the reasons why it may be no object of its own."""

    no_tile_has_it: Flags
    has_only_fragments: Flags
    is_incomplete: Flags


def merge_views(
    found: Detections, view_ids: Indices, rectangles: Indices, nms_thresh: float, agnostic_nms: bool
) -> Detections:
    """Return the objects, best first, of the detections in a frame's views. Each has the best score that it got.

    `rectangles` [V, 4] are the whole frame and then its tiles, and `found` is in the whole frame's pixels.
    """
    if not len(found):
        return found
    # Of equal scores the whole frame's comes last, since a tile has more pixels of the object.
    order = np.lexsort((view_ids == 0, -found.scores))
    found = found[order]
    view_ids = view_ids[order]
    views = Views(rectangles)
    matches = match_views(found, view_ids, views, across_classes=agnostic_nms)

    best = np.unique(matches.groups)
    parts = {
        position: _choose_parts(np.flatnonzero(matches.groups == best[position]), found, matches)
        for position in np.flatnonzero(matches.is_fragment[best]).tolist()
    }
    shapes = best.copy()
    for position, each in parts.items():
        if each.uncut is not None:
            shapes[position] = each.uncut
    named = found[best]
    objects = replace(found[shapes], scores=named.scores, class_ids=named.class_ids, labels=named.labels)
    objects = _with_joined_fragments(objects, parts, found, view_ids, views)

    doubts = _Doubts(
        no_tile_has_it=~np.isin(best, matches.groups[view_ids > 0]),
        has_only_fragments=np.zeros(len(best), bool),
        is_incomplete=np.zeros(len(best), bool),
    )
    for position, each in parts.items():
        doubts.has_only_fragments[position] = each.uncut is None
        doubts.is_incomplete[position] = each.is_incomplete
    objects = objects[~_are_redundant(objects, doubts, views)]
    return objects[_nms(objects, nms_thresh, agnostic_nms)] if nms_thresh < 1 else objects


def _choose_parts(group: Indices, found: Detections, matches: Matches) -> _Parts:
    """Return the parts of an object whose best detection is a fragment: whichever show all of it with better scores."""
    members = group[found.scores[group] * _MAX_SCORE_RATIO >= found.scores[group[0]]].tolist()
    fragments = [index for index in members if matches.is_fragment[index]]
    uncut = next((index for index in members if index not in fragments), None)
    # Joined from fragments, a pose or an angle is worse than any that was seen at once.
    if uncut is not None and (found.keypoints is not None or found.oriented_boxes is not None):
        return _Parts(None, uncut)
    needed = -1
    for index in members:
        if index == uncut:
            return _Parts(None, uncut)
        needed = max(needed, matches.continued_by[index])
        if needed <= index:
            return _Parts(fragments, uncut)
    return _Parts(fragments, None, is_incomplete=True)


def _with_joined_fragments(
    objects: Detections, parts: dict[int, _Parts], found: Detections, view_ids: Indices, views: Views
) -> Detections:
    """Give each object that consists of fragments their joint shape. The arrays of `objects` are written to."""
    masks = {}
    for position, (fragments, uncut, _) in parts.items():
        if fragments is None or len(fragments) == 1:
            continue
        objects.boxes[position] = _enclosing(found.boxes[fragments])
        if objects.oriented_boxes is not None and found.oriented_boxes is not None:
            joined = enclosing_oriented_box(found.oriented_boxes[fragments])
            objects.oriented_boxes[position] = joined
            objects.boxes[position] = enclosing_boxes(joined).clip(0, np.tile(views.rectangles[0, 2:], 2))
        if objects.keypoints is not None and found.keypoints is not None:
            objects.keypoints[position] = _joined_keypoints(found.keypoints[fragments], view_ids[fragments], views)
        if found.packed_masks is not None:
            masks[position] = _joined_mask(found.packed_masks, fragments, uncut, views.rectangles[view_ids[fragments]])
    if not masks or objects.packed_masks is None:
        return objects
    joined_masks = PackedMasks.from_crops(objects.packed_masks.frame_size, masks.values())
    rows = np.arange(len(objects))
    rows[list(masks)] = len(objects) + np.arange(len(masks))
    return replace(objects, packed_masks=PackedMasks.concatenate([objects.packed_masks, joined_masks])[rows])


def _enclosing(boxes: NDArray[np.number]) -> NDArray[np.number]:
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def _joined_keypoints(keypoints: NDArray[np.float32], view_ids: Indices, views: Views) -> NDArray[np.float32]:
    """Return each keypoint from the fragment that is surest of it. One at a seam, which may cut it off, is last."""
    is_at_seam = views.cut_sides(np.tile(keypoints[..., :2], 2), view_ids[:, None]).any(axis=2)
    surest = (keypoints[..., 2] - is_at_seam).argmax(axis=0)
    return np.asarray(keypoints[surest, np.arange(keypoints.shape[1])])


def _joined_mask(masks: PackedMasks, fragments: list[int], uncut: int | None, tiles: Indices) -> tuple[int, int, Mask]:
    """Return the left edge, the top edge and the union of the fragments' masks. `uncut` fills what their tiles miss."""
    left, top, right, bottom = window = tuple(_enclosing(masks.windows[fragments]).tolist())
    joined = np.zeros((bottom - top, right - left), bool) if uncut is None else masks.region(uncut, window)
    corner = (left, top, left, top)
    for x1, y1, x2, y2 in (tiles - corner).clip(min=0).tolist():
        joined[y1:y2, x1:x2] = False
    for index, (x1, y1, x2, y2) in zip(fragments, (masks.windows[fragments] - corner).tolist(), strict=True):
        joined[y1:y2, x1:x2] |= masks.crop(index)
    return left, top, joined


def _are_redundant(objects: Detections, doubts: _Doubts, views: Views) -> Flags:
    """Return which objects are only pieces of another one, or a coarse box for a better one from a tile."""
    doubted = doubts.has_only_fragments | doubts.no_tile_has_it
    if not doubted.any():
        return doubted
    boxes = objects.boxes
    fits = np.zeros(len(objects), bool)
    fits[doubted] = views.fit_in_a_tile(boxes[doubted])
    # Another tile has shown this fragment with what surrounds it, and has found nothing there.
    redundant = doubts.is_incomplete & fits

    first, second = overlapping_pairs(boxes)
    own = np.concatenate([first, second])
    other = np.concatenate([second, first])
    has_say = doubted[own] & ~redundant[other] & (objects.scores[other] * _MAX_SCORE_RATIO >= objects.scores[own])
    own = own[has_say]
    other = other[has_say]
    shared = intersection(boxes[own], boxes[other])
    covered = shared / area(boxes[own])
    is_better = other < own

    # Pieces of a large object are often taken for something else, so the class does not count for fragments.
    is_piece = doubts.is_incomplete[own] & (covered > _MAX_COVERED) & (area(boxes[other]) > area(boxes[own]))
    is_copy = doubts.has_only_fragments[own] & is_better & (iou(boxes[own], boxes[other]) > _MAX_COPY_IOU)
    redundant[own[is_piece | (is_copy & ~doubts.has_only_fragments[other])]] = True

    is_finer = is_better & (objects.class_ids[own] == objects.class_ids[other]) & ~doubts.no_tile_has_it[other]
    # At the whole frame's resolution, a small object's box is loose, or takes its neighbour in.
    coincides = np.maximum(covered, shared / area(boxes[other])) > _MAX_COVERED
    redundant[own[doubts.no_tile_has_it[own] & fits[own] & is_finer & coincides & ~redundant[other]]] = True
    return redundant


def _nms(objects: Detections, nms_thresh: float, agnostic_nms: bool) -> Flags:
    """Return which objects NMS keeps. Each view has had its own, so few pairs are left."""
    first, second = overlapping_pairs(objects.boxes, None if agnostic_nms else objects.class_ids)
    if objects.oriented_boxes is None:
        overlaps = iou(objects.boxes[first], objects.boxes[second]) > nms_thresh
    else:
        areas = objects.oriented_boxes[:, 2] * objects.oriented_boxes[:, 3]
        shared = pair_intersections(objects.oriented_boxes[first], objects.oriented_boxes[second])
        overlaps = shared > max(nms_thresh, MIN_ORIENTED_IOU) * (areas[first] + areas[second] - shared)
    kept = np.ones(len(objects), bool)
    for better, worse in sorted(zip(first[overlaps].tolist(), second[overlaps].tolist(), strict=True)):
        if kept[better]:
            kept[worse] = False
    return kept
