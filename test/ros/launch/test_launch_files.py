"""The launch files, through `ros2 launch`."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import cv2
import psutil
import pytest
from rcl_interfaces.srv import GetParameters
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from jsk_dl_perception.ros.launch.environment import has_leftover_localhost_only, node_environment
from support.machine import ROOT, shared
from support.ros import image, labels
from support.spotter import scene

PROFILE = "FASTRTPS_DEFAULT_PROFILES_FILE"


@pytest.mark.extended
def test_ssd_and_yolo_under_launch_testing(on_device, tmp_path):
    shared("data/video/vtest.avi")
    variables = {
        "JSK_DL_TEST_DEVICE": on_device["device"],
        "PYTHONPATH": f"{ROOT / 'test'}:{os.environ['PYTHONPATH']}",
        "ROS_LOG_DIR": str(tmp_path),
    }
    command = [sys.executable, "-m", "launch_testing.launch_test", Path(__file__).with_name("ssd_and_yolo_check.py")]
    result = subprocess.run(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    print(result.stdout)
    assert result.returncode == 0 and result.stdout.count("\nOK") == 2


def test_detect_forwards_only_what_is_given_and_applies_the_profile(peer, spotter, tmp_path):
    (tmp_path / "p.yaml").write_text("/**: {ros__parameters: {score_thresh: 0.1, max_detections: 2, device: cpu}}")
    arguments = {"label_names": "[no, 2, traffic light]", "score_thresh": 0.5, "params_file": tmp_path / "p.yaml"}
    launch = peer.launch("detect.launch.py", model=spotter, name="front", image="camera/raw", **arguments)
    camera = peer.create_publisher(Image, "camera/raw", 1)
    results = peer.listen(Detection2DArray, "front/detections")
    message = image(scene(("red", 0, 0), ("green", 40, 0), ("blue", 80, 0)))
    peer.publish_until(lambda: results, camera, message)
    assert labels(results[0]) == ["no", "2"]
    assert peer.call(GetParameters, "front/get_parameters", names=["score_thresh"]).values[0].double_value == 0.5
    (node,) = psutil.Process(launch.process.pid).children()
    # Fast DDS has read the profile only if the node has a segment of its size.
    segments = [Path(region.path) for region in node.memory_maps() if region.path.startswith("/dev/shm/fast")]
    assert any(segment.exists() and segment.stat().st_size > 1 << 26 for segment in segments)
    assert launch.stop() == 0 and "finished cleanly" in launch.output


@pytest.mark.parametrize("section", ["/**", "{name}", "/{name}"])
def test_launch_arguments_win_over_any_section_of_the_file(peer, tmp_path, section):
    name = peer.get_namespace()[1:]
    (tmp_path / "p.yaml").write_text(
        f"{section.format(name=name)}: {{ros__parameters: {{max_rate: 1.0, nms_thresh: 0.3}}}}"
    )
    arguments = {"max_rate": 2, "use_sim_time": "true", "autostart": "false", "score_tresh": 0.5}
    launch = peer.launch("detect.launch.py", name=name, namespace=None, params_file=tmp_path / "p.yaml", **arguments)
    names = ["max_rate", "nms_thresh", "use_sim_time"]
    rate, overlap, simulated = peer.call(GetParameters, f"/{name}/get_parameters", names=names).values
    assert (rate.double_value, overlap.double_value, simulated.bool_value) == (2, 0.3, True)
    assert "'score_tresh' is not used (did you mean 'score_thresh'?)" in launch.output


def test_the_example_parameter_file_loads(peer):
    peer.launch("detect.launch.py", params_file=ROOT / "config/detector.yaml", autostart="false")
    values = peer.call(GetParameters, "detector/get_parameters", names=["classes"]).values
    assert list(values[0].string_array_value) == ["person", "bicycle", "car"]


def test_a_users_own_dds_settings_are_left_alone():
    assert Path(node_environment({})[PROFILE]).name == "fastdds.xml"
    assert Path(node_environment({"ROS_LOCALHOST_ONLY": "1"})[PROFILE]).name == "fastdds_localhost.xml"
    for variable in (PROFILE, "FASTDDS_DEFAULT_PROFILES_FILE", "FASTDDS_BUILTIN_TRANSPORTS"):
        assert PROFILE not in node_environment({variable: "mine"})


@pytest.mark.parametrize(
    ("distro", "variable", "profile"),
    [
        ("humble", PROFILE, "fastdds_localhost.xml"),
        ("jazzy", PROFILE, "fastdds_localhost.xml"),
        ("kilted", "FASTDDS_DEFAULT_PROFILES_FILE", "fastdds.xml"),
        ("rolling", "FASTDDS_DEFAULT_PROFILES_FILE", "fastdds.xml"),
    ],
)
def test_the_profile_follows_what_each_distribution_reads(distro, variable, profile, tmp_path, monkeypatch):
    def profiles(**variables):
        added = node_environment({"ROS_DISTRO": distro, **variables})
        return {name: Path(value).name for name, value in added.items() if name.startswith("FAST")}

    assert profiles(ROS_LOCALHOST_ONLY="1") == {variable: profile}
    by_range = "fastdds.xml" if distro == "humble" else "fastdds_localhost.xml"
    assert profiles(ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST") == {variable: by_range}
    leftover = has_leftover_localhost_only({"ROS_DISTRO": distro, "ROS_LOCALHOST_ONLY": "1"})
    assert leftover == (profile == "fastdds.xml")
    monkeypatch.chdir(tmp_path)
    Path(f"DEFAULT_{variable.partition('_')[0]}_PROFILES.xml").touch()
    assert profiles() == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"score_thresh": "high"}, "score_thresh must be a number"), ({"params_file": "absent.yaml"}, "does not exist")],
)
def test_a_bad_argument_fails_the_launch(peer, arguments, message):
    launch = peer.launch("detect.launch.py", **arguments)
    assert launch.process.wait(60) == 1 and message in launch.output


def test_the_demo_prints_saves_and_exits_0(peer, spotter, tmp_path):
    cv2.imwrite(str(tmp_path / "1.png"), scene(("green", 40, 40)).astype("uint16") * 16 + 30_000)
    files = {"source": tmp_path / "1.png", "output": tmp_path / "seen.png"}
    launch = peer.launch("demo.launch.py", model=spotter, pixel_range="[30000, 34080]", **files)
    assert launch.process.wait(120) == 0 and "1.png: green 0.92" in launch.output
    assert (cv2.imread(str(tmp_path / "seen.png")) != scene(("green", 40, 40))).any()


@pytest.mark.parametrize(("argument", "message"), [("model", "cannot read the model"), ("source", "no such file")])
def test_a_demo_that_fails_says_so_with_its_status(peer, spotter, argument, message):
    launch = peer.launch("demo.launch.py", **{"model": spotter, argument: "absent.onnx"})
    assert launch.process.wait(120) == 1 and message in launch.output


def test_ros2_run_finds_train_ssd(tmp_path):
    command = ["ros2", "run", "jsk_dl_perception", "train_ssd.py", "--train-dataset-dir", tmp_path / "none"]
    result = subprocess.run([*command, "--out-dir", tmp_path / "out", "--gpu", "-1"], text=True, capture_output=True)
    message = (
        "none: no such folder" if find_spec("torch") else "this needs the `train` extra, but torch is not installed"
    )
    assert result.returncode != 0 and message in result.stderr
