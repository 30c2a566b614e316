"""The stand-in for ONNX Runtime gives ONNX Runtime's results."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.numpy_session import NumpySession
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.model import PIXELS
from support.layers import LAYERS, pads_and_average_pools, with_layer
from support.networks import noise
from support.regions import random_boxes, with_pooling, with_proposals


def values(*shape):
    return np.random.default_rng(sum(shape)).random(shape, np.float32)


def one_operator(op_type, inputs, opset=13, **attributes):
    constants = [numpy_helper.from_array(np.asarray(value), f"input{index}") for index, value in enumerate(inputs)]
    node = helper.make_node(op_type, [constant.name for constant in constants], ["output"], **attributes)
    graph = helper.make_graph([node], "test", [], [helper.make_empty_tensor_value_info("output")], constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


IMAGE = values(2, 6, 11, 8) - 0.5
NMS = [values(2, 60, 4), values(2, 3, 60), np.int64([9]), np.float32([0.3]), np.float32([0.6])]
REGIONS = [IMAGE, np.float32([[1, 2, 9, 20], [3, 3, 3.5, 3.5], [-7, 15, 30, 40]]), [1, 0, 1]]
OPERATORS = [
    one_operator("Conv", [IMAGE, values(4, 6, 3, 2), values(4)], pads=[0, 1, 2, 0], strides=[2, 3]),
    one_operator("Conv", [IMAGE, values(4, 3, 3, 3)], group=2, dilations=[2, 1]),
    one_operator("Conv", [IMAGE, values(6, 1, 3, 3)], group=6, auto_pad="SAME_UPPER", strides=[2, 2]),
    one_operator("Conv", [IMAGE, values(6, 6, 2, 2)], auto_pad="SAME_LOWER"),
    one_operator("Conv", [IMAGE[..., 0], values(5, 6, 3)], auto_pad="VALID"),
    one_operator("MaxPool", [IMAGE], kernel_shape=[5, 5], pads=[2, 2, 2, 2]),
    one_operator("MaxPool", [IMAGE], kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
    one_operator("MaxPool", [IMAGE], kernel_shape=[2, 2], auto_pad="SAME_UPPER"),
    one_operator("BatchNormalization", [IMAGE, *values(4, 6)], opset=9, momentum=0.9),
    one_operator("Softmax", [IMAGE]),
    one_operator("Softmax", [IMAGE], opset=11),
    one_operator("Softmax", [IMAGE], opset=11, axis=2),
    one_operator("RoiAlign", REGIONS, opset=11, output_height=3, output_width=2, spatial_scale=0.5),
    one_operator("RoiAlign", REGIONS, opset=16, output_height=2, output_width=3, spatial_scale=0.5, sampling_ratio=2),
    one_operator("Sigmoid", [IMAGE * 500]),
    one_operator("NonMaxSuppression", NMS),
    one_operator("NonMaxSuppression", NMS[:4], center_point_box=1),
    one_operator("NonMaxSuppression", [*NMS[:4], np.float32([2])]),
]


def assert_same_results(graph, inputs):
    expected = open_session(graph, optimise=False).run(inputs)
    for found, wanted in zip(NumpySession(graph, why="").run(inputs), expected, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("graph", OPERATORS, ids=lambda graph: graph.graph.node[0].op_type)
def test_an_operator_of_our_own(graph):
    assert_same_results(graph, {})


# Before ONNX 1.24, the reference refuses a Pad that crops.
@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer is not pads_and_average_pools])
def test_the_layers_that_the_gpu_runs(layer):
    assert_same_results(with_layer(layer).graph, {PIXELS: noise().pixels[None]})


def test_an_rcnns_proposals_and_pooling():
    random = np.random.default_rng(0)
    boxes = random_boxes(random, 90, 100)
    proposals = with_proposals(
        [boxes], [random.normal(size=90)], pre_nms_count=50, count=48, nms_thresh=0.5, min_size=2
    )
    for model in (proposals, with_pooling()):
        assert_same_results(model.graph, {PIXELS: noise(*model.canvas.size).pixels[None]})


def test_an_unknown_operator_is_refused_with_both_causes():
    with pytest.raises(InputError, match=r"ONNX Runtime does not start \(it aborts\).*Mystery"):
        NumpySession(one_operator("Mystery", [IMAGE]), why="it aborts")
