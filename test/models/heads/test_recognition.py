"""The choice among the heads."""

import numpy as np
import onnx
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.graph.ir import walk_nodes
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.descriptor import HEAD_NAMES
from jsk_dl_perception.models.heads import HEADS
from support.exports import constant_model, detect_on_cpu, load, saved
from support.machine import shared
from support.oracle import assert_same
from support.real_models import MODELS
from support.seeding import photo


def test_a_descriptor_can_name_every_head():
    assert {head.name for head in HEADS} < set(HEAD_NAMES)


def rename_input_and_outputs(graph):
    renamed = {value.name: f"t{index}" for index, value in enumerate([*graph.output, graph.input[0]])}
    for node in walk_nodes(graph.node):
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = renamed.get(value.name, value.name)


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.file.endswith(".onnx")])
def test_renamed_tensors_change_nothing(tmp_path, name):
    path = shared(f"models/{MODELS[name].file}")
    proto = onnx.load(path)
    rename_input_and_outputs(proto.graph)
    frame = Frame(photo("faces"), "bgr8")
    found = detect_on_cpu(load(saved(proto, tmp_path)), frame)
    assert_same(found, detect_on_cpu(load(path), frame), pixels=1e-3, score=1e-5)


@pytest.mark.parametrize(
    "shapes",
    [
        {"out": (1, 252, 8)},
        {"out": (1, 300, 6)},
        {"out": (1, 6, 84), "masks": (1, 32, 16, 16)},
        {"logits": (1, 1000)},
        {"scores": (1, 9, 3), "boxes": (1, 9, 4)},
    ],
)
def test_outputs_that_could_mean_anything_are_refused(tmp_path, shapes):
    with pytest.raises(InputError, match=r"not recognised from its outputs .* set `head`"):
        load(saved(constant_model({name: np.full(shape, 0.5) for name, shape in shapes.items()}), tmp_path))


def test_a_stated_head_is_used_if_it_fits(tmp_path):
    proto = constant_model({"scores": [[[0.1, 0.2, 0.7]]], "boxes": [[[0, 0.25, 0.5, 1]]]})
    params = DetectionParams(score_thresh=0.5, nms_thresh=0.5, max_detections=10)
    found = detect_on_cpu(load(saved(proto, tmp_path, "head: ssd")), params=params)
    np.testing.assert_allclose(found, [[0, 16, 32, 64, 0.7, 1]])
    with pytest.raises(InputError, match="not those of the head 'yolox'"):
        load(saved(proto, tmp_path, "head: yolox"))
    with pytest.raises(InputError, match="it has 2 classes, but class_count is 3"):
        load(saved(proto, tmp_path, "head: ssd\nclass_count: 3"))
