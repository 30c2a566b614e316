"""A paired block bootstrap, which says how far a difference in AP could be owed to the choice of frames.

The frames are divided into blocks, and a resample draws as many blocks as there are, with replacement.
"""

from dataclasses import dataclass

import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.metrics import coco, voc
from jsk_dl_perception.progress import with_progress

RESAMPLES = 1000
CONFIDENCE = 0.95
# With fewer blocks the resamples hardly differ, and their interval would look far surer than it is.
_MIN_BLOCKS = 5
# Resamples are computed in batches whose arrays have about this many elements.
_BATCH_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Sample:
    """One detector's matches and the objects that count, each with the block that its frame is in."""

    #: A table with `coco.MATCH_FIELDS`.
    matches: Array
    match_blocks: Array
    object_class_ids: Array
    object_blocks: Array
    block_count: int


def difference_intervals(a: Sample, b: Sample) -> Array | None:
    """Return the confidence intervals of B's AP less A's, and of the same for AP50, as two rows of low and high.

    Both have the same blocks, and get the same resamples. Returns None if there are too few blocks, or no objects.
    """
    if a.block_count < _MIN_BLOCKS:
        return None
    random = np.random.default_rng(0)
    weights = np.empty((RESAMPLES, a.block_count), np.uint8)
    for resample in weights:
        resample[:] = np.bincount(random.integers(a.block_count, size=a.block_count), minlength=a.block_count)
    ap_of_a = weighted_ap(a, weights)
    ap_of_b = weighted_ap(b, weights)
    has_objects = np.isfinite(ap_of_a[:, 0])
    if not has_objects.any():
        return None
    differences = (ap_of_b - ap_of_a)[has_objects]
    quantiles = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    return np.quantile([differences.mean(axis=1), differences[:, 0]], quantiles, axis=1).T


def weighted_ap(sample: Sample, weights: Array) -> Array:
    """Return COCO's AP at each IoU threshold for each row of `weights`, which says how often each block counts.

    A row whose blocks have no object gives NaN.
    """
    ap_sums = np.zeros((len(weights), len(coco.IOU_THRESHOLDS)))
    class_counts = np.zeros((len(weights), 1))
    class_ids = np.unique(sample.object_class_ids)
    for class_id in with_progress(class_ids, "resampling", len(class_ids)):
        rows = _rows_that_count(sample.matches, class_id)
        matched = sample.matches["matched"][rows, coco.ALL_AREAS]
        ignored = sample.matches["ignored"][rows, coco.ALL_AREAS]
        match_blocks = sample.match_blocks[rows]
        object_blocks = sample.object_blocks[sample.object_class_ids == class_id]
        batch_size = max(1, _BATCH_ELEMENTS // (len(rows) + len(object_blocks)))
        for first in range(0, len(weights), batch_size):
            batch = slice(first, first + batch_size)
            object_counts = weights[batch][:, object_blocks].sum(axis=1, keepdims=True)
            ap = _class_ap(weights[batch][:, match_blocks], matched, ignored, object_counts.clip(min=1))
            has_objects = object_counts > 0
            ap_sums[batch] += np.where(has_objects, ap, 0)
            class_counts[batch] += has_objects
    with np.errstate(invalid="ignore"):
        return ap_sums / class_counts


def _rows_that_count(matches: Array, class_id: int) -> Array:
    """Return the indices of a class's rows, best first, up to the last that matches an object."""
    rows = coco.rows_best_first(matches, class_id)
    rows = rows[matches["rank"][rows] < coco.MAX_DETECTIONS]
    last_matched = np.flatnonzero(matches["matched"][rows, coco.ALL_AREAS]).max(initial=-1)
    return rows[: last_matched + 1]


def _class_ap(weights: Array, matched: Array, ignored: Array, object_counts: Array) -> Array:
    """Return one class's AP by resample and IoU threshold. `weights` is by resample and detection."""
    # Most detections are false positives at every IoU threshold, so those are summed once.
    others = np.flatnonzero(matched | ignored)
    detections_so_far = weights.cumsum(axis=1)[:, others]
    weights = weights[:, others]
    matched = matched[others]
    ignored = ignored[others]
    aps = []
    for bit in coco.IOU_BITS:
        is_ignored = (ignored & bit) > 0
        true_columns = np.flatnonzero(matched & ~ignored & bit)
        true_positives = weights[:, true_columns].cumsum(axis=1)
        counted = (detections_so_far - (weights * is_ignored).cumsum(axis=1))[:, true_columns]
        recall = true_positives / object_counts
        precision = true_positives / counted.clip(min=1)
        aps.append(voc.average_precision(recall, precision, coco.RECALL_POINTS))
    return np.stack(aps, axis=1)
