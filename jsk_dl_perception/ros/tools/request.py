"""Showing a detector node one frame and waiting for its answer, so that none is dropped however slow the model is."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import rclpy
from rclpy.node import Node

from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.ros.process import WAIT_SECONDS

# Generous, since the model may be DETR on a small board.
_ANSWER_SECONDS = 180.0
_REPEAT_SECONDS = 15.0


def wait(node: Node, done: Callable[[], object], seconds: float = float("inf")) -> None:
    """Spin until it is done, or the time is up."""
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        rclpy.spin_once(node, timeout_sec=WAIT_SECONDS)


def ask(node: Node, camera: Any, message: Any, inboxes: Sequence[list[Any]], title: str) -> list[Any]:
    """Publish a frame, and take the message with its header from each list that a subscription fills."""

    def answered() -> bool:
        for inbox in inboxes:
            inbox[:] = [answer for answer in inbox if answer.header == message.header]
        return all(inboxes)

    deadline = time.monotonic() + _ANSWER_SECONDS
    for inbox in inboxes:
        inbox.clear()
    while not answered():
        if time.monotonic() > deadline:
            raise DetectorError(f"the detector did not answer {title} in {_ANSWER_SECONDS:g} s")
        # Sent again after a long wait, since the detector may not have discovered this node the first time.
        camera.publish(message)
        wait(node, answered, _REPEAT_SECONDS)
    return [inbox[0] for inbox in inboxes]
