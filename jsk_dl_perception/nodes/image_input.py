"""The subscription to the camera, which follows its publishers' type and reliability."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CompressedImage, Image

_TOPIC = "image"
_TYPES = {"sensor_msgs/msg/Image": Image, "sensor_msgs/msg/CompressedImage": CompressedImage}
_LOOK_SECONDS, _PATIENCE_SECONDS = 0.2, 3.0
# The callback only keeps the newest frame. A deeper queue lets it count the drops that DDS would make unseen.
_DEPTH = 5


@dataclass(frozen=True)
class Arrival:
    """A frame still serialised, so that one that is dropped costs nothing more. `at` is on the steady clock."""

    data: bytes
    kind: Any
    at: float


class ImageInput:
    """A thread looks at the publishers, since a timer that woke the executor so often would cost an idle node 2%."""

    def __init__(self, node: Node, deliver: Callable[[Arrival], None]) -> None:
        self.topic: str = node.resolve_topic_name(_TOPIC)
        self._node, self._deliver = node, deliver
        self._subscription: Any = None
        self._form: tuple[Any, Any] | None = None
        self._heard = time.monotonic()
        # How far the node's clock has run since the last frame. It may be a simulation's, which stops and jumps.
        self._silence, self._clock = 0.0, self._now()
        self._closed, self._changed = threading.Event(), node.create_guard_condition(self._follow)
        self._follow()
        self._looking = threading.Thread(target=self._look, name="look", daemon=True)
        self._looking.start()

    def _look(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            if self._suitable() != self._form:
                self._changed.trigger()

    def _suitable(self) -> tuple[Any, Any]:
        """The type and the reliability to subscribe with."""
        now = self._form
        publishers = [info for info in self._node.get_publishers_info_by_topic(self.topic) if info.topic_type in _TYPES]
        if now and not publishers:
            return now
        kinds = [_TYPES[info.topic_type] for info in publishers] or [Image]
        # A reliable subscription hears nothing from a best-effort publisher; a best-effort one loses large frames.
        reliable = all(info.qos_profile.reliability == ReliabilityPolicy.RELIABLE for info in publishers)
        kind = now[0] if now and now[0] in kinds else kinds[0]
        return kind, ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT

    def _follow(self) -> None:
        kind, reliability = form = self._suitable()
        if form == self._form or self._closed.is_set():
            return
        self._unsubscribe()
        # DDS refuses a second type until the old subscription is really gone. The next call then succeeds.
        with suppress(rclpy_implementation.RCLError):
            self._subscription = self._node.create_subscription(
                kind,
                _TOPIC,
                lambda data: self._take(data, kind),
                QoSProfile(depth=_DEPTH, reliability=reliability),
                event_callbacks=_no_event_logging(),
                raw=True,
            )
            self._form = form

    def _take(self, data: bytes, kind: Any) -> None:
        self._heard, self._silence = time.monotonic(), 0.0
        self._deliver(Arrival(data, kind, self._heard))

    def _now(self) -> float:
        return float(self._node.get_clock().now().nanoseconds) * 1e-9

    def trouble(self) -> str | None:
        """Why no frames come, if none have for a while. Call it about once a second."""
        before, self._clock = self._clock, self._now()
        self._silence += min(max(self._clock - before, 0), _PATIENCE_SECONDS / 2)
        if time.monotonic() - self._heard < _PATIENCE_SECONDS:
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

    def close(self) -> None:
        """Unsubscribe for good."""
        self._closed.set()
        self._looking.join()
        self._node.destroy_guard_condition(self._changed)
        self._unsubscribe()

    def _unsubscribe(self) -> None:
        if self._subscription:
            self._node.destroy_subscription(self._subscription)
        self._subscription = self._form = None


def _no_event_logging() -> Any:
    # rclpy would warn that no messages will be received, a moment before `follow` mends it.
    try:
        from rclpy.event_handler import SubscriptionEventCallbacks
    except ImportError:
        from rclpy.qos_event import SubscriptionEventCallbacks
    return SubscriptionEventCallbacks(use_default_callbacks=False)
