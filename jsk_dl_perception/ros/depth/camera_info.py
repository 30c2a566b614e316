"""The latest calibration on a camera_info topic. Its stamp does not matter."""

import re
from collections.abc import Callable
from functools import lru_cache

from rclpy.node import Node
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo

from jsk_dl_perception.geometry3d.camera import Calibration, Camera
from jsk_dl_perception.ros.depth.transforms import NotYetError
from jsk_dl_perception.ros.inputs.subscription import AdaptiveSubscription, Arrival

_TYPE = "sensor_msgs/msg/CameraInfo"
# The four bytes of CDR's byte order, and the eight of the stamp.
_ORDER = 4
_AFTER_STAMP = 12


def beside(image_topic: str) -> str:
    """Where image_transport has an image's camera_info."""
    return re.sub(r"/compressed(Depth)?$", "", image_topic).rpartition("/")[0] + "/camera_info"


def named_rectified(topic: str) -> bool:
    """As `image_rect_color` and `rect/image` are."""
    return bool(re.search(r"[/_]rect(ified)?([/_]|$)", topic))


class InfoInput(AdaptiveSubscription):
    """It listens until it has a message, even while the node rests, since there may be only one."""

    TYPES = {_TYPE: CameraInfo}  # noqa: RUF012
    DEPTH = 1
    LATCHED = True

    def __init__(self, node: Node, topic: str, awake: Callable[[], bool], on_news: Callable[[], None]) -> None:
        self._data = b""
        self._on_news = on_news
        super().__init__(node, topic, self._keep, lambda: not self._data or awake())

    @property
    def has_come(self) -> bool:
        """Whether there has been a message."""
        return bool(self._data)

    def _keep(self, arrival: Arrival) -> None:
        self._data = arrival.data[:_ORDER] + bytes(_AFTER_STAMP - _ORDER) + arrival.data[_AFTER_STAMP:]
        self._on_news()

    def camera(self, size: tuple[int, int], rectified: bool, setting: str) -> tuple[Camera, str]:
        """The camera of such images, and its frame. `setting` is the one that names this topic."""
        if self._data:
            return _read(self._data, self.topic, size, rectified)
        topics = self._node.get_topic_names_and_types()
        offered = [name for name, kinds in topics if _TYPE in kinds and self._node.count_publishers(name)]
        raise NotYetError(
            f"no CameraInfo has come on {self.topic}; set {setting}. Such topics: {', '.join(offered) or 'none'}"
        )


@lru_cache(maxsize=8)
def _read(data: bytes, topic: str, size: tuple[int, int], rectified: bool) -> tuple[Camera, str]:
    info = deserialize_message(data, CameraInfo)
    k, p, d = (tuple(map(float, numbers)) for numbers in (info.k, info.p, info.d))
    roi = info.roi.x_offset, info.roi.y_offset, info.roi.width, info.roi.height
    calibration = Calibration(topic, (info.width, info.height), k, p, d, info.distortion_model, roi)
    return calibration.camera(size, rectified), info.header.frame_id
