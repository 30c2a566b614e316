"""The YOLO heads, raw and end to end, against plain ONNX Runtime. test/peers has the real tools' exports."""

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from jsk_dl_perception import Detector, InputError
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.graph.ir import Builder
from support import oracle
from support.exports import FRAME, constant_model, detect_on_cpu, load, saved, yolo
from support.machine import shared
from support.oracle import assert_same, clipped, corners_of, rows_of
from support.seeding import CANDIDATES, photo

HEAD_OF_LAYOUT = {"yolov5": "yolov5", "yolov8": "yolov8", "topk": "finished", "nms": "finished"}


def own_candidates(path, layout, classes, pixels=FRAME.pixels):
    """Return the rows above a score of 0.2 that the ONNX file beside a descriptor gives by itself."""
    session = oracle.session(path.with_suffix(".onnx"))
    dtype = np.float16 if "16" in session.get_inputs()[0].type else np.float32
    output = session.run(None, {"image": cv2.dnn.blobFromImage(pixels, 1 / 255).astype(dtype)})[0][0].astype("f4")
    if layout in ("topk", "nms"):
        return output[output[:, 4] > 0.2]
    if layout == "yolov8":
        output = output.T
        scores = output[:, 4 : 4 + classes]
    else:
        scores = output[:, 5 : 5 + classes] * output[:, 4:5]
    rows, class_ids = np.nonzero(scores > 0.2)
    return np.column_stack([corners_of(output[rows, :2], output[rows, 2:4]), scores[rows, class_ids], class_ids])


@pytest.mark.parametrize("classes", [1, 2, 3, 4])
@pytest.mark.parametrize("layout", HEAD_OF_LAYOUT)
def test_head_size_and_class_count_come_from_the_file(tmp_path, layout, classes):
    path = saved(yolo(layout, classes), tmp_path)
    model = load(path)
    assert (model.provenance.head, model.canvas.size, model.class_count) == (
        HEAD_OF_LAYOUT[layout],
        (416, 256),
        classes,
    )
    assert compile_model(model, "fp32").cpu_subgraph is None
    assert_same(detect_on_cpu(model)[: model.box_limit], own_candidates(path, layout, classes))


@pytest.mark.parametrize("layout", HEAD_OF_LAYOUT)
def test_an_export_with_fp16_pixels_runs_on_both_engines(tmp_path, on_device, layout):
    path = saved(yolo(layout, 2, half=True), tmp_path)
    expected = clipped(own_candidates(path, layout, 2), FRAME.pixels)
    with Detector(tmp_path / "m.onnx", **CANDIDATES, **on_device) as detector:
        found = rows_of(detector.detect(FRAME.pixels, "rgb8"))
    assert_same(found, expected, least=max(0.25, expected[:, 4].min() + 0.02))


def test_a_grey_export(tmp_path):
    proto = yolo("yolov8", 2, channels=1)
    expected = own_candidates(saved(proto, tmp_path), "yolov8", 2, cv2.cvtColor(FRAME.pixels, cv2.COLOR_RGB2GRAY))
    assert_same(detect_on_cpu(load(tmp_path / "m.onnx")), expected)
    with pytest.raises(InputError, match=r"takes a grey image, but input\.channels is rgb"):
        load(saved(proto, tmp_path, "input: {channels: rgb}"))


def with_decoding_inside(yolox):
    """Return YOLOX as it is exported with `decode_in_inference`."""
    builder = Builder(yolox)
    builder.nodes += yolox.graph.node
    op = builder.op
    raw = yolox.graph.output[0].name
    grid = np.float32(oracle.yolox_grid())
    centres = op("Mul", op("Add", builder.slice(raw, 0, 2, axis=2), grid[:, :2]), grid[:, 2:])
    sizes = op("Mul", op("Exp", builder.slice(raw, 2, 4, axis=2)), grid[:, 2:])
    op("Concat", centres, sizes, builder.slice(raw, 4, 85, axis=2), axis=2, output="decoded")
    return builder.finish(yolox.graph.input, [helper.make_tensor_value_info("decoded", TensorProto.FLOAT, None)])


def test_yolox_with_its_decoding_inside_gives_the_same_boxes(tmp_path, on_device):
    raw = shared("models/onnx/yolox_nano.onnx")
    decoded = saved(with_decoding_inside(onnx.load(raw)), tmp_path)
    expected = oracle.yolox(oracle.session(raw), photo())
    for path in (raw, decoded):
        with Detector(path, precision="fp32", **on_device) as detector:
            assert_same(rows_of(detector.detect(photo())), expected)


@pytest.mark.parametrize("layout", ["yolov5", "yolov8"])
def test_keypoints_are_never_taken_for_classes(tmp_path, layout):
    proto = yolo(layout, 1, keypoint_values=6)
    for descriptor, missing_key in [("", "head"), (f"head: {layout}", "class_count")]:
        with pytest.raises(InputError, match=f"set `{missing_key}` in a descriptor"):
            load(saved(proto, tmp_path, descriptor))
    path = saved(proto, tmp_path, f"head: {layout}\nclass_count: 1")
    assert_same(detect_on_cpu(load(path)), own_candidates(path, layout, 1))


def test_end_to_end_rows_are_recognised_by_metadata_or_by_a_descriptor(tmp_path):
    row = [1, 2, 30, 40, 0.9, 1]
    outputs = {"out": [[row, [0] * 6]]}
    with pytest.raises(InputError, match="set `class_count`"):
        load(saved(constant_model(outputs), tmp_path, "head: finished"))
    by_metadata = load(saved(constant_model(outputs, end2end="True", names="['a', 'b']"), tmp_path))
    by_descriptor = load(saved(constant_model(outputs), tmp_path, "head: finished\nclass_count: 2"))
    for model in (by_metadata, by_descriptor):
        np.testing.assert_allclose(detect_on_cpu(model), [row])
