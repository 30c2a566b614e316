"""Frames that DDS loses are counted, apart from those that the node drops."""

import os
import re
import shutil
import signal
import struct
import subprocess
import sys
from itertools import count
from types import SimpleNamespace

import pytest
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rclpy.qos import qos_profile_sensor_data
from rclpy.serialization import serialize_message
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from jsk_dl_perception.ros.inputs.losses import LossCounter
from jsk_dl_perception.ros.inputs.take import TakenMessage
from support.detector_node import next_status
from support.ros import image
from support.spotter import scene

SMALL = scene(("red", 8, 8), size=(32, 32))
# The queue holds five frames, and nothing takes them while a callback runs.
OVERFLOW = """
import time, rclpy
from sensor_msgs.msg import Image
from jsk_dl_perception.ros.inputs.executor import InputExecutor
from jsk_dl_perception.ros.inputs.subscription import ImageSubscription

def send(numbers):
    for number in numbers:
        frame = Image()
        frame.header.stamp.nanosec = number * 10**7
        camera.publish(frame)

def on_frame(message):
    received.append(message)
    send(range(20, 32) if len(received) == 20 else range(len(received), 20)[:1])

rclpy.init()
node = rclpy.create_node("node")
executor = InputExecutor()
executor.add_node(node)
received = []
camera = node.create_publisher(Image, "image", 50)
subscription = ImageSubscription(node, "image", on_frame, lambda: True)
subscription.update()
executor.start()
send([0])
while len(received) < 25:
    time.sleep(0.01)
executor.stop()
subscription.close()
print(subscription.losses.count, subscription.losses.explain_new_losses())
"""


@pytest.mark.extended
def test_a_stopped_node_reports_each_frame_that_it_has_missed(peer, spotter):
    # Each publisher numbers its own frames.
    cameras = [peer.create_publisher(Image, "image", qos_profile_sensor_data) for _ in range(2)]
    results = peer.listen(Detection2DArray, "detector/detections")
    node = peer.run(model=spotter)
    for camera in cameras:
        peer.connect(camera, results, image(SMALL))
    status, before = next_status(peer)
    assert (status.level, before["frames_lost"]) == (DiagnosticStatus.OK, "0")

    reports = peer.listen(DiagnosticArray, "/diagnostics")
    peer.until(lambda: reports)
    node.process.send_signal(signal.SIGSTOP)
    # More than Fast DDS's port holds.
    for data in [serialize_message(image(SMALL))] * 700:
        cameras[0].publish(data)
    node.process.send_signal(signal.SIGCONT)
    totals = count(int(before["frames_received"]) + 702, 2)

    def report_of_every_frame():
        # Only a later frame shows a loss, and Fast DDS may drop that too while the queue is full.
        for camera in cameras:
            camera.publish(image(SMALL, 1))
        _, values = next_status(peer)
        return int(values["frames_received"]) + int(values["frames_lost"]) == next(totals) and values

    after = peer.until(report_of_every_frame)
    assert int(after["frames_lost"]) >= 700 - 512
    # Only a report with new losses warns, and that may have been an earlier one.
    loss = re.compile(f"DDS has lost .* on {peer.get_namespace()}/image")
    warnings = peer.until(lambda: [each for report in reports for each in report.status if loss.match(each.message)])
    assert warnings[0].level == DiagnosticStatus.WARN and "DDS has lost" in node.output
    _, last = next_status(peer, lambda status, _: status.level == DiagnosticStatus.OK)
    assert int(last["frames_received"]) == int(last["frames_processed"]) + int(last["frames_dropped"])


@pytest.mark.parametrize(("middleware", "remedy"), [("fastrtps", "Large frames"), ("cyclonedds", "rmem_max")])
def test_frames_that_are_pushed_out_of_the_queue_are_lost(middleware, remedy):
    variables = os.environ | {"RMW_IMPLEMENTATION": f"rmw_{middleware}_cpp"}
    command = [sys.executable, "-c", OVERFLOW, "--ros-args", "-r", f"__ns:=/test_{os.getpid()}"]
    output = subprocess.check_output(command, env=variables, text=True, timeout=60)
    assert output.startswith("7 ") and remedy in output


@pytest.mark.parametrize(("free", "remedy"), [(60, "only 60 MB free"), (600, r"PROFILES_FILE=\S+_localhost.xml")])
def test_the_remedy_is_the_profile_if_there_is_room_for_it(monkeypatch, free, remedy):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free << 20))
    counter = LossCounter("/image")
    for number in (5, 8):
        counter.update(TakenMessage(memoryview(b""), b"", number))
    assert re.search(f"DDS has lost 2 frames on /image.*{remedy}", counter.explain_new_losses())
    assert counter.explain_new_losses() is None


@pytest.mark.parametrize(
    ("frames", "lost"),
    [
        ([*range(20), 23, 24, 26], 4),
        ([*range(20), *range(21, 41, 2)], 10),
        ([*range(20), 20.2, 20.95, 22], 0),
        ([*range(20), *range(200, 220)], 0),
        ([*range(20), *range(20)], 0),
        ([0] * 40, 0),
        ([0, 1, 5, 5.2, 9, 9.1, 14, 20, 21, 30, 30.3, 44], 0),
    ],
    ids=["gaps", "every other", "jitter", "a pause", "a rewind", "no stamps", "no steady rate"],
)
def test_without_sequence_numbers_only_a_steady_cameras_gaps_count(frames, lost):
    counter = LossCounter("/image")
    for frame in frames:
        data = b"\0\1\0\0" + struct.pack("<iI", *divmod(round(frame / 30 * 1e9), 10**9))
        counter.update(TakenMessage(memoryview(data), b"", None))
    assert counter.count == lost
