"""Write detections and labels for other tools: COCO results, CSV and bags."""

import csv
import io
import json
import logging
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jsk_dl_perception.datasets.bags.messages import (
    COMPRESSED_IMAGE,
    DETECTIONS,
    IMAGE,
    LABEL_INFO,
    bag_writer,
    make_header,
    make_message,
    serialize,
)
from jsk_dl_perception.datasets.labels.classes import ClassMapping
from jsk_dl_perception.datasets.labels.topic import (
    label_info_message,
    label_info_topic,
    message_from_detections,
    message_from_ground_truth,
)
from jsk_dl_perception.datasets.playback import RecordedFrame, open_playback
from jsk_dl_perception.datasets.recordings import FrameNamer
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.evaluation.evaluate import Result
from jsk_dl_perception.evaluation.forking import forked_map, useful_process_count
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.inference.shapes import RLES
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth
from jsk_dl_perception.evaluation.scoring.measures import KeypointMeasure, has_keypoints, has_shape
from jsk_dl_perception.evaluation.scoring.shape_choice import SHAPE_TITLES
from jsk_dl_perception.evaluation.summary import Summary
from jsk_dl_perception.images.encodings import to_colour
from jsk_dl_perception.progress import with_progress
from jsk_dl_perception.writing import atomic_file, write_atomically

_LOG = logging.getLogger(__name__)
_Entry = dict[str, object]
#: Yields the entries of the image with this index.
_EntriesOf = Callable[[int], Iterator[_Entry]]
_IMAGES_PER_PART = 100
# A spreadsheet runs a cell that starts with one of these.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")

GROUND_TRUTH_TOPIC = "/ground_truth/detections"
DETECTIONS_TOPIC = "/detector/detections"


def save_coco(path: Path, result: Result) -> None:
    """Write the detections in COCO's results format, at full precision. With one COCO label file it has its ids."""
    if result.ground_truth and result.ground_truth.image_ids and result.classes:
        # pycocotools pairs keypoints by their order, so they are written in that of the labels.
        measure = result.shape_choice.measures.get("keypoints")
        order = measure.detected_indices if isinstance(measure, KeypointMeasure) else None
        entries_of = _entries_with_label_ids(result.source.runs, result.ground_truth, result.classes, order)
        images = range(len(result.ground_truth.frames))
    else:
        entries_of = _entries_numbered_in_order(result.source.runs)
        images = range(sum(len(run.frames) for run in result.source.runs))
    parts = [images[start : start + _IMAGES_PER_PART] for start in images[::_IMAGES_PER_PART]]
    with atomic_file(path) as file:
        file.write(b"[")
        separator = b"\n"
        for lines in filter(None, forked_map(partial(_json_lines, entries_of), parts, useful_process_count())):
            file.write(separator + lines)
            separator = b",\n"
        file.write(b"\n]\n")


def _json_lines(entries_of: _EntriesOf, images: range) -> bytes:
    return ",\n".join(json.dumps(entry) for image in images for entry in entries_of(image)).encode()


def _entries_with_label_ids(
    runs: list[Run], ground_truth: GroundTruth, classes: ClassMapping, keypoint_order: list[int] | None
) -> _EntriesOf:
    """Give only what was scored, since pycocotools refuses results for an image that its labels lack."""
    # Where several of the labels' classes are scored as one, the first gives the id.
    category_ids = {scored: ground_truth.category_ids[name] for name, scored in reversed(classes.of_labels.items())}
    image_ids = ground_truth.image_ids or ()

    def entries_of(image: int) -> Iterator[_Entry]:
        run_index, frame_index = ground_truth.frames[image]
        for label, fields in _coco_rows(runs[run_index].detections_in(frame_index), keypoint_order):
            if label in classes.of_detector:
                category_id = category_ids[classes.of_detector[label]]
                yield {"image_id": image_ids[image], "category_id": category_id, **fields}

    return entries_of


def _entries_numbered_in_order(runs: list[Run]) -> _EntriesOf:
    """Give every detection. Images and classes are numbered from 1, and their names are added."""
    class_names = dict.fromkeys(name for run in runs for name in run.names)
    category_ids = {name: number for number, name in enumerate(class_names, 1)}
    images = []
    for run in runs:
        namer = FrameNamer(run.recording, run.topic)
        for index, stamp in enumerate(run.frames["stamp"].tolist()):
            images.append((run, index, namer.names(index, stamp, run.tag(index))[0]))

    def entries_of(image: int) -> Iterator[_Entry]:
        run, index, name = images[image]
        for label, fields in _coco_rows(run.detections_in(index)):
            yield {
                "image_id": image + 1,
                "category_id": category_ids[label],
                **fields,
                "image": name,
                "category": label,
            }

    return entries_of


def _coco_rows(found: Detections, keypoint_order: list[int] | None = None) -> Iterator[tuple[str, _Entry]]:
    """Yield each detection's label, and the fields of its box, its score and its shapes."""
    for row, (left, top, right, bottom) in enumerate(found.boxes.tolist()):
        fields: _Entry = {"bbox": [left, top, right - left, bottom - top], "score": float(found.scores[row])}
        if RLES in found.extras:
            fields["segmentation"] = found.extras[RLES][row]
        if found.keypoints is not None:
            fields["keypoints"] = found.keypoints[row][keypoint_order or slice(None)].ravel().tolist()
        if found.oriented_boxes is not None:
            fields["oriented_box"] = found.oriented_boxes[row].tolist()
        yield found.labels[row], fields


def save_csv(path: Path, summary: Summary) -> None:
    """Write one row for each class: its metrics, or without labels its number of detections."""
    metrics = summary["metrics"]
    rows = [{"name": _escape_formula(each["name"]), **_class_columns(each)} for each in metrics.get("per_class", ())]
    for key in [key for key in SHAPE_TITLES if key in metrics]:
        for row, each in zip(rows, metrics[key]["per_class"], strict=True):
            row.update({f"{key}_{column}": value for column, value in _class_columns(each).items()})
    if "tracks" in metrics:
        for row, each in zip(rows, metrics["tracks"]["per_class"], strict=True):
            row.update({f"tracks_{column}": value for column, value in each.items() if column != "name"})
    if note := summary["metrics_note"]:
        rows = [row | {"note": note} for row in rows]
    if not rows:
        rows = [{"name": _escape_formula(name), "detections": count} for name, count in summary["counts"].items()]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else ["name", "detections"])
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue().encode(errors="replace"))


def _class_columns(metrics: Mapping[str, Any]) -> dict[str, object]:
    """Return the figures of one entry of the JSON's `per_class`, without nesting."""
    best_f1 = metrics["best_f1"] or {}
    return {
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


def pack(path: Path, run: Run, ground_truth: GroundTruth | None, topic: str, raw: bool) -> None:
    """Write the frames that `run` could read as a bag, with unchanged pixels and a message for each labelled one."""
    # For each labelled frame's index in the run, its number in the ground truth.
    numbers = {int(index): number for number, (_, index) in enumerate(ground_truth.frames)} if ground_truth else {}
    if ground_truth and (has_shape(ground_truth.objects, "segmentation") | has_keypoints(ground_truth.objects)).any():
        _LOG.warning("%s has no place for the labels' masks and keypoints; to score those, keep their files", path)
    first_labelled = min(numbers, default=None)
    marked = _frames_to_mark(ground_truth) if ground_truth else ()
    image_type = IMAGE if raw else COMPRESSED_IMAGE
    make_image = _raw_image if raw else _compressed_image
    with open_playback(run.recording) as playback, bag_writer(path) as write:
        frames = with_progress(playback.frames(), path.name, len(run.frames))
        for index, (is_readable, recorded) in enumerate(zip(run.frames["done"], frames, strict=False)):
            if is_readable:
                write(topic, image_type, recorded.time, serialize(make_image(recorded)))
            if not ground_truth or index not in numbers:
                continue
            if index == first_labelled:
                label_info = label_info_message(ground_truth.names, recorded.stamp)
                write(label_info_topic(GROUND_TRUTH_TOPIC), LABEL_INFO, recorded.time, serialize(label_info))
            labels = message_from_ground_truth(
                ground_truth.objects_in(numbers[index]),
                ground_truth.names,
                recorded.stamp,
                frame_id=recorded.tag,
                model_labelled=numbers[index] in marked,
            )
            write(GROUND_TRUTH_TOPIC, DETECTIONS, recorded.time, serialize(labels))


def _frames_to_mark(ground_truth: GroundTruth) -> Container[int]:
    """Return the numbers of the frames whose messages say that they are model-labelled."""
    marked = ground_truth.model_labelled
    # Only a detection can carry the mark, and the bag must not lose it because all such frames are empty.
    if marked and not any(len(ground_truth.objects_in(number)) for number in marked):
        return range(len(ground_truth.frames))
    return marked


def _raw_image(recorded: RecordedFrame) -> Any:
    pixels = np.ascontiguousarray(to_colour(recorded.decode(), "bgr"))
    height, width, channels = pixels.shape
    header = make_header(recorded.stamp, recorded.tag)
    is_bigendian = 0
    step = channels * width
    return make_message(IMAGE, header, height, width, "bgr8", is_bigendian, step, pixels.reshape(-1))


def _compressed_image(recorded: RecordedFrame) -> Any:
    image_format, data = recorded.as_file(recorded.decode(), keep_16_bits=True)
    header = make_header(recorded.stamp, recorded.tag)
    return make_message(COMPRESSED_IMAGE, header, image_format, np.frombuffer(data, np.uint8))


def save_bags(path: Path, result: Result) -> None:
    """Write the detections as the live node would have published them.

    For several recordings `path` is a folder, which gets an MCAP file for each.
    """
    if result.source.shapes.masks or result.source.shapes.keypoint_names:
        _LOG.warning("%s has no place for masks and keypoints; --save-coco keeps them", path)
    recordings = result.plan.recordings
    name_counts = Counter(recording.name for recording in recordings)
    for run in result.source.runs:
        name = run.recording.name
        if name_counts[name] > 1:
            name += f"-{recordings.index(run.recording) + 1}"
        bag_path = path if len(recordings) == 1 else path / f"{name}.detections.mcap"
        _save_detections(bag_path, run, result.source.min_score)


def _save_detections(path: Path, run: Run, min_score: float) -> None:
    processed = np.flatnonzero(run.frames["done"]).tolist()
    with bag_writer(path) as write:
        for index in with_progress(processed, path.name, len(processed)):
            stamp = int(run.frames["stamp"][index])
            time = int(run.frames["time"][index])
            if index == processed[0] and run.lists_classes:
                label_info = label_info_message(run.names, stamp, min_score)
                write(label_info_topic(DETECTIONS_TOPIC), LABEL_INFO, time, serialize(label_info))
            detections = message_from_detections(run.detections_in(index), stamp, run.tag(index))
            write(DETECTIONS_TOPIC, DETECTIONS, time, serialize(detections))
