"""replay.launch.py, beside `jsk-dl eval`'s direct read of the same recording."""

import json
import signal
from collections import defaultdict
from itertools import islice

import cv2
import numpy as np
import pytest
from vision_msgs.msg import Detection2DArray

from jsk_dl_perception.images.files import Source, read_frames
from support.machine import shared
from support.videos import video

pytest.importorskip("rosbags", reason="needs the eval extra")

from rosbags.highlevel import AnyReader

from jsk_dl_perception.datasets.bags.messages import make_header
from support import bags, outliner, video_bags
from support.scoring import result_of


def detections(folder, *arguments):
    """Run `jsk-dl eval`. Return its frame counts, and each detection's image and class, and its box and score."""
    frames = result_of("eval", *arguments, "--save-coco", folder / "found.json")["frames"]
    found = json.loads((folder / "found.json").read_text())
    rows = np.array([[*each["bbox"], 100 * each["score"]] for each in found])
    return frames, [(each["image"], each["category"]) for each in found], rows


@pytest.mark.extended
def test_the_live_node_gives_what_the_direct_read_gives(peer, on_device, tmp_path):
    clip = shared("data/video/vtest.avi")
    # They were recorded a microsecond apart, two share each stamp, and one is no image.
    pictures = [each.pixels for each in islice(read_frames(Source(clip, clip)), 12)]
    messages = [
        bags.compressed(b"no" if n == 5 else each, bags.stamp(n // 2), form="jpeg") for n, each in enumerate(pictures)
    ]
    messages[5].header = make_header(1, "camera")
    path = bags.ros1(tmp_path / "run", [(bags.CAMERA, 1000 * n + 1, m) for n, m in enumerate(messages)])
    saved = tmp_path / "live.mcap"
    settings = {"model": shared("models/onnx/yolox_nano.onnx"), "label_names": "coco", "score_thresh": 0.1}
    launch = peer.launch("replay.launch.py", source=path, output=saved, rate=1, **settings, **on_device)
    flags = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]
    frames, names, rows = detections(tmp_path, path, *flags, "--device", on_device["device"], "--no-cpu-fallback")
    assert launch.process.wait(120) == 0 and "Played 11 frames, and skipped 1" in launch.output, launch.output
    live = detections(tmp_path, path, "--detections", saved)
    assert live[:2] == (frames, names) and frames["processed"] == 11 and len(names) > 50
    assert np.abs(live[2] - rows).max() <= (0 if on_device["device"] == "cpu" else 1)


@pytest.mark.extended
def test_a_stopped_replay_keeps_its_answers(peer, spotter, tmp_path):
    results = peer.listen(Detection2DArray, "detector/detections")
    clip = video(tmp_path / "clip.avi", 400)
    launch = peer.launch("replay.launch.py", source=clip, output=tmp_path / "live", rate=1, model=spotter, device="cpu")
    peer.until(lambda: len(results) >= 3)
    launch.stop(signal.SIGINT)
    result = result_of("eval", clip, "--detections", tmp_path / "live")
    assert 2 <= result["frames"]["processed"] == result["counts"]["green"] < 400


@pytest.mark.extended
def test_a_video_topic_is_played_as_images_with_their_own_stamps(peer, spotter, tmp_path):
    packets = video_bags.moving_square("h264", "bframes=3")[5:16]
    path = bags.humble(tmp_path / "run", video_bags.records(packets) + bags.ground_truth(range(16)))
    launch = peer.launch("replay.launch.py", source=path, output=tmp_path / "live.mcap", model=spotter, device="cpu")
    assert launch.process.wait(120) == 0 and "Played 8 frames, and skipped 3" in launch.output, launch.output
    result = result_of("eval", path, "--labels", bags.GROUND_TRUTH, "--detections", tmp_path / "live.mcap")
    assert (result["frames"]["labelled"], result["metrics"]["AP50"]) == (8, pytest.approx(1))


def test_a_bad_source_ends_the_launch_with_its_reason(peer, spotter):
    launch = peer.launch("replay.launch.py", source="absent.mcap", model=spotter, device="cpu")
    assert launch.process.wait(60) != 0 and "absent.mcap: no such bag" in launch.output


@pytest.mark.extended
def test_a_replay_saves_the_maps_of_every_large_frame(peer, tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(3):
        pixels = np.zeros((1280, 1920, 3), np.uint8)
        pixels[400:800, 240 * number : 240 * number + 600, 0] = 255
        cv2.imwrite(str(tmp_path / f"frames/{number}.png"), pixels)
    arguments = {"source": tmp_path / "frames", "output": tmp_path / "live", "save": "instance_map,class_map"}
    launch = peer.launch("replay.launch.py", model=outliner.write(tmp_path, "seg"), device="cpu", **arguments)
    assert launch.process.wait(120) == 0, launch.output
    with AnyReader([tmp_path / "live"]) as bag:
        saved = defaultdict(list)
        for connection, _, data in bag.messages():
            saved[connection.topic.rpartition("/")[2]].append(bag.deserialize(data, connection.msgtype))
    for name, value in [("instance_map", 0), ("class_map", 2)]:
        assert [each.header for each in saved[name]] == [each.header for each in saved["detections"]]
        rows = [each.data.view("<i4").reshape(1280, 1920)[600] for each in saved[name]]
        assert [np.flatnonzero(row == value)[0] for row in rows] == [0, 240, 480]


def test_a_topic_that_cannot_be_saved_is_refused(peer, tmp_path):
    player = peer.run("player", source=tmp_path, output=tmp_path / "live", save="keypoints,masks")
    assert player.process.wait(60) == 2 and "class_map, keypoints, and not 'masks'" in player.output
