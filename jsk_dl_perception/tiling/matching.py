"""Which detections of a tiled frame are one object.

A view is the whole frame or a tile, and a seam is a tile's edge inside the frame. A fragment is a detection that
reaches a seam of its tile. Two detections are compared only in the part of the frame that both their views show,
where a fragment and its whole object, or two fragments of one object, look alike.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.boxes import intersection, overlapping_pairs
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.masks import PackedMasks
from jsk_dl_perception.oriented_boxes import from_upright, pair_intersections

Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]
# Times these, a rectangle's left, top, right and bottom all grow outward.
_OUTWARD = np.array([-1, -1, 1, 1])
# A model's box for a cut object ends about this share of the tile's side from the seam, or nearer.
_SEAM_MARGIN = 0.02
_MIN_IOU = 0.5
# A fragment that is left over joins a detection that covers this share of it. If that is such a fragment too, far less
# will do: the boxes of a thin, slanted object's fragments share only a corner.
_MIN_COVERED = 0.5
_MIN_COVERED_BY_FRAGMENT = 0.1
_COMPARED_ROWS = 64


class Views:
    """The rectangles [V, 4] of the whole frame and then of its tiles."""

    def __init__(self, rectangles: NDArray[np.intp]) -> None:
        self.rectangles = rectangles
        self._is_seam = rectangles != rectangles[0]
        self._margin = _SEAM_MARGIN * max(rectangles[1, 2:] - rectangles[1, :2])

    def cut_sides(self, boxes: NDArray[np.floating], view_ids: Indices) -> Flags:
        """Return which sides of boxes [..., 4] reach a seam of these views, or lie beyond it."""
        clearance = (self.rectangles[view_ids] - boxes) * _OUTWARD
        return np.asarray(self._is_seam[view_ids] & (clearance <= self._margin))

    def fit_in_a_tile(self, boxes: NDArray[np.floating]) -> Flags:
        """Return which boxes [N, 4] some tile shows without cutting them."""
        is_cut = self.cut_sides(boxes[:, None], np.arange(1, len(self.rectangles)))
        return np.asarray((is_cut.sum(axis=2) == 0).any(axis=1))


class Matches(NamedTuple):
    """For each detection, its object and whether it is a fragment."""

    #: The index of its object's best detection.
    groups: Indices
    is_fragment: Flags
    #: The first index by which its group goes on beyond all of its cut sides. -1 without any, and N if it never does.
    continued_by: Indices


class _Pairs(NamedTuple):
    """Detections of different views that overlap. The first has the lower index."""

    first: Indices
    second: Indices
    #: Of what both views show: their IoU, and the share of each that the other covers.
    iou: Floats
    first_covered: Floats
    second_covered: Floats


def match_views(found: Detections, view_ids: Indices, views: Views, across_classes: bool) -> Matches:
    """Group detections, which are sorted best first, by object. With `across_classes`, a fragment may be of any class.

    A group has one detection of a view at most, so neighbours that a view has told apart stay apart.
    """
    cut_sides = views.cut_sides(found.boxes, view_ids)
    is_fragment = np.asarray(cut_sides.any(axis=1))
    rectangles = views.rectangles[view_ids]
    first, second = overlapping_pairs(found.boxes, None if across_classes else found.class_ids)
    has_fragment = is_fragment[first] | is_fragment[second]
    may_match = (view_ids[first] != view_ids[second]) & (
        has_fragment | (found.class_ids[first] == found.class_ids[second])
    )
    first = first[may_match]
    second = second[may_match]
    by_masks = has_fragment[may_match] & (found.packed_masks is not None)
    if by_masks.any():
        # Masks take long to compare. They count where boxes leave a choice, and no tile shows the pair whole.
        by_masks &= _have_rivals(first, second, view_ids)
        both = found.boxes[np.array([first[by_masks], second[by_masks]])]
        by_masks[by_masks] = ~views.fit_in_a_tile(np.hstack([both[..., :2].min(axis=0), both[..., 2:].max(axis=0)]))
    pairs = _compare(found, rectangles, first, second, by_masks)
    same_class = found.class_ids[pairs.first] == found.class_ids[pairs.second]

    groups = _Groups(view_ids)
    groups.join(pairs, same_class & (pairs.iou > _MIN_IOU))
    for allowed in (same_class, ~same_class) if across_classes else (same_class,):
        left_over = _continued_by(groups.ids(), pairs, cut_sides, rectangles) == len(found)
        groups.join(pairs, allowed & _continue_each_other(pairs, left_over))
    group_ids = groups.ids()
    return Matches(group_ids, is_fragment, _continued_by(group_ids, pairs, cut_sides, rectangles))


def _have_rivals(first: Indices, second: Indices, view_ids: Indices) -> Flags:
    """Return the pairs of which one detection is also paired with another of its partner's view."""
    choices = np.concatenate([first, second]) * (view_ids.max() + 1) + view_ids[np.concatenate([second, first])]
    _, inverse, counts = np.unique(choices, return_inverse=True, return_counts=True)
    return np.asarray((counts[inverse] > 1).reshape(2, -1).any(axis=0))


def _compare(found: Detections, rectangles: Indices, first: Indices, second: Indices, by_masks: Flags) -> _Pairs:
    """Compare each pair by its oriented boxes or its boxes, or by its masks where that is asked for."""
    starts = np.maximum(rectangles[first, :2], rectangles[second, :2])
    ends = np.minimum(rectangles[first, 2:], rectangles[second, 2:])
    in_both = np.hstack([starts, ends])
    if found.oriented_boxes is None:
        boxes = found.boxes.astype(np.float64)
        shared = intersection(boxes[first], boxes[second])
        areas = np.array([intersection(boxes[first], in_both), intersection(boxes[second], in_both), shared])
    else:
        areas = _oriented_areas(found.oriented_boxes[first], found.oriented_boxes[second], in_both)
    if found.packed_masks is not None:
        for pair in np.flatnonzero(by_masks).tolist():
            mask_areas = _mask_areas(found.packed_masks, first[pair], second[pair], in_both[pair].tolist())
            if all(mask_areas[:2]):
                areas[:, pair] = mask_areas
    first_area, second_area, shared = areas
    iou = shared / (first_area + second_area - shared)
    return _Pairs(first, second, iou, shared / first_area, shared / second_area)


def _oriented_areas(first: NDArray[np.float32], second: NDArray[np.float32], regions: Indices) -> Floats:
    """Return the area of each pair's first and second box inside its region, and the area that they share."""
    regions = from_upright(regions)
    areas = pair_intersections(np.vstack([regions, regions, first]), np.vstack([first, second, second])).reshape(3, -1)
    # A box may miss the region that its extent touches, and two may also overlap outside it.
    areas[2] = areas.min(axis=0)
    areas[:2] = np.maximum(areas[:2], np.finfo(np.float32).tiny)
    return areas


def _mask_areas(masks: PackedMasks, first: int, second: int, region: list[int]) -> list[int]:
    """Return the pixels of two masks in some rows of a region, and how many they share."""
    lefts, tops, rights, bottoms = masks.windows[[first, second]].T.tolist()
    left = max(min(lefts), region[0])
    top = max(min(tops), region[1])
    right = max(min(max(rights), region[2]), left)
    bottom = max(min(max(bottoms), region[3]), top)
    row_step = 1 + (bottom - top) // _COMPARED_ROWS
    one, other = (masks.region(index, (left, top, right, bottom), row_step) for index in (first, second))
    return [int(np.count_nonzero(pixels)) for pixels in (one, other, one & other)]


def _continue_each_other(pairs: _Pairs, left_over: Flags) -> Flags:
    """Return the pairs in which a fragment that is left over lies far enough in the other detection."""
    covered = np.maximum(pairs.first_covered * left_over[pairs.first], pairs.second_covered * left_over[pairs.second])
    return covered > np.where(left_over[pairs.first] & left_over[pairs.second], _MIN_COVERED_BY_FRAGMENT, _MIN_COVERED)


def _continued_by(groups: Indices, pairs: _Pairs, cut_sides: Flags, rectangles: Indices) -> Indices:
    """Return `Matches.continued_by`. A side is continued by a detection that overlaps it, from a view that goes on."""
    in_one_group = groups[pairs.first] == groups[pairs.second]
    own = np.concatenate([pairs.first[in_one_group], pairs.second[in_one_group]])
    other = np.concatenate([pairs.second[in_one_group], pairs.first[in_one_group]])
    rows, sides = np.nonzero((rectangles[other] - rectangles[own]) * _OUTWARD > 0)
    first_beyond = np.where(cut_sides, len(groups), -1)
    np.minimum.at(first_beyond, (own[rows], sides), other[rows])
    return np.asarray(first_beyond.max(axis=1))


class _Groups:
    """Disjoint sets of detections. Each is named by its lowest index, and has at most one detection of a view."""

    def __init__(self, view_ids: Indices) -> None:
        self._parents = list(range(len(view_ids)))
        # For each set, a bit for each of its views.
        self._views = [1 << view_id for view_id in view_ids.tolist()]

    def ids(self) -> Indices:
        """Return each detection's set."""
        return np.array([self._find(index) for index in range(len(self._parents))], np.intp)

    def join(self, pairs: _Pairs, chosen: Flags) -> None:
        """Join the chosen pairs. Better detections choose first, so that a weak one takes no strong one's partner."""
        first = pairs.first[chosen]
        second = pairs.second[chosen]
        order = np.lexsort((-pairs.iou[chosen], second))
        for pair in zip(first[order].tolist(), second[order].tolist(), strict=True):
            better, worse = sorted(map(self._find, pair))
            if not self._views[better] & self._views[worse]:
                self._parents[worse] = better
                self._views[better] |= self._views[worse]

    def _find(self, index: int) -> int:
        while self._parents[index] != index:
            index = self._parents[index]
        return index
