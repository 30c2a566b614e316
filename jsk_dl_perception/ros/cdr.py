"""The messages of every frame as CDR, the wire format of ROS 2.

rclpy takes longer to copy a frame into a message object, and to build one for each box, than a GPU takes to detect.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress

from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from jsk_dl_perception.detections import Detections

# Four bytes name the byte order. After them, each number is aligned to its size.
_LITTLE_ENDIAN = b"\0\1\0\0"
_BIG_ENDIAN = b"\0\0\0\0"
_START = 4
_NUMBER, _SCORE, _BOX, _POSE, _SIZE = (struct.Struct(f"<{form}") for form in ("I", "d", "5d", "7d", "3d"))
# The origin with no rotation, and the covariance that stands for "unknown".
_NO_POSE = _POSE.pack(0, 0, 0, 0, 0, 0, 1)
_NO_COVARIANCE = bytes(36 * 8)


def split_image(data: bytes) -> tuple[Image, memoryview]:
    """A serialised Image as a message that may lack its data, and a view of that data."""
    if order := {_LITTLE_ENDIAN[:2]: "<", _BIG_ENDIAN[:2]: ">"}.get(data[:2]):
        with suppress(struct.error):
            at = _START + 8
            # The frame_id, with height and width after it; the encoding, with is_bigendian and step.
            for flags, numbers in ((0, 2), (1, 1)):
                at += 4 + struct.unpack_from(f"{order}I", data, at)[0] + flags
                at += -at % 4 + 4 * numbers
            end = at + 4 + struct.unpack_from(f"{order}I", data, at)[0]
            if end <= len(data):
                return deserialize_message(data[:at] + bytes(4), Image), memoryview(data)[at + 4 : end]
    message = deserialize_message(data, Image)
    return message, memoryview(message.data)


def serialise_detections(found: Detections, header: Header) -> bytes:
    """A Detection2DArray."""
    boxes = [
        (index, _NO_POSE, _BOX.pack((left + right) / 2, (top + bottom) / 2, 0, right - left, bottom - top))
        for index, (left, top, right, bottom) in enumerate(found.boxes.tolist())
    ]
    return _array(found, boxes, header)


def serialise_detections_3d(found: Detections, header: Header) -> bytes:
    """A Detection3DArray of the detections that have a 3D box. A hypothesis has the pose of its box."""
    boxes = []
    for index, centre, size, rotation in found.boxes_3d():
        pose = _POSE.pack(*centre, *rotation)
        boxes.append((index, pose, pose + _SIZE.pack(*size)))
    return _array(found, boxes, header)


def _array(found: Detections, boxes: Sequence[tuple[int, bytes, bytes]], header: Header) -> bytes:
    """Each box comes with its detection's index and its pose. The array and each detection carry the header."""
    stamped = struct.pack("<iI", header.stamp.sec, header.stamp.nanosec) + _text(header.frame_id)
    body = bytearray(stamped + _NUMBER.pack(len(boxes)))
    no_id = _text("")
    scores = found.scores.tolist()
    ids = found.track_id_list()
    for index, pose, box in boxes:
        body += stamped + _NUMBER.pack(1) + _text(found.labels[index])
        body += bytes(-len(body) % 8) + _SCORE.pack(scores[index]) + pose + _NO_COVARIANCE + box
        body += _text(str(ids[index])) if ids[index] is not None else no_id
    return _LITTLE_ENDIAN + body


def _text(text: str) -> bytes:
    """With the padding for the number that follows."""
    data = text.encode().partition(b"\0")[0] + b"\0"
    return _NUMBER.pack(len(data)) + data + bytes(-len(data) % 4)
