"""Write a result for other tools: its detections as COCO results, and its table of classes as CSV."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jsk_dl_perception.datasets.labels.classes import ClassMapping
from jsk_dl_perception.datasets.recordings import FrameNamer
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.evaluation.evaluate import Result
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth
from jsk_dl_perception.evaluation.summary import Summary
from jsk_dl_perception.files import atomic_file, write_atomically

_Entry = dict[str, object]
# A spreadsheet runs a cell that starts with one of these.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def save_coco(path: Path, result: Result) -> None:
    """Write the detections in COCO's results format, at full precision. With one COCO label file it has its ids."""
    if result.ground_truth and result.ground_truth.image_ids and result.classes:
        entries = _entries_with_label_ids(result.source.runs, result.ground_truth, result.classes)
    else:
        entries = _entries_numbered_in_order(result.source.runs)
    with atomic_file(path) as file:
        file.write(b"[")
        separator = "\n"
        for entry in entries:
            file.write((separator + json.dumps(entry)).encode())
            separator = ",\n"
        file.write(b"\n]\n")


def _entries_with_label_ids(runs: list[Run], ground_truth: GroundTruth, classes: ClassMapping) -> Iterator[_Entry]:
    """Yield only what was scored, since pycocotools refuses results for an image that its labels lack."""
    # Where several of the labels' classes are scored as one, the first gives the id.
    category_ids = {scored: ground_truth.category_ids[name] for name, scored in reversed(classes.of_labels.items())}
    for (run_index, frame_index), image_id in zip(ground_truth.frames, ground_truth.image_ids or (), strict=True):
        for label, bbox, score in _coco_rows(runs[run_index].detections_in(frame_index)):
            if label in classes.of_detector:
                category_id = category_ids[classes.of_detector[label]]
                yield {"image_id": image_id, "category_id": category_id, "bbox": bbox, "score": score}


def _entries_numbered_in_order(runs: list[Run]) -> Iterator[_Entry]:
    """Yield every detection. Images and classes are numbered from 1, and their names are added."""
    class_names = dict.fromkeys(name for run in runs for name in run.names)
    category_ids = {name: number for number, name in enumerate(class_names, 1)}
    image_id = 0
    for run in runs:
        namer = FrameNamer(run.recording, run.topic)
        for index, stamp in enumerate(run.frames["stamp"]):
            image_id += 1
            image_name = namer.names(index, int(stamp), run.tag(index))[0]
            for label, bbox, score in _coco_rows(run.detections_in(index)):
                yield {
                    "image_id": image_id,
                    "category_id": category_ids[label],
                    "bbox": bbox,
                    "score": score,
                    "image": image_name,
                    "category": label,
                }


def _coco_rows(found: Detections) -> Iterator[tuple[str, list[float], float]]:
    """Yield each detection's label, its box as x, y, width and height, and its score."""
    for label, box, score in zip(found.labels, found.boxes.tolist(), found.scores.tolist(), strict=True):
        left, top, right, bottom = box
        yield label, [left, top, right - left, bottom - top], score


def save_csv(path: Path, summary: Summary) -> None:
    """Write one row for each class: its metrics, or without labels its number of detections."""
    rows = [_class_row(metrics) for metrics in summary["metrics"].get("per_class", ())]
    if not rows:
        rows = [{"name": _escape_formula(name), "detections": count} for name, count in summary["counts"].items()]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else ["name", "detections"])
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue().encode(errors="replace"))


def _class_row(metrics: Mapping[str, Any]) -> dict[str, object]:
    """Return one entry of the JSON's `per_class`, without nesting."""
    best_f1 = metrics["best_f1"] or {}
    return {
        "name": _escape_formula(metrics["name"]),
        "objects": metrics["objects"],
        "AP": metrics["AP"],
        "AP50": metrics["AP50"],
        **{f"voc_{points}": ap for points, ap in metrics["voc"].items()},
        **metrics["working"],
        "best_f1": best_f1.get("f1"),
        "best_f1_thresh": best_f1.get("score_thresh"),
    }


def _escape_formula(cell: str) -> str:
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell
