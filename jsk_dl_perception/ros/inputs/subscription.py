"""A subscription that follows its publishers' type and QoS, and exists only while it is wanted."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy

_LOOK_SECONDS = 0.2


@dataclass(frozen=True)
class Arrival:
    """A message still serialised, so that one that is dropped costs nothing more. `at` is on the steady clock."""

    data: bytes
    kind: Any
    at: float


class AdaptiveSubscription:
    """A thread looks at the publishers, since a timer that woke the executor so often would cost an idle node 2%."""

    #: The message classes that it takes, by name. The first is assumed until there is a publisher.
    TYPES: Mapping[str, Any]
    DEPTH: int
    #: Whether to ask for the message that a publisher has kept for latecomers.
    LATCHED = False

    def __init__(self, node: Node, topic: str, deliver: Callable[[Arrival], None], wanted: Callable[[], bool]) -> None:
        self.topic: str = node.resolve_topic_name(topic)
        self._node = node
        self._given = topic
        self._deliver = deliver
        self._wanted = wanted
        self._subscription: Any = None
        self._form: tuple[Any, Any, Any] | None = None
        #: When the last message came, or the subscription was last not wanted.
        self.heard_at = time.monotonic()
        self._closed, self._changed = threading.Event(), node.create_guard_condition(self.follow)
        self._looking = threading.Thread(target=self._look, name="look", daemon=True)
        self._looking.start()

    def _look(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            if self._suitable() != self._form:
                self._changed.trigger()

    def _suitable(self) -> tuple[Any, Any, Any] | None:
        """The type, the reliability and the durability to subscribe with."""
        if not self._wanted():
            self.heard_at = time.monotonic()
            return None
        now = self._form
        everyone = self._node.get_publishers_info_by_topic(self.topic)
        publishers = [info for info in everyone if info.topic_type in self.TYPES]
        if now and not publishers:
            return now
        kinds = [self.TYPES[info.topic_type] for info in publishers] or list(self.TYPES.values())
        offers = [info.qos_profile for info in publishers]
        # A reliable subscription hears nothing from a best-effort publisher; a best-effort one loses large frames.
        reliable = all(qos.reliability == ReliabilityPolicy.RELIABLE for qos in offers)
        latched = self.LATCHED and {qos.durability for qos in offers} == {DurabilityPolicy.TRANSIENT_LOCAL}
        return (
            now[0] if now and now[0] in kinds else kinds[0],
            ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
            DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE,
        )

    def follow(self) -> None:
        """Subscribe or unsubscribe now. It is for the executor's thread."""
        if self._closed.is_set() or (form := self._suitable()) == self._form:
            return
        self._unsubscribe()
        if form is None:
            return
        kind, reliability, durability = form
        # DDS refuses a second type until the old subscription is really gone. The next call then succeeds.
        with suppress(rclpy_implementation.RCLError):
            self._subscription = self._node.create_subscription(
                kind,
                self._given,
                lambda data: self._take(data, kind),
                QoSProfile(depth=self.DEPTH, reliability=reliability, durability=durability),
                event_callbacks=_no_event_logging(),
                raw=True,
            )
            self._form = form

    def _take(self, data: bytes, kind: Any) -> None:
        self.heard_at = now = time.monotonic()
        self._deliver(Arrival(data, kind, now))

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
