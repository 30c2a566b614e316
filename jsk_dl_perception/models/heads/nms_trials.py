"""Finding out what an export's NMS does, by giving it made-up candidates in place of its network's.

Some trials measure its thresholds and limits. `BuiltInNms` with those must then give the export's very rows in all of
them. So neither an exporter's way to write an NMS matters, nor what the weights find in noise.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from jsk_dl_perception.boxes import area
from jsk_dl_perception.models.built_in_nms import BuiltInNms
from jsk_dl_perception.models.heads.trial import Values

_SCORE = 4
# Ultralytics scales oriented boxes so that the frame's longer side has this length.
_GAUSSIAN_FRAME_SIDE = 8
# More boxes that do not touch are so small that Gaussians take them for one.
_MANY_BOXES = 2048
_MIN_IOU_THRESH = 0.05
# Crowds are tried until the export could have given this many rows.
_CROWD_ROWS = 200
_MAX_CROWDS = 20
_GROUP_SIZE = 4
# An export shifts each box by its class, which costs those of later classes some digits.
_CROWD_CLASSES = 2
_SHARE_ON_THE_EDGE = 0.3


class _Precision(NamedTuple):
    """What a trial must keep to, so that rounding decides nothing."""

    #: The side of a box, as a fraction of the frame's.
    min_side: float
    #: Between an overlap and a threshold.
    min_gap: float


_HALF_PRECISION = _Precision(min_side=1 / 8, min_gap=0.03)
_FULL_PRECISION = _Precision(min_side=1 / 256, min_gap=0.001)


@dataclass(frozen=True)
class NmsForm:
    """What a head expects of its exports' NMS. The trials check it."""

    class_count: int
    #: The far corner of the frame, in the boxes' units and order.
    frame: tuple[int, int]
    #: How many other values go with each box.
    value_count: int = 0
    #: Whether the scores start with the background's.
    has_background: bool = False
    #: As in `BuiltInNms`.
    multi_label: bool = False
    #: Whether the boxes are clipped to the frame, and those without an area dropped: before the NMS, or after it.
    clips: bool = False
    #: Whether the boxes are centres and sizes, whose one other value is their angle.
    is_oriented: bool = False


class Candidates(NamedTuple):
    """What a network might give: boxes [N, 4], scores [N, classes] and other values [N, any]."""

    boxes: Values
    scores: Values
    values: Values


class Selector(NamedTuple):
    """The part of an export that chooses its rows."""

    #: Returns rows of a box, a score, a class id and the other values. Those that pad the output score 0 or less.
    run: Callable[[Candidates], Values]
    candidate_count: int
    dtype: np.dtype[Any]
    #: The numbers that it holds.
    constants: Sequence[float]


def identify_nms(selector: Selector, form: NmsForm) -> tuple[BuiltInNms, Values] | None:
    """Return the one NMS that gives the selector's rows, and the factors on its boxes' four numbers, or else None."""
    trials = _Trials(selector, form)
    if not trials.measure_box_scale() or not (box_limit := trials.measure_box_limit()):
        return None
    score_thresh = trials.measure_score_thresh(box_limit)
    candidate_limit = trials.measure_candidate_limit(box_limit)
    if score_thresh is None or candidate_limit is None:
        return None
    measured = BuiltInNms(
        score_thresh,
        iou_thresh=1.0,
        box_limit=box_limit,
        multi_label=form.multi_label,
        candidate_limit=candidate_limit,
        gaussian_scale=_GAUSSIAN_FRAME_SIDE / max(form.frame) if form.is_oriented else 0.0,
    )
    iou_thresholds = [value for value in selector.constants if _MIN_IOU_THRESH <= value <= 1]
    trials.try_more_than_the_limit(measured)
    trials.try_crowds(measured, iou_thresholds)
    are_agnostic = (False, True) if form.class_count > 1 else (False,)
    clips_to = (None, form.frame) if form.clips else (None,)
    possible = (
        replace(measured, iou_thresh=threshold, agnostic=agnostic, clip_to=clip_to)
        for threshold, agnostic, clip_to in product(iou_thresholds, are_agnostic, clips_to)
    )
    fitting = [nms for nms in possible if trials.are_explained_by(nms)]
    return (fitting[0], trials.box_scale) if len(fitting) == 1 else None


class _Trials:
    """Runs a selector on made-up candidates, and keeps them with its rows."""

    def __init__(self, selector: Selector, form: NmsForm) -> None:
        self._selector = selector
        self._form = form
        self._count = selector.candidate_count
        self._random = np.random.default_rng(0)
        #: The factors from a candidate's box to its row's.
        self.box_scale: Values = np.ones(4, np.float32)
        self._outcomes: list[tuple[Candidates, Values]] = []

    def measure_box_scale(self) -> bool:
        """Set `box_scale`. Return False if one candidate does not give one row."""
        # With powers of two, the factors come out exactly.
        box = np.array([1, 1, 2, 2]) * 2.0 ** math.floor(math.log2(min(self._form.frame) / 4))
        rows = self._run(box[None], scores=1.0)
        if len(rows) == 1:
            self.box_scale = (rows[0, :4] / box).astype(np.float32)
        return len(rows) == 1

    def measure_box_limit(self) -> int:
        """Return the most rows that it gives."""
        for count in (min(self._count, _MANY_BOXES), self._count):
            rows = self._run(self._apart(count), 1.0, np.arange(count) % self._form.class_count)
            # Which of equal scores it takes is its own affair.
            self._outcomes.pop()
            if len(rows) < count:
                break
        return len(rows)

    def measure_score_thresh(self, box_limit: int) -> float | None:
        """Return the highest score that it drops, or None if that is not near one of its constants."""
        dtype = self._selector.dtype
        suspects = np.array([value for value in self._selector.constants if 0 < value < 1], dtype)
        scores = np.unique([np.nextafter(suspects, dtype.type(0)), suspects, np.nextafter(suspects, dtype.type(1))])
        dropped = [0.0]
        for part in _parts(scores, box_limit):
            boxes = self._apart(len(part))
            dropped += part[~self._are_among(boxes, self._run(boxes, part))].tolist()
        threshold = max(dropped)
        return threshold if not threshold or np.nextafter(dtype.type(threshold), dtype.type(1)) in scores else None

    def measure_candidate_limit(self, box_limit: int) -> int | None:
        """Return how many candidates take part, 0 for all, or None if that is not one of its constants."""
        suspects = [int(value) for value in self._selector.constants if 1 < value < self._count and not value % 1]
        ranks = np.unique([*suspects, *(rank + 1 for rank in suspects), self._count])
        kept = [1]
        for part in _parts(ranks, max(box_limit - 1, 1)):
            # The candidates at these ranks stand apart, and all others are copies of the best one.
            places = np.zeros(self._count, int)
            places[part - 1] = np.arange(1, len(part) + 1)
            boxes = self._apart(len(part) + 1)[places]
            steps = np.cumsum((places > 0) | (np.roll(places, 1) > 0))
            scores = 1 - steps * np.finfo(self._selector.dtype).epsneg
            kept += part[self._are_among(boxes[part - 1], self._run(boxes, scores))].tolist()
            if self._form.class_count > 1:
                # This tells a limit for each class from one for all.
                self._run(boxes, scores, class_ids=places > 0)
        limit = max(kept)
        if limit == self._count:
            return 0
        return limit if limit + 1 in ranks else None

    def try_more_than_the_limit(self, nms: BuiltInNms) -> None:
        """Try boxes that do not touch: of all classes, and of one, for which there may be a lower limit."""
        count = min(self._count, 2 * nms.box_limit)
        for class_ids in (np.arange(count) % self._form.class_count, self._form.class_count - 1):
            self._run(self._apart(count), self._random.permutation(self._falling_scores(nms, count)), class_ids)

    def try_crowds(self, nms: BuiltInNms, iou_thresholds: Sequence[float]) -> None:
        """Try groups of boxes of all sizes that overlap more or less, some across the frame's edge or beyond it."""
        random = self._random
        count = min(self._count, nms.box_limit + _GROUP_SIZE, 2 * _CROWD_ROWS)
        if self._form.clips:
            # Exports differ in whether a box wholly outside the frame counts towards the limit. No anchor lies there.
            count = min(count, math.ceil(nms.box_limit / _CROWD_CLASSES))
        groups = np.arange(count) // _GROUP_SIZE
        precision = _HALF_PRECISION if self._selector.dtype == np.float16 else _FULL_PRECISION
        class_count = min(self._form.class_count, _CROWD_CLASSES)
        for _ in range(min(math.ceil(_CROWD_ROWS / count), _MAX_CROWDS)):
            boxes, angles = self._overlapping(groups, precision.min_side)
            scores = self._falling_scores(nms, count)
            class_ids = (groups + (random.random(count) < 1 / _GROUP_SIZE)) % class_count
            candidates = self._candidates(boxes, scores, class_ids, angles)
            if class_count > 1:
                second_scores = scores * random.uniform(0, 0.99, count)
                candidates.scores[np.arange(count), (class_ids + 1) % class_count] = second_scores
            for clipped in {False, self._form.clips}:
                compared = self._compared_boxes(candidates, clipped)[:count].astype(np.float32)
                gaps = np.abs(nms.overlaps(compared[:, None], compared)[..., None] - np.array(iou_thresholds))
                candidates.scores[:count][np.tril((gaps < precision.min_gap).any(axis=2), -1).any(axis=1)] = 0
            order = random.permutation(self._count)
            self._record(Candidates(*(array[order] for array in candidates)))

    def are_explained_by(self, nms: BuiltInNms) -> bool:
        """Return whether this NMS gives the same rows as the export in every trial."""
        # The crowds come last, and refute the most.
        for candidates, rows in reversed(self._outcomes):
            clips_first = self._form.clips and not nms.clip_to
            boxes = self._compared_boxes(candidates._replace(boxes=candidates.boxes * self.box_scale), clips_first)
            scores = candidates.scores * (area(boxes) > 0)[:, None] if clips_first else candidates.scores
            kept, class_ids = nms.select(boxes.astype(np.float32), scores.astype(np.float32))
            kept_boxes = nms.clip(boxes[kept, :4])
            expected = np.column_stack([kept_boxes, scores[kept, class_ids], class_ids, candidates.values[kept]])
            if not np.array_equal(_sorted(expected.astype(rows.dtype)), _sorted(rows)):
                return False
        return True

    def _compared_boxes(self, candidates: Candidates, clipped: bool) -> Values:
        if self._form.is_oriented:
            return np.hstack([candidates.boxes, candidates.values])
        return candidates.boxes.clip(0, np.tile(self._form.frame, 2)) if clipped else candidates.boxes

    def _falling_scores(self, nms: BuiltInNms, count: int) -> Values:
        return np.linspace(1, nms.score_thresh, count, endpoint=False)

    def _apart(self, count: int) -> Values:
        """Return boxes that do not touch."""
        side = math.ceil(math.sqrt(count))
        cells = np.column_stack(np.divmod(np.arange(count), side))
        return self._boxes(centres=(cells + 0.5) / side, sizes=np.full((count, 2), 0.3 / side))

    def _overlapping(self, groups: Values, min_side: float) -> tuple[Values, Values]:
        """Return a box and an angle for each member of the groups, which differ a little from their group's."""
        random = self._random
        pairs = (len(groups), 2)
        singles = (len(groups), 1)
        centres = random.random(pairs)
        centres = np.where(random.random(pairs) < _SHARE_ON_THE_EDGE, centres.round(), centres)[groups]
        sizes = ((2 * min_side) ** random.random(singles) / 2 * random.uniform(0.5, 2, pairs))[groups]
        spread = random.uniform(0.02, 0.3, singles)[groups]
        centres += sizes * spread * random.normal(size=pairs)
        sizes *= np.exp(spread * random.normal(size=pairs))
        if not self._form.clips:
            # Shifted by its class, a box that crossed a corner could meet those of the next class.
            sizes[:, 1] = sizes[:, 1].clip(max=1)
            centres[:, 1] = centres[:, 1].clip(sizes[:, 1] / 2, 1 - sizes[:, 1] / 2)
        angles = random.uniform(0, np.pi, singles)[groups] + spread * random.normal(size=singles)
        return self._boxes(centres, sizes), angles

    def _boxes(self, centres: Values, sizes: Values) -> Values:
        """Return boxes in the export's form, of centres and sizes in fractions of the frame."""
        parts = (centres, sizes) if self._form.is_oriented else (centres - sizes / 2, centres + sizes / 2)
        return np.asarray(np.hstack(parts) * np.tile(self._form.frame, 2))

    def _are_among(self, boxes: Values, rows: Values) -> Values:
        """Return whether each of a trial's boxes is in its rows."""
        scaled = boxes * self.box_scale
        return np.asarray(np.isclose(scaled[:, None], rows[:, :4], rtol=0.005, atol=0).all(axis=2).any(axis=1))

    def _candidates(self, boxes: Values, scores: Any, class_ids: Any, angles: Any = 0) -> Candidates:
        """Return candidates that start with these. The others have the first's box, and score 0."""
        dtype = self._selector.dtype
        count = len(boxes)
        all_boxes = np.tile(boxes[0], (self._count, 1)).astype(dtype)
        all_boxes[:count] = boxes
        all_scores = np.zeros((self._count, self._form.class_count), dtype)
        all_scores[np.arange(count), np.asarray(class_ids, int)] = scores
        values = self._random.random((self._count, self._form.value_count), np.float32).astype(dtype)
        if self._form.is_oriented:
            values[:count] = angles
        return Candidates(all_boxes, all_scores, values)

    def _run(self, boxes: Values, scores: Any, class_ids: Any = 0) -> Values:
        return self._record(self._candidates(boxes, scores, class_ids))

    def _record(self, candidates: Candidates) -> Values:
        rows = self._selector.run(candidates)
        rows = rows[rows[:, _SCORE] > 0]
        self._outcomes.append((candidates, rows))
        return rows


def _parts(values: Values, size: int) -> Iterator[Values]:
    return (values[start : start + size] for start in range(0, len(values), size))


def _sorted(rows: Values) -> Values:
    return rows[np.lexsort(rows.T)]
