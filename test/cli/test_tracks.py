"""`jsk-dl detect --track`."""

import json

import cv2
import numpy as np
import pytest

from support import mot
from support.machine import jsk_dl, shared
from support.spotter import scene
from support.videos import video


@pytest.fixture
def detect(spotter):
    return lambda *arguments: jsk_dl("detect", "--model", spotter, "--device", "cpu", *arguments)


def folder_of(path, *frames):
    path.mkdir()
    for number, pixels in enumerate(frames, 1):
        cv2.imwrite(str(path / f"{number}.png"), pixels)
    return path


def ids_in(result):
    return [[found["track_id"] for found in frame["detections"]] for frame in json.loads(result.stdout)["frames"]]


def test_a_folder_is_one_sequence_in_which_a_broken_image_keeps_its_number(detect, tmp_path):
    frames = folder_of(tmp_path / "img1", *[scene(("red", 80, 120))] * 4, scene())
    (frames / "3.png").write_text("broken")
    assert detect(frames, "--track", "--mot", tmp_path / "new/tracks.txt").returncode == 2
    rows = [f"{frame},1,81.00,121.00,40.00,40.00,0.92414,-1,-1,-1" for frame in (1, 2, 4)]
    assert (tmp_path / "new/tracks.txt").read_text().splitlines() == rows


def test_each_sequence_has_new_ids_and_the_frame_rate_sets_the_time(detect, tmp_path):
    red = scene(("red", 80, 120))
    first = folder_of(tmp_path / "a", red, red, scene(), scene(), red)
    second = folder_of(tmp_path / "b", red)
    assert ids_in(detect(first, second, "--track", "--json", "-")) == [[1], [1], [], [], [1], [2]]
    assert ids_in(detect(first, "--track", "--json", "-", "--frame-rate", 1)) == [[1], [1], [], [], [2]]
    assert ids_in(detect(second, "--track", "--json", "-", "--track-thresh", 0.95)) == [[None]]


def test_tracking_changes_no_box():
    flags = [shared("data/photos/person.jpg"), "--model", shared("models/onnx/yolox_nano.onnx"), "--device", "cpu"]
    plain, tracked = (
        json.loads(jsk_dl("detect", *flags, "--json", "-", "--score-thresh", 0.8, track).stdout)["frames"][0]
        for track in ("--no-track", "--track")
    )
    assert all(found.pop("track_id") for found in tracked["detections"]) and tracked == plain and plain["detections"]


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
def test_mistakes(detect, tmp_path, arguments, message):
    result = detect(video(tmp_path / "in.avi", 2), *(word.format(tmp_path) for word in arguments))
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize(("step", "least_idf1", "least_mota"), [(1, 0.672, 0.641), (2, 0.726, 0.770)])
def test_pedestrians_are_tracked_no_worse_than_by_bytetrack(tmp_path, step, least_idf1, least_mota):
    """The figures are those of `trackers` 2.6.1 on the same detections, which benchmarks/tracking.py runs."""
    pytest.importorskip("motmetrics")
    source = shared("data/video/vtest.avi")
    flags = ["--model", shared("models/onnx/yolox_nano.onnx")]
    if step > 1:
        capture = cv2.VideoCapture(str(source))
        source = tmp_path
        for index in range(795):
            if (pixels := capture.read()[1]) is not None and index % step == 0:
                cv2.imwrite(str(source / f"{index}.bmp"), pixels)
        flags += ["--frame-rate", capture.get(cv2.CAP_PROP_FPS) / step]
    flags += ["--device", "cpu", "--cpu-threads", 1]
    flags += ["--label-names", "coco", "--classes", "person", "--score-thresh", 0.1]
    assert jsk_dl("detect", source, *flags, "--track", "--mot", tmp_path / "tracks.txt").returncode == 0
    tracks = mot.read_rows(tmp_path / "tracks.txt")
    tracks[:, 0] = (tracks[:, 0] - 1) * step + 1
    idf1, mota, _ = mot.score(mot.read_rows(shared("data/video/vtest.mot.txt")), tracks, np.arange(1, 796, step))
    print(f"measured: IDF1 {idf1:.3f}, MOTA {mota:.3f}")
    assert idf1 >= least_idf1 and mota >= least_mota
