"""Box geometry: areas and IoU, and the greedy matching and NMS that rest on it.

A box is x1, y1, x2, y2 at the start of the last axis. The element-wise functions broadcast, and also take PyTorch
tensors, so that NMS, tracking, the metrics and the training losses share one definition of IoU.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Indices = NDArray[np.intp]
#: A NumPy array or a PyTorch tensor.
Boxes = TypeVar("Boxes", bound=Any)
# Two boxes without area have an IoU of 0, not NaN. float32 can hold this number.
_MIN_UNION = 1e-30
_BOXES_PER_BLOCK = 256


def area(boxes: Boxes) -> Boxes:
    """Return each box's width times its height."""
    result: Boxes = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    return result


def intersection(first: Boxes, second: Boxes, xp: ModuleType = np) -> Boxes:
    """Return the area that both boxes cover. `xp` is the arrays' library: `numpy` or `torch`."""
    sides = xp.minimum(first[..., 2:4], second[..., 2:4]) - xp.maximum(first[..., :2], second[..., :2])
    sides = sides.clip(min=0)
    result: Boxes = sides[..., 0] * sides[..., 1]
    return result


def intersection_and_union(first: Boxes, second: Boxes, xp: ModuleType = np) -> tuple[Boxes, Boxes]:
    """Return the area that both boxes cover, and the area that either covers."""
    shared = intersection(first, second, xp)
    return shared, area(first) + area(second) - shared


def iou(first: Boxes, second: Boxes, xp: ModuleType = np) -> Boxes:
    """Return the intersection over union of each pair of boxes."""
    shared, union = intersection_and_union(first, second, xp)
    result: Boxes = shared / union.clip(min=_MIN_UNION)
    return result


def pairwise_iou(rows: Array, columns: Array, is_crowd: Array | None = None) -> Array:
    """Return the float64 IoU matrix [N, M] of boxes [N, 4] with boxes [M, 4].

    Where `is_crowd` [M] is set, the value is the share of the row's box that lies inside the column's, as in COCO.
    """
    # Column-major copies keep each coordinate contiguous, which NumPy broadcasts faster.
    first = np.asfortranarray(rows, np.float64)[:, None]
    second = np.asfortranarray(columns, np.float64)
    shared, union = intersection_and_union(first, second)
    if is_crowd is not None:
        union = np.where(is_crowd, area(first), union)
    return np.asarray(shared / union.clip(min=_MIN_UNION))


def overlapping_pairs(boxes: Array, class_ids: Array | None = None) -> tuple[Indices, Indices]:
    """Return the lower and the higher index of each two boxes that overlap and, with `class_ids`, are of one class."""
    order = np.argsort(boxes[:, 0])
    left, top, right, bottom = np.ascontiguousarray(boxes[order].T)
    classes = None if class_ids is None else class_ids[order]
    pairs = [np.zeros((2, 0), np.intp)]
    # A block is compared only with the boxes that start before it ends, so there is no matrix of all pairs.
    for start in range(0, len(boxes), _BOXES_PER_BLOCK):
        rows = slice(start, start + _BOXES_PER_BLOCK)
        columns = slice(start, int(np.searchsorted(left, right[rows].max())))
        overlap = (left[columns] < right[rows, None]) & (top[columns] < bottom[rows, None])
        overlap &= bottom[columns] > top[rows, None]
        if classes is not None:
            overlap &= classes[columns] == classes[rows, None]
        found = np.array(np.divmod(np.flatnonzero(overlap), max(overlap.shape[1], 1)))
        pairs.append(order[found[:, found[0] < found[1]] + start])
    first, second = np.concatenate(pairs, axis=1)
    return np.minimum(first, second), np.maximum(first, second)


def greedy_match(ious: Array, min_iou: float) -> list[tuple[int, int]]:
    """Return (row, column) pairs: each row in turn takes the free column with its highest IoU of `min_iou` or more."""
    pairs = []
    free = np.ones(ious.shape[1], bool)
    for row in np.flatnonzero((ious >= min_iou).any(axis=1)).tolist():
        column = int((ious[row] * free).argmax())
        if free[column] and ious[row, column] >= min_iou:
            pairs.append((row, column))
            free[column] = False
    return pairs


def iou_exceeds(first: Array, second: Array, threshold: Array | np.float32) -> Array:
    """Return whether the IoU of each pair of boxes is above the threshold."""
    # Compared without a division, as in the NMS kernels, so that both round alike.
    shared, union = intersection_and_union(first, second)
    return np.asarray(shared > threshold * union)


def nms_candidates(scores: Array, score_thresh: float, multi_label: bool) -> tuple[Indices, Indices]:
    """Return the rows and class ids of scores [N, classes] above the threshold: all, or else each row's best."""
    # NumPy is several times faster on the flat array than along its short rows.
    rows, class_ids = np.divmod(np.flatnonzero(scores > np.float32(score_thresh)), scores.shape[1])
    if not multi_label:
        rows = np.unique(rows)
        class_ids = scores[rows].argmax(axis=1)
    return rows, class_ids


def greedy_nms(overlaps: Callable[[int, Indices], Indices], groups: Indices, limit: int) -> Indices:
    """Return the indices of at most `limit` candidates that NMS keeps. The candidates are sorted best first.

    `overlaps(best, others)` returns those of the others that the best suppresses. It is given only those of its group.
    """
    # OpenCV's NMSBoxes finishes every class before it applies a limit, which is slow at evaluation thresholds.
    alive = np.ones(len(groups), bool)
    kept: list[int] = []
    while len(kept) < limit and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        alive[best] = False
        rivals = np.flatnonzero(alive & (groups == groups[best]))
        alive[overlaps(best, rivals)] = False
    return np.array(kept, np.intp)
