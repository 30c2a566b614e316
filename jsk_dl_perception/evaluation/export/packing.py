"""Images or a video, with their labels, as a bag."""

from pathlib import Path
from typing import Any

import numpy as np

from jsk_dl_perception.datasets.bags.messages import (
    COMPRESSED_IMAGE,
    DETECTIONS,
    IMAGE,
    LABEL_INFO,
    header,
    make,
    serialize,
)
from jsk_dl_perception.datasets.bags.writing import bag_writer
from jsk_dl_perception.datasets.labels.topic import detections_message, info_message, info_topic
from jsk_dl_perception.datasets.playback import RecordedFrame, open_playback
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth
from jsk_dl_perception.images.encodings import to_colour
from jsk_dl_perception.progress import with_progress

TRUTH_TOPIC = "/ground_truth/detections"


def pack(path: Path, run: Run, truth: GroundTruth | None, topic: str, raw: bool) -> None:
    """Write the frames that `run` could read. Their pixels do not change. A frame without labels gets no message."""
    numbers = {int(index): number for number, (_, index) in enumerate(truth.frames)} if truth else {}
    first = min(numbers, default=None)
    with open_playback(run.recording) as playback, bag_writer(path) as write:
        shots = with_progress(playback.shots(), path.name, len(run.frames))
        for index, (done, shot) in enumerate(zip(run.frames["done"], shots, strict=False)):
            if done:
                write(topic, IMAGE if raw else COMPRESSED_IMAGE, shot.time, serialize(_message(shot, raw)))
            if truth and index == first:
                write(info_topic(TRUTH_TOPIC), LABEL_INFO, shot.time, serialize(info_message(truth.names, shot.stamp)))
            if truth and index in numbers:
                objects = truth.objects_in(numbers[index])
                marked = truth.model_labelled > 0
                message = detections_message(objects, truth.names, shot.stamp, shot.tag, marked)
                write(TRUTH_TOPIC, DETECTIONS, shot.time, serialize(message))


def _message(shot: RecordedFrame, raw: bool) -> Any:
    frame = shot.frame()
    head = header(shot.stamp, shot.tag)
    if raw:
        width, height = frame.size
        pixels = np.ascontiguousarray(to_colour(frame, "bgr"))
        return make(IMAGE, head, height, width, "bgr8", 0, 3 * width, pixels.reshape(-1))
    form, data = shot.as_file(frame)
    return make(COMPRESSED_IMAGE, head, form, np.frombuffer(data, np.uint8))
