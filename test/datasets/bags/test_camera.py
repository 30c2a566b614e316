"""Reading a bag's depth, calibration and TF in step with its frames."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from rosbags import rosbag1

from jsk_dl_perception.datasets.bags.bag import Bag
from jsk_dl_perception.datasets.bags.camera import RecordedCamera
from jsk_dl_perception.datasets.bags.messages import make_message, serialize, stamp_and_frame_id, typestore
from jsk_dl_perception.datasets.playback import open_playback
from jsk_dl_perception.datasets.recordings import find_recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.depth import unpack_depth
from jsk_dl_perception.settings import DepthTopics
from support import bags, depth_bags
from support.depth_bags import COLOUR, COLOUR_INFO, DEPTH, DEPTH_INFO, LENS, camera_info, tf
from support.machine import shared

CALIBRATION = (COLOUR_INFO, 1, camera_info(LENS))
SECOND = 10**9
COLOUR_STREAM = "/device_0/sensor_1/Color_0"
DEPTH_STREAM = "/device_0/sensor_0/Depth_0"


def play(path, target_frame="", **names):
    """Return the camera, each frame's inputs, and the bag's losses."""
    topics = DepthTopics(**{"depth": DEPTH, **names})
    with open_playback(find_recording(str(path)), depth_topic=topics.depth) as playback:
        camera = RecordedCamera(playback.bag, playback.topic, topics)
        inputs = [camera.inputs_for(each.stamp, each.time, each.tag, target_frame) for each in playback.frames()]
        return camera, inputs, playback.losses


def colour(at, time, topic=COLOUR, frame_id="camera"):
    return topic, time, bags.image(np.zeros((1, 1, 3), np.uint8), at, frame_id)


def depth(at, time, value, topic=DEPTH, frame_id="camera"):
    return topic, time, bags.image(np.full((1, 1), value, np.uint16), at, frame_id, "mono16")


def depth_values(inputs):
    return [[int(image.data.view("<u2")[0]) for image in each.depth_images] for each in inputs]


def write_ros1(path, records, types=None, endings=None):
    """Write a ROS 1 bag in which some topics have another type's name, or more bytes after each message."""
    store = typestore(ros1=True)
    connections = {}
    with rosbag1.Writer(path) as writer:
        for topic, time, message in records:
            if topic not in connections:
                definition, checksum = store.generate_msgdef(message.__msgtype__)
                name = (types or {}).get(topic, message.__msgtype__)
                connections[topic] = writer.add_connection(topic, name, msgdef=definition, md5sum=checksum)
            data = bytes(typestore().cdr_to_ros1(serialize(message), message.__msgtype__))
            writer.write(connections[topic], time, data + (endings or {}).get(topic, b""))
    return path


@pytest.fixture(scope="module")
def run():
    return depth_bags.run(4)


@pytest.mark.parametrize("storage", ["mcap", "sqlite3", "split", "ros1", "old tf"])
def test_each_frame_has_its_inputs_though_they_were_recorded_later(tmp_path, run, storage):
    writers = {"mcap": bags.ros2, "sqlite3": bags.humble, "split": bags.split, "ros1": bags.ros1}
    if storage in writers:
        path = writers[storage](tmp_path / "run", run)
    else:
        path = write_ros1(tmp_path / "run.bag", run, types={"/tf": "tf/msg/tfMessage"})
    camera, inputs, losses = play(path, "odom")
    assert (camera.camera_info.name, camera.depth_camera_info.name, losses) == (COLOUR_INFO, DEPTH_INFO, [])
    played = []
    for number, each in enumerate(inputs):
        played += each.transforms
        for child in ("base", "head"):
            latest = max(stamp_and_frame_id(link)[0] for link in played if link.child_frame_id == child)
            assert 0 < latest - bags.stamp(number) <= 2 * bags.PERIOD
        assert each.has_transforms and each.depth_gap == pytest.approx(0.01)
        assert [link.child_frame_id for link in each.static_transforms] == ["camera", "depth"]
        assert [info.k[0] for info in each.calibrations.values()] == [160, 70]
    assert len({(link.child_frame_id, stamp_and_frame_id(link)) for link in played}) == len(played)
    stamps = [[stamp_and_frame_id(image)[0] + 10**7 for image in each.depth_images] for each in inputs]
    assert stamps == [[bags.stamp(0), bags.stamp(1)], [bags.stamp(2)], [bags.stamp(3)], []]


@pytest.mark.parametrize("lag", [-8 * SECOND, -SECOND // 4, 0, SECOND // 4, 8 * SECOND])
def test_depth_is_joined_by_stamp_whatever_the_lag(tmp_path, lag):
    records = [CALIBRATION]
    for number in range(100):
        at = bags.stamp(number)
        records += [colour(at, at), depth(at, at + lag, number)]
    _, inputs, _ = play(bags.humble(tmp_path / "run", records))
    assert depth_values(inputs) == [[number] for number in range(100)]


@pytest.mark.parametrize(
    "numbers", [[*range(40), *range(40)], [None] * 5, [0, 1, 3, 2, 4, 5], [0, 1, 9000, 3, 4]], ids=range(4)
)
@pytest.mark.parametrize("lag", [-1000, 1000])
def test_stamps_that_start_again_are_unset_or_out_of_order(tmp_path, numbers, lag):
    records = [CALIBRATION]
    for index, number in enumerate(numbers):
        at = 0 if number is None else bags.stamp(number)
        records += [colour(at, bags.stamp(index)), depth(at, bags.stamp(index) + lag, index)]
    _, inputs, _ = play(bags.humble(tmp_path / "run", records))
    assert depth_values(inputs) == [[index] for index in range(len(numbers))]


@pytest.mark.parametrize("lag", [-SECOND // 4, 0, SECOND // 4])
def test_tf_starts_again_with_the_images(tmp_path, lag):
    records = [CALIBRATION]
    for index in range(40):
        at = bags.stamp(index % 20)
        time = bags.stamp(index)
        records += [colour(at, time), ("/tf", time + lag, tf("odom", "camera", at, translation=(index, 0, 0)))]
    _, inputs, _ = play(bags.humble(tmp_path / "run", records), "odom", depth=None)
    played = [[int(link.transform.translation.x) for link in each.transforms] for each in inputs]
    one_run = [[0, 1], *([index] for index in range(2, 20)), []]
    assert played == one_run + [[index + 20 for index in batch] for batch in one_run]
    assert all(each.has_transforms for each in inputs)


def test_tf_from_long_before_the_first_image_is_left_out(tmp_path):
    records = [colour(bags.stamp(0), bags.stamp(0)), ("/tf", bags.stamp(-40), tf("map", "odom", bags.stamp(-40)))]
    records += [("/tf", at, tf("odom", "camera", at)) for at in map(bags.stamp, range(-200, 20))]
    _, (inputs,), _ = play(bags.humble(tmp_path / "run", records), "odom", depth=None)
    stamps = sorted(stamp_and_frame_id(link)[0] for link in inputs.transforms)
    assert stamps == list(map(bags.stamp, [-40, *range(-11, 2)]))


def test_a_change_of_calibration_or_of_a_static_transform_holds_from_its_time(tmp_path):
    zoomed = camera_info(replace(LENS, focal_length=320.0))
    records = [
        *(colour(at, at) for at in map(bags.stamp, range(3))),
        CALIBRATION,
        (COLOUR_INFO, bags.stamp(2) - 1, zoomed),
        ("/tf_static", 1, tf("base", "camera")),
        ("/tf_static", bags.stamp(1) - 1, tf("base", "camera", translation=(1, 0, 0))),
    ]
    camera, inputs, _ = play(bags.humble(tmp_path / "run", records), "base", depth=None)
    assert [each.calibrations[camera.camera_info].k[0] for each in inputs] == [160, 160, 320]
    assert [[link.transform.translation.x for link in each.static_transforms] for each in inputs] == [[0], [1], [1]]


def test_only_the_tf_of_the_images_robot_is_read(tmp_path):
    records = [colour(SECOND, 1, "/left/camera/image")]
    records += [(f"/{robot}/tf_static", 1, tf(robot, "camera")) for robot in ("left", "right")]
    camera, (inputs,), _ = play(bags.humble(tmp_path / "run", records), "left", depth=None)
    assert [link.header.frame_id for link in inputs.static_transforms] == ["left"]
    assert "no calibration is played" in camera.warnings[0]


def test_a_damaged_message_is_a_loss_and_the_others_are_read(tmp_path):
    records = [CALIBRATION, colour(SECOND, 5), depth(SECOND, 9, 7)]
    records.append((DEPTH, 1, bags.Serialized("sensor_msgs/msg/Image", b"\0\1\0\0cut")))
    _, inputs, losses = play(bags.humble(tmp_path / "run", records))
    assert (depth_values(inputs), losses) == ([[7]], [f"{DEPTH} has messages that cannot be read"])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({}, f"no camera_info topic {COLOUR_INFO}.*\n  /calibration"),
        ({"camera_info": "calibration", "depth_camera_info": "/other"}, "no depth_camera_info topic /other"),
    ],
)
def test_a_missing_calibration_is_refused_with_the_choices(tmp_path, names, message):
    records = [colour(SECOND, 1), depth(SECOND, 1, 7), ("/calibration", 1, camera_info(LENS))]
    with pytest.raises(InputError, match=message):
        play(bags.humble(tmp_path / "run", records), **names)


def test_librealsenses_extrinsics_lead_from_the_depth_to_the_colour():
    camera, (inputs,), _ = play(shared("data/bags/single_depth_color_640x480.bag"), depth=f"{DEPTH_STREAM}/image/data")
    (link,) = inputs.static_transforms
    assert (link.header.frame_id, link.child_frame_id) == ("0", inputs.depth_images[0].header.frame_id)
    # A D435's colour camera is left of its depth camera, so it sees the latter at positive x.
    assert link.transform.translation.x == pytest.approx(0.01431, abs=1e-5)
    assert link.transform.rotation.y == pytest.approx(0.006463, abs=1e-6)
    assert inputs.has_transforms and not camera.warnings

    camera, _, _ = play(shared("data/bags/realsense_converted_mcap"), depth=f"{DEPTH_STREAM}/image/data")
    assert camera.depth_camera_info and "lost its extrinsics" in camera.warnings[0]


@pytest.mark.parametrize("version", ["0", "1"])
def test_librealsenses_depth_unit_lens_model_and_reference_stream(tmp_path, version):
    images = [f"{stream}/image/data" for stream in (COLOUR_STREAM, DEPTH_STREAM)]
    lens = replace(LENS, d=(0.1, 0, 0, 0, 0), model="Inverse Brown Conrady")
    records = [
        colour(SECOND, 5, images[0], version),
        depth(SECOND, 5, 4000, images[1], version),
        (f"{COLOUR_STREAM}/info/camera_info", 1, camera_info(lens, frame_id="")),
        (f"{COLOUR_STREAM}/tf/0", 1, depth_bags.transform()),
        (f"{DEPTH_STREAM}/tf/0", 1, depth_bags.transform((1, 0, 0), np.pi / 2)),
    ]
    endings = {}
    if version == "1":
        endings = {images[0]: bytes(4), images[1]: struct.pack("<f", 0.0001)}
    else:
        records.append(("/device_0/sensor_0/option/Depth Units/value", 1, make_message("std_msgs/Float32", 0.0001)))
    camera, (inputs,), _ = play(write_ros1(tmp_path / "run.bag", records, endings=endings), depth=images[1])
    (image,) = inputs.depth_images
    assert unpack_depth(image.data, image.encoding, 1, 1, image.step, False)[0, 0] == pytest.approx(0.4)
    assert inputs.calibrations[camera.camera_info].distortion_model == "plumb_bob"
    (link,) = inputs.static_transforms
    place = link.transform.translation
    assert [place.x, place.y, place.z, link.transform.rotation.y] == pytest.approx([0, 0, -1, -(0.5**0.5)])


def test_another_camera_may_have_librealsenses_frame_id(tmp_path):
    with Bag(bags.ros1(tmp_path / "run", [colour(SECOND, 1, frame_id="1")])) as bag:
        assert len(bag.first_image(bag.topics(["sensor_msgs/msg/Image"])[0]).data) == 3
