"""The shared memory into which a node takes its frames."""

import numpy as np
import pytest
from rclpy.serialization import serialize_message
from sensor_msgs.msg import Image

from jsk_dl_perception.ros.inputs.frame_pool import FramePool
from jsk_dl_perception.ros.inputs.take import MessageTaker
from jsk_dl_perception.ros.messages import RawMessage, read_frame
from jsk_dl_perception.worker.frame_memory import find_frame
from support.ros import encoded_image


@pytest.mark.parametrize("encoding", ["bgr8", "yuyv"])
def test_a_frame_lies_in_shared_memory_and_is_not_written_over_while_it_is_kept(peer, encoding):
    camera = peer.create_publisher(Image, "image", 1)
    subscription = peer.create_subscription(Image, "image", print, 1)
    peer.until(camera.get_subscription_count)
    taker = MessageTaker()
    messages = FramePool()
    converted = FramePool()

    def send(grey, side=64):
        message = encoded_image(np.full((side, side, 3), grey, np.uint8), encoding)
        camera.publish(message)
        taken = taker.take(subscription, messages.allocate)
        assert len(taken.data) >= len(message.data) and taken.data[:12] == serialize_message(message)[:12]
        return read_frame(RawMessage(taken.data, Image, 0), allocate=converted.allocate)[0]

    kept = [send(grey) for grey in range(40, 100, 10)]
    assert [frame.pixels.mean() for frame in kept] == pytest.approx(range(40, 100, 10), abs=2)
    assert [bool(find_frame(frame)) for frame in kept] == [True] * 4 + [False] * 2
    memories = [find_frame(frame).memory for frame in kept[:4]]
    kept.clear()
    assert all(find_frame(send(7)).memory in memories for _ in range(6))
    assert find_frame(send(7, side=256)).memory not in memories
    assert taker.take(subscription, messages.allocate) is None
