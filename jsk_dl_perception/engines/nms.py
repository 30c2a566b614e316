"""Thresholds and per-class NMS on the CPU. cuda/kernels/select.cu keeps the same boxes."""

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import COLUMNS, DetectionParams, NotFiniteError, Rows
from jsk_dl_perception.models.model import NmsRules

_PLAIN = NmsRules()


def select(
    boxes: NDArray[np.float32],
    scores: NDArray[np.float32],
    query: DetectionParams,
    rules: NmsRules = _PLAIN,
    precision: str = "fp32",
) -> Rows:
    """The best detections among boxes [N, 4] with scores [N, classes]."""
    # NaN shows in both.
    if not np.isfinite([scores.min(initial=0), scores.max(initial=0)]).all():
        raise NotFiniteError(precision)
    # NumPy is several times faster on the flat array than along its short rows.
    rows, ids = np.divmod(np.flatnonzero(scores > np.float32(query.score_thresh)), scores.shape[1])
    if not query.multi_label:
        rows = np.unique(rows)
        ids = scores[rows].argmax(axis=1)
    # Filtering comes after the best class is found: a likely cat is not reported as an unlikely dog.
    wanted = query.wanted(scores.shape[1])[ids]
    rows, ids = rows[wanted], ids[wanted]
    if not np.isfinite(boxes[rows]).all():
        raise NotFiniteError(precision)
    order = np.argsort(-scores[rows, ids], kind="stable")
    if 0 < rules.class_limit < len(order):
        order = order[_ranks(ids[order]) < rules.class_limit]
    rows, ids = rows[order], ids[order]
    kept = _suppress(boxes[rows], ids, query, rules.distance_power)
    result = np.empty((len(kept), COLUMNS), np.float32)
    result[:, :4], result[:, 4], result[:, 5] = boxes[rows[kept]], scores[rows[kept], ids[kept]], ids[kept]
    return result


def _ranks(ids: NDArray[np.intp]) -> NDArray[np.intp]:
    """For each id, how often it stands before."""
    order, ranks = np.argsort(ids, kind="stable"), np.empty_like(ids)
    ranks[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return ranks


def _distances(boxes: NDArray[np.float32], box: NDArray[np.float32]) -> NDArray[np.float32]:
    """The squared distance of each box's centre from that of `box`, over that of their two far corners."""
    apart = np.square(boxes[:, :2] + boxes[:, 2:] - box[:2] - box[2:]).sum(axis=1) / 4
    across = np.square(np.maximum(boxes[:, 2:], box[2:]) - np.minimum(boxes[:, :2], box[:2])).sum(axis=1)
    return np.asarray(apart / np.maximum(across, 1e-20), np.float32)


def _suppress(
    boxes: NDArray[np.float32], ids: NDArray[np.intp], query: DetectionParams, distance_power: float
) -> list[int]:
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
            allowance = _distances(boxes[rivals], boxes[best]) ** distance_power if distance_power else np.float32(0)
            alive[
                rivals[shared > (np.float32(query.nms_thresh) + allowance) * (areas[rivals] + areas[best] - shared)]
            ] = False
    return kept
