import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import cv2
import pytest

import jsk_dl_perception
from support.machine import ROOT
from support.spotter import scene

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.extended
def test_an_installed_copy_works_without_ros_or_the_checkout(route, tmp_path, spotter):
    source = tmp_path / "source"
    site = tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "install", "*.egg-info"))
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "AMENT_PREFIX_PATH")}

    def run(*command):
        return subprocess.run(
            command, env=environment, cwd=tmp_path, check=True, text=True, stdout=subprocess.PIPE
        ).stdout

    if route == "wheel":
        run(*PIP, "wheel", *OFFLINE, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            run("git", "-C", source, *step)
        package = f"git+{source.as_uri()}"
    run(*PIP, "install", *OFFLINE, "--target", site, package)
    shutil.rmtree(source)
    environment["PYTHONPATH"] = str(site)

    cv2.imwrite(str(tmp_path / "red.png"), scene(("red", 0, 0)))
    assert run(site / "bin/jsk-dl", "detect", "red.png", "--model", spotter, "--device", "cpu") == "red.png: 1 red\n"
    assert "yolox-nano" in run(site / "bin/jsk-dl", "models")
    script = "from jsk_dl_perception.engines.cuda.compiler import program\n"
    script += "print(program.__file__, program.Program('fp16').source())"
    printed = run(sys.executable, "-c", script)
    assert printed.startswith(str(site)) and "__global__ void nms_suppress" in printed


def test_the_manifest_has_the_version_and_the_ros_dependencies():
    manifest = ElementTree.parse(ROOT / "package.xml")
    assert manifest.findtext("version") == jsk_dl_perception.__version__
    declared = {element.text for element in manifest.findall("exec_depend")}
    assert {"rclpy", "sensor_msgs", "vision_msgs", "cv_bridge", "launch"} <= declared
    # Ubuntu's Python has no venv module of its own, and Humble's rosbag2 cannot play an MCAP file by default.
    assert {"python3-venv", "rosbag2_storage_mcap"} <= declared
