"""Score thresholds and per-class NMS on the CPU. cuda/kernels/nms.cu keeps the same boxes."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.boxes import intersection_and_union
from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError, Result, result_dtype
from jsk_dl_perception.models.model import NmsRules

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
_PLAIN_NMS = NmsRules()


def postprocess(
    boxes: Floats,
    scores: Floats,
    params: DetectionParams,
    rules: NmsRules = _PLAIN_NMS,
    precision: str = "fp32",
    extras: Mapping[str, Floats] | None = None,
) -> Result:
    """Run NMS on a network's outputs, and gather the kept rows of each. `precision` is for the error's advice."""
    extras = extras or {}
    rows, class_ids = nms(boxes, scores, params, rules, precision)
    result = np.empty(len(rows), result_dtype({name: values.shape[1:] for name, values in extras.items()}))
    result["box"] = boxes[rows]
    result["score"] = scores[rows, class_ids]
    result["class_id"] = class_ids
    for name, values in extras.items():
        result[name] = values[rows]
        if not np.isfinite(result[name]).all():
            raise NotFiniteError(precision)
    return result


def nms(
    boxes: Floats, scores: Floats, params: DetectionParams, rules: NmsRules = _PLAIN_NMS, precision: str = "fp32"
) -> tuple[Indices, Indices]:
    """Return the rows and class ids to keep, best first, of boxes [N, 4] with scores [N, classes].

    Raises NotFiniteError if a score, or the box of a candidate, is NaN or infinite.
    """
    # NaN shows in both.
    if not np.isfinite([scores.min(initial=0), scores.max(initial=0)]).all():
        raise NotFiniteError(precision)
    rows, class_ids = _candidates(scores, params)
    if not np.isfinite(boxes[rows]).all():
        raise NotFiniteError(precision)
    order = np.argsort(-scores[rows, class_ids], kind="stable")
    if 0 < rules.class_limit < len(order):
        order = order[_rank_in_class(class_ids[order]) < rules.class_limit]
    kept = order[_suppress(boxes[rows[order]], class_ids[order], params, rules.distance_power)]
    return rows[kept], class_ids[kept]


def _candidates(scores: Floats, params: DetectionParams) -> tuple[Indices, Indices]:
    """Return the rows and class ids that pass the score threshold and the class filter."""
    class_count = scores.shape[1]
    # NumPy is several times faster on the flat array than along its short rows.
    rows, class_ids = np.divmod(np.flatnonzero(scores > np.float32(params.score_thresh)), class_count)
    if not params.multi_label:
        rows = np.unique(rows)
        class_ids = scores[rows].argmax(axis=1)
    # Filtering comes after the best class is found: a likely cat is not reported as an unlikely dog.
    wanted = params.class_mask(class_count)[class_ids]
    return rows[wanted], class_ids[wanted]


def _rank_in_class(class_ids: Indices) -> Indices:
    """Return, for each candidate, how many of its class come before it."""
    order = np.argsort(class_ids, kind="stable")
    ranks = np.empty_like(class_ids)
    ranks[order] = np.arange(len(class_ids)) - np.searchsorted(class_ids[order], class_ids[order])
    return ranks


def _centre_distance(boxes: Floats, box: Floats) -> Floats:
    """Return DIoU's penalty: the squared distance between centres, over the enclosing box's squared diagonal."""
    distance = np.square(boxes[:, :2] + boxes[:, 2:] - box[:2] - box[2:]).sum(axis=1) / 4
    diagonal = np.square(np.maximum(boxes[:, 2:], box[2:]) - np.minimum(boxes[:, :2], box[:2])).sum(axis=1)
    return np.asarray(distance / np.maximum(diagonal, 1e-20), np.float32)


def _suppress(boxes: Floats, class_ids: Indices, params: DetectionParams, distance_power: float) -> list[int]:
    """Return the indices that greedy NMS keeps of candidates that are sorted best first."""
    # OpenCV's NMSBoxes finishes every class before it applies a limit, which is slow at evaluation thresholds.
    alive = np.ones(len(boxes), bool)
    kept: list[int] = []
    while len(kept) < params.max_detections and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        alive[best] = False
        if params.nms_thresh >= 1:
            continue
        same_class = np.flatnonzero(alive & (class_ids == class_ids[best]))
        others = boxes[same_class]
        threshold: Floats | np.float32 = np.float32(params.nms_thresh)
        if distance_power:
            threshold = threshold + _centre_distance(others, boxes[best]) ** distance_power
        # Compared without a division, as in the kernel, so that both round alike.
        shared, union = intersection_and_union(others, boxes[best])
        alive[same_class[shared > threshold * union]] = False
    return kept
