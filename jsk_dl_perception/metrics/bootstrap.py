"""How far a difference in AP could be owed to the choice of frames."""

from collections.abc import Sequence

import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.datasets.labels.annotations import NORMAL
from jsk_dl_perception.evaluation.scoring.matching import Matches
from jsk_dl_perception.metrics import coco, voc
from jsk_dl_perception.progress import with_progress

RESAMPLES = 1000
CONFIDENCE = 0.95
# With fewer blocks the resamples hardly differ, and their interval would look far surer than it is.
FEWEST_BLOCKS = 5
_CELLS = 1 << 20


def blocks_of(marks: Matches) -> Array:
    """The block of each frame. An image is a block; a stream of n frames has √n, since neighbours look alike."""
    marker = marks.marker
    runs, indices = marker.truth.frames[marks.frames].T
    blocks = np.zeros(len(runs), np.int64)
    count = 0
    for run in np.unique(runs):
        own = np.flatnonzero(runs == run)
        parts = len(own) if marker.runs[run].recording.kind == "images" else round(len(own) ** 0.5)
        blocks[own[np.argsort(indices[own])]] = count + np.arange(len(own)) * parts // len(own)
        count += parts
    return blocks


def intervals(sides: Sequence[Matches], blocks: Array) -> Array | None:
    """The limits of B's AP less A's at each IoU's mean and at IoU 0.5, as rows. Both sides get the same resamples."""
    if (count := int(blocks.max()) + 1) < FEWEST_BLOCKS:
        return None
    random = np.random.default_rng(0)
    draws = np.empty((RESAMPLES, count), np.uint8)
    for draw in draws:
        draw[:] = np.bincount(random.integers(count, size=count), minlength=count)
    first, second = (weighted_ap(marks, blocks, draws) for marks in sides)
    gains = (second - first)[np.isfinite(first[:, 0])]
    if not len(gains):
        return None
    return np.quantile([gains.mean(axis=1), gains[:, 0]], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=1).T


def weighted_ap(marks: Matches, blocks: Array, weights: Array) -> Array:
    """COCO's AP at each IoU, for each row of `weights`, which says how often each block counts."""
    rows = marks.detections
    owners = np.repeat(blocks, np.diff(marks.ends, prepend=0))
    objects = [each["name"][each["kind"] == NORMAL] for each in map(marks.marker.objects_in, marks.frames)]
    names = np.concatenate(objects)
    homes = np.repeat(blocks, list(map(len, objects)))
    sums = np.zeros((len(weights), len(coco.BITS)))
    classes = np.zeros((len(weights), 1))
    present = np.unique(names)
    for name in with_progress(present, "resampling", len(present)):
        own = np.flatnonzero((rows["name"] == name) & (rows["rank"] < coco.PARAMS.maxDets[-1]))
        own = own[np.argsort(-rows["score"][own], kind="stable")]
        own = own[: np.flatnonzero(rows["matched"][own, 0]).max(initial=-1) + 1]
        matched = rows["matched"][own, 0]
        ignored = rows["ignored"][own, 0]
        where = homes[names == name]
        step = max(1, _CELLS // (len(own) + len(where)))
        for some in (slice(first, first + step) for first in range(0, len(weights), step)):
            total = weights[some][:, where].sum(axis=1, keepdims=True)
            sums[some] += _ap(weights[some][:, owners[own]], matched, ignored, total.clip(1)) * (total > 0)
            classes[some] += total > 0
    with np.errstate(invalid="ignore"):
        return sums / classes


def _ap(weights: Array, matched: Array, ignored: Array, objects: Array) -> Array:
    # Most detections are false alarms at every IoU, so those are summed once.
    near = np.flatnonzero(matched | ignored)
    aps = []
    ranks = weights.cumsum(axis=1)[:, near]
    weights = weights[:, near]
    matched = matched[near]
    ignored = ignored[near]
    for bit in coco.BITS:
        hits = np.flatnonzero(matched & ~ignored & bit)
        found = weights[:, hits].cumsum(axis=1)
        counted = (ranks - (weights * (ignored & bit > 0)).cumsum(axis=1))[:, hits]
        aps.append(voc.average_precision(found / objects, found / counted.clip(1), coco.PARAMS.recThrs))
    return np.stack(aps, axis=1)
