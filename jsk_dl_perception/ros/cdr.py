"""Reading and writing the messages of every frame directly as CDR, the wire format of ROS 2.

rclpy takes longer to copy a frame into a message object, and to build one for each box, than a GPU takes to detect.
Four bytes name the byte order. After them, each number is aligned to its size, and a string or a sequence starts with
its length.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from jsk_dl_perception.detections import Detections

_LITTLE_ENDIAN = b"\0\1\0\0"
_BYTE_ORDERS = {b"\0\1": "<", b"\0\0": ">"}
# Where the stamp lies in a message that starts with a header.
_STAMP_START = 4
_STAMP_END = 12
_STAMP = struct.Struct("<iI")
_UINT32 = struct.Struct("<I")
_FLOAT64 = struct.Struct("<d")
_BOX_2D = struct.Struct("<5d")
_POSE = struct.Struct("<7d")
_VECTOR3 = struct.Struct("<3d")
# The origin with no rotation, and the covariance that stands for "unknown".
_NO_POSE = _POSE.pack(0, 0, 0, 0, 0, 0, 1)
_NO_COVARIANCE = bytes(36 * _FLOAT64.size)


@dataclass(frozen=True)
class RawMessage:
    """A message that is still serialised, so that one that is dropped costs nothing more."""

    data: bytes
    #: Its class, such as `Image`.
    message_type: Any
    #: On the steady clock.
    received_at: float


def read_stamp(data: bytes) -> int | None:
    """Return the stamp, in nanoseconds, of a message that starts with a header. None if it is too short for one."""
    if len(data) < _STAMP_END:
        return None
    is_little_endian = data[1] & 1
    seconds, nanoseconds = struct.unpack_from("<iI" if is_little_endian else ">iI", data, _STAMP_START)
    return int(seconds * 10**9 + nanoseconds)


def without_stamp(data: bytes) -> bytes:
    """Return a message that starts with a header, with its stamp set to 0."""
    return data[:_STAMP_START] + bytes(_STAMP.size) + data[_STAMP_END:]


def split_image(data: bytes) -> tuple[Image, memoryview]:
    """Return a serialised Image as a message, whose `data` may be empty, and a view of its pixels."""
    if byte_order := _BYTE_ORDERS.get(data[:2]):
        with suppress(struct.error):
            start, end = _find_pixels(data, byte_order)
            if end <= len(data):
                without_pixels = data[: start - _UINT32.size] + _UINT32.pack(0)
                return deserialize_message(without_pixels, Image), memoryview(data)[start:end]
    # rclpy reads any other form of CDR, or says what is wrong with the message.
    message = deserialize_message(data, Image)
    return message, memoryview(message.data)


def _find_pixels(data: bytes, byte_order: str) -> tuple[int, int]:
    """Return where the pixels of an Image start and end. Raises struct.error if it is cut off before them."""

    def skip_sequence(offset: int) -> int:
        length: int = struct.unpack_from(f"{byte_order}I", data, offset)[0]
        return offset + _UINT32.size + length

    offset = skip_sequence(_STAMP_END)  # frame_id
    offset += -offset % _UINT32.size + 2 * _UINT32.size  # padding, height, width
    offset = skip_sequence(offset) + 1  # encoding, is_bigendian
    offset += -offset % _UINT32.size + _UINT32.size  # padding, step
    return offset + _UINT32.size, skip_sequence(offset)


def serialize_detections(found: Detections, header: Header) -> bytes:
    """Return a serialised Detection2DArray."""
    boxes = []
    for index, (left, top, right, bottom) in enumerate(found.boxes.tolist()):
        # The centre, the angle and the size.
        box = _BOX_2D.pack((left + right) / 2, (top + bottom) / 2, 0, right - left, bottom - top)
        boxes.append((index, _NO_POSE, box))
    return _serialize_array(found, boxes, header)


def serialize_detections_3d(found: Detections, header: Header) -> bytes:
    """Return a serialised Detection3DArray of the detections that have a 3D box. A hypothesis has its box's pose."""
    boxes = []
    for index, centre, size, rotation in found.boxes_3d():
        pose = _POSE.pack(*centre, *rotation)
        boxes.append((index, pose, pose + _VECTOR3.pack(*size)))
    return _serialize_array(found, boxes, header)


def _serialize_array(found: Detections, boxes: Sequence[tuple[int, bytes, bytes]], header: Header) -> bytes:
    """Serialise either kind of array. `boxes` holds each detection's index in `found`, its pose and its box."""
    header_bytes = _STAMP.pack(header.stamp.sec, header.stamp.nanosec) + _string(header.frame_id)
    one_hypothesis = _UINT32.pack(1)
    no_id = _string("")
    scores = found.scores.tolist()
    track_ids = found.track_id_list()
    body = bytearray(header_bytes + _UINT32.pack(len(boxes)))
    for index, pose, box in boxes:
        body += header_bytes + one_hypothesis + _string(found.labels[index])
        padding = bytes(-len(body) % _FLOAT64.size)
        body += padding + _FLOAT64.pack(scores[index]) + pose + _NO_COVARIANCE + box
        body += no_id if track_ids[index] is None else _string(str(track_ids[index]))
    return _LITTLE_ENDIAN + body


def _string(text: str) -> bytes:
    """Return a string, with the padding for the 32-bit number that follows it."""
    data = text.encode().partition(b"\0")[0] + b"\0"
    return _UINT32.pack(len(data)) + data + bytes(-len(data) % _UINT32.size)
