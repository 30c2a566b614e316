"""The package's own reading and writing of messages, beside rclpy's."""

import struct

import cv2
import numpy as np
import pytest
from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs.msg import CompressedImage
from std_msgs.msg import Header
from vision_msgs.msg import Detection2D, Detection2DArray, Detection3D, Detection3DArray, ObjectHypothesisWithPose

from jsk_dl_perception import InputError
from jsk_dl_perception.detections import NO_TRACK, Detections
from jsk_dl_perception.ros.messages import (
    RawMessage,
    jpeg_message,
    read_depth,
    read_frame,
    read_stamp,
    serialize_detections,
    serialize_detections_3d,
    split_image,
)
from support.damage import assert_withstands, damaged_message
from support.ros import header, image

# Every length modulo 8, for the padding after them.
NAMES = ["", "猫", *("abcdefgh"[:length] for length in range(1, 9))]


def one_of_each_name(**arrays):
    """Return a detection for each of NAMES, whose box and score follow from its index."""
    count = len(NAMES)
    return Detections(
        boxes=np.float32([[index, 1, index + 4, 8] for index in range(count)]),
        scores=np.arange(count, dtype=np.float32) / 16,
        class_ids=np.zeros(count, np.int32),
        labels=NAMES,
        **arrays,
    )


def hypothesis(index):
    result = ObjectHypothesisWithPose()
    result.hypothesis.class_id = NAMES[index]
    result.hypothesis.score = index / 16
    return result


@pytest.mark.parametrize("frame_id", NAMES)
def test_detections_are_what_rclpy_would_send(frame_id):
    stamped = header(-5, frame_id)
    stamped.stamp.nanosec = 999_999_999
    expected = []
    for index in range(len(NAMES)):
        detection = Detection2D(header=stamped, results=[hypothesis(index)], id=str(index or ""))
        detection.bbox.center.position.x = index + 2.0
        detection.bbox.center.position.y = 4.5
        detection.bbox.size_x = 4.0
        detection.bbox.size_y = 7.0
        expected.append(detection)
    found = one_of_each_name(track_ids=np.array([NO_TRACK, *range(1, len(NAMES))]))
    for count in (0, len(NAMES)):
        message = deserialize_message(serialize_detections(found[:count], stamped), Detection2DArray)
        assert message == Detection2DArray(header=stamped, detections=expected[:count])


@pytest.mark.parametrize("frame_id", NAMES)
def test_3d_boxes_are_what_rclpy_would_send(frame_id):
    stamped = header(5, frame_id)
    centres, sizes = np.random.default_rng(0).random((2, len(NAMES), 3))
    rotations = np.tile([0.1, 0.3, 0.5, 0.8], (len(NAMES), 1))
    without_depth = [3, 8]
    for array in (centres, sizes, rotations):
        array[without_depth] = np.nan
    expected = []
    for index in range(len(NAMES)):
        if index in without_depth:
            continue
        detection = Detection3D(header=stamped, results=[hypothesis(index)], id=str(11**index))
        box = detection.bbox
        orientation = box.center.orientation
        box.center.position.x, box.center.position.y, box.center.position.z = centres[index].tolist()
        box.size.x, box.size.y, box.size.z = sizes[index].tolist()
        orientation.x, orientation.y, orientation.z, orientation.w = rotations[index].tolist()
        detection.results[0].pose.pose = box.center
        expected.append(detection)
    track_ids = 11 ** np.arange(len(NAMES))
    found = one_of_each_name(track_ids=track_ids, centres_3d=centres, sizes_3d=sizes, rotations_3d=rotations)
    message = deserialize_message(serialize_detections_3d(found, stamped), Detection3DArray)
    assert message == Detection3DArray(header=stamped, detections=expected)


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
        with pytest.raises(InputError, match="is no Image"):
            split_image(data[:length])


def compressed_depth():
    _, png = cv2.imencode(".png", np.ones((4, 6), np.uint16))
    return CompressedImage(header=header(1, "a"), format="16UC1; compressedDepth png", data=bytes(12) + png.tobytes())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("read", "message"),
    [
        (read_frame, image(np.zeros((4, 6, 3), np.uint8))),
        (read_frame, jpeg_message(np.zeros((8, 8, 3), np.uint8), header(1, "a"))),
        (read_depth, image(np.ones((4, 6, 1), np.uint16), encoding="16UC1", step=12)),
        (read_depth, compressed_depth()),
    ],
    ids=["image", "jpeg", "depth", "compressed depth"],
)
def test_any_bytes_give_a_frame_or_an_input_error(read, message, monkeypatch):
    # Unknown encodings would start a process to look for it.
    monkeypatch.setattr("jsk_dl_perception.ros.messages._cv_bridge_problem", lambda: "is not installed")
    good = serialize_message(message)
    read(RawMessage(good, type(message), received_at=0))

    def read_damaged(seed):
        data = damaged_message(good, seed)
        assert (read_stamp(data) is None) == (len(data) < 12)
        read(RawMessage(data, type(message), received_at=0))

    # A JPEG's header may come to state any size up to the limit, which is 192 MiB of pixels.
    assert_withstands(read_damaged, 200, mebibytes=200)
