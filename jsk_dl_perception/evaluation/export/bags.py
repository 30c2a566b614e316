"""Write bags: labelled images or a video for `jsk-dl pack`, and a result's detections for `eval --save-bag`."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from jsk_dl_perception.datasets.bags.messages import (
    COMPRESSED_IMAGE,
    DETECTIONS,
    IMAGE,
    LABEL_INFO,
    make_header,
    make_message,
    serialize,
)
from jsk_dl_perception.datasets.bags.writing import bag_writer
from jsk_dl_perception.datasets.labels.topic import (
    label_info_message,
    label_info_topic,
    message_from_detections,
    message_from_ground_truth,
)
from jsk_dl_perception.datasets.playback import RecordedFrame, open_playback
from jsk_dl_perception.evaluation.evaluate import Result
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth
from jsk_dl_perception.images.encodings import to_colour
from jsk_dl_perception.progress import with_progress

GROUND_TRUTH_TOPIC = "/ground_truth/detections"
DETECTIONS_TOPIC = "/detector/detections"


def pack(path: Path, run: Run, ground_truth: GroundTruth | None, topic: str, raw: bool) -> None:
    """Write the frames that `run` could read as a bag, with unchanged pixels and a message for each labelled one."""
    # For each labelled frame's index in the run, its number in the ground truth.
    numbers = {int(index): number for number, (_, index) in enumerate(ground_truth.frames)} if ground_truth else {}
    first_labelled = min(numbers, default=None)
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
                model_labelled=ground_truth.model_labelled > 0,
            )
            write(GROUND_TRUTH_TOPIC, DETECTIONS, recorded.time, serialize(labels))


def _raw_image(recorded: RecordedFrame) -> Any:
    pixels = np.ascontiguousarray(to_colour(recorded.decode(), "bgr"))
    height, width, channels = pixels.shape
    header = make_header(recorded.stamp, recorded.tag)
    is_bigendian = 0
    step = channels * width
    return make_message(IMAGE, header, height, width, "bgr8", is_bigendian, step, pixels.reshape(-1))


def _compressed_image(recorded: RecordedFrame) -> Any:
    image_format, data = recorded.as_file(recorded.decode())
    header = make_header(recorded.stamp, recorded.tag)
    return make_message(COMPRESSED_IMAGE, header, image_format, np.frombuffer(data, np.uint8))


def save_bags(path: Path, result: Result) -> None:
    """Write the detections as the live node would have published them.

    For several recordings `path` is a folder, which gets an MCAP file for each.
    """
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
