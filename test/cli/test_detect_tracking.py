"""`jsk-dl detect --track`."""

import json

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detections, Tracker
from jsk_dl_perception.images.files import Source, read_frames
from support import mot
from support.machine import jsk_dl, shared
from support.spotter import scene
from support.videos import video


def write_frames(path, *frames):
    path.mkdir()
    for number, pixels in enumerate(frames, 1):
        cv2.imwrite(str(path / f"{number}.png"), pixels)
    return path


def track_ids(result):
    frames = json.loads(result.stdout)["frames"]
    return [[found["track_id"] for found in frame["detections"]] for frame in frames]


def test_a_folder_is_one_sequence_in_which_a_broken_image_keeps_its_number(detect, tmp_path):
    frames = write_frames(tmp_path / "img1", *[scene(("red", 80, 120))] * 4, scene())
    (frames / "3.png").write_text("broken")
    assert detect(frames, "--track", "--mot", tmp_path / "new/tracks.txt").returncode == 2
    rows = [f"{frame},1,81.00,121.00,40.00,40.00,0.92414,-1,-1,-1" for frame in (1, 2, 4)]
    assert (tmp_path / "new/tracks.txt").read_text().splitlines() == rows


def test_each_sequence_has_new_ids_and_the_frame_rate_sets_the_time(detect, tmp_path):
    red = scene(("red", 80, 120))
    first = write_frames(tmp_path / "a", red, red, scene(), scene(), red)
    second = write_frames(tmp_path / "b", red)
    assert track_ids(detect(first, second, "--track", "--json", "-")) == [[1], [1], [], [], [1], [2]]
    assert track_ids(detect(first, "--track", "--json", "-", "--frame-rate", 1)) == [[1], [1], [], [], [2]]
    assert track_ids(detect(second, "--track", "--json", "-", "--track-thresh", 0.95)) == [[None]]


def test_tracking_changes_no_box(detect):
    flags = "--model", shared("models/onnx/yolox_nano.onnx"), "--score-thresh", 0.8, "--json", "-"
    photo = shared("data/photos/person.jpg")
    plain = json.loads(detect(photo, *flags, "--no-track").stdout)["frames"][0]
    tracked = json.loads(detect(photo, *flags, "--track").stdout)["frames"][0]
    assert all(found.pop("track_id") for found in tracked["detections"])
    assert tracked == plain and plain["detections"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mot", "{}/t.txt"], "--mot needs --track"),
        (["--track-timeout", "3"], "--track-timeout needs --track"),
        (["{}/in.avi", "--track", "--mot", "{}/t.txt"], "--mot holds one video"),
        (["--track", "--mot", "{}/in.avi"], "in.avi is an input and would be overwritten"),
        (["--track", "--mot", "{}/t", "--json", "{}/t"], "is given for two outputs"),
        (["--track", "--mot", "-"], "--mot needs a file"),
        (["--track", "--mot", "/dev/full"], "cannot write /dev/full: No space left"),
        (["--track", "--frame-rate", "0"], "frame_rate must be a number from 0.001"),
    ],
)
def test_a_mistake_exits_2_and_is_named(detect, tmp_path, arguments, message):
    result = detect(video(tmp_path / "in.avi", 2), *(word.format(tmp_path) for word in arguments))
    assert result.returncode == 2 and message in result.stderr


def track_every_second_frame(path, json_frames):
    """Return the MOT rows that a new tracker makes of a video's odd-numbered frames and their saved detections."""
    tracker = Tracker()
    rows = []
    for frame, saved in zip(read_frames(Source(path, path)), json_frames, strict=True):
        if frame.index % 2:
            continue
        detections = saved["detections"]
        found = Detections(
            boxes=np.array([each["box"] for each in detections], np.float32).reshape(-1, 4),
            scores=np.array([each["score"] for each in detections], np.float32),
            class_ids=np.array([each["class_id"] for each in detections], np.int32),
            labels=[each["label"] for each in detections],
        )
        tracked = tracker.update(found, frame.pixels, frame.index / frame.rate)
        rows += mot.rows_of(frame.index + 1, tracked.boxes.tolist(), tracked.track_ids.tolist())
    return np.array(rows)


@pytest.mark.extended
def test_pedestrians_are_tracked_no_worse_than_by_bytetrack(tmp_path):
    """The limits are the scores of `trackers` 2.6.1 on the same detections, which benchmarks/tracking.py runs."""
    pytest.importorskip("motmetrics")
    clip = shared("data/video/vtest.avi")
    ground_truth = mot.read_rows(shared("data/video/vtest.mot.txt"))
    flags = ["--model", shared("models/onnx/yolox_nano.onnx"), "--device", "cpu", "--cpu-threads", 1]
    flags += ["--label-names", "coco", "--classes", "person", "--score-thresh", 0.1]
    result = jsk_dl("detect", clip, *flags, "--track", "--mot", tmp_path / "tracks.txt", "--json", "-")
    assert result.returncode == 0

    idf1, mota, _ = mot.score(ground_truth, mot.read_rows(tmp_path / "tracks.txt"), range(1, 796))
    print(f"measured: IDF1 {idf1:.3f}, MOTA {mota:.3f}")
    assert idf1 >= 0.672 and mota >= 0.641

    # Detecting takes nearly all the time, so the same detections are tracked again at half the frame rate.
    tracks = track_every_second_frame(clip, json.loads(result.stdout)["frames"])
    idf1, mota, _ = mot.score(ground_truth, tracks, range(1, 796, 2))
    print(f"measured at half the rate: IDF1 {idf1:.3f}, MOTA {mota:.3f}")
    assert idf1 >= 0.726 and mota >= 0.770
