"""Finding the pairs of boxes that overlap, in a time that grows with their number and not with its square."""

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.camera import Floats

Indices = NDArray[np.intp]
# Up to so many pairs, comparing them all is faster than sorting.
_MAX_DENSE_PAIRS = 40_000


def overlapping_pairs(first: Floats, second: Floats) -> tuple[Indices, Indices]:
    """Return the indices into `first` [N, 4] and into `second` [M, 4] of each pair that shares some area."""
    if len(first) * len(second) <= _MAX_DENSE_PAIRS:
        rows, columns = np.nonzero(_overlap(first.T[:, :, None], second.T))
        return rows, columns
    # The frame is cut into rows of the boxes' mean height, which are then laid end to end as one line.
    both = np.concatenate([first, second])
    origin = np.tile(both[:, :2].min(axis=0), 2)
    row_height = max(1.0, float(np.abs(both[:, 3] - both[:, 1]).mean()))
    row_length = float(both[:, 2].max() - origin[0]) + 1
    first_boxes, first_rows, first_spans = _spans(first - origin, row_height, row_length)
    second_boxes, _, second_spans = _spans(second - origin, row_height, row_length)

    # Of two spans that overlap, one starts inside the other.
    outer_first, inner_second = _starts_inside(first_spans, second_spans, including_ties=True)
    outer_second, inner_first = _starts_inside(second_spans, first_spans, including_ties=False)
    first_of_pair = np.concatenate([outer_first, inner_first])
    rows = first_boxes[first_of_pair]
    columns = second_boxes[np.concatenate([inner_second, outer_second])]
    # Two boxes may meet in several rows. Only the first of those counts.
    shared_top = np.maximum(first[rows, 1], second[columns, 1]) - origin[1]
    keep = (first_rows[first_of_pair] == shared_top // row_height) & _overlap(first[rows].T, second[columns].T)
    return rows[keep], columns[keep]


def _overlap(first: Floats, second: Floats) -> NDArray[np.bool_]:
    """Return whether boxes overlap. The coordinates are on the first axis."""
    return np.asarray((first[0] < second[2]) & (second[0] < first[2]) & (first[1] < second[3]) & (second[1] < first[3]))


def _spans(boxes: Floats, row_height: float, row_length: float) -> tuple[Indices, Indices, Floats]:
    """For each row that a box touches, return the box, the row, and its start and end on the line, sorted by start."""
    first_rows, last_rows = (boxes[:, 1::2] // row_height).astype(np.intp).T
    owners, rows = _expand_ranges(first_rows, last_rows + 1)
    spans = boxes[owners, ::2] + row_length * rows[:, None]
    order = np.argsort(spans[:, 0])
    return owners[order], rows[order], spans[order]


def _starts_inside(outer: Floats, inner: Floats, including_ties: bool) -> tuple[Indices, Indices]:
    """Return the pairs of spans of which the inner starts within the outer."""
    starts = inner[:, 0].searchsorted(outer[:, 0], "left" if including_ties else "right")
    return _expand_ranges(starts, inner[:, 0].searchsorted(outer[:, 1]))


def _expand_ranges(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Return, for all numbers in these ranges, the index of the range and the number."""
    lengths = np.maximum(stops - starts, 0)
    owners = np.repeat(np.arange(len(starts)), lengths)
    return owners, np.arange(len(owners)) + (starts + lengths - np.cumsum(lengths))[owners]
