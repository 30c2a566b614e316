"""Convert between ROS messages and the package's frames, depth images and detections.

The messages of every frame are read and written directly as CDR, the wire format of ROS 2, because rclpy takes
longer to copy a frame into a message object, and to build one for each box, than a GPU takes to detect.

In CDR, four bytes name the byte order. After them, each number is aligned to its size, and a string or a sequence
starts with its length.
"""

import struct
from array import array
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CompressedImage, Image, PointCloud2, PointField
from std_msgs.msg import Header

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.doctor.gather import gather_facts
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.images.depth import Depth, decode_depth, unpack_depth
from jsk_dl_perception.images.encodings import (
    Allocator,
    Frame,
    Pixels,
    UnknownEncodingError,
    check_size,
    decode_message,
    to_frame,
    unpack_image,
)
from jsk_dl_perception.oriented_boxes import from_upright
from jsk_dl_perception.settings import PixelRange

#: A message in CDR.
Serialized = bytes | memoryview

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


_JPEG_QUALITY = 85
_KEYPOINT = np.dtype([(name, np.float32) for name in ("x", "y", "z", "score")])
_OBJECT_POINT = np.dtype([*((name, np.float32) for name in ("x", "y", "z", "rgb")), ("instance", np.int32)])
_POINT_DATATYPES = {"f": PointField.FLOAT32, "i": PointField.INT32}
# By the shape of a pixel. OpenCV's own types, such as 16UC3, have its channel order.
_OPENCV_CHANNEL_ORDERS = {(3,): "bgr", (4,): "bgra"}


@dataclass(frozen=True)
class RawMessage:
    """A message that is still serialised, so that one that is dropped costs nothing more."""

    data: Serialized
    #: Its class, such as `Image`.
    message_type: Any
    #: On the steady clock.
    received_at: float


def read_stamp(data: Serialized) -> int | None:
    """Return the stamp, in nanoseconds, of a message that starts with a header. None if it is too short for one."""
    if len(data) < _STAMP_END:
        return None
    is_little_endian = data[1] & 1
    seconds, nanoseconds = struct.unpack_from("<iI" if is_little_endian else ">iI", data, _STAMP_START)
    return int(seconds * 10**9 + nanoseconds)


def without_stamp(data: Serialized) -> bytes:
    """Return a message that starts with a header, with its stamp set to 0."""
    return b"".join([data[:_STAMP_START], bytes(_STAMP.size), data[_STAMP_END:]])


def split_image(data: Serialized) -> tuple[Image, memoryview]:
    """Return a serialised Image as a message, whose `data` may be empty, and a view of its pixels.

    Raises InputError if it is no Image.
    """
    if byte_order := _BYTE_ORDERS.get(bytes(data[:2])):
        with suppress(struct.error):
            start, end = _find_pixels(data, byte_order)
            if end <= len(data):
                message = copy(_image_fields(without_stamp(data[: start - _UINT32.size])))
                message.header = Header(frame_id=message.header.frame_id)
                stamp = message.header.stamp
                stamp.sec, stamp.nanosec = struct.unpack_from(f"{byte_order}iI", data, _STAMP_START)
                return message, memoryview(data)[start:end]
    # rclpy reads any other form of CDR, or says what is wrong with the message.
    message = _deserialize(data, Image)
    return message, memoryview(message.data)


@lru_cache(maxsize=4)
def _image_fields(before_pixels: bytes) -> Image:
    """Return an Image with no pixels. Without their stamps a camera's are all alike, and so are parsed only once."""
    return _deserialize(before_pixels + _UINT32.pack(0), Image)


def _deserialize(data: Serialized, message_type: Any) -> Any:
    try:
        return deserialize_message(bytes(data), message_type)
    # rclpy raises whatever its middleware or the conversion of a string meets.
    except Exception as error:
        raise InputError(f"the message is no {message_type.__name__} ({one_line(error)})") from None


def _find_pixels(data: Serialized, byte_order: str) -> tuple[int, int]:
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
    boxes = [(index, _NO_POSE, _BOX_2D.pack(*box)) for index, box in enumerate(_centred_boxes(found))]
    return _serialize_array(found, boxes, header)


def _centred_boxes(found: Detections) -> list[tuple[float, float, float, float, float]]:
    """Return each box as a BoundingBox2D has it: the centre's x and y, the angle, the width and the height."""
    boxes = from_upright(found.boxes) if found.oriented_boxes is None else found.oriented_boxes
    # vision_msgs' angle runs counter-clockwise on the screen, and ours clockwise. Zero gets no minus sign.
    return [(x, y, -angle or 0.0, width, height) for x, y, width, height, angle in boxes.tolist()]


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


def read_frame(
    raw: RawMessage, pixel_range: PixelRange = "auto", allocate: Allocator | None = None
) -> tuple[Frame, Header]:
    """Return the frame and the header of an Image or a CompressedImage. Raises InputError for a bad frame.

    Raw pixels that must be converted are written into an array from `allocate`.
    """
    if raw.message_type is CompressedImage:
        message = _deserialize(raw.data, CompressedImage)
        return decode_message(message.data, message.format, pixel_range), message.header
    message, data = split_image(raw.data)
    return image_to_frame(message, data, pixel_range, allocate), message.header


def read_depth(raw: RawMessage) -> tuple[Depth, Header]:
    """Return the depth and the header of an Image or a CompressedImage. Raises InputError if it is no depth image."""
    if raw.message_type is CompressedImage:
        message = _deserialize(raw.data, CompressedImage)
        return decode_depth(message.data, message.format), message.header
    message, data = split_image(raw.data)
    depth = unpack_depth(
        data, message.encoding, message.width, message.height, message.step, big_endian=bool(message.is_bigendian)
    )
    return depth, message.header


def image_to_frame(
    message: Image, data: memoryview, pixel_range: PixelRange = "auto", allocate: Allocator | None = None
) -> Frame:
    """Return the frame of an Image whose pixels are `data`. An encoding that is not built in goes to cv_bridge."""
    try:
        pixels = unpack_image(
            data, message.encoding, message.width, message.height, message.step, big_endian=bool(message.is_bigendian)
        )
        return to_frame(pixels, message.encoding, pixel_range, allocate)
    except UnknownEncodingError as unknown:
        message.data = array("B", bytes(data))
        return _convert_with_cv_bridge(message, unknown, pixel_range)


def image_message(pixels: NDArray[Any], header: Header, encoding: str = "bgr8") -> Image:
    """Return an Image of pixels that have this encoding."""
    height, width = pixels.shape[:2]
    return Image(
        header=header, height=height, width=width, encoding=encoding, step=pixels[0].nbytes, data=_byte_array(pixels)
    )


def keypoints_message(positions: NDArray[Any], scores: NDArray[Any], header: Header) -> PointCloud2:
    """Return an organised cloud of keypoints [N, K, 2 or 3] and their scores [N, K]. In 2D, z is 0."""
    height, width, dimensions = positions.shape
    points = np.zeros((height, width, 4), np.float32)
    points[..., :dimensions] = positions
    points[..., -1] = scores
    return _cloud_message(points.view(_KEYPOINT)[..., 0], header, is_dense=bool(np.isfinite(points).all()))


def points_message(positions: NDArray[Any], bgr: Pixels, instances: NDArray[Any], header: Header) -> PointCloud2:
    """Return an unorganised cloud of points [M, 3], with the colour [M, 3] and the object's index [M] of each."""
    points = np.zeros(len(positions), _OBJECT_POINT)
    points["x"], points["y"], points["z"] = positions.T
    # PCL and RViz read the colour from the bytes of a float.
    padded = np.zeros((len(bgr), 4), np.uint8)
    padded[:, :3] = bgr
    points["rgb"] = padded.view(np.float32)[:, 0]
    points["instance"] = instances
    return _cloud_message(points[None], header, is_dense=True)


def _cloud_message(points: NDArray[Any], header: Header, is_dense: bool) -> PointCloud2:
    """Return a cloud of points [height, width], which are records of 32-bit numbers."""
    height, width = points.shape
    fields = [
        PointField(name=name, offset=offset, datatype=_POINT_DATATYPES[dtype.kind], count=1)
        for name, (dtype, offset, *_) in (points.dtype.fields or {}).items()
    ]
    return PointCloud2(
        header=header,
        height=height,
        width=width,
        fields=fields,
        point_step=points.itemsize,
        row_step=width * points.itemsize,
        data=_byte_array(points),
        is_dense=is_dense,
    )


def _byte_array(values: NDArray[Any]) -> "array[int]":
    # Humble checks any other kind of sequence byte by byte, which takes longer than detection.
    data = array("B")
    data.frombytes(values.ravel().view(np.uint8).data)
    return data


def jpeg_message(pixels: Pixels, header: Header) -> CompressedImage:
    """Return a CompressedImage of bgr8 pixels, as image_transport compresses them."""
    _, data = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return CompressedImage(header=header, format="bgr8; jpeg compressed bgr8", data=_byte_array(data))


def _convert_with_cv_bridge(message: Image, unknown: UnknownEncodingError, pixel_range: PixelRange) -> Frame:
    """Return the frame as cv_bridge reads it. If it cannot, raise InputError with both reasons."""
    check_size(message.width, message.height)
    if problem := _cv_bridge_problem():
        raise InputError(f"{unknown}. cv_bridge might read it, but {problem}")
    bridge = import_module("cv_bridge").CvBridge()
    # Its errors have no common base.
    with suppress(Exception):
        return to_frame(bridge.imgmsg_to_cv2(message, "bgr8"), "bgr8")
    try:
        pixels = bridge.imgmsg_to_cv2(message, "passthrough")
    except Exception as error:
        raise InputError(f"{unknown}. cv_bridge cannot read it either: {one_line(error)}") from None
    order = _OPENCV_CHANNEL_ORDERS.get(pixels.shape[2:])
    if pixels.dtype.kind != "u" or order is None:
        raise InputError(f"{unknown}. cv_bridge reads it as {pixels.dtype} {pixels.shape}, which is no colour image")
    return to_frame(pixels, f"{order}{8 * pixels.itemsize}", pixel_range)


@cache
def _cv_bridge_problem() -> str | None:
    """Return why cv_bridge cannot be used, or None. A child process tries it, since ROS's builds fail under NumPy 2."""
    facts = gather_facts("cpu", stages=["cv_bridge"])
    if "cv_bridge" in facts.errors:
        return f"does not work here: {facts.errors['cv_bridge']}"
    return None if facts.has_cv_bridge else "is not installed"
