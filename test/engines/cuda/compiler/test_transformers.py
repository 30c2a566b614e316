"""A transformer's layers against ONNX Runtime, and the steps that they become."""

import numpy as np
import pytest
from onnx import TensorProto

from jsk_dl_perception.engines.base import NotFiniteError
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.plan import Launch
from jsk_dl_perception.images.encodings import Frame
from support.networks import KEEP_ALL, Network, assert_agrees, prepare
from support.transformers import (
    tokens,
    top_k,
    with_fused_operators,
    with_selection,
    with_spoilt_values,
    with_transformer,
)

TENSOR_CORES = Hardware(use_tiles=True)
FP16_TOLERANCE = 3e-3


def count_kernels(plan, prefix):
    return sum(isinstance(step, Launch) and step.kernel.startswith(prefix) for step in plan.steps)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp16", FP16_TOLERANCE), pytest.param("fp32", 2e-5, marks=pytest.mark.extended)]
)
def test_a_decoder_layer_agrees_with_onnx_runtime(where, precision, tolerance):
    model = with_transformer()
    assert_agrees(prepare(where, model, precision), model, tolerance=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("use_cudnn", [True, False])
def test_a_long_sequence_agrees_with_onnx_runtime(use_cudnn):
    model = with_transformer(size=(25, 23))
    assert_agrees(prepare("gpu", model, "fp16", use_cudnn), model, tolerance=FP16_TOLERANCE)


@pytest.mark.parametrize("opset", [16, 18])
def test_its_layers_are_fused_and_the_sensitive_ones_stay_in_fp32(opset):
    plan = compile_model(with_transformer(opset), "fp16", TENSOR_CORES)
    assert plan.cpu_subgraph is None
    assert (count_kernels(plan, "attention"), count_kernels(plan, "layer_norm")) == (2, 2)
    # Beside two convolutions: queries, keys, values, two projections and the hidden layer.
    assert len(plan.convolutions) == 2 + 6
    # The sampling locations, the output, and the samples' weights, which are too few for tensor cores.
    assert count_kernels(plan, "matmul") == 3


def test_without_tensor_cores_attention_is_two_products_in_fp32():
    plan = compile_model(with_transformer(), "fp16")
    assert plan.cpu_subgraph is None
    assert (count_kernels(plan, "attention"), count_kernels(plan, "matmul")) == (0, 3 + 2 * 2)


@pytest.mark.extended
def test_attention_and_einsum_as_single_operators(where):
    model = with_fused_operators()
    plan = compile_model(model, "fp16", TENSOR_CORES)
    assert (plan.cpu_subgraph, count_kernels(plan, "attention")) == (None, 2)
    assert_agrees(prepare(where, model, "fp16"), model, tolerance=FP16_TOLERANCE)


def test_top_k_gathers_and_grid_sampling_agree_with_onnx_runtime(where):
    model = with_selection()
    assert compile_model(model, "fp32").cpu_subgraph is None
    assert_agrees(prepare(where, model), model)


@pytest.mark.extended
def test_one_nan_among_scores_locations_indices_or_keys_fails_the_frame(where):
    runner = prepare(where, with_spoilt_values(), "fp16")
    assert len(runner.run(Frame(np.zeros((4, 4, 3), np.uint8), "rgb8"), KEEP_ALL).rows) == 10
    for row in range(4):
        pixels = np.zeros((4, 4, 3), np.uint8)
        pixels[row, 2] = 255
        with pytest.raises(NotFiniteError):
            runner.run(Frame(pixels, "rgb8"), KEEP_ALL)


@pytest.mark.parametrize(
    ("op_type", "make"),
    [
        ("Mul", lambda net, x: net.op("Mul", top_k(net, x, 4)[1], 2**20 + 1)),
        ("Add", lambda net, x: net.op("Add", net.op("Cast", x, to=TensorProto.INT64), 1)),
        ("Mod", lambda net, x: net.op("Mod", x, 0.3, fmod=1)),
        ("Einsum", lambda net, x: net.op("Einsum", x, x, equation="bii,bjk->bjk")),
        ("GridSample", lambda net, _: net.op("GridSample", net.image, net.normal(1, 2, 2, 2), mode="bicubic")),
        (
            "GridSample",
            lambda net, _: net.op("GridSample", net.image, net.normal(1, 2, 2, 2), padding_mode="reflection"),
        ),
    ],
)
def test_what_the_kernels_would_get_wrong_is_left_to_onnx_runtime(op_type, make):
    net = Network()
    model = net.values_as_boxes(net.to_float(make(net, tokens(net)[1])))
    assert compile_model(model, "fp32").cpu_subgraph.first_op_type == op_type


def test_the_parts_of_a_layer_go_to_onnx_runtime_if_its_input_is_there():
    net = Network()
    x = net.op("Atan", tokens(net)[1])
    weights = net.op("Softmax", net.op("MatMul", x, x))
    model = net.values_as_boxes(net.op("Relu", net.op("MatMul", net.op("MatMul", weights, x), net.normal(48, 48))))
    nodes = compile_model(model, "fp16", TENSOR_CORES).cpu_subgraph.model.graph.node
    assert [node.op_type for node in nodes[:6]] == ["Atan", "MatMul", "Softmax", "MatMul", "MatMul", "Relu"]
