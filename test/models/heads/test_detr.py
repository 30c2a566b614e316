"""The heads of DETR and RT-DETR, against plain ONNX Runtime."""

import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.graph.ir import Builder
from support import oracle
from support.exports import detect_on_cpu, finish, load, queries, saved
from support.networks import noise
from support.oracle import assert_same, box_scale, corners_of

FRAME = noise(64, 48)


def run_plainly(path, pixels):
    """Return the exponentials of an export's logits, and its boxes in pixels."""
    logits, boxes = oracle.session(path).run(None, {"image": np.float32(pixels).transpose(2, 0, 1)[None]})
    return np.exp(logits[0]), corners_of(boxes[0, :, :2], boxes[0, :, 2:]) * box_scale(pixels)


def assert_finds(model, boxes, scores):
    found = detect_on_cpu(model, FRAME, DetectionParams(score_thresh=0.2, nms_thresh=1, max_detections=100))
    assert_same(found, np.column_stack([boxes, scores.max(axis=1), scores.argmax(axis=1)]))


def test_detr_takes_imagenets_pixels_and_scores_with_a_softmax(tmp_path):
    model = load(saved(queries(), tmp_path))
    pixels = (FRAME.pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    powers, boxes = run_plainly(tmp_path / "m.onnx", pixels)
    assert_finds(model, boxes, powers[:, :3] / powers.sum(axis=1, keepdims=True))


def test_an_unknown_successor_must_be_named_and_scores_with_a_sigmoid(tmp_path):
    proto = queries(sigmoid=True)
    with pytest.raises(InputError, match=r"detr, rt_detr, set `head`"):
        load(saved(proto, tmp_path))
    model = load(saved(proto, tmp_path, "head: rt_detr"))
    powers, boxes = run_plainly(tmp_path / "m.onnx", FRAME.pixels / 255)
    assert_finds(model, boxes, powers / (1 + powers))


def test_the_older_rt_detr_export_has_two_classes_in_its_six_columns(tmp_path):
    builder = Builder()
    zeros = builder.op("Mul", builder.op("GridSample", "image", np.zeros((1, 1, 1, 2))), 0.0)
    builder.op("Add", builder.op("Reshape", zeros, [1, 3, 1]), [0.5, 0.25, 0.5, 0.25, 0.1, 0.9], output="out")
    model = load(saved(finish(builder, ["out"]), tmp_path))
    np.testing.assert_allclose(detect_on_cpu(model), [[16, 8, 48, 24, 0.9, 1]] * 3)
