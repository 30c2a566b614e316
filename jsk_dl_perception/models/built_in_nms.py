"""`BuiltInNms`: the NMS inside an export, which the engines run in its place, and before the user's own.

This is the CPU's form, against which an export is checked. engines/cuda/kernels/built_in_nms.cu keeps the same boxes.
"""

from dataclasses import dataclass

import numpy as np

from jsk_dl_perception.boxes import Array, Indices, area, greedy_nms, iou, iou_exceeds, nms_candidates

# Exports guard their divisions with this. It changes the overlap of small boxes, so it belongs to the measure.
_EPSILON = 1e-7
_ROWS_PER_BLOCK = 128


@dataclass(frozen=True)
class BuiltInNms:
    """How an export chooses its rows from all boxes and their scores. The package's export stores the fields' names."""

    score_thresh: float
    iou_thresh: float
    #: The most rows that it gives.
    box_limit: int
    #: Whether a box suppresses those of other classes too.
    agnostic: bool = False
    #: Whether each class of a box is a candidate, and not only its best.
    multi_label: bool = False
    #: Only this many of each class's best candidates take part, or with `gaussian_scale` of all. 0 is no limit.
    candidate_limit: int = 0
    #: If set, oriented boxes are scaled by this and compared as Gaussians (ProbIoU), and a box that is suppressed still
    #: suppresses others (Fast NMS).
    gaussian_scale: float = 0.0
    #: If set, the boxes that it keeps are clipped to this width and height, and those without an area dropped.
    clip_to: tuple[int, int] | None = None

    def select(self, boxes: Array, scores: Array, score_thresh: float = 0.0) -> tuple[Indices, Indices]:
        """Return the rows and class ids that it keeps, best first, of scores [N, classes].

        The boxes are corners [N, 4], or with `gaussian_scale` oriented boxes [N, 5]. No candidate has an effect on a
        better one, so a higher `score_thresh` gives the start of the same list, and sooner.
        """
        rows, class_ids = nms_candidates(scores, max(self.score_thresh, score_thresh), self.multi_label)
        order = np.argsort(-scores[rows, class_ids], kind="stable")
        if self.gaussian_scale:
            order = order[: self.candidate_limit or None]
        elif self.candidate_limit:
            order = order[rank_in_class(class_ids[order]) < self.candidate_limit]
        groups = np.zeros_like(order) if self.agnostic else class_ids[order]
        suppress = self._fast_nms if self.gaussian_scale else self._greedy_nms
        kept = order[suppress(boxes[rows[order]], groups)]
        if self.clip_to:
            kept = kept[area(self.clip(boxes[rows[kept]])) != 0]
        return rows[kept], class_ids[kept]

    def clip(self, boxes: Array) -> Array:
        """Return boxes as the export would give them."""
        return boxes.clip(0, np.tile(self.clip_to, 2).astype(boxes.dtype)) if self.clip_to else boxes

    def overlaps(self, first: Array, second: Array) -> Array:
        """Return what `iou_thresh` is compared with, for pairs of boxes that broadcast."""
        return _probiou(first, second, self.gaussian_scale) if self.gaussian_scale else iou(first, second)

    def _greedy_nms(self, boxes: Array, groups: Indices) -> Indices:
        def overlaps(best: int, others: Indices) -> Indices:
            return others[iou_exceeds(boxes[others], boxes[best], np.float32(self.iou_thresh))]

        return greedy_nms(overlaps, groups, self.box_limit)

    def _fast_nms(self, boxes: Array, groups: Indices) -> Indices:
        alive = np.ones(len(boxes), bool)
        for start in range(0, len(boxes), _ROWS_PER_BLOCK):
            end = min(start + _ROWS_PER_BLOCK, len(boxes))
            is_rival = np.tri(end - start, end, start - 1, bool) & (groups[start:end, None] == groups[:end])
            is_overlapped = self.overlaps(boxes[start:end, None], boxes[:end]) > np.float32(self.iou_thresh)
            alive[start:end] = ~(is_rival & is_overlapped).any(axis=1)
        return np.flatnonzero(alive)[: self.box_limit]


def rank_in_class(class_ids: Indices) -> Indices:
    """Return, for each candidate, how many of its class come before it."""
    order = np.argsort(class_ids, kind="stable")
    ranks = np.empty_like(class_ids)
    ranks[order] = np.arange(len(class_ids)) - np.searchsorted(class_ids[order], class_ids[order])
    return ranks


def _probiou(first: Array, second: Array, scale: float) -> Array:
    """Return one less the Hellinger distance of the Gaussians that have the oriented boxes' centres and covariances."""
    dx = (first[..., 0] - second[..., 0]) * scale
    dy = (first[..., 1] - second[..., 1]) * scale
    *first_terms, first_root = _covariance(first, scale)
    *second_terms, second_root = _covariance(second, scale)
    xx, yy, xy = map(np.add, first_terms, second_terms)
    determinant = np.maximum(xx * yy - xy * xy, 0)
    of_centres = (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / (determinant + _EPSILON) / 4
    of_shapes = np.log(determinant / (4 * first_root * second_root + _EPSILON) + _EPSILON) / 2
    bhattacharyya_distance = np.maximum(of_centres + of_shapes, _EPSILON)
    return np.asarray(1 - np.sqrt(1 - np.exp(-bhattacharyya_distance) + _EPSILON))


def _covariance(boxes: Array, scale: float) -> tuple[Array, Array, Array, Array]:
    """Return the terms xx, yy and xy of the covariance of the points in each box, and the root of its determinant."""
    along = np.square(boxes[..., 2] * scale) / 12
    across = np.square(boxes[..., 3] * scale) / 12
    cos = np.cos(boxes[..., 4])
    sin = np.sin(boxes[..., 4])
    xx = along * cos * cos + across * sin * sin
    return xx, along + across - xx, (along - across) * cos * sin, np.sqrt(along * across)
