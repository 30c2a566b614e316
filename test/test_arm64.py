"""The base install on aarch64, under qemu-user. scripts/test-arm64 sets it up."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.machine import jsk_dl, shared
from support.oracle import matched
from support.real_models import MODELS

pytestmark = [
    pytest.mark.skipif("JSK_DL_TEST_ARM64" not in os.environ, reason="run scripts/test-arm64"),
    pytest.mark.timeout(900),
]


def emulated(*arguments):
    folder = Path(os.environ["JSK_DL_TEST_ARM64"])
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "JSK_DL_RUNTIME_DIR")}
    command = [folder / "python", folder / "site/bin/jsk-dl", *map(str, arguments)]
    options = {"env": kept | {"PYTHONPATH": str(folder / "site")}, "cwd": "/", "text": True, "capture_output": True}
    result = subprocess.run(command, check=False, **options)
    assert result.stdout, result.stderr
    return result


def rows_by_frame(result):
    frames = json.loads(result.stdout)["frames"]
    return [np.array([[*d["box"], d["score"], d["class_id"]] for d in f["detections"]]).reshape(-1, 6) for f in frames]


def test_the_doctor_passes_the_cpu_and_finds_no_gpu():
    report = json.loads(emulated("doctor", "--json", "-").stdout)
    print("measured:", report["facts"]["python"], report["facts"]["packages"])
    assert (report["facts"]["architecture"], report["rung"], report["problem"]["stage"]) == ("aarch64", "cpu", "driver")


@pytest.mark.parametrize("name", ["yolox_nano", "yolov8n", "ssd_mobilenet_v1", "yolo-fastest-1.1"])
def test_detect_finds_the_same_objects(name):
    # The threshold is below that of the comparison, so that a score on the edge loses no box.
    arguments = "detect", shared("data/photos"), "--model", shared(f"models/{MODELS[name][0]}"), "--score-thresh", 0.2
    there = emulated(*arguments, "--json", "-")
    here = jsk_dl(*arguments, "--device", "cpu", "--json", "-")
    assert there.returncode == 0 and "Using the CPU" in there.stderr
    gaps = []
    for pair in zip(rows_by_frame(there), rows_by_frame(here), strict=True):
        for rows, others in (pair, pair[::-1]):
            for row in rows[rows[:, 4] >= 0.25]:
                twins = [other for other in others if matched(row[None], other[None], least_score=0) == [True]]
                gaps.append(min((abs(twin[4] - row[4]) for twin in twins), default=1))
    print(f"measured: {name}: {len(gaps)} boxes of both sides, with scores at most {max(gaps):.4f} apart")
    assert len(gaps) >= 12 and max(gaps) <= 0.03
