"""What the ONNX importer does for every head: the input, the metadata and external data."""

import os

import onnx
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.images.encodings import Frame
from support import spotter as spotters
from support.exports import detect_on_cpu, load, saved, yolo

GREEN_SPOT = Frame(spotters.scene(("green", 40, 0)), "bgr8")
PARAMS = DetectionParams(score_thresh=0.5, nms_thresh=0.5, max_detections=10)


def test_dynamic_axes_need_a_size_and_a_fixed_size_cannot_be_changed(tmp_path):
    proto = spotters.build()
    with pytest.raises(InputError, match=r"fixed at \[64, 64\], but input.size is \[32, 32\]"):
        load(saved(proto, tmp_path, "input: {size: 32}"))
    for value, axes in ((proto.graph.input[0], (0, 2, 3)), (proto.graph.output[0], (0, 2))):
        for axis in axes:
            value.type.tensor_type.shape.dim[axis].dim_param = "any"
    with pytest.raises(InputError, match=r"set `input\.size`"):
        load(saved(proto, tmp_path))
    rows = detect_on_cpu(load(saved(proto, tmp_path, "input: {size: [64, 64]}")), GREEN_SPOT, PARAMS)
    assert rows[:, [0, 1, 2, 3, 5]].tolist() == [[8, 0, 16, 8, 1]]


def test_nodes_may_come_in_any_order_but_not_in_a_cycle(tmp_path):
    proto = spotters.build()
    expected = detect_on_cpu(load(saved(proto, tmp_path)), GREEN_SPOT, PARAMS)
    proto.graph.node.reverse()
    assert detect_on_cpu(load(saved(proto, tmp_path)), GREEN_SPOT, PARAMS).tolist() == expected.tolist() != []
    proto.graph.node[-1].input[0] = proto.graph.output[0].name
    with pytest.raises(InputError, match="its nodes form a cycle"):
        load(saved(proto, tmp_path))


def test_missing_external_data_is_named(tmp_path):
    path = tmp_path / "m.onnx"
    data = tmp_path / "m.data"
    onnx.save(spotters.build(), path, save_as_external_data=True, location=data.name, size_threshold=0)
    assert detect_on_cpu(load(path), GREEN_SPOT, PARAMS)[:, 5].tolist() == [1]
    data.write_bytes(data.read_bytes()[:99])
    with pytest.raises(InputError, match="its external data cannot be read"):
        load(path)
    data.unlink()
    with pytest.raises(InputError, match=r"its external data cannot be read .*m\.data"):
        load(path)


def save_with_external_data(folder):
    folder.mkdir(parents=True)
    onnx.save(spotters.build(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_external_data_may_be_a_link_in_a_folder_of_any_name(tmp_path, link):
    save_with_external_data(tmp_path / "source")
    installed = tmp_path / os.fsdecode(b"#?%20\x91\x96")
    installed.mkdir()
    for name in ("m.onnx", "m.data"):
        link(tmp_path / "source" / name, installed / name)
    assert detect_on_cpu(load(installed / "m.onnx"), GREEN_SPOT, PARAMS)[:, 5].tolist() == [1]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_model_cannot_name_data_outside_its_folder(tmp_path, is_absolute):
    save_with_external_data(tmp_path / "other")
    proto = onnx.load(tmp_path / "other/m.onnx", load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = str(tmp_path / "other/m.data") if is_absolute else "../other/m.data"
    (tmp_path / "own").mkdir()
    (tmp_path / "own/m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        load(tmp_path / "own/m.onnx")


def test_a_descriptor_in_a_linked_folder_finds_the_weights_above_its_target(tmp_path):
    save_with_external_data(tmp_path / "real")
    (tmp_path / "real/descriptors").mkdir()
    (tmp_path / "real/descriptors/m.yaml").write_text("weights: ../m.onnx")
    (tmp_path / "link").symlink_to("real/descriptors")
    (tmp_path / "m.onnx").write_text("beside the link")
    assert detect_on_cpu(load(tmp_path / "link/m.yaml"), GREEN_SPOT, PARAMS)[:, 5].tolist() == [1]


@pytest.mark.parametrize("task", ["pose", "segment"])
def test_an_export_without_the_outputs_of_its_task_is_refused_unless_the_boxes_are_asked_for(tmp_path, task):
    proto = yolo("yolov8", 1, keypoint_values=6, task=task, names="{0: 'hand'}")
    with pytest.raises(InputError, match="if it is one of yolov8, set `head`"):
        load(saved(proto, tmp_path))
    assert load(saved(proto, tmp_path, "head: yolov8")).class_count == 1


def test_a_task_that_finds_no_objects_is_refused(tmp_path):
    proto = yolo("yolov8", 1, task="classify", names="{0: 'hand'}")
    with pytest.raises(InputError, match="exported for the task 'classify'"):
        load(saved(proto, tmp_path))
