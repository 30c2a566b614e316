"""replay.launch.py with depth, calibration and TF."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from sensor_msgs.msg import CameraInfo, Image
from tf2_msgs.msg import TFMessage

from jsk_dl_perception.ros.launch.announcement import announcement, read_announcement
from support.depth_camera import position_of
from support.machine import shared
from support.ros import LATCHED
from support.videos import video

pytest.importorskip("rosbags", reason="needs the eval extra")

from jsk_dl_perception.datasets.bags.bag import Bag
from support import bags, depth_bags, outliner
from support.depth_bags import COLOUR, COLOUR_INFO, DEPTH, DEPTH_INFO

REALSENSE_DEPTH = "/device_0/sensor_0/Depth_0/image/data"


@pytest.fixture
def replay(peer, spotter, tmp_path):
    """Return a function that replays a bag to its end, and returns the log and the saved messages by topic."""

    def play(source, status=0, **arguments):
        output = tmp_path / "found.mcap"
        defaults = {"model": spotter, "device": "cpu", "max_detections": 1, "depth": DEPTH, "output": output}
        launch = peer.launch("replay.launch.py", source=source, **defaults | arguments)
        peer.until(lambda: launch.process.poll() is not None, 120)
        assert launch.process.returncode == status, launch.output
        saved = defaultdict(list)
        if output.exists():
            with Bag(output) as bag:
                for topic in bag.message_counts:
                    saved[topic.name.rpartition("/")[2]] = [message for _, message in bag.messages(topic)]
        return launch.output, saved

    return play


def stamp_of(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def assert_on_board(saved, numbers):
    """Check that just these frames have a 3D box, where the ray through their 2D box meets the board."""
    assert [stamp_of(each) for each in saved["detections_3d"]] == list(map(bags.stamp, numbers))
    centres = {stamp_of(each): each.detections[0].bbox.center.position for each in saved["detections"]}
    errors = []
    for message in saved["detections_3d"]:
        centre = centres[stamp_of(message)]
        expected = depth_bags.on_board(stamp_of(message), (centre.x, centre.y))
        errors.append(np.linalg.norm(position_of(message.detections[0].bbox.center) - expected))
    print(f"measured: off by up to {max(errors) * 1000:.1f} mm")
    # With a neighbouring frame's depth or TF it would be 5 cm or more.
    assert max(errors) < 0.015


def test_every_frame_of_a_turning_camera_is_located(replay, tmp_path):
    topic = f"{DEPTH}/compressedDepth"
    path = bags.ros2(tmp_path / "run", depth_bags.run(8, "16UC1; compressedDepth rvl", topic))
    log, saved = replay(path, depth=topic, target_frame="odom", track="true", lazy="true")
    assert "Played 8 frames, and skipped 0 that cannot be read; 8 got a 3D result" in log and "[ERROR]" not in log
    assert_on_board(saved, range(8))
    assert {each.header.frame_id for each in saved["detections_3d"]} == {"odom"}


@pytest.mark.extended
def test_frames_without_depth_or_tf_do_not_cost_the_others_theirs(replay, tmp_path):
    def is_kept(topic, message):
        if topic == "/tf":
            return stamp_of(message.transforms[0]) > bags.stamp(1)
        return topic != DEPTH or not bags.stamp(3) < stamp_of(message) < bags.stamp(5)

    records = [(topic, time, message) for topic, time, message in depth_bags.run(8) if is_kept(topic, message)]
    log, saved = replay(bags.humble(tmp_path / "run", records), target_frame="odom", rate=2)
    assert "Played 8 frames, and skipped 0 that cannot be read; 4 got a 3D result" in log
    assert_on_board(saved, [2, 3, 6, 7])


@pytest.mark.extended
def test_extrinsics_on_tf_and_a_topic_that_is_rectified_by_its_name(replay, tmp_path):
    rectified = "/camera/color/image_rect"
    # The images are free of this distortion, which the node would refuse as unknown.
    calibration = depth_bags.camera_info(replace(depth_bags.LENS, d=(0.5,), model="unknown"))
    records = [
        *depth_bags.colour(range(3), rectified),
        *depth_bags.depth(map(bags.stamp, range(3))),
        ("/colour_calibration", 1, calibration),
        (DEPTH_INFO, 1, depth_bags.camera_info(depth_bags.DEPTH_LENS, frame_id="depth")),
    ]
    for at in map(bags.stamp, range(-1, 4)):
        records.append(("/tf", at, depth_bags.tf("/camera", "/depth", at, depth_bags.DEPTH_OFFSET)))
    model = outliner.write(tmp_path, "pose")
    path = bags.ros1(tmp_path / "run", records)
    _, saved = replay(path, camera_info="/colour_calibration", model=model, save="keypoints_3d")
    assert [stamp_of(each) for each in saved["keypoints_3d"]] == list(map(bags.stamp, range(3)))
    distances = [each.detections[0].bbox.center.position.z for each in saved["detections_3d"]]
    assert distances == pytest.approx([2.0, 1.95, 1.9], abs=0.05)


@pytest.mark.slow
def test_librealsenses_own_bag(replay):
    arguments = {"depth": REALSENSE_DEPTH, "depth_tolerance": 0.2, "score_thresh": 0, "max_detections": 20}
    log, saved = replay(shared("data/bags/single_depth_color_640x480.bag"), **arguments)
    assert "depth_camera_info:=/device_0/sensor_0/Depth_0/info/camera_info" in log and "1 got a 3D result" in log
    assert saved["detections_3d"][0].header == saved["detections"][0].header and saved["detections_3d"][0].detections


@pytest.mark.extended
def test_without_depth_the_calibration_and_tf_are_played(peer, replay, tmp_path):
    images = peer.listen(Image, COLOUR)
    calibrations = peer.listen(CameraInfo, COLOUR_INFO, LATCHED)
    static = peer.listen(TFMessage, "/tf_static", LATCHED)
    dynamic = peer.listen(TFMessage, "/tf")
    log, saved = replay(bags.ros2(tmp_path / "run", depth_bags.run(3)), depth=None, target_frame="odom", track="true")
    assert "3D" not in log and "detections_3d" not in saved
    peer.until(lambda: len(images) == 3 and calibrations and static and dynamic)
    assert tuple(calibrations[0].k) == depth_bags.LENS.k
    assert {each.child_frame_id for each in static[-1].transforms} == {"camera", "depth"}
    turns = [stamp_of(each) for message in dynamic for each in message.transforms if each.child_frame_id == "head"]
    assert turns[0] < bags.stamp(0) and turns[-2] < bags.stamp(2) < turns[-1]


@pytest.mark.extended
def test_a_replay_without_any_3d_result_fails_with_the_reason(replay, tmp_path):
    log, saved = replay(bags.ros2(tmp_path / "run", depth_bags.run(3)), status=1, target_frame="odon")
    assert "no frame got a 3D result: TF does not lead from 'camera' to 'odon'" in log
    assert len(saved["detections"]) == 3


def test_a_missing_depth_topic_is_refused_before_the_model_loads(replay, tmp_path):
    log, _ = replay(bags.ros2(tmp_path / "run", depth_bags.run(1)), status=1, depth="/depth")
    assert "has no depth topic /depth" in log and f"{DEPTH}  (16UC1 120x90, 1 message)" in log
    assert "loading" not in log


def test_a_video_has_no_depth(peer, tmp_path):
    player = peer.run("player", source=video(tmp_path / "clip.avi", 2), depth=DEPTH)
    assert player.process.wait(60) == 2 and "depth needs a bag" in player.output


def test_the_announcement_counts_only_once_it_is_whole():
    topics = {"image": COLOUR, "depth": DEPTH}
    line = announcement(topics).encode()
    assert read_announcement(line[:-3]) is None
    assert read_announcement(b"a warning\n" + line.replace(b"\n", b"\r\n") + b"Played 3 frames\n") == topics
