"""Listening to TF and looking up transforms, in a buffer that starts afresh when time goes back."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import deserialize_message
from rclpy.time import Time
from tf2_msgs.msg import TFMessage
from tf2_py import BufferCore, TransformException

from jsk_dl_perception.errors import did_you_mean, one_line
from jsk_dl_perception.geometry3d.camera import Pose
from jsk_dl_perception.ros.inputs.subscription import AdaptiveSubscription, NotYetAvailableError
from jsk_dl_perception.ros.messages import RawMessage
from jsk_dl_perception.stamps import RewindDetector

_AUTHORITY = "jsk_dl_perception"
_QUEUE_DEPTH = 100
# The frames that REP 105 fixes in the world, also with a robot's prefix or as `odom_combined`.
_WORLD_FRAME = re.compile(r"(^|[/_])(odom|map|world|earth)([/_]|$)")
# The frames of tracks. tf2 never forgets a frame, so a buffer that took these would grow without end.
_TRACK_FRAME = re.compile(r"/track_\d+$")
# A frame's motion is continued for at most so many nanoseconds past its last transform.
_MAX_EXTRAPOLATION = 300_000_000


class StampedFrameId(NamedTuple):
    """A TF frame at one time, in nanoseconds."""

    frame_id: str
    stamp: int


def tf2_name(frame_id: str) -> str:
    """Return a frame's name without the leading slash that ROS 1 allows and tf2 refuses."""
    return frame_id.lstrip("/")


def track_frame_id(node_name: str, track_id: int) -> str:
    """Return the name of a track's frame, from its node's full name."""
    return f"{tf2_name(node_name)}/track_{track_id}"


def _compose(outer: Pose, inner: Pose) -> Pose:
    """Return the transform that applies `inner` and then `outer`."""
    x, y, z, w = outer.rotation
    product = np.array([(w, -z, y, x), (z, w, -x, y), (-y, x, w, z), (-x, -y, -z, w)]) @ inner.rotation
    return Pose(tuple(product.tolist()), tuple(outer.apply(np.array([inner.translation]))[0].tolist()))


class TransformListener:
    """Subscribes to /tf_static, and to /tf while it is needed and `is_wanted()`. Each message calls `on_input`.

    tf2_ros's listener is not used: it does not see a bag loop without /clock, and it always takes all of /tf.
    """

    def __init__(self, node: Node, is_wanted: Callable[[], bool], on_input: Callable[[], None]) -> None:
        self._node = node
        self._on_input = on_input
        #: A robot's /tf takes much of a core to read, so it is left alone until static transforms have not sufficed.
        self.needs_dynamic = False
        self._static_by_child: dict[str, Any] = {}
        self._parent_of: dict[str, str] = {}
        self._reset_buffer()
        self._dynamic_subscription = AdaptiveSubscription(
            node,
            "/tf",
            on_message=self._on_dynamic,
            is_wanted=lambda: self.needs_dynamic and is_wanted(),
            message_types={"tf2_msgs/msg/TFMessage": TFMessage},
            queue_depth=_QUEUE_DEPTH,
        )
        latched = QoSProfile(depth=_QUEUE_DEPTH, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._static_subscription = node.create_subscription(TFMessage, "/tf_static", self._on_static, latched)

    def lookup(self, target: StampedFrameId, source: StampedFrameId, fixed_frame: str = "") -> Pose:
        """Return the transform from `source` to `target`. Raises NotYetAvailableError if TF does not have it.

        `fixed_frame` is one that has not moved between the two stamps. Without it, the target's stamp holds for both.
        """
        target_frame = tf2_name(target.frame_id)
        source_frame = tf2_name(source.frame_id)
        fixed_frame = tf2_name(fixed_frame)
        # The executor may replace it meanwhile.
        buffer = self._buffer
        target_time = Time(nanoseconds=max(target.stamp, 0))
        source_time = Time(nanoseconds=max(source.stamp, 0))
        if target_frame == source_frame and (not fixed_frame or target_time == source_time):
            return Pose()
        try:
            if fixed_frame:
                found = buffer.lookup_transform_full_core(
                    target_frame, target_time, source_frame, source_time, fixed_frame
                )
            else:
                found = buffer.lookup_transform_core(target_frame, source_frame, target_time)
        except TransformException as error:
            self.needs_dynamic = True
            known = buffer._getFrameStrings()
            unknown = {target_frame, source_frame, fixed_frame}.difference(known)
            hints = "".join(did_you_mean(name, known, 0.75) for name in unknown)
            raise NotYetAvailableError(
                f"TF does not lead from {source_frame!r} to {target_frame!r}: {one_line(error)}{hints}"
            ) from None
        rotation = found.transform.rotation
        translation = found.transform.translation
        return Pose((rotation.x, rotation.y, rotation.z, rotation.w), (translation.x, translation.y, translation.z))

    def fixed_frame_of(self, frame_id: str) -> tuple[str, bool]:
        """Return the frame in which this one's motion is measured, and whether its name says that it stands still.

        That is the nearest such ancestor, since `odom` does not jump as `map` does, or else the root of the tree.
        Raises NotYetAvailableError if TF does not know the frame.
        """
        frame = tf2_name(frame_id)
        if frame not in self._parent_of and frame not in list(self._parent_of.values()):
            raise NotYetAvailableError(f"TF has no frame {frame!r}")
        # A broken tree may have a loop.
        for _ in range(len(self._parent_of)):
            if frame not in self._parent_of:
                break
            frame = self._parent_of[frame]
            if _WORLD_FRAME.search(frame):
                return frame, True
        return frame, False

    def extrapolate(self, fixed_frame: str, source: StampedFrameId) -> tuple[Pose, float]:
        """Return a frame's pose in a fixed one, and by how many seconds that lies past what TF has.

        Raises NotYetAvailableError if TF is far behind, or does not have it.
        """
        latest = 0
        with suppress(TransformException):
            latest = self._buffer.get_latest_common_time(fixed_frame, tf2_name(source.frame_id)).nanoseconds
        lead = source.stamp - latest
        # Static transforms have the time 0.
        if not latest or not 0 < lead <= _MAX_EXTRAPOLATION:
            return self.lookup(StampedFrameId(fixed_frame, source.stamp), source), 0.0
        last = source._replace(stamp=latest)
        pose = self.lookup(StampedFrameId(fixed_frame, latest), last)
        with suppress(NotYetAvailableError):
            # It is taken to move as it did over the same time before.
            pose = _compose(pose, self.lookup(source._replace(stamp=latest - lead), last, fixed_frame))
        return pose, lead * 1e-9

    def rewind(self, stamp: int) -> None:
        """Forget what came before the images went back to this stamp. If TF went back first, nothing is lost."""
        if any(rewinds.would_rewind(stamp) for rewinds in self._rewinds_by_child.values()):
            self._reset_buffer()

    def update_subscription(self) -> None:
        """Subscribe to /tf or unsubscribe now, as needed."""
        self._dynamic_subscription.update()

    def close(self) -> None:
        """Unsubscribe for good."""
        self._dynamic_subscription.close()
        self._node.destroy_subscription(self._static_subscription)

    def _reset_buffer(self) -> None:
        buffer = BufferCore()
        for transform in self._static_by_child.values():
            buffer.set_transform_static(transform, _AUTHORITY)
        self._buffer = buffer
        # One for each frame, since each publisher has a delay of its own.
        self._rewinds_by_child: defaultdict[str, RewindDetector] = defaultdict(RewindDetector)

    def _note_parent(self, transform: Any) -> None:
        self._parent_of[tf2_name(transform.child_frame_id)] = tf2_name(transform.header.frame_id)

    def _on_static(self, message: TFMessage) -> None:
        for transform in message.transforms:
            self._note_parent(transform)
            self._static_by_child[transform.child_frame_id] = transform
            self._buffer.set_transform_static(transform, _AUTHORITY)
        self._on_input()

    def _on_dynamic(self, message: RawMessage) -> None:
        for transform in deserialize_message(bytes(message.data), TFMessage).transforms:
            if _TRACK_FRAME.search(transform.child_frame_id):
                continue
            self._note_parent(transform)
            stamp = transform.header.stamp.sec * 10**9 + transform.header.stamp.nanosec
            if self._rewinds_by_child[transform.child_frame_id].would_rewind(stamp):
                self._reset_buffer()
            self._rewinds_by_child[transform.child_frame_id].update(stamp)
            self._buffer.set_transform(transform, _AUTHORITY)
        self._on_input()
