"""Between ROS messages and the package's own types."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module

import cv2
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header
from vision_msgs.msg import LabelInfo, VisionClass

from jsk_dl_perception.doctor.survey import gather_facts
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.images.compressed import decode_message
from jsk_dl_perception.images.depth import Depth, decode_depth, unpack_depth
from jsk_dl_perception.images.encodings import Frame, Pixels, UnknownEncodingError, check_size, to_frame, unpack
from jsk_dl_perception.ros.cdr import split_image

# cv_bridge, for the encodings that are not built in. Its ROS binaries fail under NumPy 2, so it is tried out first.

# By the number of channels. OpenCV's own types, such as 16UC3, have its order.
_LAYOUTS = {(3,): "bgr", (4,): "bgra"}


@cache
def _why_unusable() -> str | None:
    facts = gather_facts("cpu", stages=["cv_bridge"])
    if "cv_bridge" in facts.errors:
        return f"does not work here: {facts.errors['cv_bridge']}"
    return None if facts.has_cv_bridge else "is not installed"


def through_cv_bridge(message: Image, refusal: InputError) -> Frame:
    """The pixels of a message whose encoding was refused."""
    check_size(message.width, message.height)
    if reason := _why_unusable():
        raise InputError(f"{refusal}. cv_bridge might read it, but {reason}")
    bridge = import_module("cv_bridge").CvBridge()
    # Its errors have no common base.
    with suppress(Exception):
        return to_frame(bridge.imgmsg_to_cv2(message, "bgr8"), "bgr8")
    try:
        pixels = bridge.imgmsg_to_cv2(message, "passthrough")
    except Exception as error:
        raise InputError(f"{refusal}. cv_bridge cannot read it either: {one_line(error)}") from None
    if pixels.dtype.kind != "u" or pixels.shape[2:] not in _LAYOUTS:
        raise InputError(f"{refusal}. cv_bridge reads it as {pixels.dtype} {pixels.shape}, which is no colour image")
    return to_frame(pixels, f"{_LAYOUTS[pixels.shape[2:]]}{8 * pixels.itemsize}")


_JPEG_QUALITY = 85


def read_serialised(data: bytes, kind: type) -> tuple[Frame, Header]:
    """The pixels and the header of an Image or a CompressedImage."""
    if kind is CompressedImage:
        message = deserialize_message(data, kind)
        return decode_message(message.data, message.format), message.header
    message, pixels = split_image(data)
    return read_image(message, pixels), message.header


def read_image(message: Image, data: memoryview) -> Frame:
    """The pixels of a message with this data."""
    shape = message.width, message.height, message.step
    try:
        return to_frame(unpack(data, message.encoding, *shape, bool(message.is_bigendian)), message.encoding)
    except UnknownEncodingError as refusal:
        message.data = array("B", bytes(data))
        return through_cv_bridge(message, refusal)


def read_depth(data: bytes, kind: type) -> tuple[Depth, str]:
    """The metres and the frame_id of a serialised depth image."""
    if kind is CompressedImage:
        message = deserialize_message(data, kind)
        return decode_depth(message.data, message.format), message.header.frame_id
    message, pixels = split_image(data)
    shape = message.width, message.height, message.step
    return unpack_depth(pixels, message.encoding, *shape, bool(message.is_bigendian)), message.header.frame_id


def image_message(pixels: Pixels, header: Header) -> Image:
    """A message of bgr8 pixels."""
    height, width, _ = pixels.shape
    # Humble checks any other kind of sequence byte by byte, which takes longer than detection.
    data = array("B", pixels.tobytes())
    return Image(header=header, height=height, width=width, encoding="bgr8", step=3 * width, data=data)


def jpeg_message(pixels: Pixels, header: Header) -> CompressedImage:
    """A message of bgr8 pixels, as image_transport compresses them."""
    _, data = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return CompressedImage(header=header, format="bgr8; jpeg compressed bgr8", data=array("B", data.tobytes()))


def labels_message(names: Sequence[str], threshold: float, header: Header) -> LabelInfo:
    """Each class id with its name."""
    classes = [VisionClass(class_id=index, class_name=name) for index, name in enumerate(names)]
    return LabelInfo(header=header, class_map=classes, threshold=threshold)
