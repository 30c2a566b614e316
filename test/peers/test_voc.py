"""VOC's AP, with its difficult objects, beside the evaluator that jsk_perception's training uses."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.machine import shared


@pytest.mark.parametrize("iou", [0.5, 0.75])
def test_voc100_scores_as_in_chainercv(iou, tmp_path):
    python = os.environ.get("JSK_DL_TEST_CHAINER")
    if not python:
        pytest.skip("needs ChainerCV: run scripts/test --peers")
    from support.scoring import read_voc_pairs, result_of

    folder = shared("data/voc100")
    saved = tmp_path / "found.json"
    model = "--model", shared("models/onnx/yolox_nano.onnx"), "--label-names", "coco", "--device", "cpu"
    result = result_of(
        "eval", folder / "JPEGImages", "--labels", folder, *model, "--iou-thresh", iou, "--save-coco", saved
    )
    names, pairs = read_voc_pairs(folder / "Annotations", saved)
    command = [python, "-I", Path(__file__).with_name("tools") / "voc_by_chainer.py"]
    given = json.dumps([iou, pairs], default=np.ndarray.tolist)
    all_points, eleven_points = np.array(json.loads(subprocess.check_output(command, input=given, text=True)))
    classes = sorted(result["metrics"]["per_class"], key=lambda each: names.index(each["name"]))
    assert [each["voc"]["all_points"] for each in classes] == pytest.approx(all_points, abs=1e-9)
    # ChainerCV's points 0.3, 0.6 and 0.7 are a hair too high, which shows only where a recall can equal them.
    is_comparable = np.array([each["objects"] % 5 != 0 for each in classes])
    ours = np.array([each["voc"]["11_points"] for each in classes])
    assert is_comparable.sum() > 10
    assert ours[is_comparable] == pytest.approx(eleven_points[is_comparable], abs=1e-9)
    print(f"measured: {all_points.mean():.6f} over all points")
    print(f"measured: {eleven_points.mean():.6f} over 11 points, and ours {ours.mean():.6f}")
