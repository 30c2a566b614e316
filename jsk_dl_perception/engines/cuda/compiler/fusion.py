"""The passes that move work into convolutions: batch norm into weights, activations and sums into kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from jsk_dl_perception.graph.ir import Graph, Readers
from jsk_dl_perception.graph.traversal import attributes


@dataclass(frozen=True)
class Fused:
    """What a convolution does after adding its bias, and the tensors that it so computes, its result last."""

    activation: str = "linear"
    slope: float = 0
    covers: tuple[str, ...] = ()
    residual: str | None = None


def batch_norm_terms(graph: Graph, node: NodeProto) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The factor and the shift for each channel that a BatchNormalization amounts to."""
    if len(node.output) > 1 or not all(name in graph.constants for name in node.input[1:]):
        return None
    scale, bias, mean, variance = (graph.constants[name].astype(np.float64) for name in node.input[1:])
    factor = scale / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
    return factor, bias - mean * factor


def fold_batch_norm(graph: Graph) -> Graph:
    """The graph with each batch norm that is a convolution's only reader merged into that convolution."""
    readers = graph.readers()
    constants = dict(graph.constants)
    nodes = []
    merged = set()
    for node in graph.nodes:
        if node.output[0] in merged:
            continue
        norm, *others = readers.get(node.output[0], [None])
        convolves = node.op_type == "Conv" and all(name in constants for name in node.input[1:] if name)
        terms = batch_norm_terms(graph, norm) if convolves and norm and norm.op_type == "BatchNormalization" else None
        if norm is None or terms is None or others:
            nodes.append(node)
            continue
        factor, shift = terms
        result = norm.output[0]
        weights = constants[node.input[1]]
        bias = constants[node.input[2]] if any(node.input[2:]) else 0
        constants[f"{result}/weights"] = (weights.T * factor).T.astype(weights.dtype)
        constants[f"{result}/bias"] = (bias * factor + shift).astype(weights.dtype)
        nodes.append(helper.make_node("Conv", [node.input[0], f"{result}/weights", f"{result}/bias"], [result]))
        nodes[-1].attribute.extend(node.attribute)
        merged.add(result)
    return replace(graph, nodes=nodes, constants=constants)


def find_activation(graph: Graph, readers: Readers, output: str) -> Fused | None:
    """The activation that is all that reads a convolution's output."""
    nodes = [node for node in readers[output] if node]
    kinds = [node.op_type if node else "" for node in readers[output]]
    covers = tuple(node.output[0] for node in nodes)
    if kinds == ["Relu"]:
        return Fused("relu", 0, covers)
    if kinds == ["Clip"] and _bounds(graph, nodes[0]) == [0, 6]:
        return Fused("relu6", 0, covers)
    if kinds == ["LeakyRelu"]:
        return Fused("leaky", attributes(nodes[0]).get("alpha", 0.01), covers)
    if kinds == ["Sigmoid", "Mul"] and readers[covers[0]] == nodes[1:]:
        return Fused("silu", 0, covers)
    return None


def with_residual(graph: Graph, readers: Readers, output: str, fused: Fused, is_stored: Callable[[str], bool]) -> Fused:
    """The same with the Add that follows, if that is the only reader and its other term is a stored map."""
    result = fused.covers[-1] if fused.covers else output
    add, *others = readers[result]
    if add is None or others or add.op_type != "Add":
        return fused
    other = add.input[1] if add.input[0] == result else add.input[0]
    if graph.shape(other) != graph.shape(result) or not is_stored(other):
        return fused
    return replace(fused, covers=(*fused.covers, add.output[0]), residual=other)


def _bounds(graph: Graph, clip: NodeProto) -> list[object]:
    given = [np.ravel(graph.constants.get(name, np.nan))[0] for name in clip.input[1:]]
    return given or [attributes(clip).get(key) for key in ("min", "max")]
