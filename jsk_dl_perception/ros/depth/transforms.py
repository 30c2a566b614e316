"""tf2's tree of frames, which starts afresh when time goes back."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import deserialize_message
from rclpy.time import Time
from tf2_msgs.msg import TFMessage
from tf2_py import BufferCore, TransformException

from jsk_dl_perception.errors import DetectorError, did_you_mean, one_line
from jsk_dl_perception.geometry3d.camera import Pose
from jsk_dl_perception.ros.inputs.subscription import AdaptiveSubscription, Arrival
from jsk_dl_perception.ros.inputs.timeline import Rewinds

_AUTHORITY = "jsk_dl_perception"


class NotYetError(DetectorError):
    """Something is missing that may still come."""


class _Moving(AdaptiveSubscription):
    TYPES = {"tf2_msgs/msg/TFMessage": TFMessage}  # noqa: RUF012
    DEPTH = 100


class Transforms:
    """tf2_ros's listener is not used: it does not see a bag loop without /clock, and it always takes all of /tf."""

    def __init__(self, node: Node, awake: Callable[[], bool], on_news: Callable[[], None]) -> None:
        self._node = node
        self._on_news = on_news
        #: A robot's /tf takes much of a core to read, so it is left alone until static transforms have not sufficed.
        self.needs_moving = False
        self._static: dict[str, Any] = {}
        self._reset()
        self.moving = _Moving(node, "/tf", self._take_moving, lambda: self.needs_moving and awake())
        kept = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._subscription = node.create_subscription(TFMessage, "/tf_static", self._take_static, kept)

    def _reset(self) -> None:
        buffer = BufferCore()
        for transform in self._static.values():
            buffer.set_transform_static(transform, _AUTHORITY)
        # One for each frame, since each publisher has a delay of its own.
        self._buffer = buffer
        self._rewinds = defaultdict[str, Rewinds](Rewinds)

    def _take_static(self, message: TFMessage) -> None:
        for transform in message.transforms:
            self._static[transform.child_frame_id] = transform
            self._buffer.set_transform_static(transform, _AUTHORITY)
        self._on_news()

    def _take_moving(self, arrival: Arrival) -> None:
        for transform in deserialize_message(arrival.data, TFMessage).transforms:
            stamp = transform.header.stamp.sec * 10**9 + transform.header.stamp.nanosec
            if self._rewinds[transform.child_frame_id].is_ahead_of(stamp):
                self._reset()
            self._rewinds[transform.child_frame_id].is_rewind(stamp)
            self._buffer.set_transform(transform, _AUTHORITY)
        self._on_news()

    def rewind(self, stamp: int) -> None:
        """The images have gone back to this stamp. If TF has done so first, what it has sent since is kept."""
        if any(frame.is_ahead_of(stamp) for frame in self._rewinds.values()):
            self._reset()

    def pose(self, target: tuple[str, int], source: tuple[str, int], fixed: str = "") -> Pose:
        """From one frame and stamp to another, given a frame that has not moved in between. Else the target's stamp."""
        # ROS 1's names may start with a slash, which tf2 refuses.
        to = target[0].lstrip("/")
        start = source[0].lstrip("/")
        fixed = fixed.lstrip("/")
        buffer, now, then = self._buffer, *(Time(nanoseconds=max(stamp, 0)) for _, stamp in (target, source))
        if to == start and not (fixed and now != then):
            return Pose()
        try:
            if fixed:
                found = buffer.lookup_transform_full_core(to, now, start, then, fixed)
            else:
                found = buffer.lookup_transform_core(to, start, now)
        except TransformException as error:
            self.needs_moving = True
            known = buffer._getFrameStrings()
            hints = "".join(did_you_mean(name, known, 0.75) for name in {to, start, fixed} if name not in known)
            raise NotYetError(f"TF does not lead from {start!r} to {to!r}: {one_line(error)}{hints}") from None
        turn = found.transform.rotation
        move = found.transform.translation
        return Pose((turn.x, turn.y, turn.z, turn.w), (move.x, move.y, move.z))

    def close(self) -> None:
        """Unsubscribe."""
        self.moving.close()
        self._node.destroy_subscription(self._subscription)
