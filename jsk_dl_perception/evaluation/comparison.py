"""Compare two detection sources, A and B, on the same frames: their difference in AP, and where they disagree."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict, cast

import numpy as np

from jsk_dl_perception.boxes import Array, greedy_match, pairwise_iou
from jsk_dl_perception.datasets.labels.annotations import Labels
from jsk_dl_perception.datasets.labels.classes import normalise_name
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.evaluate import Plan, Result
from jsk_dl_perception.evaluation.inference.executor import Executor
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.scoring.ground_truth import class_names
from jsk_dl_perception.evaluation.scoring.scores import Scores
from jsk_dl_perception.evaluation.sources import DetectionSource
from jsk_dl_perception.evaluation.summary import Summary, summarise
from jsk_dl_perception.metrics import bootstrap

FORMAT_VERSION = 1
# In place of a shared class id, for a class that the other source cannot report.
_NOT_SHARED = -1


class Gain(TypedDict):
    """B's metric less A's, and its confidence interval if there are enough frames for one."""

    value: float
    interval: list[float] | None


class Gains(TypedDict):
    """The gains in AP by one measure."""

    AP: Gain
    AP50: Gain


class _ShapeGains(TypedDict, total=False):
    masks: Gains
    keypoints: Gains
    oriented: Gains


class Difference(Gains, _ShapeGains):
    """The gains for boxes and for each kind of shape that both have, and how their intervals were bootstrapped."""

    confidence: float
    resamples: int
    blocks: int


class DetectionSummary(TypedDict):
    """One detection, rounded."""

    label: str
    score: float
    box: list[float]


class DisagreementSummary(TypedDict):
    """A frame, and the detections in it that only one source has."""

    source: str
    index: int
    title: str
    only_a: list[DetectionSummary]
    only_b: list[DetectionSummary]


class ComparisonSummary(TypedDict):
    """The JSON of `jsk-dl compare`. docs/results.md describes it, and its keys are public."""

    format_version: int
    a: Summary
    b: Summary
    #: As in `a` and `b`, which are scored on the same frames.
    metrics_note: str | None
    difference: Difference | None
    disagreements: list[DisagreementSummary]


@dataclass(frozen=True)
class Disagreement:
    """A frame in which one source has a detection above its operating threshold that the other lacks."""

    run_index: int
    frame_index: int
    #: Indices into the frame's detections, whose masks stay in the runs. `in_both` are those of A's that B has too.
    in_both: Array
    only_a: Array
    only_b: Array
    #: The sum of the scores that have no partner.
    severity: float


@dataclass(frozen=True)
class Comparison:
    """The results of both sources, and their disagreements with the most severe first."""

    a: Result
    b: Result
    disagreements: list[Disagreement]
    summary: ComparisonSummary


def compare(plan: Plan, source_a: DetectionSource, source_b: DetectionSource) -> Comparison:
    """Run both sources, and compare them on the frames and classes that both have.

    They run one after the other, so that neither slows the other. Raises InputError for any bad recording or labels.
    """
    labels = _read_all_labels(plan, source_a.executor)
    source_a.check_classes(labels, plan.class_map)
    source_b.check_classes(labels, plan.class_map)
    a = _run_on_all(plan, source_a)
    b = _run_on_all(plan, source_b)
    for run_a, run_b in zip(source_a.runs, source_b.runs, strict=True):
        _skip_unshared_frames(run_a, run_b)
    if labels:
        _score_on_shared_classes(plan, labels, [a, b])
    disagreements = sorted(_find_disagreements(plan, source_a, source_b), key=lambda each: -each.severity)
    summary_a = summarise(a)
    summary = ComparisonSummary(
        format_version=FORMAT_VERSION,
        a=summary_a,
        b=summarise(b),
        metrics_note=summary_a["metrics_note"],
        difference=_difference(a, b),
        disagreements=[_summarise_disagreement(each, source_a, source_b) for each in disagreements],
    )
    return Comparison(a, b, disagreements, summary)


def _read_all_labels(plan: Plan, executor: Executor) -> list[Labels]:
    """Return the labels in the order of the recordings, or none if the plan has none."""
    if not plan.labels:
        return []
    outcomes = plan.read_labels(executor)
    labels = []
    for recording in plan.recordings:
        outcome = outcomes[recording]
        if isinstance(outcome, InputError):
            raise outcome
        labels.append(outcome)
    return labels


def _run_on_all(plan: Plan, source: DetectionSource) -> Result:
    start = time.perf_counter()
    failures = source.run(plan.recordings, plan.topic)
    if failures:
        raise next(iter(failures.values()))
    return Result(plan, source, seconds=time.perf_counter() - start)


def _skip_unshared_frames(run_a: Run, run_b: Run) -> None:
    """Skip in each run the frames that the other has skipped."""
    if not np.array_equal(run_a.frames["stamp"], run_b.frames["stamp"]):
        raise InputError(f"{run_a.recording.path} has no images, and its two topics are for different frames")
    for run, other in ((run_a, run_b), (run_b, run_a)):
        for index in np.flatnonzero(run.frames["done"] & ~other.frames["done"]).tolist():
            run.skip(index, "the other side has no result for it")


def _score_on_shared_classes(plan: Plan, labels: Sequence[Labels], results: Sequence[Result]) -> None:
    """Score the results on the labelled classes that all of them have."""
    scored_classes = [result.source.map_classes(labels, plan.class_map).of_labels for result in results]
    shared = [name for name in class_names(labels) if all(name in scored for scored in scored_classes)]
    if all(scored_classes) and not shared:
        raise InputError("the two detectors have no labelled class in common")
    for result in results:
        classes = result.source.map_classes(labels, plan.class_map, only=shared)
        classes.only_in_labels.extend(name for name in class_names(labels) if name not in shared)
        result.score_against(labels, classes)


def _difference(a: Result, b: Result) -> Difference | None:
    """Return B's gains in AP over A, or None if there is no AP."""
    if not (a.scores and b.scores) or a.scores.metrics["AP"] is None:
        return None
    shape_gains = {
        key: _gains(scores, b.shape_scores[key])
        for key, scores in a.shape_scores.items()
        if key in b.shape_scores and scores.metrics["AP"] is not None
    }
    method = {
        "confidence": bootstrap.CONFIDENCE,
        "resamples": bootstrap.RESAMPLES,
        "blocks": int(a.scores.matches.frame_blocks().max()) + 1,
    }
    return cast(Difference, {**_gains(a.scores, b.scores), **shape_gains, **method})


def _gains(a: Scores, b: Scores) -> Gains:
    intervals = bootstrap.difference_intervals(a.matches.bootstrap_sample(), b.matches.bootstrap_sample())
    ap_interval, ap50_interval = (None, None) if intervals is None else intervals.tolist()
    return Gains(
        AP=Gain(value=b.metrics["AP"] - a.metrics["AP"], interval=ap_interval),
        AP50=Gain(value=b.metrics["AP50"] - a.metrics["AP50"], interval=ap50_interval),
    )


class _SharedClasses:
    """Gives one id to each class on which two sources can disagree, however each spells and numbers it."""

    def __init__(self, sources: Sequence[DetectionSource], class_map: Mapping[str, str]) -> None:
        self._class_map = class_map
        reported = [{self._key(name) for name in source.reported_classes} for source in sources]
        shared = set[str]().union(*reported)
        for source, keys in zip(sources, reported, strict=True):
            # A class that a model cannot report is no disagreement, but one that a node never reported is.
            if source.lists_classes:
                shared &= keys
        self._ids = {key: shared_id for shared_id, key in enumerate(sorted(shared))}

    def ids_for(self, run: Run) -> Array:
        """Return the shared id for each of a run's own class ids."""
        return np.array([self._ids.get(self._key(name), _NOT_SHARED) for name in run.names], np.int64)

    def _key(self, name: str) -> str:
        return normalise_name(self._class_map.get(name, name))


def _find_disagreements(plan: Plan, source_a: DetectionSource, source_b: DetectionSource) -> Iterator[Disagreement]:
    classes = _SharedClasses([source_a, source_b], plan.class_map)
    for run_index, (run_a, run_b) in enumerate(zip(source_a.runs, source_b.runs, strict=True)):
        ids_a = classes.ids_for(run_a)
        ids_b = classes.ids_for(run_b)
        for index in np.flatnonzero(run_a.frames["done"]).tolist():
            rows_a, a = _comparable(run_a.detections_in(index), ids_a, source_a.operating_threshold)
            rows_b, b = _comparable(run_b.detections_in(index), ids_b, source_b.operating_threshold)
            same_class = ids_a[a.class_ids][:, None] == ids_b[b.class_ids]
            paired_a = np.zeros(len(a), bool)
            paired_b = np.zeros(len(b), bool)
            for row, column in greedy_match(pairwise_iou(a.boxes, b.boxes) * same_class, plan.iou_threshold):
                paired_a[row] = True
                paired_b[column] = True
            if not (paired_a.all() and paired_b.all()):
                severity = float(a.scores[~paired_a].sum()) + float(b.scores[~paired_b].sum())
                yield Disagreement(run_index, index, rows_a[paired_a], rows_a[~paired_a], rows_b[~paired_b], severity)


def _comparable(found: Detections, shared_ids: Array, threshold: float) -> tuple[Array, Detections]:
    """Return the detections of shared classes that score above the threshold, after their indices."""
    rows = np.flatnonzero((found.scores > np.float32(threshold)) & (shared_ids[found.class_ids] != _NOT_SHARED))
    return rows, found[rows]


def _summarise_disagreement(frame: Disagreement, a: DetectionSource, b: DetectionSource) -> DisagreementSummary:
    run_a = a.runs[frame.run_index]
    run_b = b.runs[frame.run_index]
    return DisagreementSummary(
        source=str(run_a.recording.path),
        index=frame.frame_index,
        title=run_a.title(frame.frame_index),
        only_a=_summarise_detections(run_a.detections_in(frame.frame_index)[frame.only_a]),
        only_b=_summarise_detections(run_b.detections_in(frame.frame_index)[frame.only_b]),
    )


def _summarise_detections(found: Detections) -> list[DetectionSummary]:
    return [
        DetectionSummary(label=label, score=round(score, 5), box=[round(edge, 2) for edge in box])
        for label, score, box in zip(found.labels, found.scores.tolist(), found.boxes.tolist(), strict=True)
    ]
