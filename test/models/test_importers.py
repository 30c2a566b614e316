import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from safetensors.numpy import save

from jsk_dl_perception import InputError
from jsk_dl_perception.engines.base import NotFiniteError, Query
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.builder import Builder
from jsk_dl_perception.models.descriptor import HEADS
from jsk_dl_perception.models.heads import HEADS as ONNX_HEADS
from jsk_dl_perception.models.importers import import_model
from jsk_dl_perception.models.locate import locate
from support import spotter as spotters
from support.machine import shared
from support.real_models import MODELS

FRAME = Frame(spotters.scene(("green", 40, 0)), "bgr8")


def load(path):
    return import_model(locate(str(path)))


def saved(model, folder, descriptor=""):
    onnx.save(model, folder / "m.onnx")
    (folder / "m.yaml").write_text(f"weights: m.onnx\n{descriptor}")
    return folder / "m.yaml"


def constant_model(outputs, *extra_nodes):
    """A model of a 64x64 image whose outputs are fixed arrays."""
    builder = Builder()
    for name, value in outputs.items():
        builder.op("Identity", np.float32(value), output=name)
    model = builder.finish(
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 64, 64])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, np.shape(value)) for name, value in outputs.items()],
    )
    model.graph.node.extend(extra_nodes)
    return model


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("yolox_nano", ((416, 416), "bgr", "letterbox_top_left", 80, 0.65)),
        ("yolov8n", ((640, 640), "rgb", "letterbox", 80, 0.7)),
        ("ssd_mobilenet_v1", ((300, 300), "rgb", "stretch", 90, 0.6)),
        ("ssdlite_pedestrian", ((300, 300), "rgb", "stretch", 1, 1)),
        ("ultraface_rfb320", ((320, 240), "rgb", "stretch", 1, 0.3)),
        ("yolov3-tiny", ((416, 416), "rgb", "stretch", 80, 0.45)),
        ("yolo-fastest-1.1", ((320, 320), "rgb", "stretch", 80, 0.45)),
    ],
)
def test_the_head_is_recognised_from_the_file_and_not_its_name(name, facts, tmp_path):
    original = shared(f"models/{MODELS[name][0]}")
    for suffix in {original.suffix, ".cfg"}:
        (tmp_path / f"model{suffix}").symlink_to(original.with_suffix(suffix))
    model = load(tmp_path / f"model{original.suffix}")
    canvas = model.canvas
    assert (canvas.size, canvas.channels, canvas.resize, model.class_count, model.nms_thresh) == facts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", None, "cannot read the model .*No such file"),
        ("m.onnx", b"", "is empty"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.onnx", b"\n<!DOCTYPE html><html>404", "is a web page"),
        ("m.onnx", spotters.build().SerializeToString()[:900], "cut off"),
        ("m.pt", b"PK", "export it to ONNX"),
        ("m.engine", b"ftrt", "TensorRT"),
        ("m.tflite", b"TFL3", "format is not supported"),
        ("m.weights", bytes(40), r"needs m\.cfg beside it"),
        ("m.safetensors", bytes(40), "no safetensors file"),
        ("m.safetensors", save({"fc.weight": np.zeros(2)}), "only DETR"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_gets_the_next_step(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as raised:
        load(tmp_path / name)
    assert str(tmp_path / name) in str(raised.value)


def test_a_mistyped_catalog_name_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'yolox-nano'"):
        locate("yolox_nano")


def test_dynamic_axes_need_a_size_and_a_fixed_size_cannot_be_changed(tmp_path):
    model = spotters.build()
    with pytest.raises(InputError, match=r"fixed at \[64, 64\], but input.size is \[32, 32\]"):
        load(saved(model, tmp_path, "input: {size: 32}"))
    for value, axes in ((model.graph.input[0], (0, 2, 3)), (model.graph.output[0], (0, 2))):
        for axis in axes:
            value.type.tensor_type.shape.dim[axis].dim_param = "any"
    with pytest.raises(InputError, match=r"set `input\.size`"):
        load(saved(model, tmp_path))
    runner = CpuRunner(load(saved(model, tmp_path, "input: {size: [64, 64]}")), 1)
    assert runner.run(FRAME, Query(0.5, 0.5, 10))[:, [0, 1, 2, 3, 5]].tolist() == [[8, 0, 16, 8, 1]]


def test_a_pose_export_is_refused(tmp_path):
    model = spotters.build()
    helper.set_model_props(model, {"task": "pose"})
    with pytest.raises(InputError, match="exported for the task 'pose'"):
        load(saved(model, tmp_path))


@pytest.mark.parametrize(
    "outputs",
    [{"out": (1, 252, 8)}, {"out": (1, 300, 6)}, {"logits": (1, 1000)}, {"scores": (1, 9, 3), "boxes": (1, 9, 4)}],
)
def test_outputs_that_could_mean_anything_are_refused(tmp_path, outputs):
    with pytest.raises(InputError, match=r"not recognised from its outputs .* set `head`"):
        load(saved(constant_model({name: np.zeros(shape) for name, shape in outputs.items()}), tmp_path))


def test_a_stated_head_settles_it_if_it_fits(tmp_path):
    model = constant_model({"scores": [[[0.1, 0.2, 0.7]]], "boxes": [[[0, 0.25, 0.5, 1]]]})
    found = CpuRunner(load(saved(model, tmp_path, "head: ssd")), 1).run(FRAME, Query(0.5, 0.5, 10))
    np.testing.assert_allclose(found, [[0, 16, 32, 64, 0.7, 1]])
    with pytest.raises(InputError, match="not those of the head 'yolox'"):
        load(saved(model, tmp_path, "head: yolox"))
    assert set(ONNX_HEADS) < set(HEADS)


def detection_api(ids):
    """Its first and last box are the same one."""
    boxes, scores = [[0, 0.25, 0.5, 1], [0, 0, 1, 1], [0, 0.25, 0.5, 1]], [0.9, 0.8, 0.7]
    classes = (helper.make_node("NonMaxSuppression", ["b", "s"], [f"kept{index}"]) for index in range(2))
    return constant_model(
        {"detection_boxes": [boxes], "detection_scores": [scores], "detection_classes": [ids]}, *classes
    )


def test_the_detection_api_gives_a_box_its_second_class_only_with_multi_label(tmp_path):
    runner = CpuRunner(load(saved(detection_api([2, 2, 1]), tmp_path)), 1)
    expected = [[16, 0, 64, 32, 0.9, 1], [0, 0, 64, 64, 0.8, 1], [16, 0, 64, 32, 0.7, 0]]
    np.testing.assert_allclose(runner.run(FRAME, Query(0.5, 1, 10, multi_label=True)), expected)
    np.testing.assert_allclose(runner.run(FRAME, Query(0.5, 1, 10)), expected[:2])


def test_a_class_id_past_the_count_is_an_error_and_not_a_lost_box(tmp_path):
    with pytest.raises(NotFiniteError):
        CpuRunner(load(saved(detection_api([2, 3, 1]), tmp_path)), 1).run(FRAME, Query(0.5, 1, 10))
