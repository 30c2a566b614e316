"""The commands with an open-vocabulary model."""

import json

import cv2
import pytest

from support.networks import noise
from support.scoring import command, refusal, result_of


@pytest.fixture
def frames(tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(2):
        cv2.imwrite(str(tmp_path / "frames" / f"{number}.png"), noise(160, 120).pixels)
    return tmp_path / "frames"


def first_detections(frames, *flags):
    result = frames.with_name("found.json")
    command("detect", frames, *flags, "--json", result)
    return json.loads(result.read_text())["frames"][0]["detections"]


def test_detect_and_eval_use_the_words_and_the_models_threshold(owlvit, frames, tmp_path):
    model = ("--model", owlvit, "--label-names", "a dog", "--device", "cpu")
    found = first_detections(frames, *model, "--track")
    assert {each["label"] for each in found} == {"a dog"} and found[0]["track_id"] == 1
    assert 0.1 < found[-1]["score"] < 0.25

    left, top, right, bottom = found[0]["box"]
    labels = {
        "categories": [{"id": 1, "name": "dog"}],
        "images": [{"id": 1, "file_name": "0.png"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}],
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    metrics = result_of("eval", frames, "--labels", tmp_path / "labels.json", *model, "--class-map", "dog=a dog")[
        "metrics"
    ]
    assert metrics["AP50"] == pytest.approx(1)
    assert (metrics["working"]["score_thresh"], metrics["working"]["false_alarms"]) == (0.1, len(found) - 1)


def test_inspect_needs_no_words_and_writes_a_descriptor_that_holds_them(owlvit, frames, tmp_path):
    shown = result_of("inspect", owlvit)
    assert (shown["head"], shown["label_names"], shown["score_thresh"], shown["cpu_part"]) == ("owlvit", [], 0.1, None)
    command("inspect", owlvit, "--label-names", "a cup", "--write-descriptor", tmp_path / "cups.yaml")
    found = first_detections(frames, "--model", tmp_path / "cups.yaml", "--device", "cpu")
    assert {each["label"] for each in found} == {"a cup"}


def test_what_it_cannot_do_is_refused_with_the_reason(owlvit, frames, tmp_path):
    assert "train one on its pre-labels" in refusal("inspect", owlvit, "--export-onnx", tmp_path / "m.onnx")
    model = ("--model", owlvit, "--label-names", "a dog")
    assert "cannot be exported or quantised" in refusal("quantize", frames, *model, "-o", tmp_path / "m.onnx")
    assert "vocab.json" in refusal("detect", frames, *model, "--json", owlvit / "vocab.json")
