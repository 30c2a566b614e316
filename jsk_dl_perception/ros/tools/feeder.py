"""The base of the nodes that send a detector one frame at a time, so that none is dropped however slow the model is."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node
from rclpy.publisher import Publisher

from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.ros.discovery import finding_all_local_processes
from jsk_dl_perception.ros.process import SPIN_SECONDS
from jsk_dl_perception.settings import DETECTOR, PixelRange

# Generous, since the model may be DETR on a small board.
_ANSWER_TIMEOUT_SECONDS = 180.0
_RESEND_SECONDS = 15.0
_POLL_SECONDS = 0.05


class Feeder(Node):  # type: ignore[misc]
    """A node that publishes a frame, and waits for the detector's answer before it sends the next."""

    def __init__(self, name: str) -> None:
        with finding_all_local_processes():
            super().__init__(name)
        #: For 16-bit image files, which go out with 8 bits.
        self.pixel_range: PixelRange = DETECTOR["pixel_range"].parse(self.text_parameter("pixel_range"))

    def text_parameter(self, name: str, default: object = "") -> str:
        """Declare a parameter that may be given in any type, and return its value as text."""
        return str(self.declare_parameter(name, default, ParameterDescriptor(dynamic_typing=True)).value)

    def spin_until(self, condition: Callable[[], object], timeout: float = math.inf) -> None:
        """Spin until the condition holds, or for `timeout` seconds."""
        self._spin(condition, timeout, SPIN_SECONDS)

    def poll_until(self, condition: Callable[[], object], timeout: float = math.inf) -> None:
        """Do as `spin_until` does, for a condition that may come to hold without a message, such as a discovery."""
        self._spin(condition, timeout, _POLL_SECONDS)

    def request(self, camera: Publisher, frame: Any, inboxes: Sequence[list[Any]], title: str) -> list[Any]:
        """Publish a frame, and return the message with its header from each list that a subscription fills.

        Raises DetectorError, which names the frame by its `title`, if no answer comes.
        """

        def is_answered() -> bool:
            return all(_keep_answers(inbox, frame) for inbox in inboxes)

        deadline = time.monotonic() + _ANSWER_TIMEOUT_SECONDS
        for inbox in inboxes:
            inbox.clear()
        while not is_answered():
            if time.monotonic() > deadline:
                raise DetectorError(f"the detector did not answer {title} in {_ANSWER_TIMEOUT_SECONDS:g} s")
            # Sent again after a long wait, since the detector may not have discovered this node the first time.
            camera.publish(frame)
            self.spin_until(is_answered, _RESEND_SECONDS)
        return [inbox[0] for inbox in inboxes]

    def _spin(self, condition: Callable[[], object], timeout: float, interval: float) -> None:
        deadline = time.monotonic() + timeout
        while not condition() and time.monotonic() < deadline:
            rclpy.spin_once(self, timeout_sec=interval)


def find_answer(inbox: list[Any], frame: Any) -> Any:
    """Return the latest message with the frame's stamp, or None. A 3D one has a frame_id of its own."""
    return next((answer for answer in reversed(inbox) if answer.header.stamp == frame.header.stamp), None)


def _keep_answers(inbox: list[Any], frame: Any) -> bool:
    """Drop the messages that do not have the frame's header, and return whether any is left."""
    inbox[:] = [answer for answer in inbox if answer.header == frame.header]
    return bool(inbox)
