"""The base install on aarch64, under qemu-user. scripts/test-arm64 sets it up."""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.machine import jsk_dl, shared
from support.oracle import SCORE, matched
from support.real_models import MODELS

pytestmark = [
    pytest.mark.skipif("JSK_DL_TEST_ARM64" not in os.environ, reason="run scripts/test-arm64"),
    pytest.mark.timeout(900),
]


def run_python(*arguments, machine=""):
    """Run Python on aarch64, and return the finished process. The machine `-orin` has Python 3.10."""
    folder = Path(os.environ["JSK_DL_TEST_ARM64"])
    environment = {name: os.environ[name] for name in ("PATH", "HOME", "JSK_DL_RUNTIME_DIR")}
    environment |= {"PYTHONPATH": str(folder / f"site{machine}"), "JSK_DL_TIMEOUT_SCALE": "10"}
    command = [folder / f"python{machine}", *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd="/", text=True, capture_output=True, check=False)


def run_emulated(*arguments, machine=""):
    """Run `jsk-dl` on aarch64, and return the finished process, which must have printed something."""
    result = run_python("-m", "jsk_dl_perception", *arguments, machine=machine)
    assert result.stdout, result.stderr
    return result


def rows_by_frame(result):
    """Yield the rows of each frame in the JSON that `detect` printed."""
    for frame in json.loads(result.stdout)["frames"]:
        rows = [[*each["box"], each["score"], each["class_id"]] for each in frame["detections"]]
        yield np.array(rows).reshape(-1, 6)


def score_differences(rows, others):
    """Yield, for each row that scores 0.25 or more, how far its match's score is off, or 1 if it has no match."""
    for row in rows[rows[:, SCORE] >= 0.25]:
        matches = [other for other in others if matched(row[None], other[None], least_score=0) == [True]]
        yield min((abs(match[SCORE] - row[SCORE]) for match in matches), default=1)


def test_the_doctor_passes_the_cpu_and_finds_no_gpu():
    report = json.loads(run_emulated("doctor", "--json", "-").stdout)
    print("measured:", report["facts"]["python"], report["facts"]["packages"])
    assert (report["facts"]["architecture"], report["rung"], report["problem"]["stage"]) == ("aarch64", "cpu", "driver")


@pytest.mark.parametrize("name", ["yolox_nano", "yolov8n", "ssd_mobilenet_v1", "yolo-fastest-1.1"])
def test_detect_finds_the_same_objects(name):
    model = shared(f"models/{MODELS[name].file}")
    # The threshold is below that of the comparison, so that a score on the edge loses no box.
    arguments = ("detect", shared("data/photos"), "--model", model, "--score-thresh", 0.2, "--json", "-")
    emulated = run_emulated(*arguments)
    native = jsk_dl(*arguments, "--device", "cpu")
    assert emulated.returncode == 0
    assert "Using the CPU" in emulated.stderr
    differences = []
    for emulated_rows, native_rows in zip(rows_by_frame(emulated), rows_by_frame(native), strict=True):
        differences += score_differences(emulated_rows, native_rows)
        differences += score_differences(native_rows, emulated_rows)
    print(f"measured: {name}: {len(differences)} boxes of both sides, scores at most {max(differences):.4f} apart")
    assert len(differences) >= 12
    assert max(differences) <= 0.03


def test_on_an_orin_onnx_runtime_alone_aborts():
    result = run_python("-c", "import onnxruntime", machine="-orin")
    assert result.returncode == -signal.SIGABRT
    assert "Assertion '__n < this->size()' failed" in result.stderr


def test_on_an_orin_detect_finds_the_dog():
    model = shared(f"models/{MODELS['yolov8n'].file}")
    arguments = ("detect", shared("data/photos/dog.jpg"), "--model", model, "--device", "cpu")
    result = run_emulated(*arguments, machine="-orin")
    assert result.returncode == 0
    assert "1 dog" in result.stdout


def test_on_an_orin_the_doctor_passes_the_cpu_and_names_the_power_mode():
    report = json.loads(run_emulated("doctor", "--device", "cpu", "--json", "-", machine="-orin").stdout)
    (cpu,) = (stage for stage in report["stages"] if stage["stage"] == "cpu")
    assert (report["facts"]["python"][:4], report["rung"], cpu["status"]) == ("3.10", "cpu", "ok")
    assert "only cores 0-3 of 0-7 are online in power mode 15W" in cpu["found"]
