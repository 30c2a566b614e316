"""cv_bridge, for the encodings that are not built in. Its ROS binaries fail under NumPy 2, so it is tried out first."""

from contextlib import suppress
from functools import cache
from importlib import import_module

from sensor_msgs.msg import Image

from ..capability.survey import survey
from ..errors import InputError, one_line
from ..images.encodings import Frame, check_size, to_frame

# By the number of channels. OpenCV's own types, such as 16UC3, have its order.
_LAYOUTS = {(3,): "bgr", (4,): "bgra"}


@cache
def _why_unusable() -> str | None:
    facts = survey("cpu", stages=["cv_bridge"])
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
