"""The nodes of pipeline.launch.py come back."""

import json
import re
import signal
import subprocess
import sys

import psutil
import pytest
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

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


# Importing `launch` changes the logging of the whole process, so this runs in one of its own.
PRINT_DELAYS = """
import json, sys
from types import SimpleNamespace
from jsk_dl_perception.ros.launch import respawn

clock = SimpleNamespace(now=0)
respawn.time = SimpleNamespace(monotonic=lambda: clock.now)

def delays(status, lifetime):
    on_exit = respawn.Respawn("node")
    for _ in range(12):
        clock.now += lifetime
        event = SimpleNamespace(returncode=status, cmd=["node"], cwd=None, env=None)
        if not (timer := on_exit(event, SimpleNamespace(is_shutdown=False))):
            return
        yield timer.period

print(json.dumps([list(delays(*case)) for case in json.loads(sys.argv[1])]))
"""


def test_the_delay_grows_and_a_node_that_keeps_ending_is_given_up():
    delays_by_status_and_lifetime = {
        (-signal.SIGSEGV, 5): [0.25, 0.5, 1, 2, 4, 4, 4, 4, 4],
        (1, 5): [0.25, 0.5],
        (2, 100): [],
        (-signal.SIGKILL, 100): [0.25] * 12,
        (1, 100): [0.25] * 12,
    }
    cases = json.dumps(list(delays_by_status_and_lifetime))
    output = subprocess.check_output([sys.executable, "-c", PRINT_DELAYS, cases], text=True)
    assert json.loads(output.splitlines()[-1]) == list(delays_by_status_and_lifetime.values())
