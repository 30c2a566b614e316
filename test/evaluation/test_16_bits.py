"""Cameras that fill a part of their 16 bits, through the commands."""

import json

import cv2
import numpy as np
import pytest

from support import bags
from support.machine import shared
from support.scoring import command, result_of


@pytest.fixture
def twelve_bits(tmp_path):
    (tmp_path / "images").mkdir()
    cv2.imwrite(str(tmp_path / "images/a.png"), bags.picture(0).astype(np.uint16) * 16)
    return tmp_path / "images"


def test_a_packed_image_keeps_its_bits_and_each_range_has_its_own_checkpoint(twelve_bits, tmp_path, model):
    command("pack", twelve_bits, "-o", tmp_path / "b.mcap")
    for source in (twelve_bits, tmp_path / "b.mcap"):
        for pixel_range, count in (("auto", 1), ("full", 0), ("0,4095", 1), ("0,60000", 0)):
            result = result_of("eval", source, *model, "--pixel-range", pixel_range, "--checkpoints", tmp_path / "kept")
            assert sum(result["counts"].values()) == count


def test_extract_saves_what_the_model_saw(twelve_bits, tmp_path):
    command("extract", twelve_bits, "-o", tmp_path / "out", "--format", "none", "--pixel-range", "0,4080")
    assert np.array_equal(cv2.imread(str(tmp_path / "out/images/a.png"), cv2.IMREAD_UNCHANGED), bags.picture(0))


@pytest.mark.extended
def test_the_dog_is_found_by_a_10_bit_a_12_bit_and_a_thermal_camera(tmp_path, model):
    grey = cv2.imread(str(shared("data/photos/dog.jpg")), cv2.IMREAD_GRAYSCALE).astype(np.uint16)
    for name, pixels in {"10": grey * 4, "12": grey * 16, "thermal": grey * 3 + 7500, "full": grey * 257}.items():
        pixels[0, 0] = 65535
        cv2.imwrite(str(tmp_path / f"{name}.png"), pixels)
    printed = command("detect", tmp_path, "--device", "cpu", "--model", shared("models/onnx/yolov8n.onnx")).out
    assert ["1 dog" in line for line in printed.splitlines()] == [True] * 4


def test_a_checkpoint_from_before_pixel_range_is_run_again(twelve_bits, tmp_path, model):
    arguments = "eval", twelve_bits, *model, "--checkpoints", tmp_path / "kept"
    command(*arguments)
    (file,) = (tmp_path / "kept").iterdir()
    assert "run again" not in command(*arguments).log
    # Such a run saw a nearly black frame.
    with np.load(file) as stored:
        texts = json.loads(stored["texts"].tobytes())
        frames = stored["frames"]
        detections = stored["detections"][:0]
    del texts["follows_pixel_range"]
    frames["end"] = 0
    np.savez(file, texts=np.frombuffer(json.dumps(texts).encode(), "u1"), frames=frames, detections=detections)
    outcome = command(*arguments)
    assert "before 16-bit frames were scaled" in outcome.log and "1 red" in outcome.out
