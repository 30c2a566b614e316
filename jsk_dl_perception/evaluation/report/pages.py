"""One HTML file for an evaluation, or for a comparison. It has no script, and loads nothing."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from jsk_dl_perception import __version__
from jsk_dl_perception.datasets.labels.annotations import NORMAL
from jsk_dl_perception.evaluation.comparison import Comparison
from jsk_dl_perception.evaluation.report import charts
from jsk_dl_perception.evaluation.report import text as wording
from jsk_dl_perception.evaluation.report.pictures import Picture, develop, spread
from jsk_dl_perception.evaluation.result import Result
from jsk_dl_perception.evaluation.scoring.matching import Matches
from jsk_dl_perception.files import write_atomically
from jsk_dl_perception.metrics.coco import FIGURES


def write_report(path: Path, result: Result, summary: wording.Summary) -> None:
    """The page of `jsk-dl eval`."""
    content: dict[str, Any] = {"summary": summary, "timelines": charts.timelines(result)}
    if result.marks and (figures := result.figures):
        by_iou = zip(figures.curves_by_iou.items(), ("a", "b", "ignored"), strict=False)
        shares = ("precision", "a"), ("recall", "b"), ("F1", "hits")
        content |= {
            "curves": [charts.line(f"IoU {iou:g}", kind, curve) for (iou, curve), kind in by_iou],
            "sweep": [charts.line(key, kind, (at[key.lower()] for at in figures.sweep)) for key, kind in shares],
            "class_curves": {name: charts.line(name, "a", curve) for name, curve in figures.curves_by_class.items()},
            "confusion": charts.confusion(figures.metrics["confusion"]),
            "misses": _worst(result.marks, "worst_miss"),
            "alarms": _worst(result.marks, "worst_alarm"),
        }
        develop([*content["misses"], *content["alarms"]])
    _write(path, "evaluation.html", content)


def write_comparison(path: Path, comparison: Comparison) -> None:
    """The page of `jsk-dl compare`."""
    sides = [result.side for result in comparison.results]
    pictures = []
    for place in spread(((each.run, each.index) for each in comparison.disagreements), sides[0].runs):
        frame = comparison.disagreements[place]
        pictures.append(picture := Picture(sides[0].runs[frame.run], frame.index))
        picture.add(frame.found[0][~frame.alone[0]], picture.run.names, "ignored", "")
        for key, side, rows, alone in zip("ab", sides, frame.found, frame.alone, strict=True):
            picture.add(rows[alone], side.runs[frame.run].names, key, key.upper() + ": {name} {score}")
    develop(pictures)
    curves = [
        charts.line(key.upper(), key, result.figures.curves_by_iou[0.5])
        for key, result in zip("ab", comparison.results, strict=True)
        if result.figures and result.figures.curves_by_iou
    ]
    _write(path, "comparison.html", {"summary": comparison.summary, "pictures": pictures, "curves": curves})


def _worst(marks: Matches, key: str) -> list[Picture]:
    marker = marks.marker
    badness = marks.tallies[key]
    pictures = []
    order = marks.frames[np.argsort(-badness, kind="stable")[: np.count_nonzero(badness)]]
    for place in spread(marker.truth.frames[order], marker.runs):
        run, index = marker.truth.frames[order[place]]
        frame = marker.frame(order[place])
        names = marker.classes.names
        pictures.append(picture := Picture(marker.runs[run], int(index)))
        picture.add(frame.objects[frame.objects["kind"] != NORMAL], names, "ignored", "")
        picture.add(frame.found[frame.hits], names, "hits", "")
        # The kind of mistake that the picture is there for comes last, and so lies on top.
        mistakes = [
            (frame.objects[frame.missed], "misses", "missed {name}"),
            (frame.found[frame.alarms], "alarms", "{name} {score}"),
        ]
        for rows, kind, caption in mistakes[:: -1 if key == "worst_miss" else 1]:
            picture.add(rows, names, kind, caption)
    return pictures


def _write(path: Path, template: str, content: dict[str, Any]) -> None:
    # Class and file names come from users' files, so everything is escaped.
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["figure"] = wording.number
    pages.globals.update(wording=wording, coco_figures=FIGURES, version=__version__)
    write_atomically(path, pages.get_template(template).render(content).encode(errors="replace"))
