"""YOLO's loss: objectness for every box, and for those that answer for an object, its class and generalised IoU."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jsk_dl_perception.boxes import Array, pairwise_iou
from jsk_dl_perception.models.importers.darknet.heads import Grid
from jsk_dl_perception.training.data.augmentation import IGNORED
from jsk_dl_perception.training.data.batches import Batch
from jsk_dl_perception.training.overlaps import area, common, in_ignored, ious, padded

_BOX_WEIGHT = 4.0
_TINY = 1e-7


def assign(grids: Sequence[Grid], batch: Batch) -> tuple[Array, Array]:
    """The boxes that answer for objects, counted through the batch, and each one's object.

    An object goes to its centre's cell: to the anchor most like it in shape, and to any above `iou_thresh`.
    """
    images = np.repeat(np.arange(len(batch.objects)), list(map(len, batch.objects)))
    objects = np.vstack(batch.objects)
    images = images[objects[:, 4] != IGNORED]
    objects = objects[objects[:, 4] != IGNORED]
    shapes = np.pad(objects[:, 2:4] - objects[:, :2], ((0, 0), (2, 0)))
    likeness = [pairwise_iou(shapes, np.pad(grid.anchors, ((0, 0), (2, 0)))) for grid in grids]
    best = np.hstack(likeness).max(axis=1)
    centres = (objects[:, :2] + objects[:, 2:4]) / 2 / batch.size
    starts = np.cumsum([0, *map(_count, grids)])
    found = []
    for grid, start, own in zip(grids, starts, likeness, strict=False):
        which, slots = np.nonzero((own == best[:, None]) | (own > grid.section.number("iou_thresh", 1, 0, 1)))
        columns, rows = np.minimum(centres[which] * grid.sides[::-1], np.subtract(grid.sides[::-1], 1)).astype(int).T
        places = images[which] * starts[-1] + start + (rows * grid.sides[1] + columns) * len(grid.anchors) + slots
        found.append((places, which, own[which, slots]))
    places, which, fits = map(np.concatenate, zip(*found, strict=True))
    # Where two objects want one box, the one more like its anchor has it.
    order = np.argsort(-fits, kind="stable")
    places, first = np.unique(places[order], return_index=True)
    return places, objects[which[order][first]]


def _count(grid: Grid) -> int:
    return math.prod(grid.sides) * len(grid.anchors)


def yolo_loss(boxes: Tensor, heads: Sequence[Tensor], grids: Sequence[Grid], batch: Batch) -> Tensor:
    """Of the decoded boxes [images, N, 4] and each head's rows, for each box that answers for an object."""
    squashed = (grid.section.kind == "yolo" and grid.section.flag("new_coords") for grid in grids)
    logits = torch.cat([h[..., 4:].logit(_TINY) if s else h[..., 4:] for h, s in zip(heads, squashed, strict=True)], 1)
    places, objects = (torch.from_numpy(each).to(boxes.device) for each in assign(grids, batch))
    wanted = boxes.new_zeros(boxes.shape[:2].numel()).index_fill(0, places, 1).view(boxes.shape[:2])
    counts = (wanted > 0) | ~_excused(boxes.detach(), grids, batch)
    objectness = functional.binary_cross_entropy_with_logits(logits[..., 0], wanted, counts.float(), reduction="sum")
    own = logits.flatten(0, 1).index_select(0, places)[:, 1:]
    classes = objects[:, 4].long()
    if grids[-1].section.kind == "region":
        naming = functional.cross_entropy(own, classes, reduction="none").sum()
    else:
        truth = classes[:, None] == torch.arange(own.shape[1], device=own.device)
        naming = functional.binary_cross_entropy_with_logits(own, truth.float(), reduction="sum")
    placing = (1 - _generalised_iou(boxes.flatten(0, 1).index_select(0, places), objects[:, :4])).sum()
    return (objectness + naming + _BOX_WEIGHT * placing) / max(len(places), len(boxes))


def _excused(boxes: Tensor, grids: Sequence[Grid], batch: Batch) -> Tensor:
    """The boxes that are not punished for being there: those that fit an object well, or lie on an ignored one."""
    keys = ["thresh" if grid.section.kind == "region" else "ignore_thresh" for grid in grids]
    limits = [boxes.new_full([_count(g)], g.section.number(key, 0.5, 0, 1)) for g, key in zip(grids, keys, strict=True)]
    excused = in_ignored(boxes, batch.objects)
    limit = torch.cat(limits)
    for _, iou in ious(boxes, padded(batch.objects, boxes.device)):
        excused |= iou.amax(1) > limit
    return excused


def _generalised_iou(boxes: Tensor, others: Tensor) -> Tensor:
    shared = common(boxes, others)
    union = area(boxes) + area(others) - shared
    hull = area(torch.cat([boxes[:, :2].minimum(others[:, :2]), boxes[:, 2:].maximum(others[:, 2:])], 1))
    return shared / union - (hull - union) / hull
