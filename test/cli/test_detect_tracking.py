"""`jsk-dl detect --track`."""

import json
from dataclasses import replace
from itertools import islice

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detections, Tracker
from jsk_dl_perception.boxes import pairwise_iou
from jsk_dl_perception.images.files import Source, read_frames
from support import mot
from support.machine import jsk_dl, shared
from support.moving_camera import pan_offset
from support.real_models import MODELS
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


def saved_detections(frame):
    detections = frame["detections"]
    return Detections(
        boxes=np.array([each["box"] for each in detections], np.float32).reshape(-1, 4),
        scores=np.array([each["score"] for each in detections], np.float32),
        class_ids=np.array([each["class_id"] for each in detections], np.int32),
        labels=[each["label"] for each in detections],
    )


def track_sure_persons(clip, frames, step):
    """Return the MOT rows of the persons in every `step`th frame. Tracks start at 0.7, as ByteTrack's do."""
    tracker = Tracker(track_thresh=0.7)
    rows = []
    for picture, saved in islice(zip(read_frames(Source(clip, clip)), frames, strict=True), 0, None, step):
        found = saved_detections(saved)
        tracked = tracker.update(found[found.class_ids == 0], picture.pixels, picture.index / picture.rate)
        rows += mot.rows_of(picture.index + 1, tracked.boxes.tolist(), tracked.track_ids.tolist())
    return np.array(rows)


def ids_while_panning(clip, frames, step):
    """Return how many ids the persons of the first frames get as the picture pans by `step` pixels a frame."""
    tracker = Tracker()
    ids = set()
    for picture, saved in zip(read_frames(Source(clip, clip)), frames[:200], strict=False):
        found = saved_detections(saved)
        left = pan_offset(picture.index, step, 192)
        persons = replace(found, boxes=found.boxes + np.float32([left, 0, left, 0]))[found.class_ids == 0]
        pixels = cv2.copyMakeBorder(picture.pixels, 0, 0, left, 192 - left, cv2.BORDER_REFLECT)
        ids.update(tracker.update(persons, pixels, picture.index / 10).track_id_list())
    return len(ids - {None})


def share_with_an_id(frames):
    return np.mean([each["track_id"] is not None for frame in frames for each in frame["detections"]])


def track_video(clip, model, *flags):
    real = MODELS[model]
    flags += ("--model", shared(f"models/{real.file}"), "--device", "cpu", "--cpu-threads", 1)
    flags += ("--label-names", real.label_names) if real.label_names else ()
    result = jsk_dl("detect", clip, *flags, "--track", "--json", "-")
    assert result.returncode == 0
    return json.loads(result.stdout)["frames"]


@pytest.mark.extended
def test_pedestrians_before_a_still_and_a_panning_camera():
    """The limits are the scores of `trackers` 2.6.1's ByteTrack on this model's persons."""
    pytest.importorskip("motmetrics")
    clip = shared("data/video/vtest.avi")
    frames = track_video(clip, "yolox_nano")
    rows = []
    for number, frame in enumerate(frames, 1):
        persons = [each for each in frame["detections"] if each["label"] == "person"]
        rows += mot.rows_of(number, [each["box"] for each in persons], [each["track_id"] or 0 for each in persons])
    ground_truth = mot.read_rows(shared("data/video/vtest.mot.txt"))
    idf1, _, _ = mot.score(ground_truth, np.array(rows), range(1, 796))
    counts = [ids_while_panning(clip, frames, step) for step in (0, 12, 24, 48)]
    print(
        f"measured: IDF1 {idf1:.3f}, {share_with_an_id(frames):.1%} of the boxes have an id; panning gives {counts} ids"
    )
    assert idf1 >= 0.672 and share_with_an_id(frames) > 0.9 and max(counts) <= counts[0] + 2

    # Detecting takes nearly all the time, so the same detections are tracked again, also at half the frame rate.
    for step, min_idf1, min_mota in ((1, 0.672, 0.641), (2, 0.726, 0.770)):
        idf1, mota, _ = mot.score(ground_truth, track_sure_persons(clip, frames, step), range(1, 796, step))
        print(f"measured with track_thresh 0.7, 1 frame in {step}: IDF1 {idf1:.3f}, MOTA {mota:.3f}")
        assert idf1 >= min_idf1 and mota >= min_mota


@pytest.mark.extended
def test_a_weak_models_steady_objects_have_ids(tmp_path):
    clip = shared("data/video/vtest.avi")
    pictures = (picture.pixels for picture in islice(read_frames(Source(clip, clip)), 100))
    folder = tmp_path / "frames"
    folder.mkdir()
    for number, pixels in enumerate(pictures):
        cv2.imwrite(str(folder / f"{number:03}.bmp"), pixels)
    frames = track_video(folder, "ssd_mobilenet_v1", "--frame-rate", 10)
    # A box is steady if each of the ten frames before has one in its place.
    boxes = [saved_detections(frame).boxes for frame in frames]
    has_id = [
        detection["track_id"] is not None
        for number in range(10, 100)
        for detection in frames[number]["detections"]
        if is_steady(np.float32([detection["box"]]), boxes[number - 10 : number])
    ]
    print(f"measured: {np.mean(has_id):.1%} of {len(has_id)} steady boxes, and {share_with_an_id(frames):.1%} of all")
    assert len(has_id) > 300 and np.mean(has_id) > 0.95


def is_steady(box, earlier_frames):
    for boxes in reversed(earlier_frames):
        ious = pairwise_iou(box, boxes)[0]
        if ious.max(initial=0) < 0.5:
            return False
        box = boxes[[ious.argmax()]]
    return True
