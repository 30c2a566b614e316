"""Thresholds and per-class NMS on the CPU. cuda/kernels/select.cu keeps the same boxes."""

import numpy as np
from numpy.typing import NDArray

from .base import COLUMNS, NotFiniteError, Query, Rows


def select(boxes: NDArray[np.float32], scores: NDArray[np.float32], query: Query, precision: str = "fp32") -> Rows:
    """The best detections among boxes [N, 4] with scores [N, classes]."""
    if not np.isfinite(scores).all():
        raise NotFiniteError(precision)
    threshold = np.float32(query.score_thresh)
    if query.multi_label:
        rows, ids = np.nonzero(scores > threshold)
    else:
        rows = np.flatnonzero(scores.max(axis=1) > threshold)
        ids = scores[rows].argmax(axis=1)
    # Filtering comes after the best class is found: a likely cat is not reported as an unlikely dog.
    wanted = query.wanted(scores.shape[1])[ids]
    rows, ids = rows[wanted], ids[wanted]
    if not np.isfinite(boxes[rows]).all():
        raise NotFiniteError(precision)
    order = np.argsort(-scores[rows, ids], kind="stable")
    rows, ids = rows[order], ids[order]
    kept = _suppress(boxes[rows], ids, query)
    result = np.empty((len(kept), COLUMNS), np.float32)
    result[:, :4], result[:, 4], result[:, 5] = boxes[rows[kept]], scores[rows[kept], ids[kept]], ids[kept]
    return result


def _suppress(boxes: NDArray[np.float32], ids: NDArray[np.intp], query: Query) -> list[int]:
    # OpenCV's NMSBoxes finishes every class before it applies a limit, which is slow at evaluation thresholds.
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    alive = np.ones(len(boxes), bool)
    kept: list[int] = []
    while len(kept) < query.max_detections and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        alive[best] = False
        if query.nms_thresh < 1:
            rivals = np.flatnonzero(alive & (ids == ids[best]))
            sides = np.minimum(boxes[rivals, 2:], boxes[best, 2:]) - np.maximum(boxes[rivals, :2], boxes[best, :2])
            shared = np.maximum(sides, 0).prod(axis=1)
            alive[rivals[shared > np.float32(query.nms_thresh) * (areas[rivals] + areas[best] - shared)]] = False
    return kept
