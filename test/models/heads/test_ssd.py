"""SSD's heads: the plain one, TFLite's, and that of TensorFlow's detection API."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from onnx import helper

from jsk_dl_perception import Detector
from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.graph.ir import Builder
from support import oracle
from support.exports import constant_model, detect_on_cpu, finish, load, saved
from support.machine import shared
from support.oracle import assert_same, box_scale, clipped, rows_of
from support.seeding import photo

WITHOUT_NMS = DetectionParams(score_thresh=0.5, nms_thresh=1, max_detections=10)


def test_scores_that_have_four_columns_too_are_told_by_their_softmax(tmp_path):
    builder = Builder()
    builder.op("Softmax", np.log([[[0.1, 0.1, 0.1, 0.7]]]), output="a")
    builder.op("Exp", np.log([[[0.25, 0.25, 0.5, 1]]]), output="b")
    model = load(saved(finish(builder, ["a", "b"]), tmp_path))
    np.testing.assert_allclose(detect_on_cpu(model), [[16, 16, 32, 64, 0.7, 2]], rtol=1e-5)


@pytest.mark.parametrize(("name", "first_id"), [("ssdlite_pedestrian", 1), ("ssd_mobilenet_v1", 0)])
def test_tensorflows_exports_give_their_own_outputs(on_device, name, first_id):
    path = shared(f"models/onnx/{name}.onnx")
    session = oracle.session(path)
    bgr = photo("faces")
    values = session.run(None, {session.get_inputs()[0].name: cv2.resize(bgr[..., ::-1], (300, 300))[None]})
    by_name = {output.name.split(":")[0]: value for output, value in zip(session.get_outputs(), values, strict=True)}
    # TFLite's outputs have no telling names, but a fixed order.
    boxes = by_name.get("detection_boxes", values[0])[0]
    class_ids = by_name.get("detection_classes", values[1])[0]
    scores = by_name.get("detection_scores", values[2])[0]
    expected = np.column_stack([boxes[:, [1, 0, 3, 2]] * box_scale(bgr), scores, class_ids - first_id])
    with Detector(path, precision="fp32", score_thresh=0.2, **on_device) as detector:
        assert_same(rows_of(detector.detect(bgr)), clipped(expected, bgr), least=0.4)


def detection_api(class_ids):
    """Return an export of two classes that gives three rows, of which the first and the last have the same box."""
    boxes = [[0, 0.25, 0.5, 1], [0, 0, 1, 1], [0, 0.25, 0.5, 1]]
    outputs = {"detection_boxes": [boxes], "detection_scores": [[0.9, 0.8, 0.7]], "detection_classes": [class_ids]}
    nms_of_each_class = [helper.make_node("NonMaxSuppression", ["b", "s"], [f"kept{index}"]) for index in range(2)]
    return constant_model(outputs, *nms_of_each_class)


def test_the_detection_api_gives_a_box_its_second_class_only_with_multi_label(tmp_path):
    model = load(saved(detection_api([2, 2, 1]), tmp_path))
    expected = [[16, 0, 64, 32, 0.9, 1], [0, 0, 64, 64, 0.8, 1], [16, 0, 64, 32, 0.7, 0]]
    np.testing.assert_allclose(detect_on_cpu(model, params=replace(WITHOUT_NMS, multi_label=True)), expected)
    np.testing.assert_allclose(detect_on_cpu(model, params=WITHOUT_NMS), expected[:2])


def test_tensorflow_2_counts_its_classes_in_its_multiclass_scores(tmp_path):
    outputs = {"boxes": [[[0, 0, 1, 1]]], "scores": [[0.9]], "classes": [[3]], "multiclass_scores": [[[0, 0, 0, 0.9]]]}
    model = load(saved(constant_model({f"detection_{name}": value for name, value in outputs.items()}), tmp_path))
    assert model.class_count == 3
    assert detect_on_cpu(model)[:, 5].tolist() == [2]


def test_a_class_id_past_the_count_is_an_error_and_not_a_lost_box(tmp_path):
    proto = detection_api([2, 3, 1])
    with pytest.raises(NotFiniteError):
        detect_on_cpu(load(saved(proto, tmp_path)), params=WITHOUT_NMS)
    assert load(saved(proto, tmp_path, "class_count: 3")).class_count == 3
