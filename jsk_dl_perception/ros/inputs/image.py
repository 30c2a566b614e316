"""The subscription to a camera's colour or depth, and the reasons for its silence."""

import time
from collections.abc import Callable
from typing import Any

from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image

from jsk_dl_perception.ros.inputs.subscription import AdaptiveSubscription, Arrival

_TYPES = {"sensor_msgs/msg/Image": Image, "sensor_msgs/msg/CompressedImage": CompressedImage}
_PATIENCE_SECONDS = 3.0


class ImageInput(AdaptiveSubscription):
    """Raw or compressed, as the topic has it."""

    TYPES = _TYPES
    # The callback only keeps the newest frame. A deeper queue lets it count the drops that DDS would make unseen.
    DEPTH = 5

    def __init__(self, node: Node, topic: str, deliver: Callable[[Arrival], None], wanted: Callable[[], bool]) -> None:
        super().__init__(node, topic, deliver, wanted)
        # How far the node's clock has run since the last frame. It may be a simulation's, which stops and jumps.
        self._silence, self._clock = 0.0, self._now()

    def _take(self, data: bytes, kind: Any) -> None:
        self._silence = 0.0
        super()._take(data, kind)

    def _now(self) -> float:
        return float(self._node.get_clock().now().nanoseconds) * 1e-9

    def trouble(self) -> str | None:
        """Why no frames come, if none have for a while. Call it about once a second."""
        before = self._clock
        self._clock = self._now()
        self._silence += min(max(self._clock - before, 0), _PATIENCE_SECONDS / 2)
        if not self._wanted():
            self._silence = 0.0
            return None
        if time.monotonic() - self.heard_at < _PATIENCE_SECONDS:
            return None
        node = self._node
        types = {info.topic_type for info in node.get_publishers_info_by_topic(self.topic)}
        if not types:
            cause = f"nothing publishes {self.topic}"
        elif not types & _TYPES.keys():
            cause = f"{self.topic} carries {', '.join(sorted(types))}, not Image or CompressedImage"
        elif node.get_parameter("use_sim_time").value and self._silence < _PATIENCE_SECONDS:
            # A paused bag is no fault.
            return None
        else:
            cause = f"{self.topic} has a publisher, but no frame has come for {_PATIENCE_SECONDS:g} s"
        own = {name for name, _ in node.get_publisher_names_and_types_by_node(node.get_name(), node.get_namespace())}
        images = [name for name, kinds in node.get_topic_names_and_types() if _TYPES.keys() & set(kinds)]
        offered = [name for name in images if name not in own and node.count_publishers(name)]
        return f"{cause}; image topics: {', '.join(offered) or 'none'}"
