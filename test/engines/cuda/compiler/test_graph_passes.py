"""The passes that rewrite the ONNX graph before it is lowered: constant folding and batch norm folding."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from jsk_dl_perception.engines.cuda.compiler.fusion import fold_batch_norm
from jsk_dl_perception.graph.folding import fold_constants
from jsk_dl_perception.graph.ir import Graph
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.model import PIXELS
from support.layers import residual, with_layer
from support.networks import Network, noise


def op_types_after(model, *passes):
    """Apply the passes, check that ONNX Runtime gets the same outputs, and return the operators that are left."""
    graph = Graph.of(model.graph)
    for apply_pass in passes:
        graph = apply_pass(graph)
    rewritten = graph.extract(graph.nodes, graph.inputs, graph.outputs)
    inputs = {PIXELS: noise().pixels[None]}
    before = open_session(model.graph, optimise=False).run(inputs)
    after = open_session(rewritten, optimise=False).run(inputs)
    for expected, found in zip(before, after, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    return [node.op_type for node in graph.nodes]


def test_shape_arithmetic_is_folded():
    net = Network()
    x = net.conv(net.image, 3, 8)
    shape = net.op("Concat", net.op("Shape", x, end=2), net.op("Neg", [1]), axis=0)
    model = net.values_as_boxes(net.op("Mul", net.op("Reshape", x, shape), net.op("Sqrt", 2.0)))
    assert not {"Shape", "Neg", "Sqrt", "ConstantOfShape"} & set(op_types_after(model, fold_constants))


def doubling_loop(net, x, iterations):
    """Add a Loop that doubles `x` in each iteration. Return its last value, and a stack of one value an iteration."""

    def scalar(name, element_type):
        return helper.make_tensor_value_info(name, element_type, [])

    def tensor(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)

    nodes = [
        helper.make_node("Add", ["carried", "carried"], ["doubled"]),
        helper.make_node("Add", ["doubled", x], ["scanned"]),
        helper.make_node("Less", ["iteration", net.constant(np.int64(iterations - 1))], ["again"]),
    ]
    inputs = [scalar("iteration", TensorProto.INT64), scalar("condition", TensorProto.BOOL), tensor("carried")]
    outputs = [scalar("again", TensorProto.BOOL), tensor("doubled"), tensor("scanned")]
    body = helper.make_graph(nodes, "body", inputs, outputs)
    arguments = [net.constant(np.int64(99)), net.constant(True), x]
    net.nodes.append(helper.make_node("Loop", arguments, ["last", "stacked"], body=body))
    return net.op("Div", "last", 2.0**iterations), net.op("Div", "stacked", 2.0**iterations)


@pytest.mark.parametrize(
    ("iterations", "convolved", "unrolled"), [(3, True, True), (3, False, False), (20, True, False)]
)
def test_a_short_loop_is_unrolled_where_a_convolution_follows(iterations, convolved, unrolled):
    net = Network()
    last, stacked = doubling_loop(net, net.image, iterations)
    model = net.values_as_boxes(net.conv(last, 3, 4) if convolved else last, stacked)
    assert ("Loop" not in op_types_after(model, fold_constants)) == unrolled


def test_batch_norm_is_folded_into_the_weights():
    net = Network()
    x = net.batch_norm(net.conv(net.image, 3, 8, bias=False), 8)
    model = net.values_as_boxes(net.batch_norm(net.conv(x, 8, 8, (3, 3), group=8), 8))
    assert "BatchNormalization" not in op_types_after(model, fold_constants, fold_batch_norm)


def test_batch_norm_stays_where_the_convolution_has_another_reader():
    assert op_types_after(with_layer(residual), fold_constants, fold_batch_norm).count("BatchNormalization") == 4
