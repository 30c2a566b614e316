"""Write the HTML report of an evaluation or of a comparison: one file, which has no script and loads nothing.

The numbers behind its curves, timelines and confusion matrix are computed here, and the templates draw them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from jsk_dl_perception import __version__
from jsk_dl_perception.boxes import Array
from jsk_dl_perception.evaluation.comparison import Comparison
from jsk_dl_perception.evaluation.evaluate import Result
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.report import text
from jsk_dl_perception.evaluation.report.overlays import Style
from jsk_dl_perception.evaluation.report.pictures import (
    disagreement_pictures,
    false_negative_pictures,
    false_positive_pictures,
    load_pixels,
)
from jsk_dl_perception.evaluation.scoring.matching import Matches
from jsk_dl_perception.evaluation.scoring.scores import Scores
from jsk_dl_perception.evaluation.scoring.shape_choice import SHAPE_TITLES
from jsk_dl_perception.evaluation.summary import Summary
from jsk_dl_perception.writing import write_atomically

_MAX_BARS = 160
_MAX_CONFUSION_CLASSES = 16
# The top of a timeline's axis is one of these times a power of ten.
_AXIS_TOPS = (1, 1.5, 2, 3, 4, 6, 8, 10)

# The IoU at which the curves of A and B are drawn. The template's caption names it too.
_COMPARISON_IOU = 0.5


@dataclass(frozen=True)
class Curve:
    """One line of a chart whose axes run from 0 to 1."""

    title: str
    style: Style
    points: list[tuple[float, float]]


def make_curve(title: str, style: Style, values: Iterable[float | None]) -> Curve:
    """Return the curve through values that lie at x = 0, 0.01, 0.02 and so on. None leaves a point out."""
    return Curve(title, style, [(step / 100, float(value)) for step, value in enumerate(values) if value is not None])


class Series(NamedTuple):
    """One layer of a timeline's stacked bars."""

    title: str
    style: Style
    #: One for each frame, with NaN where a frame has none.
    values: Array


class Bar(NamedTuple):
    """A range of frames, with each series' mean over it."""

    first_frame: int
    last_frame: int
    means: list[float]


@dataclass(frozen=True)
class Timeline:
    """A chart of stacked bars over the frames."""

    title: str
    #: Each series' title and style.
    legend: list[tuple[str, Style]]
    bars: list[Bar]
    axis_top: float


def make_timelines(result: Result) -> list[Timeline]:
    """Return a result's timelines, which run over all frames in the order of their recordings."""
    runs = result.source.runs
    frames = np.concatenate([run.frames for run in runs])
    if result.scores:
        timelines = [_timeline("On each labelled frame", _match_series(runs, result.scores.matches))]
    else:
        counts = np.where(frames["done"], _detection_counts(runs, result.source.operating_threshold), np.nan)
        timelines = [_timeline("On each frame", [Series("detections", Style.A, counts)])]
    timed = np.flatnonzero(np.isfinite(frames["ms"]))
    if len(timed):
        # On a GPU only a sample is timed, and the frames between would look as if they took no time.
        latencies = np.interp(np.arange(len(frames)), timed, frames["ms"][timed])
        timelines.append(_timeline("Latency", [Series("milliseconds", Style.A, latencies)]))
    if not frames["done"].all():
        timelines.append(_timeline("Skipped", [Series("share of frames", Style.NEUTRAL, ~frames["done"])]))
    return timelines


def _match_series(runs: Sequence[Run], matches: Matches) -> list[Series]:
    """Return each frame's true positives, false negatives and false positives."""
    run_starts = np.cumsum([0, *(len(run.frames) for run in runs)])
    run_indices, frame_indices = matches.matcher.ground_truth.frames.T
    positions = run_starts[run_indices] + frame_indices

    def on_all_frames(field: str) -> Array:
        values = np.full(run_starts[-1], np.nan, np.float32)
        values[positions] = matches.frame_stats[field]
        return values

    return [
        Series("true positives", Style.TRUE_POSITIVE, on_all_frames("true_positives")),
        Series("false negatives", Style.FALSE_NEGATIVE, on_all_frames("false_negatives")),
        Series("false positives", Style.FALSE_POSITIVE, on_all_frames("false_positives")),
    ]


def _detection_counts(runs: Sequence[Run], threshold: float) -> list[int]:
    """Return how many detections of each frame score above the threshold."""
    return [
        int((run.detections_in(index).scores > np.float32(threshold)).sum())
        for run in runs
        for index in range(len(run.frames))
    ]


def _timeline(title: str, series: Sequence[Series]) -> Timeline:
    values = np.array([each.values for each in series], np.float32)
    edges = np.unique(np.linspace(0, values.shape[1], _MAX_BARS + 1).astype(int))
    sums = np.add.reduceat(np.nan_to_num(values), edges[:-1], axis=1, dtype=float)
    counts = np.add.reduceat(~np.isnan(values), edges[:-1], axis=1, dtype=float)
    means = (sums / counts.clip(min=1)).T
    ranges = pairwise(edges.tolist())
    return Timeline(
        title,
        legend=[(each.title, each.style) for each in series],
        bars=[Bar(start, end - 1, row) for (start, end), row in zip(ranges, means.tolist(), strict=True)],
        axis_top=_round_up(float(means.sum(axis=1).max())),
    )


def _round_up(value: float) -> float:
    if value <= 0:
        return 1.0
    power_of_ten = 10.0 ** math.floor(math.log10(value))
    return next(top * power_of_ten for top in _AXIS_TOPS if top * power_of_ten >= value)


def condense_confusion(names: Sequence[str], matrix: list[list[int]]) -> tuple[list[str], list[list[int]]]:
    """Return the headings and the cells of a confusion matrix, with all but its busiest classes summed into one.

    The matrix has a row and a column for each name, and a last one for the background.
    """
    if len(names) <= _MAX_CONFUSION_CLASSES + 1:
        return [*names, "(nothing)"], matrix
    cells = np.array(matrix)
    totals = (cells.sum(axis=0) + cells.sum(axis=1))[:-1]
    busiest_first = np.argsort(-totals, kind="stable").tolist()
    shown = busiest_first[:_MAX_CONFUSION_CLASSES]
    others = busiest_first[_MAX_CONFUSION_CLASSES:]
    background = [len(names)]
    groups = [*([index] for index in shown), others, background]
    summed = [[int(cells[np.ix_(rows, columns)].sum()) for columns in groups] for rows in groups]
    return [*(names[index] for index in shown), "(the others)", "(nothing)"], summed


def write_evaluation_report(path: Path, result: Result, summary: Summary) -> None:
    """Write the page of `jsk-dl eval`."""
    context: dict[str, object] = {"summary": summary, "timelines": make_timelines(result)}
    if result.scores:
        # A shape shows more than its box, so the pictures go by the first kind that is scored.
        pictured, scores = next(iter(result.shape_scores.items()), (None, result.scores))
        context |= _galleries(scores.matches)
        context["pictured"] = pictured
        context["box_charts"] = _charts(result.scores)
        context["shape_charts"] = {key: _charts(each) for key, each in result.shape_scores.items()}
    _render(path, "evaluation.html", context)


def _charts(scores: Scores) -> dict[str, object]:
    curves_by_iou = zip(scores.curves_by_iou.items(), (Style.A, Style.B, Style.NEUTRAL), strict=False)
    overlap = text.overlap_name(scores.metrics)
    points = scores.operating_points
    confusion = scores.metrics["confusion"]
    return {
        "recall_curves": [make_curve(f"{overlap} {iou:g}", style, curve) for (iou, curve), style in curves_by_iou],
        "threshold_curves": [
            make_curve("precision", Style.A, (point.precision for point in points)),
            make_curve("recall", Style.B, (point.recall for point in points)),
            make_curve("F1", Style.TRUE_POSITIVE, (point.f1 for point in points)),
        ],
        "class_curves": {name: make_curve(name, Style.A, curve) for name, curve in scores.curves_by_class.items()},
        "confusion": condense_confusion(confusion["classes"], confusion["matrix"]),
    }


def _galleries(matches: Matches) -> dict[str, object]:
    false_negatives = false_negative_pictures(matches)
    false_positives = false_positive_pictures(matches)
    load_pixels([*false_negatives, *false_positives])
    return {"false_negatives": false_negatives, "false_positives": false_positives}


def write_comparison_report(path: Path, comparison: Comparison) -> None:
    """Write the page of `jsk-dl compare`."""
    pictures = disagreement_pictures(comparison)
    load_pixels(pictures)
    curves = []
    for title, style, scores in (("A", Style.A, comparison.a.scores), ("B", Style.B, comparison.b.scores)):
        if scores and scores.curves_by_iou:
            curves.append(make_curve(title, style, scores.curves_by_iou[_COMPARISON_IOU]))
    _render(path, "comparison.html", {"summary": comparison.summary, "pictures": pictures, "curves": curves})


def _render(path: Path, template: str, context: Mapping[str, object]) -> None:
    # Class and file names come from users' files, so everything is escaped.
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["metric"] = text.format_metric
    environment.globals.update(text=text, Style=Style, shape_titles=SHAPE_TITLES, version=__version__)
    write_atomically(path, environment.get_template(template).render(context).encode(errors="replace"))
