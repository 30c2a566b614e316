import numpy as np
import onnx
import pytest
from safetensors.numpy import save

from jsk_dl_perception import InputError
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.locate import resolve_model
from support import spotter as spotters
from support.exports import load, saved
from support.machine import shared
from support.oracle import table_of
from support.real_models import MODELS

FRAME = Frame(spotters.scene(("green", 40, 0)), "bgr8")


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
        ("m.caffemodel", bytes(40), r"needs m\.prototxt beside it"),
        ("m.npz", b"PK\3\4", "cut off"),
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
        resolve_model("yolox_nano")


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
    assert table_of(runner.run(FRAME, DetectionParams(0.5, 0.5, 10)))[:, [0, 1, 2, 3, 5]].tolist() == [[8, 0, 16, 8, 1]]


def test_missing_external_data_is_named(tmp_path):
    onnx.save(spotters.build(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    assert table_of(CpuRunner(load(tmp_path / "m.onnx"), 1).run(FRAME, DetectionParams(0.5, 0.5, 10)))[
        :, 5
    ].tolist() == [1]
    (tmp_path / "m.data").write_bytes((tmp_path / "m.data").read_bytes()[:99])
    with pytest.raises(InputError, match="its external data cannot be read"):
        load(tmp_path / "m.onnx")
    (tmp_path / "m.data").unlink()
    with pytest.raises(InputError, match=r"its external data cannot be read .*m\.data"):
        load(tmp_path / "m.onnx")
