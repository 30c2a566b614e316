"""A node through faults in its worker, and through its own end."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from support.detector_node import RED, next_status, result_for, start_and_connect
from support.machine import processes, wait_for, worker_of
from support.ros import image, labels


@pytest.mark.extended
def test_it_stays_up_counts_lost_frames_and_names_its_backend(peer, saboteur, spotter):
    node, camera, results = start_and_connect(peer, model=spotter, device="cuda")
    for faults, number in enumerate([signal.SIGKILL, signal.SIGSTOP], 1):
        worker_of("cuda:0").send_signal(number)
        assert labels(result_for(peer, camera, results, image(RED))) == ["red"]
        _, values = next_status(peer, lambda _, values, faults=faults: values["worker_faults"] == str(faults))
        assert (values["rung"], values["frames_failed"]) == ("cudnn-fp16", "0")

    # The third fault on this back end steps down, and the retry then faults on the next.
    saboteur.inject("illegal address", "cudnn")
    results.clear()
    camera.publish(image(RED, 1))
    next_status(peer, lambda _, values: values["frames_failed"] == "1")
    assert results == [] and "no result for a frame" in node.output
    saboteur.clear()
    # The first may wait for a load for so long that the node reports a silent camera.
    assert [labels(result_for(peer, camera, results, image(RED, number))) for number in (2, 3)] == [["red"]] * 2
    status, values = next_status(peer, lambda status, _: status.level == DiagnosticStatus.WARN)
    assert (values["rung"], values["precision"], values["fallback_reason"]) == ("cudnn-fp32", "fp32", "")
    assert "illegal memory access" in values["rung_reason"] and values["rung_reason"] in node.output
    assert status.message == f"on cudnn-fp32: {values['rung_reason']}" and node.process.poll() is None


def test_ctrl_c_on_the_launch_that_started_the_worker_costs_another_no_frame(peer, spotter):
    first = peer.launch("detect.launch.py", model=spotter, device="cpu", name="first")
    peer.until(lambda: "detecting on" in first.output)
    worker = worker_of("cpu")
    peer.launch("detect.launch.py", model=spotter, device="cpu")
    camera = peer.create_publisher(Image, "image", 10)
    results = peer.listen(Detection2DArray, "detector/detections")
    peer.connect(camera, results, image(RED))
    sent = 0
    ended = None
    # It goes on for longer than a worker without clients would stay.
    while ended is None or time.monotonic() < ended + 1.5:
        if sent == 5:
            os.killpg(first.process.pid, signal.SIGINT)
        camera.publish(image(RED, sent))
        sent += 1
        peer.until(lambda sent=sent: len(results) == sent)
        ended = ended or (None if first.process.poll() is None else time.monotonic())
    assert [(result.header.stamp.sec, labels(result)) for result in results] == [(n, ["red"]) for n in range(sent)]
    assert worker_of("cpu") == worker and next_status(peer)[1]["worker_faults"] == "0"
    assert first.process.returncode == 0 and "Traceback" not in first.output


@pytest.mark.parametrize(
    ("signals", "stage"),
    [
        ([signal.SIGINT] * 20, "loading"),
        ([signal.SIGTERM], "loading"),
        ([signal.SIGINT] * 20, "busy"),
        ([signal.SIGTERM], "busy"),
    ],
)
@pytest.mark.extended
def test_a_signal_ends_it_within_2_s_with_nothing_left(peer, slow_spotter, signals, stage):
    node = peer.run(model=slow_spotter)
    wait_for(lambda: processes("server"))
    if stage == "busy":
        camera = peer.create_publisher(Image, "image", 10)
        overlays = peer.listen(Image, "detector/image")
        peer.until(lambda: camera.publish(image(RED)) or overlays)
    # Fast DDS keeps a lock file open beside each segment that is the process's own.
    own = [file.path for file in psutil.Process(node.process.pid).open_files() if file.path.endswith("_el")]
    deadline = time.monotonic() + 2
    for number in signals:
        node.process.send_signal(number)
        time.sleep(0.005)
    assert node.process.wait(deadline - time.monotonic()) == 0
    assert "Traceback" not in node.output and "ERROR" not in node.output
    segments = [Path(path.removesuffix("_el")) for path in own if "port" not in path]
    assert segments and not any(segment.exists() for segment in segments)
    wait_for(lambda: not processes(), 5)
