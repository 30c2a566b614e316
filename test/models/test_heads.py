"""Each head on a small file, against plain ONNX Runtime. test/peers has the real tools' exports."""

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from jsk_dl_perception import Detector, InputError
from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.graph.ir import walk_nodes
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.descriptor import HEADS
from jsk_dl_perception.models.heads import HEADS as ONNX_HEADS
from support import oracle
from support.exports import constant_model, finish, load, queries, saved, self_contained, yolo
from support.machine import shared
from support.networks import noise
from support.oracle import assert_same, clipped, rows_of, table_of
from support.real_models import MODELS
from support.seeding import CANDIDATES, photo

FRAME = noise(416, 256)
# Every class, no NMS.
ALL = DetectionParams(0.2, 1, 10_000, multi_label=True)


def own_rows(model, folder, layout, classes, pixels=FRAME.pixels):
    """The candidates that the file itself gives."""
    session = oracle.session(saved(model, folder).with_suffix(".onnx"))
    dtype = np.float16 if "16" in session.get_inputs()[0].type else np.float32
    table = session.run(None, {"image": cv2.dnn.blobFromImage(pixels, 1 / 255).astype(dtype)})[0][0].astype("f4")
    if layout in ("topk", "nms"):
        return table[table[:, 4] > 0.2]
    table = table.T if layout == "yolov8" else np.hstack([table[:, :4], table[:, 5:] * table[:, 4:5]])
    rows, ids = np.nonzero(table[:, 4 : 4 + classes] > 0.2)
    centres = table[rows, :2]
    sizes = table[rows, 2:4]
    return np.column_stack([centres - sizes / 2, centres + sizes / 2, table[rows, 4 + ids], ids])


@pytest.mark.parametrize("classes", [1, 2, 3, 4])
@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "topk", "nms"])
def test_head_size_and_class_count_come_from_the_file(tmp_path, layout, classes):
    proto = yolo(layout, classes)
    model = load(saved(proto, tmp_path))
    head = layout if layout.startswith("yolo") else "finished"
    assert (model.provenance.head, model.canvas.size, model.class_count) == (head, (416, 256), classes)
    assert (compile_model(model, "fp32").tail is None) == (layout != "nms")
    found = table_of(CpuRunner(model, 1).run(FRAME, ALL))[: model.box_limit]
    assert_same(found, own_rows(proto, tmp_path, layout, classes))


@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "topk", "nms"])
def test_an_export_with_fp16_pixels_runs_on_both_engines(tmp_path, on_device, layout):
    proto = yolo(layout, 2, half=True)
    expected = clipped(own_rows(proto, tmp_path, layout, 2), FRAME.pixels)
    with Detector(tmp_path / "m.onnx", **CANDIDATES, **on_device) as detector:
        assert_same(
            rows_of(detector.detect(FRAME.pixels, "rgb8")), expected, least=max(0.25, expected[:, 4].min() + 0.02)
        )


@pytest.mark.parametrize("name", [name for name, (file, *_) in MODELS.items() if file.endswith(".onnx")])
def test_renamed_tensors_change_nothing(tmp_path, name):
    proto = onnx.load(path := shared(f"models/{MODELS[name][0]}"))
    names = {value.name: f"t{index}" for index, value in enumerate([*proto.graph.output, proto.graph.input[0]])}
    for node in walk_nodes(proto.graph.node):
        node.input[:], node.output[:] = ([names.get(each, each) for each in side] for side in (node.input, node.output))
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        value.name = names.get(value.name, value.name)
    frame = Frame(photo("faces"), "bgr8")
    found, expected = (table_of(CpuRunner(load(each), 1).run(frame, ALL)) for each in (saved(proto, tmp_path), path))
    assert_same(found, expected, pixels=1e-3, score=1e-5)


def test_an_ssd_whose_scores_have_four_columns_too_is_settled_by_its_softmax(tmp_path):
    builder = Builder()
    builder.op("Softmax", np.log([[[0.1, 0.1, 0.1, 0.7]]]), output="a")
    builder.op("Exp", np.log([[[0.25, 0.25, 0.5, 1]]]), output="b")
    model = load(saved(finish(builder, ["a", "b"]), tmp_path))
    np.testing.assert_allclose(table_of(CpuRunner(model, 1).run(FRAME, ALL)), [[16, 16, 32, 64, 0.7, 2]], rtol=1e-5)


def test_a_grey_export(tmp_path):
    proto = yolo("yolov8", 2, depth=1)
    expected = own_rows(proto, tmp_path, "yolov8", 2, cv2.cvtColor(FRAME.pixels, cv2.COLOR_RGB2GRAY))
    assert_same(table_of(CpuRunner(load(tmp_path / "m.onnx"), 1).run(FRAME, ALL)), expected)
    with pytest.raises(InputError, match=r"takes a grey image, but input\.channels is rgb"):
        load(saved(proto, tmp_path, "input: {channels: rgb}"))


def test_yolox_with_its_decoding_inside_gives_the_same_boxes(tmp_path, on_device):
    path = shared("models/onnx/yolox_nano.onnx")
    builder = Builder(base := onnx.load(path))
    builder.nodes += base.graph.node
    grid = np.float32([(x, y, step) for step in (8, 16, 32) for y in range(416 // step) for x in range(416 // step)])
    op = builder.op
    parts = [builder.slice(base.graph.output[0].name, *span, 2) for span in ((0, 2), (2, 4), (4, 85))]
    boxes = op("Mul", op("Add", parts[0], grid[:, :2]), grid[:, 2:]), op("Mul", op("Exp", parts[1]), grid[:, 2:])
    op("Concat", *boxes, parts[2], axis=2, output="decoded")
    model = builder.finish(base.graph.input, [helper.make_tensor_value_info("decoded", TensorProto.FLOAT, None)])
    expected = oracle.yolox(oracle.session(path), photo())
    for each in (path, saved(model, tmp_path)):
        with Detector(each, precision="fp32", **on_device) as detector:
            assert_same(rows_of(detector.detect(photo())), expected)


@pytest.mark.parametrize(("name", "first"), [("ssdlite_pedestrian", 1), ("ssd_mobilenet_v1", 0)])
def test_tensorflows_exports_give_their_own_outputs(on_device, name, first):
    session = oracle.session(path := shared(f"models/onnx/{name}.onnx"))
    bgr = photo("faces")
    values = session.run(None, {session.get_inputs()[0].name: cv2.resize(bgr[..., ::-1], (300, 300))[None]})
    named = dict(zip((output.name.split(":")[0] for output in session.get_outputs()), values, strict=True))
    boxes, ids, scores = (
        named.get(f"detection_{part}", values[n])[0] for n, part in enumerate(("boxes", "classes", "scores"))
    )
    expected = np.column_stack([boxes[:, [1, 0, 3, 2]] * (bgr.shape[1::-1] * 2), scores, ids - first])
    with Detector(path, precision="fp32", score_thresh=0.2, **on_device) as detector:
        assert_same(rows_of(detector.detect(bgr)), clipped(expected, bgr), least=0.4)


@pytest.mark.parametrize("layout", ["yolov5", "yolov8"])
def test_keypoints_are_never_taken_for_classes(tmp_path, layout):
    proto = yolo(layout, 1, extras=6)
    for descriptor, key in [("", "head"), (f"head: {layout}", "class_count")]:
        with pytest.raises(InputError, match=f"set `{key}` in a descriptor"):
            load(saved(proto, tmp_path, descriptor))
    model = load(saved(proto, tmp_path, f"head: {layout}\nclass_count: 1"))
    assert_same(table_of(CpuRunner(model, 1).run(FRAME, ALL)), own_rows(proto, tmp_path, layout, 1))


@pytest.mark.parametrize("task", ["pose", "segment", "obb"])
def test_another_task_in_the_metadata_is_refused_unless_its_boxes_are_asked_for(tmp_path, task):
    proto = yolo("yolov8", 1, extras=6, task=task, names="{0: 'hand'}")
    with pytest.raises(InputError, match=f"exported for the task '{task}'" + ".* set `head`" * (task != "obb")):
        load(saved(proto, tmp_path))
    if task != "obb":
        assert load(saved(proto, tmp_path, "head: yolov8")).class_count == 1


@pytest.mark.parametrize(
    "outputs",
    [
        {"out": (1, 252, 8)},
        {"out": (1, 300, 6)},
        {"out": (1, 6, 84), "masks": (1, 32, 16, 16)},
        {"logits": (1, 1000)},
        {"scores": (1, 9, 3), "boxes": (1, 9, 4)},
    ],
)
def test_outputs_that_could_mean_anything_are_refused(tmp_path, outputs):
    with pytest.raises(InputError, match=r"not recognised from its outputs .* set `head`"):
        load(saved(constant_model({name: np.full(shape, 0.5) for name, shape in outputs.items()}), tmp_path))


def test_a_stated_head_settles_it_if_it_fits(tmp_path):
    model = constant_model({"scores": [[[0.1, 0.2, 0.7]]], "boxes": [[[0, 0.25, 0.5, 1]]]})
    found = table_of(CpuRunner(load(saved(model, tmp_path, "head: ssd")), 1).run(FRAME, DetectionParams(0.5, 0.5, 10)))
    np.testing.assert_allclose(found, [[0, 16, 32, 64, 0.7, 1]])
    with pytest.raises(InputError, match="not those of the head 'yolox'"):
        load(saved(model, tmp_path, "head: yolox"))
    with pytest.raises(InputError, match="it has 2 classes, but class_count is 3"):
        load(saved(model, tmp_path, "head: ssd\nclass_count: 3"))
    assert set(ONNX_HEADS) < set(HEADS)


def test_finished_rows_are_settled_by_metadata_or_by_a_descriptor(tmp_path):
    rows = {"out": [[[1, 2, 30, 40, 0.9, 1], [0] * 6]]}
    with pytest.raises(InputError, match="set `class_count`"):
        load(saved(constant_model(rows), tmp_path, "head: finished"))
    for metadata, descriptor in [
        ({"end2end": "True", "names": "['a', 'b']"}, ""),
        ({}, "head: finished\nclass_count: 2"),
    ]:
        model = load(saved(constant_model(rows, **metadata), tmp_path, descriptor))
        np.testing.assert_allclose(table_of(CpuRunner(model, 1).run(FRAME, ALL)), rows["out"][0][:1])


@pytest.mark.parametrize("sigmoid", [False, True])
def test_detrs_heads(tmp_path, sigmoid):
    proto = queries(sigmoid)
    frame = noise(64, 48)
    if sigmoid:
        with pytest.raises(InputError, match=r"detr, rt_detr, set `head`"):
            load(saved(proto, tmp_path))
    model = load(saved(proto, tmp_path, "head: rt_detr" * sigmoid))
    pixels = frame.pixels / 255 if sigmoid else (frame.pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    logits, boxes = oracle.session(tmp_path / "m.onnx").run(
        None, {"image": np.float32(pixels).transpose(2, 0, 1)[None]}
    )
    shares = np.exp(logits[0])
    scores = shares / (1 + shares) if sigmoid else shares[:, :3] / shares.sum(axis=1, keepdims=True)
    corners = np.hstack([boxes[0, :, :2] - boxes[0, :, 2:] / 2, boxes[0, :, :2] + boxes[0, :, 2:] / 2]) * [
        64,
        48,
        64,
        48,
    ]
    expected = np.column_stack([corners, scores.max(axis=1), scores.argmax(axis=1)])
    assert_same(table_of(CpuRunner(model, 1).run(frame, DetectionParams(0.2, 1, 100))), expected)


def test_the_older_rt_detr_export_has_two_classes_in_its_six_columns(tmp_path):
    builder = Builder()
    sampled = builder.op("Mul", builder.op("GridSample", "image", np.zeros((1, 1, 1, 2))), 0.0)
    builder.op("Add", builder.op("Reshape", sampled, [1, 3, 1]), [0.5, 0.25, 0.5, 0.25, 0.1, 0.9], output="out")
    model = load(saved(finish(builder, ["out"]), tmp_path))
    np.testing.assert_allclose(table_of(CpuRunner(model, 1).run(FRAME, ALL)), [[16, 8, 48, 24, 0.9, 1]] * 3)


def test_torchvisions_outputs_count_from_one_and_may_be_empty(tmp_path):
    model = load(saved(self_contained(0.5), tmp_path))
    assert (model.provenance.head, model.canvas.size, model.class_count) == ("torchvision", (8, 8), 2)
    runner = CpuRunner(model, 1)
    frame = noise()
    assert table_of(runner.run(frame, ALL)).shape == (0, 6)
    frame.pixels[:] = 0, 0, 255
    np.testing.assert_allclose(table_of(runner.run(frame, ALL)), [[8, 9, 10, 11, 1, 1]], atol=1e-3)


def detection_api(ids):
    """Its first and last box are the same one."""
    boxes = [[0, 0.25, 0.5, 1], [0, 0, 1, 1], [0, 0.25, 0.5, 1]]
    scores = [0.9, 0.8, 0.7]
    classes = (helper.make_node("NonMaxSuppression", ["b", "s"], [f"kept{index}"]) for index in range(2))
    return constant_model(
        {"detection_boxes": [boxes], "detection_scores": [scores], "detection_classes": [ids]}, *classes
    )


def test_the_detection_api_gives_a_box_its_second_class_only_with_multi_label(tmp_path):
    runner = CpuRunner(load(saved(detection_api([2, 2, 1]), tmp_path)), 1)
    expected = [[16, 0, 64, 32, 0.9, 1], [0, 0, 64, 64, 0.8, 1], [16, 0, 64, 32, 0.7, 0]]
    np.testing.assert_allclose(table_of(runner.run(FRAME, DetectionParams(0.5, 1, 10, multi_label=True))), expected)
    np.testing.assert_allclose(table_of(runner.run(FRAME, DetectionParams(0.5, 1, 10))), expected[:2])


def test_tensorflow_2_counts_its_classes_in_a_table_of_scores(tmp_path):
    outputs = {"boxes": [[[0, 0, 1, 1]]], "scores": [[0.9]], "classes": [[3]], "multiclass_scores": [[[0, 0, 0, 0.9]]]}
    model = load(saved(constant_model({f"detection_{name}": value for name, value in outputs.items()}), tmp_path))
    assert model.class_count == 3 and table_of(CpuRunner(model, 1).run(FRAME, ALL))[:, 5].tolist() == [2]


def test_a_class_id_past_the_count_is_an_error_and_not_a_lost_box(tmp_path):
    with pytest.raises(NotFiniteError):
        CpuRunner(load(saved(detection_api([2, 3, 1]), tmp_path)), 1).run(FRAME, DetectionParams(0.5, 1, 10))
    assert load(saved(detection_api([2, 3, 1]), tmp_path, "class_count: 3")).class_count == 3
