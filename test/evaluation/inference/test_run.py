"""Detections go into a run's tables and come out the same."""

from pathlib import Path

import numpy as np

from jsk_dl_perception import Detections
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.evaluation.inference.run import RunBuilder

FOUND = Detections(
    boxes=np.array([[1, 2, 3, 4], [5, 6, 7, 8]], np.float32),
    scores=np.array([0.75, 0.5], np.float32),
    class_ids=np.array([1, 0], np.int32),
    labels=["dog", "cat"],
)


def three_frames():
    builder = RunBuilder(Recording(Path("day.mcap"), "bag"), "/image", ["cat", "dog"])
    builder.append(FOUND, tag="front", size=(32, 16), stamp=10**9)
    builder.append(None, tag="", size=(0, 0), stamp=2 * 10**9, skip_reason="it is broken")
    builder.append(FOUND[1:], tag="front", size=(32, 16), stamp=3 * 10**9)
    return builder.build()


def rows(found):
    return list(zip(found.boxes.tolist(), found.scores.tolist(), found.class_ids.tolist(), found.labels, strict=True))


def test_each_frame_keeps_its_detections():
    run = three_frames()
    assert [rows(run.detections_in(index)) for index in range(3)] == [rows(FOUND), [], rows(FOUND[1:])]
    assert [run.tag(index) for index in range(3)] == ["front", "", "front"]
    assert run.frames["done"].tolist() == [True, False, True]
    assert run.skipped == ["day.mcap frame 1, stamp 2.000000000: it is broken"]


def test_the_detections_can_be_replaced():
    run = three_frames()
    run.set_detections([None, Detections.empty(), FOUND])
    assert run.detection_counts().tolist() == [0, 0, 2]
    assert rows(run.detections_in(2)) == rows(FOUND)
