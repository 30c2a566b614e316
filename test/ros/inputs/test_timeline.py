"""Stamps and clocks, through real topics."""

import pytest
from rclpy.serialization import serialize_message
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image

from jsk_dl_perception.ros.messages import read_stamp
from jsk_dl_perception.stamps import RewindDetector
from support.detector_node import RED, next_status, result_for, set_parameters, start_and_connect
from support.ros import header, image


def stamped(seconds, nanoseconds=0, frame_id="camera"):
    message = image(RED)
    message.header = header(seconds, frame_id)
    message.header.stamp.nanosec = nanoseconds
    return message


def test_every_output_carries_exactly_the_frames_header(peer, spotter):
    _, camera, results = start_and_connect(peer, model=spotter)
    overlays = peer.listen(Image, "detector/image")
    peer.connect(camera, overlays, image(RED))
    for message in [stamped(2**31 - 1, 999_999_999, "/左 eye"), stamped(0, 0, ""), stamped(-5, 1), stamped(-5, 1)]:
        results.clear()
        overlay = result_for(peer, camera, overlays, message)
        (result,) = peer.until(lambda: results)
        assert [overlay.header, result.header, result.detections[0].header] == [message.header] * 3


def test_a_rewind_resets_the_rate_limit_and_a_late_frame_does_not(peer, spotter):
    _, camera, results = start_and_connect(peer, model=spotter)
    result_for(peer, camera, results, stamped(100))
    assert set_parameters(peer, max_rate=0.001).successful
    received = int(next_status(peer)[1]["frames_received"])
    results.clear()
    for message in (stamped(101), stamped(100, 980_000_000)):
        camera.publish(message)
    next_status(peer, lambda _, values: int(values["frames_received"]) == received + 2)
    peer.spin(0.3)
    assert results == []
    assert result_for(peer, camera, results, stamped(90)).header == header(90)


def test_a_rewind_is_judged_against_the_newest_stamp_since_the_last_one():
    rewinds = RewindDetector()
    stamps = [(0, 0), (9, 0), (8, 600_000_000), (8, 400_000_000), (8, 0), (1, 0), (2, 0)]
    found = [rewinds.update(read_stamp(serialize_message(stamped(*stamp)))) for stamp in stamps]
    assert found == [False, False, False, True, False, True, False]


@pytest.mark.extended
def test_a_paused_clock_is_no_stall_but_a_silent_camera_under_a_running_one_is(peer, spotter):
    clock = peer.create_publisher(Clock, "/clock", 1)
    node, camera, results = start_and_connect(peer, model=spotter, use_sim_time="true")
    clock.publish(Clock(clock=header(1000).stamp))
    peer.spin(0.5)
    result_for(peer, camera, results, image(RED))
    peer.spin(4.5)
    assert "no frame has come" not in node.output and next_status(peer)[0].message == "on cpu"
    seconds = iter(range(1001, 9999))
    peer.create_timer(0.2, lambda: clock.publish(Clock(clock=header(next(seconds)).stamp)))
    peer.until(lambda: "has a publisher, but no frame has come" in node.output)
