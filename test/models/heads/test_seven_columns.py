"""Exports that end in an NMS and seven columns, against their own rows on plain ONNX Runtime."""

import cv2
import numpy as np
import onnx
import pytest

from jsk_dl_perception import Detector, InputError
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.graph.ir import Builder
from support import oracle
from support.exports import (
    FRAME,
    constant_model,
    detect_on_cpu,
    load,
    saved,
    seven_columns,
    with_output_changed,
)
from support.machine import shared
from support.networks import assert_agrees, prepare
from support.oracle import assert_same, clipped, rows_of
from support.seeding import photo

YOLOV7 = "image box class score"
#: For each order, the columns of x1, y1, x2, y2, the score and the class id.
COLUMNS = {
    YOLOV7: [1, 2, 3, 4, 6, 5],
    "image yx class score": [2, 1, 4, 3, 6, 5],
    "image box score class": [1, 2, 3, 4, 5, 6],
    "image class score box": [3, 4, 5, 6, 2, 1],
    "image class yx score": [3, 2, 5, 4, 6, 1],
}
UNIT_PIXELS = "input: {std: 255}"


def own_rows(folder, order=YOLOV7):
    (rows,) = oracle.session(folder / "m.onnx").run(None, {"image": cv2.dnn.blobFromImage(FRAME.pixels, 1 / 255)})
    return rows[:, COLUMNS[order]]


def found_with_its_own_settings(model, multi_label=False):
    params = DetectionParams(0.1, model.nms_thresh, max_detections=model.box_limit or 999, multi_label=multi_label)
    return detect_on_cpu(model, params=params)


@pytest.mark.parametrize("classes", [1, 4])
@pytest.mark.parametrize("nms", ["shifted", "every class", "agnostic"])
def test_yolov7s_rows_need_no_descriptor(tmp_path, nms, classes):
    model = load(saved(seven_columns(classes, nms=nms), tmp_path))
    assert (model.provenance.head, model.class_count) == ("finished", classes)
    assert_same(found_with_its_own_settings(model, multi_label=nms == "every class"), own_rows(tmp_path))
    assert compile_model(model, "fp16").cpu_subgraph is None


@pytest.mark.parametrize("nms", ["shifted", "agnostic"])
def test_both_engines_give_the_exports_own_rows(tmp_path, on_device, nms):
    path = saved(seven_columns(3, nms=nms), tmp_path, "head: finished")
    with Detector(path, precision="fp32", score_thresh=0.1, max_detections=1000, **on_device) as detector:
        found = rows_of(detector.detect(FRAME.pixels, "rgb8"))
    assert_same(found, clipped(own_rows(tmp_path), FRAME.pixels))


@pytest.mark.extended
def test_the_plans_kernels_agree_with_the_cpu(tmp_path):
    model = load(saved(seven_columns(3, size=(128, 96)), tmp_path))
    assert_agrees(prepare("emulated", model), model, FRAME, DetectionParams(0.1, 0.3, 100), tolerance=1e-4)


@pytest.mark.parametrize("order", list(COLUMNS)[1:])
def test_other_orders_are_read_once_the_pixels_are_stated(tmp_path, order):
    proto = seven_columns(3, order, "every class")
    if order != "image yx class score":
        for descriptor in ("", "head: finished"):
            with pytest.raises(InputError, match=r"not YOLOv7's export.* set `input\.std`"):
                load(saved(proto, tmp_path, descriptor))
    model = load(saved(proto, tmp_path, UNIT_PIXELS))
    assert_same(found_with_its_own_settings(model, multi_label=True), own_rows(tmp_path, order))


@pytest.mark.parametrize(
    "change",
    [
        lambda builder, rows: builder.op("Add", rows, [0.0, 0, 0, 0, 0, 1, 0]),
        lambda builder, rows: builder.op("Div", rows, [1.0, 416, 256, 416, 256, 1, 1]),
        lambda builder, rows: builder.op("Gather", rows, [0, 1, 3, 2, 4, 5, 6], axis=1),
    ],
    ids=["ids from 1", "fractions", "x1 x2 y1 y2"],
)
@pytest.mark.parametrize("has_batch_axis", [False, True])
def test_rows_that_are_not_what_the_nms_keeps_are_refused(tmp_path, change, has_batch_axis):
    proto = with_output_changed(seven_columns(3), change)
    if has_batch_axis:
        proto = with_output_changed(proto, lambda builder, rows: builder.op("Unsqueeze", rows, [0]))
    for head in ("", "head: finished", "head: yolov5", "head: yolov8"):
        with pytest.raises(InputError, match="export it"):
            load(saved(proto, tmp_path, f"{head}\nclass_count: 3\n{UNIT_PIXELS}"))


@pytest.mark.parametrize("head", ["", "finished", "yolov5", "yolox_decoded"])
@pytest.mark.parametrize("nest", [lambda rows: rows, lambda rows: [rows], lambda rows: [[rows]]], ids=["2", "3", "4"])
def test_the_rows_of_a_detection_output_layer_are_never_misread(tmp_path, head, nest):
    rows = [[0, 1, 0.9, 0.1, 0.2, 0.5, 1], [-1, 0, 0, 0, 0, 0, 0]]
    with pytest.raises(InputError, match="export it"):
        load(saved(constant_model({"detection_out": nest(rows)}), tmp_path, f"head: {head}\nclass_count: 2"))


def test_yolov6_may_reverse_and_scale_its_own_pixels(tmp_path):
    proto = seven_columns(3)
    saved(proto, tmp_path)
    expected = own_rows(tmp_path)
    builder = Builder(proto)
    builder.op("Mul", builder.op("Gather", "bgr", [2, 1, 0], axis=1), 1 / 255, output="image")
    builder.nodes += proto.graph.node
    proto.graph.input[0].name = "bgr"
    model = load(saved(builder.finish(proto.graph.input, proto.graph.output), tmp_path))
    assert (model.provenance.input.channels, model.provenance.input.std) == ("bgr", (1, 1, 1))
    assert_same(found_with_its_own_settings(model), expected)


def with_nms(builder, predictions):
    """Add an NMS and YOLOv7's columns after the 80 classes of a YOLOv8."""
    op = builder.op
    rows = op("Transpose", predictions, perm=[0, 2, 1])
    centres = builder.slice(rows, 0, 2, axis=2)
    halves = op("Mul", builder.slice(rows, 2, 4, axis=2), 0.5)
    boxes = op("Concat", op("Sub", centres, halves), op("Add", centres, halves), axis=2)
    scores = builder.slice(predictions, 4, 84)
    kept = op("NonMaxSuppression", boxes, scores, [100], [0.7], [0.25])
    indices = builder.to_float(kept)
    kept_boxes = op("GatherND", boxes, op("Gather", kept, [0, 2], axis=1))
    kept_scores = op("Reshape", op("GatherND", scores, kept), [-1, 1])
    return op("Concat", builder.slice(indices, 0, 1), kept_boxes, builder.slice(indices, 1, 2), kept_scores, axis=1)


@pytest.mark.extended
def test_real_weights_find_the_dog_and_the_bicycle(tmp_path, on_device):
    path = saved(with_output_changed(onnx.load(shared("models/onnx/yolov8n.onnx")), with_nms), tmp_path)
    for match_aspect in (False, True):
        with Detector(path, label_names="coco", match_aspect=match_aspect, **on_device) as detector:
            found = detector.detect(photo("dog"))
        assert {"dog", "bicycle"} <= set(found.labels)
        np.testing.assert_allclose(found.boxes[found.labels.index("dog")], [131, 221, 309, 541], atol=6)
