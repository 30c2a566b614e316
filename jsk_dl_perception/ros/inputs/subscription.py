"""Subscriptions that adapt to their publishers' type and QoS, and exist only while they are wanted."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CompressedImage, Image

from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.ros.inputs.executor import InputExecutor, LeftAloneGroup, Receiver
from jsk_dl_perception.ros.inputs.losses import SEE_MANUAL, LossCounter
from jsk_dl_perception.ros.inputs.take import AllocateBytes, TakenMessage, allocate_bytes
from jsk_dl_perception.ros.messages import RawMessage

_POLL_SECONDS = 0.2
# While messages come, the subscription already suits a publisher.
_RECEIVING_POLL_SECONDS = 1.0
_IMAGE_TYPES = {"sensor_msgs/msg/Image": Image, "sensor_msgs/msg/CompressedImage": CompressedImage}
# The callback only keeps the newest frame. In a shorter queue a burst of frames would be lost, and not dropped.
_IMAGE_QUEUE_DEPTH = 5
_VIDEO_TYPES = ("/FFMPEGPacket", "/CompressedVideo")
# A camera that sends nothing for so long is reported.
_SILENCE_SECONDS = 3.0


class NotYetAvailableError(DetectorError):
    """An input is missing, but may still come."""


class _Profile(NamedTuple):
    """The type and the QoS of a subscription."""

    message_type: Any
    reliability: ReliabilityPolicy
    durability: DurabilityPolicy


class AdaptiveSubscription:
    """Subscribes while `is_wanted()`, with the type and the QoS that suit the topic's publishers.

    `message_types` are the classes that it takes, by name. The first is assumed until there is a publisher. With
    `latched`, it asks for the message that a publisher has kept for latecomers. The node needs an `InputExecutor`.
    """

    def __init__(
        self,
        node: Node,
        topic: str,
        on_message: Callable[[RawMessage], None],
        is_wanted: Callable[[], bool],
        *,
        message_types: Mapping[str, Any],
        queue_depth: int,
        latched: bool = False,
    ) -> None:
        #: The full name, after remapping.
        self.topic: str = node.resolve_topic_name(topic)
        #: When the last message came, or the subscription was last not wanted.
        self.silent_since = time.monotonic()
        self._node = node
        self._executor: InputExecutor = node.executor
        self._unresolved_topic = topic
        self._on_message = on_message
        self._is_wanted = is_wanted
        self._message_types = message_types
        self._queue_depth = queue_depth
        self._latched = latched
        self._subscription: Any = None
        self._profile: _Profile | None = None
        self._closed = threading.Event()
        self._needs_update = node.create_guard_condition(self.update)
        # A timer that woke the executor so often would cost an idle node 2% of a core.
        self._poller = threading.Thread(target=self._poll_publishers, name="poll", daemon=True)
        self._poller.start()

    def update(self) -> None:
        """Subscribe, subscribe anew or unsubscribe now, as needed. Call it from one of the executor's callbacks."""
        if self._closed.is_set():
            return
        profile = self._wanted_profile()
        if profile == self._profile:
            return
        self._unsubscribe()
        if profile is not None:
            self._subscribe(profile)

    def close(self) -> None:
        """Unsubscribe for good."""
        self._closed.set()
        self._poller.join()
        self._node.destroy_guard_condition(self._needs_update)
        self._unsubscribe()

    def _poll_publishers(self) -> None:
        polled_at = time.monotonic()
        while not self._closed.wait(_POLL_SECONDS):
            now = time.monotonic()
            is_receiving = self._profile and now - self.silent_since < _POLL_SECONDS and self._is_wanted()
            if is_receiving and now - polled_at < _RECEIVING_POLL_SECONDS:
                continue
            polled_at = now
            if self._wanted_profile() != self._profile:
                self._needs_update.trigger()

    def _wanted_profile(self) -> _Profile | None:
        """Return the profile to subscribe with, or None if there should be no subscription."""
        if not self._is_wanted():
            self.silent_since = time.monotonic()
            return None
        current = self._profile
        known_types = self._message_types
        publishers = [
            info for info in self._node.get_publishers_info_by_topic(self.topic) if info.topic_type in known_types
        ]
        if current and not publishers:
            return current
        types = [known_types[info.topic_type] for info in publishers] or list(known_types.values())
        offers = [info.qos_profile for info in publishers]
        # A reliable subscription hears nothing from a best-effort publisher; a best-effort one loses large frames.
        reliable = all(qos.reliability == ReliabilityPolicy.RELIABLE for qos in offers)
        latched = self._latched and {qos.durability for qos in offers} == {DurabilityPolicy.TRANSIENT_LOCAL}
        return _Profile(
            message_type=current.message_type if current and current.message_type in types else types[0],
            reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE,
        )

    def _subscribe(self, profile: _Profile) -> None:
        # DDS refuses a second type until the old subscription is really gone. The next update then succeeds.
        with suppress(rclpy_implementation.RCLError):
            self._subscription = self._node.create_subscription(
                profile.message_type,
                self._unresolved_topic,
                lambda _: None,
                QoSProfile(depth=self._queue_depth, reliability=profile.reliability, durability=profile.durability),
                callback_group=LeftAloneGroup(),
                event_callbacks=_no_event_callbacks(),
            )
            self._executor.add_input(self._subscription, self._receiver(profile.message_type))
            self._profile = profile

    def _unsubscribe(self) -> None:
        if self._subscription:
            self._executor.remove_input(self._subscription)
            self._node.destroy_subscription(self._subscription)
        self._subscription = None
        self._profile = None

    def _receiver(self, message_type: Any) -> Receiver:
        """Return the receiver of a new subscription."""
        return Receiver(allocate_bytes, partial(self._receive, message_type))

    def _receive(self, message_type: Any, message: TakenMessage) -> None:
        now = time.monotonic()
        self.silent_since = now
        self._on_message(RawMessage(message.data, message_type, now))


class ImageSubscription(AdaptiveSubscription):
    """Subscribes to a camera's colour or depth, raw or compressed, and can say why no frames come.

    Raw frames are written into arrays from `allocate`.
    """

    def __init__(
        self,
        node: Node,
        topic: str,
        on_message: Callable[[RawMessage], None],
        is_wanted: Callable[[], bool],
        allocate: AllocateBytes = allocate_bytes,
    ) -> None:
        super().__init__(node, topic, on_message, is_wanted, message_types=_IMAGE_TYPES, queue_depth=_IMAGE_QUEUE_DEPTH)
        self._allocate = allocate
        self.losses = LossCounter(self.topic)
        # How far the node's clock has run since the last frame. It may be a simulation's, which stops and jumps.
        self._ros_silence = 0.0
        self._last_ros_time = self._ros_time()

    def explain_silence(self) -> str | None:
        """Return why no frames come, if none have for a while. Call it about once a second."""
        previous = self._last_ros_time
        self._last_ros_time = self._ros_time()
        # One jump of the clock is not enough to count as silence.
        self._ros_silence += min(max(self._last_ros_time - previous, 0), _SILENCE_SECONDS / 2)
        if not self._is_wanted():
            self._ros_silence = 0.0
            return None
        if time.monotonic() - self.silent_since < _SILENCE_SECONDS:
            return None

        types = {info.topic_type for info in self._node.get_publishers_info_by_topic(self.topic)}
        if not types:
            cause = f"nothing publishes {self.topic}"
        elif not types & _IMAGE_TYPES.keys():
            cause = f"{self.topic} carries {', '.join(sorted(types))}, not Image or CompressedImage"
            if any(name.endswith(_VIDEO_TYPES) for name in types):
                cause += ". Decode the video with image_transport's republish, or record it for replay.launch.py"
        elif self._node.get_parameter("use_sim_time").value and self._ros_silence < _SILENCE_SECONDS:
            # A paused bag is no fault.
            return None
        else:
            cause = f"{self.topic} has a publisher, but no frame has come for {_SILENCE_SECONDS:g} s"
            cause += f" (if it sends, DDS loses them all; {SEE_MANUAL})"
        return f"{cause}; image topics: {', '.join(self._image_topics_of_others()) or 'none'}"

    def _image_topics_of_others(self) -> list[str]:
        node = self._node
        own = {name for name, _ in node.get_publisher_names_and_types_by_node(node.get_name(), node.get_namespace())}
        return [name for name in published_topics(node, _IMAGE_TYPES) if name not in own]

    def _receiver(self, message_type: Any) -> Receiver:
        self.losses.restart()
        receiver = super()._receiver(message_type)
        return receiver._replace(allocate=self._allocate) if message_type is Image else receiver

    def _receive(self, message_type: Any, message: TakenMessage) -> None:
        self._ros_silence = 0.0
        self.losses.update(message)
        super()._receive(message_type, message)

    def _ros_time(self) -> float:
        return float(self._node.get_clock().now().nanoseconds) * 1e-9


def published_topics(node: Node, message_types: Mapping[str, Any]) -> list[str]:
    """Return the topics of these types that have a publisher."""
    topics = node.get_topic_names_and_types()
    return [name for name, types in topics if message_types.keys() & set(types) and node.count_publishers(name)]


def _no_event_callbacks() -> Any:
    # rclpy would warn that no messages will be received, a moment before `update` mends it.
    try:
        from rclpy.event_handler import SubscriptionEventCallbacks
    except ImportError:
        # Humble's name for the module.
        from rclpy.qos_event import SubscriptionEventCallbacks
    return SubscriptionEventCallbacks(use_default_callbacks=False)
