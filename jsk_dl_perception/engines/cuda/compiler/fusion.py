"""Fuse work into convolutions: a batch norm into the weights, and an activation and a residual into the kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from jsk_dl_perception.engines.cuda.compiler.plan import Activation
from jsk_dl_perception.graph.ir import Graph, Readers, attributes

# ONNX's defaults.
DEFAULT_EPSILON = 1e-5
DEFAULT_NEGATIVE_SLOPE = 0.01


@dataclass(frozen=True)
class Epilogue:
    """What a convolution's kernel does with its sums: it adds the bias, applies the activation and adds a residual."""

    activation: Activation = Activation.LINEAR
    negative_slope: float = 0
    #: The outputs of the nodes that it replaces. The last is its result.
    replaces: tuple[str, ...] = ()
    #: The name of the tensor that is added.
    residual: str | None = None
    #: Whether that is added before the activation instead.
    residual_first: bool = False


class _BatchNorm(NamedTuple):
    """A factor and a shift for each channel, and the outputs of the nodes that apply them."""

    factor: NDArray[Any]
    shift: NDArray[Any]
    outputs: tuple[str, ...]


def batch_norm_terms(graph: Graph, node: NodeProto) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Return the factor and the shift of each channel of a BatchNormalization, or None if they are not constant."""
    if len(node.output) > 1 or not all(name in graph.constants for name in node.input[1:]):
        return None
    scale, bias, mean, variance = (graph.constants[name].astype(np.float64) for name in node.input[1:])
    factor = scale / np.sqrt(variance + attributes(node).get("epsilon", DEFAULT_EPSILON))
    return factor, bias - mean * factor


def fold_batch_norm(graph: Graph) -> Graph:
    """Return the graph with each batch norm that is a convolution's only reader folded into that convolution."""
    readers = graph.readers()
    constants = dict(graph.constants)
    nodes = []
    folded: set[str] = set()
    for node in graph.nodes:
        if node.output[0] in folded:
            continue
        norm = _following_batch_norm(graph, readers, node)
        if norm is None:
            nodes.append(node)
            continue
        factor, shift, replaces = norm
        output = replaces[-1]
        weights = constants[node.input[1]]
        bias = constants[node.input[2]] if any(node.input[2:]) else 0
        constants[f"{output}/weights"] = (weights.T * factor).T.astype(weights.dtype)
        constants[f"{output}/bias"] = (bias * factor + shift).astype(weights.dtype)
        convolution = helper.make_node("Conv", [node.input[0], f"{output}/weights", f"{output}/bias"], [output])
        convolution.attribute.extend(node.attribute)
        nodes.append(convolution)
        folded.update(replaces)
    return replace(graph, nodes=nodes, constants=constants)


def find_activation(graph: Graph, readers: Readers, output: str) -> Epilogue | None:
    """Return the epilogue of the activation that alone reads a convolution's output, if there is one."""
    nodes = [node for node in readers[output] if node]
    op_types = [node.op_type if node else "" for node in readers[output]]
    replaces = tuple(node.output[0] for node in nodes)
    if op_types == ["Relu"]:
        return Epilogue(Activation.RELU, replaces=replaces)
    if op_types == ["Clip"] and _clip_bounds(graph, nodes[0]) == [0, 6]:
        return Epilogue(Activation.RELU6, replaces=replaces)
    if op_types == ["LeakyRelu"]:
        negative_slope = attributes(nodes[0]).get("alpha", DEFAULT_NEGATIVE_SLOPE)
        return Epilogue(Activation.LEAKY_RELU, negative_slope, replaces)
    if op_types == ["Sigmoid", "Mul"] and readers[replaces[0]] == nodes[1:]:
        return Epilogue(Activation.SILU, replaces=replaces)
    return None


def with_residual(
    graph: Graph, readers: Readers, output: str, epilogue: Epilogue, is_stored: Callable[[str], bool]
) -> Epilogue:
    """Return the epilogue with the Add that follows it, if that is its only reader and the other term is stored.

    An epilogue that has no activation also takes the ReLU after that Add.
    """
    result = epilogue.replaces[-1] if epilogue.replaces else output
    add = only_reader(readers, result, "Add")
    if add is None:
        return epilogue
    other = add.input[1] if add.input[0] == result else add.input[0]
    if graph.shape(other) != graph.shape(result) or not is_stored(other):
        return epilogue
    relu = only_reader(readers, add.output[0], "Relu")
    if relu and epilogue.activation is Activation.LINEAR:
        return Epilogue(Activation.RELU, replaces=(add.output[0], relu.output[0]), residual=other, residual_first=True)
    return replace(epilogue, replaces=(*epilogue.replaces, add.output[0]), residual=other)


def scalar_factor(graph: Graph, node: NodeProto) -> tuple[str, float] | None:
    """Return the computed input of a Mul or a Div and the one number that it is multiplied by, if there is one."""
    name, other = node.input
    if node.op_type == "Mul" and name in graph.constants:
        name, other = other, name
    value = graph.constants.get(other)
    if value is None or value.size != 1 or name in graph.constants or graph.shape(name) != graph.shape(node.output[0]):
        return None
    number = float(value.item())
    if not number or not math.isfinite(number):
        return None
    return name, number if node.op_type == "Mul" else 1 / number


def _following_batch_norm(graph: Graph, readers: Readers, node: NodeProto) -> _BatchNorm | None:
    """Return the batch norm that alone reads a node, if that node is a convolution with constant weights.

    A frozen one, as in torchvision's detectors, is a Mul and an Add.
    """
    if node.op_type != "Conv" or not all(name in graph.constants for name in node.input[1:] if name):
        return None
    if norm := only_reader(readers, node.output[0], "BatchNormalization"):
        terms = batch_norm_terms(graph, norm)
        return _BatchNorm(*terms, outputs=(norm.output[0],)) if terms else None
    mul = only_reader(readers, node.output[0], "Mul")
    add = only_reader(readers, mul.output[0], "Add") if mul else None
    if mul is None or add is None:
        return None
    weights = graph.constants[node.input[1]]
    factor = _channel_constant(graph, mul, weights)
    shift = _channel_constant(graph, add, weights)
    if factor is None or shift is None:
        return None
    return _BatchNorm(factor, shift, outputs=(mul.output[0], add.output[0]))


def _channel_constant(graph: Graph, node: NodeProto, weights: NDArray[Any]) -> NDArray[Any] | None:
    """Return a node's constant input, if it has one value for each filter of a convolution with these weights."""
    shape = (len(weights), *[1] * (weights.ndim - 2))
    for name in node.input:
        if name in graph.constants and graph.constants[name].shape in (shape, (1, *shape)):
            return graph.constants[name].ravel().astype(np.float64)
    return None


def only_reader(readers: Readers, name: str, *op_types: str) -> NodeProto | None:
    """Return the one node that reads a tensor, if there is no other and it is of one of these types."""
    first, *others = readers.get(name, [None])
    return first if first and not others and first.op_type in op_types else None


def _clip_bounds(graph: Graph, clip: NodeProto) -> list[object]:
    """Return a Clip's minimum and maximum, which are inputs in newer opsets and attributes in older ones."""
    inputs = [np.ravel(graph.constants.get(name, np.nan))[0] for name in clip.input[1:]]
    return inputs or [attributes(clip).get(key) for key in ("min", "max")]
