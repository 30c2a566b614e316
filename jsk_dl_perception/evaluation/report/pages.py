"""Write the HTML report of an evaluation or of a comparison: one file, which has no script and loads nothing."""

from collections.abc import Mapping
from pathlib import Path

import jinja2

from jsk_dl_perception import __version__
from jsk_dl_perception.evaluation.comparison import Comparison
from jsk_dl_perception.evaluation.evaluate import Result
from jsk_dl_perception.evaluation.report import text
from jsk_dl_perception.evaluation.report.charts import Style, condense_confusion, make_curve, make_timelines
from jsk_dl_perception.evaluation.report.pictures import (
    disagreement_pictures,
    false_negative_pictures,
    false_positive_pictures,
    load_pixels,
)
from jsk_dl_perception.evaluation.scoring.matching import Matches
from jsk_dl_perception.evaluation.scoring.scores import Scores
from jsk_dl_perception.evaluation.summary import Summary
from jsk_dl_perception.files import write_atomically
from jsk_dl_perception.metrics.coco import METRIC_NAMES

# The IoU at which the curves of A and B are drawn. The template's caption names it too.
_COMPARISON_IOU = 0.5


def write_evaluation_report(path: Path, result: Result, summary: Summary) -> None:
    """Write the page of `jsk-dl eval`."""
    context: dict[str, object] = {"summary": summary, "timelines": make_timelines(result)}
    if result.matches and result.scores:
        context |= _charts(result.scores) | _galleries(result.matches)
    _render(path, "evaluation.html", context)


def _charts(scores: Scores) -> dict[str, object]:
    curves_by_iou = zip(scores.curves_by_iou.items(), (Style.A, Style.B, Style.NEUTRAL), strict=False)
    points = scores.operating_points
    confusion = scores.metrics["confusion"]
    return {
        "recall_curves": [make_curve(f"IoU {iou:g}", style, curve) for (iou, curve), style in curves_by_iou],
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
    environment.globals.update(text=text, Style=Style, coco_metrics=METRIC_NAMES, version=__version__)
    write_atomically(path, environment.get_template(template).render(context).encode(errors="replace"))
