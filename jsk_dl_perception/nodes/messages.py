"""Between ROS messages and the package's own types."""

from array import array
from collections.abc import Sequence

import cv2
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header
from vision_msgs.msg import LabelInfo, VisionClass

from ..images.compressed import decode_message
from ..images.depth import Depth, decode_depth, unpack_depth
from ..images.encodings import Frame, Pixels, UnknownEncodingError, to_frame, unpack
from .bridge import through_cv_bridge
from .cdr import split_image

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
