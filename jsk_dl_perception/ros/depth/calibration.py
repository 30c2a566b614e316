"""Subscribing to a camera's calibration."""

import re
from collections.abc import Callable
from functools import lru_cache

from rclpy.node import Node
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo

from jsk_dl_perception.geometry3d.camera import Calibration, Camera
from jsk_dl_perception.ros.inputs.subscription import AdaptiveSubscription, NotYetAvailableError, published_topics
from jsk_dl_perception.ros.messages import RawMessage, without_stamp
from jsk_dl_perception.settings import DepthSettings

_CAMERA_INFO_TYPES = {"sensor_msgs/msg/CameraInfo": CameraInfo}


class CameraInfoSubscription(AdaptiveSubscription):
    """Keeps the latest calibration on a topic, whatever its stamp.

    It subscribes until it has a message even while it is not wanted, since there may be only one.
    """

    def __init__(self, node: Node, topic: str, is_wanted: Callable[[], bool], on_input: Callable[[], None]) -> None:
        self._data = b""
        self._on_input = on_input
        super().__init__(
            node,
            topic,
            on_message=self._keep,
            is_wanted=lambda: not self.has_message or is_wanted(),
            message_types=_CAMERA_INFO_TYPES,
            queue_depth=1,
            latched=True,
        )

    @property
    def has_message(self) -> bool:
        """Whether a message has come."""
        return bool(self._data)

    def camera(self, size: tuple[int, int], rectified: bool, setting_name: str) -> tuple[Camera, str]:
        """Return the camera of such images, and its frame_id.

        Raises NotYetAvailableError, which names the setting for this topic, if no message has come.
        """
        if self.has_message:
            return _parse_camera_info(self._data, self.topic, size, rectified)
        candidates = ", ".join(published_topics(self._node, _CAMERA_INFO_TYPES)) or "none"
        raise NotYetAvailableError(
            f"no CameraInfo has come on {self.topic}; set {setting_name}. Such topics: {candidates}"
        )

    def _keep(self, message: RawMessage) -> None:
        # Without their stamps a camera's messages are all alike, and so are parsed only once.
        self._data = without_stamp(message.data)
        self._on_input()


@lru_cache(maxsize=8)
def _parse_camera_info(data: bytes, topic: str, size: tuple[int, int], rectified: bool) -> tuple[Camera, str]:
    info = deserialize_message(data, CameraInfo)
    calibration = Calibration(
        origin=topic,
        size=(info.width, info.height),
        k=tuple(map(float, info.k)),
        p=tuple(map(float, info.p)),
        d=tuple(map(float, info.d)),
        model=info.distortion_model,
        roi=(info.roi.x_offset, info.roi.y_offset, info.roi.width, info.roi.height),
    )
    return calibration.camera(size, rectified), info.header.frame_id


def camera_info_topic(image_topic: str) -> str:
    """Return the topic on which image_transport has an image's calibration."""
    namespace = re.sub(r"/compressed(Depth)?$", "", image_topic).rpartition("/")[0]
    return f"{namespace}/camera_info"


def is_rectified(role: str, topic: str, settings: DepthSettings) -> bool:
    """Return whether the `image` or the `depth` is free of lens distortion."""
    if settings.rectified == "auto":
        # As `image_rect_color` and `rect/image` are.
        return bool(re.search(r"[/_]rect(ified)?([/_]|$)", topic))
    return settings.rectified in (role, "both")
