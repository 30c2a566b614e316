"""The package's own reading and writing of messages, beside rclpy's."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from rclpy.serialization import deserialize_message, serialize_message
from std_msgs.msg import Header
from vision_msgs.msg import Detection2D, Detection2DArray, Detection3D, Detection3DArray, ObjectHypothesisWithPose

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.ros.cdr import serialise_detections, serialise_detections_3d, split_image
from support.ros import header, image

# Every length modulo 8, for the padding after them.
NAMES = ["", "猫", *("abcdefgh"[:length] for length in range(1, 9))]


@pytest.mark.parametrize("frame_id", NAMES)
def test_detections_are_what_rclpy_would_send(frame_id):
    stamped = header(-5, frame_id)
    expected = []
    stamped.stamp.nanosec = 999_999_999
    for index, name in enumerate(NAMES):
        expected.append(Detection2D(header=stamped, results=[ObjectHypothesisWithPose()], id=str(index or "")))
        hypothesis = expected[-1].results[0].hypothesis
        box = expected[-1].bbox
        hypothesis.class_id = name
        hypothesis.score = index / 16
        box.center.position.x = index + 2.0
        box.center.position.y = 4.5
        box.size_x = 4.0
        box.size_y = 7.0
    boxes = np.float32([[index, 1, index + 4, 8] for index in range(len(NAMES))])
    for count in (0, len(NAMES)):
        found = Detections(boxes[:count], np.arange(count, dtype="f4") / 16, np.zeros(count, "i4"), NAMES[:count])
        found = replace(found, track_ids=np.array([index or -1 for index in range(count)], "i8"))
        message = deserialize_message(serialise_detections(found, stamped), Detection2DArray)
        assert message == Detection2DArray(header=stamped, detections=expected[:count])


@pytest.mark.parametrize("frame_id", NAMES)
def test_boxes_in_space_are_what_rclpy_would_send(frame_id):
    stamped = header(5, frame_id)
    expected = []
    placed = [0, 1, 2, 4, 5, 6, 7, 9]
    centres, sizes = np.random.default_rng(0).random((2, len(placed), 3))
    for index, centre, size in zip(placed, centres, sizes, strict=True):
        expected.append(Detection3D(header=stamped, results=[ObjectHypothesisWithPose()], id=str(11**index)))
        (result,) = expected[-1].results
        box = expected[-1].bbox
        place = box.center.position
        turn = box.center.orientation
        place.x, place.y, place.z, box.size.x, box.size.y, box.size.z = *centre.tolist(), *size.tolist()
        turn.x, turn.y, turn.z, turn.w = rotation = 0.1, 0.3, 0.5, 0.8
        result.hypothesis.class_id = NAMES[index]
        result.hypothesis.score = index / 16
        result.pose.pose = box.center
    found = Detections(np.zeros((10, 4), "f4"), np.arange(10, dtype="f4") / 16, np.zeros(10, "i4"), NAMES)
    arrays = {"centres_3d": centres, "sizes_3d": sizes, "rotations_3d": np.array([rotation])}
    padded = {name: np.full((10, array.shape[1]), np.nan) for name, array in arrays.items()}
    for name, array in arrays.items():
        padded[name][placed] = array
    data = serialise_detections_3d(replace(found, track_ids=11 ** np.arange(10), **padded), stamped)
    assert deserialize_message(data, Detection3DArray) == Detection3DArray(header=stamped, detections=expected)


@pytest.mark.parametrize("frame_id", NAMES)
def test_an_images_pixels_are_not_copied(frame_id):
    pixels = np.arange(30, dtype=np.uint8).reshape(2, 5, 3)
    for encoding in ("bgr8", "mono8", "yuv422", "bgra16x"):
        sent = image(pixels, encoding=encoding, is_bigendian=1)
        sent.header = header(7, frame_id)
        data = serialize_message(sent)
        message, view = split_image(data)
        assert view.obj is data and bytes(view) == pixels.tobytes()
        message.data = sent.data
        assert message == sent


def test_a_big_endian_sender_is_understood():
    data = struct.pack(">4xiII2s2xIII6sBxII3s", 0, 0, 2, b"a", 1, 3, 6, b"mono8", 0, 3, 3, b"xyz")
    message, view = split_image(data)
    assert (message.header, message.width, message.encoding, bytes(view)) == (Header(frame_id="a"), 3, "mono8", b"xyz")


def test_a_cut_off_message_is_an_error():
    data = serialize_message(image(np.zeros((4, 4, 3), np.uint8)))
    for length in (18, 40, len(data) - 8):
        with pytest.raises(RuntimeError):
            split_image(data[:length])
