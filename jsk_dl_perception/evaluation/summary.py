"""An evaluation's result as the JSON that users read. docs/results.md describes it, and its keys are public."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, TypedDict

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import agreement_note
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.evaluate import Result
from jsk_dl_perception.evaluation.inference.detector import DetectorIdentity, DetectorInfo
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.sources import DetectionSource, RecordedDetections

FORMAT_VERSION = 1
_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "max": 100}


class ModelSummary(TypedDict):
    """Which model ran."""

    name: str
    sha256: str
    config_sha256: str | None
    head: str


class ProtocolSummary(TypedDict):
    """How detections were made and scored. What only a model has is None for recorded detections."""

    evaluator: str | None
    resize: str | None
    input_size: list[int] | None
    match_aspect: bool | None
    score_thresh: float | None
    nms_thresh: float | None
    max_detections: int | None
    multi_label: bool | None
    agnostic_nms: bool | None
    roi: list[int] | None
    ignore_mask: str | None
    ignore_mask_sha256: str | None
    tile_size: int | None
    working_thresh: float
    iou_thresh: float
    unlabelled_is_empty: bool
    class_map: dict[str, str]
    #: If tracks were scored: the `evaluator`, and for a model the settings with which they were made.
    tracking: dict[str, Any] | None


class TimingSummary(TypedDict):
    """The latency of the frames that were timed, if any, and the time for all reading and detecting."""

    latency_ms: dict[str, float] | None
    seconds: float


class LabelsSummary(TypedDict):
    """How many objects were scored, and what in the labels was not."""

    objects: int
    #: Those of all classes that are ignored because they lie outside `roi` or on `ignore_mask`.
    objects_out_of_view: int
    model_labelled_frames: int
    classes_only_in_labels: list[str]
    classes_only_in_detector: list[str]
    unmatched: list[str]
    problems: list[str]
    #: Why, for each kind of shape that either side has and that has no metrics.
    shapes_not_scored: dict[str, str]


class RecordingSummary(TypedDict):
    """How the reading of one recording went."""

    path: str
    topic: str | None
    frames: dict[str, int]
    error: str | None
    losses: list[str]
    skipped: list[str]
    notes: list[str]


class Summary(TypedDict):
    """The JSON of `jsk-dl eval`."""

    format_version: int
    partial: bool
    error: str | None
    model: ModelSummary | None
    detections: str | None
    device: str | None
    precision: str | None
    rung: str | None
    protocol: ProtocolSummary
    frames: dict[str, int]
    #: That the metrics are no accuracy, if any of their frames is model-labelled.
    metrics_note: str | None
    #: The boxes' `Scores.metrics`, with those of tracks and shapes under their keys. Without labels it is empty.
    metrics: dict[str, Any]
    counts: dict[str, int]
    timing: TimingSummary
    labels: LabelsSummary | None
    sources: list[RecordingSummary]


def summarise(result: Result) -> Summary:
    """Return a result's JSON. Two evaluations of the same things differ only under `timing`."""
    source = result.source
    model = source.detector if isinstance(source.detector, DetectorInfo) else None
    labelled_count = len(result.ground_truth.frames) if result.ground_truth else 0
    model_labelled_count = len(result.ground_truth.model_labelled) if result.ground_truth else 0
    runs = {run.recording: run for run in source.runs}
    other_metrics = {key: scores.metrics for key, scores in result.shape_scores.items()}
    if result.track_metrics:
        other_metrics["tracks"] = result.track_metrics
    return Summary(
        format_version=FORMAT_VERSION,
        partial=bool(result.failures) or any(run.losses for run in source.runs),
        error=result.error,
        model=_summarise_model(model) if model else None,
        detections=source.detector.title if isinstance(source.detector, RecordedDetections) else None,
        device=model.device if model else None,
        precision=model.precision if model else None,
        rung=model.identity.rung if model else None,
        protocol=_summarise_protocol(result, model),
        frames=_count_frames(source.runs) | {"labelled": labelled_count},
        metrics_note=agreement_note(model_labelled_count, labelled_count),
        metrics=result.scores.metrics | other_metrics if result.scores else {},
        counts=_count_detections(source),
        timing=TimingSummary(latency_ms=_latency(source.runs), seconds=round(result.seconds, 3)),
        labels=_summarise_labels(result),
        sources=[
            _summarise_recording(each, runs.get(each), result.failures.get(each)) for each in result.plan.recordings
        ],
    )


def _summarise_model(model: DetectorInfo) -> ModelSummary:
    identity = model.identity
    return ModelSummary(
        name=model.model, sha256=identity.sha256, config_sha256=identity.config_sha256, head=identity.head
    )


def _summarise_protocol(result: Result, model: DetectorInfo | None) -> ProtocolSummary:
    identity = model.identity if model else None
    return ProtocolSummary(
        evaluator=f"pycocotools {version('pycocotools')}" if result.scores else None,
        resize=identity.input.resize if identity else None,
        input_size=list(identity.input.size) if identity and identity.input.size else None,
        match_aspect=identity.match_aspect if identity else None,
        score_thresh=identity.score_thresh if identity else None,
        nms_thresh=identity.nms_thresh if identity else None,
        max_detections=identity.max_detections if identity else None,
        multi_label=identity.multi_label if identity else None,
        agnostic_nms=identity.agnostic_nms if identity else None,
        roi=list(identity.roi) if identity and identity.roi else None,
        ignore_mask=str(model.ignore_mask.path) if model and model.ignore_mask else None,
        ignore_mask_sha256=identity.ignore_mask_sha256 if identity else None,
        tile_size=identity.tile_size if identity else None,
        working_thresh=result.source.operating_threshold,
        iou_thresh=result.plan.iou_threshold,
        unlabelled_is_empty=result.plan.unlabelled_is_empty,
        class_map=dict(result.plan.class_map),
        tracking=_summarise_tracking(identity) if result.plan.scores_tracks else None,
    )


def _summarise_tracking(identity: DetectorIdentity | None) -> dict[str, Any]:
    settings = asdict(identity.tracking) if identity and identity.tracking else {}
    return {"evaluator": f"motrics {version('motrics')}", **settings}


def _count_frames(runs: Sequence[Run]) -> dict[str, int]:
    read = sum(len(run.frames) for run in runs)
    processed = sum(int(run.frames["done"].sum()) for run in runs)
    return {"read": read, "processed": processed, "skipped": read - processed}


def _count_detections(source: DetectionSource) -> dict[str, int]:
    """Return how many detections of each class score above the operating threshold, the most frequent first."""
    counts = Counter[str]()
    for run in source.runs:
        is_kept = run.detections["score"] > np.float32(source.operating_threshold)
        class_ids, class_counts = np.unique(run.detections["name"][is_kept], return_counts=True)
        for class_id, count in zip(class_ids.tolist(), class_counts.tolist(), strict=True):
            counts[run.names[class_id]] += count
    reported = set(source.reported_classes)
    return {name: count for name, count in counts.most_common() if name in reported}


def _latency(runs: Sequence[Run]) -> dict[str, float] | None:
    """Return the mean and the percentiles, in milliseconds, of the frames that were timed."""
    latencies = np.concatenate([run.frames["ms"] for run in runs])
    latencies = latencies[np.isfinite(latencies)]
    if not len(latencies):
        return None
    percentiles = np.percentile(latencies, list(_PERCENTILES.values()))
    statistics = {"mean": latencies.mean(), **dict(zip(_PERCENTILES, percentiles, strict=True))}
    return {key: round(float(value), 3) for key, value in statistics.items()}


def _summarise_labels(result: Result) -> LabelsSummary | None:
    if not (result.ground_truth and result.classes):
        return None
    return LabelsSummary(
        objects=int(result.scores.matches.object_counts.sum()) if result.scores else 0,
        objects_out_of_view=result.ground_truth.out_of_view,
        model_labelled_frames=len(result.ground_truth.model_labelled),
        classes_only_in_labels=result.classes.only_in_labels,
        classes_only_in_detector=result.classes.only_in_detector,
        unmatched=result.ground_truth.unmatched,
        problems=result.shape_choice.problems + result.ground_truth.problems,
        shapes_not_scored=result.shape_choice.not_scored,
    )


def _summarise_recording(recording: Recording, run: Run | None, error: InputError | None) -> RecordingSummary:
    return RecordingSummary(
        path=str(recording.path),
        topic=run.topic if run else None,
        frames=_count_frames([run] if run else []),
        error=str(error) if error else None,
        losses=run.losses if run else [],
        skipped=run.skipped if run else [],
        notes=run.notes if run else [],
    )
