"""The numbers behind a report's charts. Coordinates run from 0 to 1, and the templates scale them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.evaluation.result import Result

_BARS = 160
_CONFUSED = 16


@dataclass(frozen=True)
class Line:
    """`kind` is its class in the style sheet."""

    title: str
    kind: str
    points: list[tuple[float, float]]


def line(title: str, kind: str, values: Iterable[float | None]) -> Line:
    """Values at every hundredth from 0, without those that do not exist."""
    return Line(title, kind, [(step / 100, float(value)) for step, value in enumerate(values) if value is not None])


@dataclass(frozen=True)
class Timeline:
    """`bars` has, for each stretch of frames, its first and last frame's number and the mean of each layer."""

    title: str
    layers: list[tuple[str, str]]
    bars: list[tuple[int, int, list[float]]]
    top: float


def timeline(title: str, layers: dict[tuple[str, str], Array]) -> Timeline:
    """The layers, by title and kind, have a value for each frame. NaN stands for none."""
    values = np.array(list(layers.values()), np.float32)
    edges = np.unique(np.linspace(0, values.shape[1], _BARS + 1).astype(int))
    sums, counts = (
        np.add.reduceat(each, edges[:-1], axis=1, dtype=float) for each in (np.nan_to_num(values), ~np.isnan(values))
    )
    means = (sums / counts.clip(1)).T
    bars = [
        (int(first), int(end) - 1, mean.tolist()) for first, end, mean in zip(edges, edges[1:], means, strict=False)
    ]
    return Timeline(title, list(layers), bars, _round_up(float(means.sum(axis=1).max())))


def timelines(result: Result) -> list[Timeline]:
    """Over all frames in the order of their recordings."""
    runs = result.side.runs
    found = []
    frames = np.concatenate([run.frames for run in runs])
    if result.marks and result.truth:
        starts = np.cumsum([0, *(len(run.frames) for run in runs)])
        layers = {}
        for title, key in (("hits", "hits"), ("misses", "misses"), ("false alarms", "alarms")):
            layers[title, key] = values = np.full(len(frames), np.nan, np.float32)
            values[starts[result.truth.frames[:, 0]] + result.truth.frames[:, 1]] = result.marks.tallies[key]
        found.append(timeline("On each labelled frame", layers))
    else:
        working = np.float32(result.side.working)
        counts = [(run.found_in(index)["score"] > working).sum() for run in runs for index in range(len(run.frames))]
        found.append(timeline("On each frame", {("detections", "a"): np.where(frames["done"], counts, np.nan)}))
    if len(timed := np.flatnonzero(np.isfinite(frames["ms"]))):
        # On a GPU only a sample is timed, and the frames between would look as if they took no time.
        times = np.interp(np.arange(len(frames)), timed, frames["ms"][timed])
        found.append(timeline("Latency", {("milliseconds", "a"): times}))
    if not frames["done"].all():
        found.append(timeline("Skipped", {("share of frames", "ignored"): ~frames["done"]}))
    return found


def confusion(content: dict[str, Any]) -> tuple[Sequence[str], list[list[int]]]:
    """The matrix with its busiest classes. The others are summed into one."""
    names = content["classes"]
    matrix = np.array(content["matrix"])
    if len(names) <= _CONFUSED + 1:
        return [*names, "(nothing)"], matrix.tolist()
    busiest = np.argsort(-(matrix.sum(axis=0) + matrix.sum(axis=1))[:-1], kind="stable")
    groups: list[Any] = [*busiest[:_CONFUSED, None], busiest[_CONFUSED:], [len(names)]]
    summed = [[int(matrix[np.ix_(rows, columns)].sum()) for columns in groups] for rows in groups]
    return [*(names[index] for index in busiest[:_CONFUSED]), "(the others)", "(nothing)"], summed


def _round_up(value: float) -> float:
    if value <= 0:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 1.5, 2, 3, 4, 6, 8, 10) if step * unit >= value)
