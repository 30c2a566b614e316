"""Ultralytics reads what `jsk-dl extract --format yolo` writes."""

import json
import os
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detector, oriented_boxes
from support.machine import shared
from support.scoring import command

ODD_NAMES = ['a "big", brown: dog #1', "自転車", "no", "007", *(f"[{number}]" for number in range(76))]


@pytest.mark.parametrize(
    ("task", "name", "image"),
    [
        ("detect", "yolov8n", "photos/dog.jpg"),
        ("segment", "yolov8n-seg", "photos/dog.jpg"),
        ("pose", "yolov8n-pose", "photos/person.jpg"),
        ("obb", "yolo26n-obb", "aerial/P1888.png"),
    ],
)
def test_ultralytics_reads_the_models_shapes(task, name, image, tmp_path):
    python = os.environ.get("JSK_DL_TEST_TORCH")
    if not python:
        pytest.skip("needs JSK_DL_TEST_TORCH, a Python with that tool")
    weights = shared(f"models/onnx/{name}.onnx")
    image = shared(f"data/{image}")
    pixels = cv2.imread(str(image))
    size = pixels.shape[1::-1]
    names = ODD_NAMES if task == "detect" else None
    (tmp_path / "names.txt").write_text("\n".join(ODD_NAMES))
    flags = ["--model", weights, "--device", "cpu", *(["--label-names", tmp_path / "names.txt"] if names else [])]
    with Detector(weights, device="cpu", label_names=names) as detector:
        command("extract", image, "-o", tmp_path / "out", "--format", "yolo", *flags)
        found = detector.detect(pixels)
    script = Path(__file__).with_name("tools") / "extracted_folder.py"
    subprocess.run([python, "-I", script, tmp_path / "out/data.yaml", task, tmp_path / "read.json"], check=True)
    result = json.loads((tmp_path / "read.json").read_text())
    read = result["images"][image.name]

    assert read["labels"] == found.labels != []
    if task == "segment":
        for polygon, mask in zip(read["polygons"], found.masks, strict=True):
            points = np.multiply(polygon, size).round().astype(np.int32)
            filled = cv2.fillPoly(np.zeros(mask.shape, np.uint8), [points], 1) > 0
            assert (filled & mask).sum() > 0.99 * mask.sum() and filled.sum() < 1.25 * mask.sum()
    elif task == "obb":
        corners = oriented_boxes.corners(found.oriented_boxes).clip(0, size)
        assert np.multiply(read["polygons"], size) == pytest.approx(corners, abs=0.01)
    else:
        centres, sides = (np.reshape(read["boxes"], (-1, 2, 2)) * size).transpose(1, 0, 2)
        assert np.hstack([centres - sides / 2, centres + sides / 2]) == pytest.approx(found.boxes, abs=0.01)
    if task == "pose":
        keypoints = np.multiply(read["keypoints"], (*size, 1))
        seen = found.keypoints[..., 2] >= 0.5
        assert np.array_equal(keypoints[..., 2], 2 * seen)
        assert keypoints[seen, :2] == pytest.approx(found.keypoints[seen, :2], abs=0.01)
        assert result["flip_idx"] == [0, *(index + step for index in range(1, 17, 2) for step in (1, 0))]
