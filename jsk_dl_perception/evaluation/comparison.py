"""Two detectors on the same frames."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jsk_dl_perception.boxes import Array, greedy_match, pairwise_iou
from jsk_dl_perception.datasets.labels.annotations import Labels, Table
from jsk_dl_perception.datasets.labels.classes import normalise_name
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.plan import Plan
from jsk_dl_perception.evaluation.result import Result
from jsk_dl_perception.evaluation.scoring.ground_truth import class_names, gather_ground_truth
from jsk_dl_perception.evaluation.sources import DetectionSource
from jsk_dl_perception.evaluation.summary import summarise
from jsk_dl_perception.metrics import bootstrap

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Disagreement:
    """A frame, and on each side the detections above the working threshold: all, and which the other side lacks."""

    run: int
    index: int
    found: tuple[Table, Table]
    alone: tuple[Array, Array]

    @property
    def weight(self) -> float:
        """The sum of the scores that have no partner."""
        return sum(float(rows["score"][alone].sum()) for rows, alone in zip(self.found, self.alone, strict=True))


@dataclass(frozen=True)
class Comparison:
    """`disagreements` are the heaviest first."""

    results: Sequence[Result]
    disagreements: list[Disagreement]
    summary: dict[str, Any]


def compare(plan: Plan, sides: Sequence[DetectionSource]) -> Comparison:
    """Each side runs alone, so that neither slows the other. Only the frames and classes that both have count."""
    labels = []
    for outcome in map(plan.read_labels(sides[0].crew).get, plan.recordings if plan.labels else ()):
        if not isinstance(outcome, Labels):
            raise InputError(str(outcome))
        labels.append(outcome)
    for side in sides:
        side.check_classes(plan, labels)
    results = [_run(plan, side) for side in sides]
    _keep_common_frames(sides)
    if labels:
        scored = [side.match(plan, labels).of_labels for side in sides]
        common = [name for name in class_names(labels) if all(name in its for its in scored)]
        if all(scored) and not common:
            raise InputError("the two detectors have no labelled class in common")
        truth = gather_ground_truth(sides[0].runs, labels, plan.unlabelled_is_empty)
        for result in results:
            classes = result.side.match(plan, labels, common)
            classes.only_in_labels.extend(name for name in truth.names if name not in common)
            result.score(truth, classes)
    disagreements = sorted(_disagreements(plan, sides), key=lambda each: -each.weight)
    first, second = map(summarise, results)
    summary = {
        "format_version": FORMAT_VERSION,
        "a": first,
        "b": second,
        "difference": _difference(results),
        "disagreements": [_described(each, sides) for each in disagreements],
    }
    return Comparison(results, disagreements, summary)


def _run(plan: Plan, side: DetectionSource) -> Result:
    start = time.perf_counter()
    for error in side.run(plan.recordings, plan.topic).values():
        raise error
    return Result(plan, side, time.perf_counter() - start)


def _keep_common_frames(sides: Sequence[DetectionSource]) -> None:
    for pair in zip(*(side.runs for side in sides), strict=True):
        if not np.array_equal(*(run.frames["stamp"] for run in pair)):
            raise InputError(f"{pair[0].recording.path} has no images, and its two topics are for different frames")
        for run, other in (pair, pair[::-1]):
            for index in np.flatnonzero(run.frames["done"] & ~other.frames["done"]).tolist():
                run.skip(index, "the other side has no result for it")


def _disagreements(plan: Plan, sides: Sequence[DetectionSource]) -> list[Disagreement]:
    def keys(names: Sequence[str]) -> list[str]:
        return [normalise_name(plan.renames.get(name, name)) for name in names]

    # A class that a model cannot report is no disagreement, but one that a node never reported is.
    listing = [set(keys(side.names)) for side in sides if all(run.lists_classes for run in side.runs)]
    everything = sorted({key for side in sides for key in keys(side.names) if all(key in its for its in listing)})
    numbers = {key: number for number, key in enumerate(everything)}
    found = []
    for place, pair in enumerate(zip(*(side.runs for side in sides), strict=True)):
        lookups = [np.array([numbers.get(key, -1) for key in keys(run.names)], np.int64) for run in pair]
        for index in np.flatnonzero(pair[0].frames["done"]).tolist():
            first, second = (
                (rows := run.found_in(index))[(rows["score"] > np.float32(side.working)) & (lookup[rows["name"]] >= 0)]
                for run, side, lookup in zip(pair, sides, lookups, strict=True)
            )
            alike = lookups[0][first["name"]][:, None] == lookups[1][second["name"]]
            alone = np.ones(len(first), bool), np.ones(len(second), bool)
            for row, column in greedy_match(pairwise_iou(first["box"], second["box"]) * alike, plan.iou):
                alone[0][row] = alone[1][column] = False
            if alone[0].any() or alone[1].any():
                found.append(Disagreement(place, index, (first, second), alone))
    return found


def _described(frame: Disagreement, sides: Sequence[DetectionSource]) -> dict[str, Any]:
    run = sides[0].runs[frame.run]
    entry: dict[str, Any] = {"source": str(run.recording.path), "index": frame.index, "title": run.title(frame.index)}
    for key, side, rows, alone in zip(("only_a", "only_b"), sides, frame.found, frame.alone, strict=True):
        entry[key] = [
            {
                "label": side.runs[frame.run].names[row["name"]],
                "score": round(float(row["score"]), 5),
                "box": [round(edge, 2) for edge in row["box"].tolist()],
            }
            for row in rows[alone]
        ]
    return entry


def _difference(results: Sequence[Result]) -> dict[str, Any] | None:
    marks = [result.marks for result in results if result.marks]
    metrics = [result.figures.metrics for result in results if result.figures]
    if not marks or metrics[0]["AP"] is None:
        return None
    blocks = bootstrap.blocks_of(marks[0])
    limits = bootstrap.intervals(marks, blocks)
    return {
        **{
            key: {
                "value": metrics[1][key] - metrics[0][key],
                "interval": None if limits is None else limits[row].tolist(),
            }
            for row, key in enumerate(("AP", "AP50"))
        },
        "confidence": bootstrap.CONFIDENCE,
        "resamples": bootstrap.RESAMPLES,
        "blocks": int(blocks.max()) + 1,
    }
