"""How far boxes overlap, and pairs made by that."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def areas(boxes: Array) -> Array:
    """Each box's width times its height."""
    wide = boxes.astype(np.float64)
    return (wide[:, 2] - wide[:, 0]) * (wide[:, 3] - wide[:, 1])


def pairwise_iou(found: Array, others: Array, crowds: Array | bool = False) -> Array:
    """The IoU of each box with each other one. With a crowd it is the share of the box that lies inside."""
    sides = np.minimum(found[:, None, 2:], others[:, 2:], dtype=np.float64) - np.maximum(
        found[:, None, :2], others[:, :2]
    )
    common, own = sides.clip(0).prod(axis=2), areas(found)[:, None]
    return np.asarray(common / np.where(crowds, own, own + areas(others) - common).clip(1e-300))


def greedy_match(overlap: Array, least: float) -> list[tuple[int, int]]:
    """Each row in turn takes the free column that it overlaps most, if that is by `least` or more."""
    pairs, free = [], np.ones(overlap.shape[1], bool)
    for row in np.flatnonzero((overlap >= least).any(axis=1)).tolist():
        column = int((overlap[row] * free).argmax())
        if free[column] and overlap[row, column] >= least:
            pairs.append((row, column))
            free[column] = False
    return pairs
