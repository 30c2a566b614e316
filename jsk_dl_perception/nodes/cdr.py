"""The two messages of every frame as CDR, the wire format of ROS 2.

rclpy takes longer to copy a frame into a message object, and to build one for each box, than a GPU takes to detect.
"""

import struct
from contextlib import suppress

from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from ..detector import Detections

# Four bytes name the byte order. After them, each number is aligned to its size.
_LITTLE_ENDIAN, _BIG_ENDIAN, _START = b"\0\1\0\0", b"\0\0\0\0", 4
# A PoseWithCovariance that has not been set: the origin, no rotation, and zeros.
_NO_POSE = struct.pack("<43d", *[0] * 6, 1, *[0] * 36)
_NUMBER, _SCORE, _BOX = struct.Struct("<I"), struct.Struct("<d"), struct.Struct("<5d")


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
    """A Detection2DArray. The array and each detection in it carry the frame's header."""
    stamped = struct.pack("<iI", header.stamp.sec, header.stamp.nanosec) + _text(header.frame_id)
    body, no_id = bytearray(stamped + _NUMBER.pack(len(found))), _text("")
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels, strict=True)
    for (left, top, right, bottom), score, label in rows:
        body += stamped + _NUMBER.pack(1) + _text(label)
        body += bytes(-len(body) % 8) + _SCORE.pack(score) + _NO_POSE
        body += _BOX.pack((left + right) / 2, (top + bottom) / 2, 0, right - left, bottom - top) + no_id
    return _LITTLE_ENDIAN + body


def _text(text: str) -> bytes:
    """With the padding for the number that follows."""
    data = text.encode().partition(b"\0")[0] + b"\0"
    return _NUMBER.pack(len(data)) + data + bytes(-len(data) % 4)
