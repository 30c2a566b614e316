"""Converting between ROS image messages and the package's frames and depth images."""

from array import array
from contextlib import suppress
from functools import cache
from importlib import import_module

import cv2
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header

from jsk_dl_perception.doctor.gather import gather_facts
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.images.compressed import decode_message
from jsk_dl_perception.images.depth import Depth, decode_depth, unpack_depth
from jsk_dl_perception.images.encodings import Frame, Pixels, UnknownEncodingError, check_size, to_frame, unpack_image
from jsk_dl_perception.ros.cdr import RawMessage, split_image

_JPEG_QUALITY = 85
# By the shape of a pixel. OpenCV's own types, such as 16UC3, have its channel order.
_OPENCV_CHANNEL_ORDERS = {(3,): "bgr", (4,): "bgra"}


def read_frame(raw: RawMessage) -> tuple[Frame, Header]:
    """Return the frame and the header of an Image or a CompressedImage. Raises InputError for a bad frame."""
    if raw.message_type is CompressedImage:
        message = deserialize_message(raw.data, CompressedImage)
        return decode_message(message.data, message.format), message.header
    message, data = split_image(raw.data)
    return image_to_frame(message, data), message.header


def read_depth(raw: RawMessage) -> tuple[Depth, Header]:
    """Return the depth and the header of an Image or a CompressedImage. Raises InputError if it is no depth image."""
    if raw.message_type is CompressedImage:
        message = deserialize_message(raw.data, CompressedImage)
        return decode_depth(message.data, message.format), message.header
    message, data = split_image(raw.data)
    depth = unpack_depth(
        data, message.encoding, message.width, message.height, message.step, big_endian=bool(message.is_bigendian)
    )
    return depth, message.header


def image_to_frame(message: Image, data: memoryview) -> Frame:
    """Return the frame of an Image whose pixels are `data`. An encoding that is not built in goes to cv_bridge."""
    try:
        pixels = unpack_image(
            data, message.encoding, message.width, message.height, message.step, big_endian=bool(message.is_bigendian)
        )
        return to_frame(pixels, message.encoding)
    except UnknownEncodingError as unknown:
        message.data = array("B", bytes(data))
        return _convert_with_cv_bridge(message, unknown)


def image_message(pixels: Pixels, header: Header) -> Image:
    """Return an Image of bgr8 pixels."""
    height, width, _ = pixels.shape
    # Humble checks any other kind of sequence byte by byte, which takes longer than detection.
    data = array("B", pixels.tobytes())
    return Image(header=header, height=height, width=width, encoding="bgr8", step=3 * width, data=data)


def jpeg_message(pixels: Pixels, header: Header) -> CompressedImage:
    """Return a CompressedImage of bgr8 pixels, as image_transport compresses them."""
    _, data = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return CompressedImage(header=header, format="bgr8; jpeg compressed bgr8", data=array("B", data.tobytes()))


def _convert_with_cv_bridge(message: Image, unknown: UnknownEncodingError) -> Frame:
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
    return to_frame(pixels, f"{order}{8 * pixels.itemsize}")


@cache
def _cv_bridge_problem() -> str | None:
    """Return why cv_bridge cannot be used, or None. A child process tries it, since ROS's builds fail under NumPy 2."""
    facts = gather_facts("cpu", stages=["cv_bridge"])
    if "cv_bridge" in facts.errors:
        return f"does not work here: {facts.errors['cv_bridge']}"
    return None if facts.has_cv_bridge else "is not installed"
