from itertools import pairwise

import numpy as np
import pytest
from onnx import TensorProto, helper

from jsk_dl_perception.engines.cuda.compiler.fusion import fold_batch_norm
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.plan import Convolution
from jsk_dl_perception.engines.cuda.compiler.schedule import plan_memory, schedule
from jsk_dl_perception.graph.folding import fold_constants
from jsk_dl_perception.graph.ir import Graph
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.model import PIXELS
from support.layers import dense, residual, with_layer
from support.networks import Network, noise


def kinds_after(model, *passes):
    """Apply the passes, check that ONNX Runtime gets the same outputs, and return the operators that are left."""
    graph = Graph.of(model.graph)
    for step in passes:
        graph = step(graph)
    changed = graph.extract(graph.nodes, graph.inputs, graph.outputs)
    before, after = (
        open_session(each, optimise=False).run({PIXELS: noise().pixels[None]}) for each in (model.graph, changed)
    )
    for expected, found in zip(before, after, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    return [node.op_type for node in graph.nodes]


def test_shape_arithmetic_is_computed_once():
    net = Network()
    x = net.conv(net.image, 3, 8)
    shape = net.op("Concat", net.op("Shape", x, end=2), net.op("Neg", [1]), axis=0)
    kinds = kinds_after(net.showing(net.op("Mul", net.op("Reshape", x, shape), net.op("Sqrt", 2.0))), fold_constants)
    assert not {"Shape", "Neg", "Sqrt", "ConstantOfShape"} & set(kinds)


def looping(net, x, limit):
    """A Loop that doubles `x` on each turn, and stacks what it had."""

    def value(name, kind):
        return helper.make_tensor_value_info(name, kind, None if kind == TensorProto.FLOAT else [])

    nodes = [
        helper.make_node("Add", ["carried", "carried"], ["doubled"]),
        helper.make_node("Add", ["doubled", x], ["seen"]),
        helper.make_node("Less", ["turn", net.constant(np.int64(limit - 1))], ["again"]),
    ]
    inputs = [value("turn", TensorProto.INT64), value("going", TensorProto.BOOL), value("carried", TensorProto.FLOAT)]
    outputs = [value("again", TensorProto.BOOL), value("doubled", TensorProto.FLOAT), value("seen", TensorProto.FLOAT)]
    arguments = [net.constant(np.int64(99)), net.constant(True), x]
    net.nodes.append(
        helper.make_node("Loop", arguments, ["last", "all"], body=helper.make_graph(nodes, "body", inputs, outputs))
    )
    return net.op("Div", "last", 2.0**limit), net.op("Div", "all", 2.0**limit)


@pytest.mark.parametrize(("turns", "convolved", "unrolled"), [(3, True, True), (3, False, False), (20, True, False)])
def test_a_short_loop_is_unrolled_where_a_convolution_follows(turns, convolved, unrolled):
    net = Network()
    last, stacked = looping(net, net.image, turns)
    model = net.showing(net.conv(last, 3, 4) if convolved else last, stacked)
    assert ("Loop" not in kinds_after(model, fold_constants)) == unrolled


def test_batch_norm_goes_into_the_weights():
    net = Network()
    x = net.batch_norm(net.conv(net.image, 3, 8, bias=False), 8)
    model = net.showing(net.batch_norm(net.conv(x, 8, 8, (3, 3), group=8), 8))
    assert "BatchNormalization" not in kinds_after(model, fold_constants, fold_batch_norm)


def test_batch_norm_stays_where_the_convolution_has_another_reader():
    assert kinds_after(with_layer(residual), fold_constants, fold_batch_norm).count("BatchNormalization") == 4


def test_bias_and_activation_go_into_the_convolution():
    net = Network()
    plan = compile_model(net.showing(dense(net, net.image, 3)), "fp16")
    shapes = [step.shape for step in plan.steps if isinstance(step, Convolution)]
    assert [(shape.activation, shape.biased) for shape in shapes[:4]] == [
        ("silu", True),
        ("leaky", True),
        ("relu", True),
        ("linear", True),
    ]
    # Nothing comes between them.
    assert [isinstance(step, Convolution) for step in plan.steps[2:7]] == [True] * 5


def test_after_cudnn_bias_activation_residual_and_concatenation_are_one_kernel():
    net = Network()
    x = net.op("Relu", net.conv(net.image, 3, 8))
    y = net.op("Add", net.op("LeakyRelu", net.conv(x, 8, 8)), x)
    plan = compile_model(net.showing(net.conv(net.op("Concat", x, y, axis=1), 16, 8)), "fp16", Hardware(cudnn=True))
    assert [isinstance(step, Convolution) for step in plan.steps[2:6]] == [True, True, False, True]


def test_a_depthwise_convolution_with_its_activation_is_one_kernel():
    net = Network()
    x = net.conv(net.op("Relu", net.conv(net.image, 3, 8)), 8, 8, (3, 3), group=8)
    plan = compile_model(net.showing(net.conv(net.op("Clip", x, 0.0, 6.0), 8, 8)), "fp16")
    assert [isinstance(step, Convolution) for step in plan.steps[2:5]] == [True, False, True]


def test_buffers_share_memory_only_when_their_lives_are_apart():
    net = Network(size=(64, 64))
    x = first = net.conv(net.image, 3, 32)
    for _ in range(12):
        x = net.op("Relu", net.conv(x, 32, 32))
    plan = compile_model(net.showing(net.conv(net.op("Add", x, first), 32, 4, strides=[16, 16])), "fp32")
    arena = plan_memory(plan, schedule(plan))
    assert arena.size < sum(buffer.size for buffer in arena.offsets) / 3
    for index in range(len(plan.steps)):
        before, after = (
            {b for step in part for b in step.buffers} for part in (plan.steps[: index + 1], plan.steps[index:])
        )
        spans = sorted((arena.offsets[b], b.size) for b in arena.offsets if b in before & after or b.data is not None)
        assert all(start + size <= following for (start, size), (following, _) in pairwise(spans))
        assert all(start % 256 == 0 for start, _ in spans)


def test_branches_run_side_by_side_and_never_share_memory():
    net = Network()
    stem = net.op("Relu", net.conv(net.image, 3, 8))
    branches = [net.conv(net.op("Relu", net.conv(net.op("Relu", net.conv(stem, 8, 8)), 8, 8)), 8, 8) for _ in range(2)]
    plan = compile_model(net.showing(*branches), "fp16")
    turns = schedule(plan)
    assert [turn.stream for turn in turns[2:9]] == [0, 0, 0, 0, 1, 1, 1] and turns[6].waits == (2,)
    offsets = plan_memory(plan, turns).offsets
    first, second = ({offsets[step.target] for step in steps} for steps in (plan.steps[3:6], plan.steps[6:9]))
    assert first.isdisjoint(second)
