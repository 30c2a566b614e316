"""Each operator's lowering against ONNX Runtime."""

import numpy as np
import pytest

from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.operators import OPERATORS
from jsk_dl_perception.graph.regions import ROI_ALIGN, ROI_MAX_POOL, SELECT_PROPOSALS
from support.layers import LAYERS, dense, with_layer
from support.networks import Network, assert_agrees, prepare
from support.transformers import with_selection


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_agrees_with_onnx_runtime(where, layer):
    model = with_layer(layer)
    assert compile_model(model, "fp32").cpu_subgraph is None
    assert_agrees(prepare(where, model), model)


@pytest.mark.parametrize(("precision", "use_cudnn"), [("fp16", True), ("fp16", False), ("fp32", False)])
def test_convolutions_in_the_other_modes(where, precision, use_cudnn):
    model = with_layer(dense)
    assert_agrees(prepare(where, model, precision, use_cudnn), model, tolerance=3e-3 if precision == "fp16" else 2e-5)


def test_a_map_that_the_head_stores_first_is_still_right_for_the_backbone(where):
    net = Network()
    costly = net.conv(net.conv(net.image, 3, 16), 16, 16, (3, 3), group=16)
    backbone = net.op("Relu", costly)
    head = net.op("Transpose", costly)
    model = net.values_as_boxes(net.conv(backbone, 16, 4), head)
    assert_agrees(prepare(where, model), model)


def old_opset_model():
    net = Network(opset=9)
    x = net.op("Clip", net.slice(net.conv(net.image, 3, 16), 4, 12), min=-0.5, max=1.0)
    return net.values_as_boxes(net.op("Softmax", net.op("Upsample", x, np.float32([1, 1, 1, 2])), axis=3))


def test_operators_of_old_opsets(where):
    model = old_opset_model()
    assert compile_model(model, "fp32").cpu_subgraph is None
    assert_agrees(prepare(where, model), model)


def test_every_operator_is_tested_here():
    models = [old_opset_model(), with_selection(), *(with_layer(layer) for layer in LAYERS)]
    # test_regions.py has these, and test_transformers.py runs `with_selection`.
    ours = {ROI_ALIGN, ROI_MAX_POOL, SELECT_PROPOSALS}
    assert set(OPERATORS) - ours <= {node.op_type for model in models for node in model.graph.graph.node}


@pytest.mark.parametrize(
    ("opset", "op_type", "inputs", "attributes"),
    [
        (17, "Atan", [], {}),
        (17, "Resize", ["", np.float32([1, 1, 2, 2])], {"mode": "cubic"}),
        (18, "Resize", ["", np.float32([1, 1, 0.5, 0.5])], {"mode": "linear", "antialias": 1}),
        (17, "Pad", [[0, 0, 1, 1, 0, 0, 1, 1]], {"mode": "reflect"}),
        (11, "Softmax", [], {"axis": 1}),
    ],
)
def test_what_cannot_be_lowered_runs_on_onnx_runtime_and_is_named(where, opset, op_type, inputs, attributes):
    net = Network(opset)
    x = net.conv(net.image, 3, 8)
    model = net.values_as_boxes(net.conv(net.op(op_type, x, *inputs, **attributes), 8, 4), x)
    runner = prepare(where, model)
    assert_agrees(runner, model)
    summary = runner.plan.cpu_subgraph.summary if where == "emulated" else runner.backend.cpu_part
    assert f"starting at a {op_type}, run on the CPU with ONNX Runtime; 1 of them are convolutions" in summary
