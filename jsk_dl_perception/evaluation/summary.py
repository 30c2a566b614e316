"""A result as the JSON that users read. docs/results.md describes it, and its keys are public."""

from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from jsk_dl_perception.evaluation.inference.detector import Description
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.result import Result
from jsk_dl_perception.evaluation.sources import DetectionSource

FORMAT_VERSION = 1


def summarise(result: Result) -> dict[str, Any]:
    """Two evaluations of the same things differ only under `timing`."""
    side = result.side
    labelled = len(result.truth.frames) if result.truth else 0
    return {
        "format_version": FORMAT_VERSION,
        "partial": bool(result.failures) or any(run.losses for run in side.runs),
        "error": result.error,
        **_detector(side),
        "protocol": _protocol(result),
        "frames": _frames(side.runs) | {"labelled": labelled},
        "metrics": result.figures.metrics if result.figures else {},
        "counts": _counts(side),
        "timing": _timing(result),
        "labels": _labels(result),
        "sources": _sources(result),
    }


def _detector(side: DetectionSource) -> dict[str, Any]:
    if not isinstance(found := side.detector, Description):
        return {"model": None, "detections": found.title, "device": None, "precision": None, "rung": None}
    model = {"name": found.model} | {key: found.identity[key] for key in ("sha256", "config_sha256", "head")}
    engine = {"device": found.device, "precision": found.precision, "rung": found.identity["rung"]}
    return {"model": model, "detections": None, **engine}


def _protocol(result: Result) -> dict[str, Any]:
    side = result.side
    plan = result.plan
    identity = side.detector.identity if isinstance(side.detector, Description) else {}
    return {
        "evaluator": f"pycocotools {version('pycocotools')}" if result.figures else None,
        "resize": identity.get("input", {}).get("resize"),
        "input_size": identity.get("input", {}).get("size"),
        "match_aspect": identity.get("match_aspect", False) if identity else None,
        **{key: identity.get(key) for key in ("score_thresh", "nms_thresh", "max_detections", "multi_label")},
        "working_thresh": side.working,
        "iou_thresh": plan.iou,
        "unlabelled_is_empty": plan.unlabelled_is_empty,
        "class_map": dict(plan.renames),
    }


def _frames(runs: Sequence[Run]) -> dict[str, int]:
    read = sum(len(run.frames) for run in runs)
    done = sum(int(run.frames["done"].sum()) for run in runs)
    return {"read": read, "processed": done, "skipped": read - done}


def _counts(side: DetectionSource) -> dict[str, int]:
    counts = Counter[str]()
    wanted = set(side.names)
    for run in side.runs:
        above = run.detections["name"][run.detections["score"] > np.float32(side.working)]
        for name, count in zip(*np.unique(above, return_counts=True), strict=True):
            counts[run.names[name]] += int(count)
    return {name: count for name, count in counts.most_common() if name in wanted}


def _timing(result: Result) -> dict[str, Any]:
    times = np.concatenate([run.frames["ms"] for run in result.side.runs])
    times = times[np.isfinite(times)]
    latency = None
    if len(times):
        values = times.mean(), *np.percentile(times, [50, 90, 99, 100])
        keys = "mean", "median", "p90", "p99", "max"
        latency = {key: round(float(value), 3) for key, value in zip(keys, values, strict=True)}
    return {"latency_ms": latency, "seconds": round(result.seconds, 3)}


def _labels(result: Result) -> dict[str, Any] | None:
    if not (result.truth and result.classes):
        return None
    return {
        "objects": int(result.marks.objects.sum()) if result.marks else 0,
        "model_labelled_frames": result.truth.model_labelled,
        "classes_only_in_labels": result.classes.only_in_labels,
        "classes_only_in_detector": result.classes.only_in_detector,
        "unmatched": result.truth.unmatched,
        "problems": result.truth.problems,
    }


def _sources(result: Result) -> list[dict[str, Any]]:
    runs = {run.recording: run for run in result.side.runs}
    sources = []
    for recording in result.plan.recordings:
        run = runs.get(recording)
        error = result.failures.get(recording)
        sources.append(
            {
                "path": str(recording.path),
                "topic": run.topic if run else None,
                "frames": _frames([run] if run else []),
                "error": str(error) if error else None,
                **{key: getattr(run, key) if run else [] for key in ("losses", "skipped", "notes")},
            }
        )
    return sources
