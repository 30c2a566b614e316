"""The passes that move work into convolutions: batch norm into their weights, activations into their kernels."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from ...models.graphs import attributes
from .graph import Graph


@dataclass(frozen=True)
class Fused:
    """An activation that a convolution applies, and the tensors that it so computes, its result last."""

    activation: str
    slope: float
    covers: tuple[str, ...]


def batch_norm_terms(graph: Graph, node: NodeProto) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The factor and the shift for each channel that a BatchNormalization amounts to."""
    if len(node.output) > 1 or not all(name in graph.constants for name in node.input[1:]):
        return None
    scale, bias, mean, variance = (graph.constants[name].astype(np.float64) for name in node.input[1:])
    factor = scale / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
    return factor, bias - mean * factor


def fold_batch_norm(graph: Graph) -> Graph:
    """The graph with each batch norm that is a convolution's only reader merged into that convolution."""
    readers, constants = graph.readers(), dict(graph.constants)
    nodes, merged = [], set()
    for node in graph.nodes:
        if node.output[0] in merged:
            continue
        norm, *others = readers.get(node.output[0], [None])
        convolves = node.op_type == "Conv" and all(name in constants for name in node.input[1:] if name)
        terms = batch_norm_terms(graph, norm) if convolves and norm and norm.op_type == "BatchNormalization" else None
        if norm is None or terms is None or others:
            nodes.append(node)
            continue
        (factor, shift), result = terms, norm.output[0]
        weights = constants[node.input[1]]
        bias = constants[node.input[2]] if any(node.input[2:]) else 0
        constants[f"{result}/weights"] = (weights.T * factor).T.astype(weights.dtype)
        constants[f"{result}/bias"] = (bias * factor + shift).astype(weights.dtype)
        nodes.append(helper.make_node("Conv", [node.input[0], f"{result}/weights", f"{result}/bias"], [result]))
        nodes[-1].attribute.extend(node.attribute)
        merged.add(result)
    return replace(graph, nodes=nodes, constants=constants)


def find_activations(graph: Graph, convolutions: Iterable[NodeProto], allowed: Collection[str]) -> dict[str, Fused]:
    """By their output, the convolutions that add their own bias, each with the allowed activation that follows it."""
    readers, found = graph.readers(), {}
    for output in (node.output[0] for node in convolutions):
        nodes = [node for node in readers[output] if node]
        kinds = [node.op_type if node else "" for node in readers[output]]
        covers = tuple(node.output[0] for node in nodes)
        if kinds == ["Relu"]:
            found[output] = Fused("relu", 0, covers)
        elif kinds == ["LeakyRelu"]:
            found[output] = Fused("leaky", attributes(nodes[0]).get("alpha", 0.01), covers)
        elif kinds == ["Sigmoid", "Mul"] and readers[covers[0]] == nodes[1:]:
            found[output] = Fused("silu", 0, covers)
        elif "Conv" in kinds:
            # No other kernel comes between the two that could add the bias.
            found[output] = Fused("linear", 0, ())
    return {output: fused for output, fused in found.items() if fused.activation in allowed}
