"""A result's detections and tables as files for other tools."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jsk_dl_perception.datasets.bags.messages import DETECTIONS, LABEL_INFO, serialize
from jsk_dl_perception.datasets.bags.writing import bag_writer
from jsk_dl_perception.datasets.labels.topic import detections_message, info_message, info_topic
from jsk_dl_perception.datasets.naming import FrameNamer
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.report.text import Summary
from jsk_dl_perception.evaluation.result import Result
from jsk_dl_perception.files import atomic_file, write_atomically
from jsk_dl_perception.progress import with_progress

DETECTIONS_TOPIC = "/detector/detections"
# A spreadsheet runs a cell that starts with one of these.
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def save_coco(path: Path, result: Result) -> None:
    """COCO's results format, at full precision. With one COCO label file it has that file's ids."""
    with atomic_file(path) as file:
        file.write(b"[")
        separator = "\n"
        for entry in _by_labels_ids(result) if result.truth and result.truth.image_ids else _by_order(result):
            file.write((separator + json.dumps(entry)).encode())
            separator = ",\n"
        file.write(b"\n]\n")


def _entries(run: Run, index: int) -> Iterator[tuple[int, dict[str, Any]]]:
    rows = run.found_in(index)
    for (x, y, right, bottom), score, name in zip(
        *(rows[key].tolist() for key in ("box", "score", "name")), strict=True
    ):
        yield name, {"bbox": [x, y, right - x, bottom - y], "score": score}


def _by_labels_ids(result: Result) -> Iterator[dict[str, Any]]:
    """pycocotools refuses results for an image that its labels lack, so only what was scored is written."""
    truth = result.truth
    classes = result.classes
    assert truth and truth.image_ids and classes
    ids = {index: truth.category_ids[name] for name, index in reversed(classes.of_labels.items())}
    for (place, index), image_id in zip(truth.frames, truth.image_ids, strict=True):
        run = result.side.runs[place]
        for name, entry in _entries(run, index):
            if run.names[name] in classes.of_detector:
                yield {"image_id": image_id, "category_id": ids[classes.of_detector[run.names[name]]]} | entry


def _by_order(result: Result) -> Iterator[dict[str, Any]]:
    runs = result.side.runs
    image_id = 0
    ids = {name: index for index, name in enumerate(dict.fromkeys(name for run in runs for name in run.names), 1)}
    for run in runs:
        namer = FrameNamer(run.recording, run.topic)
        for index, stamp in enumerate(run.frames["stamp"]):
            image_id = image_id + 1
            image = namer.names(index, int(stamp), run.tag(index))[0]
            for name, entry in _entries(run, index):
                words = {"image": image, "category": run.names[name]}
                yield {"image_id": image_id, "category_id": ids[run.names[name]]} | entry | words


def save_bags(path: Path, result: Result) -> None:
    """A bag as the live node would have published it. Several recordings get a folder, with an MCAP file for each."""
    recordings = result.plan.recordings
    names = Counter(recording.name for recording in recordings)
    for run in result.side.runs:
        name = run.recording.name + f"-{recordings.index(run.recording) + 1}" * (names[run.recording.name] > 1)
        _save_bag(path if len(recordings) == 1 else path / f"{name}.detections.mcap", run, result.side.floor)


def _save_bag(path: Path, run: Run, threshold: float) -> None:
    done = np.flatnonzero(run.frames["done"]).tolist()
    with bag_writer(path) as write:
        for index in with_progress(done, path.name, len(done)):
            stamp = int(run.frames["stamp"][index])
            time = int(run.frames["time"][index])
            if index == done[0] and run.lists_classes:
                write(
                    info_topic(DETECTIONS_TOPIC), LABEL_INFO, time, serialize(info_message(run.names, stamp, threshold))
                )
            message = detections_message(run.found_in(index), run.names, stamp, run.tag(index))
            write(DETECTIONS_TOPIC, DETECTIONS, time, serialize(message))


def save_csv(path: Path, summary: Summary) -> None:
    """One row for each class: its figures, or without labels its count."""
    rows = [_flat(entry) for entry in summary["metrics"].get("per_class", ())]
    rows = rows or [{"name": name, "detections": count} for name, count in summary["counts"].items()]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else ["name", "detections"])
    writer.writeheader()
    writer.writerows(row | {"name": "'" * row["name"].startswith(_FORMULA) + row["name"]} for row in rows)
    write_atomically(path, text.getvalue().encode(errors="replace"))


def _flat(entry: dict[str, Any]) -> dict[str, Any]:
    best = entry["best_f1"] or {}
    return {
        **{key: entry[key] for key in ("name", "objects", "AP", "AP50")},
        **{f"voc_{key}": value for key, value in entry["voc"].items()},
        **entry["working"],
        "best_f1": best.get("f1"),
        "best_f1_thresh": best.get("score_thresh"),
    }
