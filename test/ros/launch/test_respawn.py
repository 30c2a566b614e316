"""The nodes of pipeline.launch.py come back."""

import re
import signal
from types import SimpleNamespace

import psutil
import pytest
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from jsk_dl_perception.ros.launch import respawn
from support.detector_node import RED
from support.ros import image, labels


@pytest.mark.extended
def test_a_killed_node_comes_back_until_ctrl_c_and_a_wrong_one_does_not(peer, spotter, tmp_path):
    (tmp_path / "robot.yaml").write_text("cameras: {good: {image: image}, bad: {image: image, classes: [unicorn]}}")
    launch = peer.launch("pipeline.launch.py", config=tmp_path / "robot.yaml", model=spotter, device="cpu")
    camera = peer.create_publisher(Image, "good/image", 5)
    results = peer.listen(Detection2DArray, "good/detector/detections")
    peer.until(lambda: "bad.detector is not started again: a parameter or the model is wrong" in launch.output)
    for number in (1, 2):
        frame = image(RED, number)
        peer.publish_until(lambda frame=frame: results and results[-1].header == frame.header, camera, frame)
        assert labels(results[-1]) == ["red"]
        (node,) = psutil.Process(launch.process.pid).children()
        node.kill()
        peer.until(lambda number=number: launch.output.count("it is started again") == number)
    assert launch.stop() == 0
    started = [int(pid) for pid in re.findall(r"process started with pid \[(\d+)\]", launch.output)]
    assert len(started) in (3, 4) and not any(map(psutil.pid_exists, started))


def test_the_delay_grows_and_a_node_that_keeps_ending_is_given_up(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(respawn, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def delays(status, lifetime):
        on_exit = respawn.Respawn("node")
        found = []
        for _ in range(12):
            clock.now += lifetime
            event = SimpleNamespace(returncode=status, cmd=["node"], cwd=None, env=None)
            if not (timer := on_exit(event, SimpleNamespace(is_shutdown=False))):
                break
            found.append(timer.period)
        return found

    assert delays(-signal.SIGSEGV, 5) == [0.25, 0.5, 1, 2, 4, 4, 4, 4, 4]
    assert delays(1, 5) == [0.25, 0.5]
    assert delays(2, 100) == []
    assert delays(-signal.SIGKILL, 100) == delays(1, 100) == [0.25] * 12
