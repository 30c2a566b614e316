"""The graph that rewrites work on, and its traversal."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, helper, numpy_helper

# What ONNX Runtime 1.18 reads; newer onnx packages would write a later one.
IR_VERSION = 8


def attributes(node: NodeProto) -> dict[str, Any]:
    """A node's attributes as Python values, with strings decoded."""
    values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """The bodies of a Loop, an If or a Scan."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def walk_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Every node, those inside subgraphs too."""
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from walk_nodes(body.node)


def node_inputs(node: NodeProto) -> list[str]:
    """The tensors that a node needs, with those that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for body in subgraphs(node):
        local = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        local.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in node_inputs(inner)] + [value.name for value in body.output]
        names += [name for name in used if name not in local]
    return names


def ancestors(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that the outputs depend on, in their order."""
    needed = set(outputs)
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node_inputs(node))
            kept.append(node)
    return kept[::-1]


def static_shape(kind: onnx.TypeProto) -> tuple[int, ...] | None:
    """A tensor type's shape, if all of it is known."""
    dims = kind.tensor_type.shape.dim
    if kind.tensor_type.HasField("shape") and all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims):
        return tuple(dim.dim_value for dim in dims)
    return None


Readers = dict[str, list[NodeProto | None]]


@dataclass(frozen=True)
class Graph:
    """ONNX nodes in order, with constants as arrays, and the types that are known."""

    nodes: list[NodeProto]
    constants: dict[str, NDArray[Any]]
    types: dict[str, onnx.TypeProto]
    inputs: list[str]
    outputs: list[str]
    opsets: list[onnx.OperatorSetIdProto]
    functions: list[onnx.FunctionProto]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Graph":
        """The graph of an ONNX model."""
        graph = model.graph
        return cls(
            list(graph.node),
            {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer},
            {value.name: value.type for value in graph.input},
            [value.name for value in graph.input],
            [value.name for value in graph.output],
            list(model.opset_import),
            list(model.functions),
        )

    @property
    def opset(self) -> int:
        """The version of the standard operators."""
        return max(int(entry.version) for entry in self.opsets if entry.domain in ("", "ai.onnx"))

    def shape(self, name: str) -> tuple[int, ...] | None:
        """A tensor's shape, if it is the same for every frame."""
        if name in self.constants:
            return self.constants[name].shape
        return static_shape(self.types[name]) if name in self.types else None

    def readers(self) -> Readers:
        """For each tensor, the nodes that read it. None stands for the graph's caller."""
        readers: Readers = {name: [None] for name in self.outputs}
        for node in self.nodes:
            for name in dict.fromkeys(node_inputs(node)):
                readers.setdefault(name, []).append(node)
        return readers

    def extract(self, nodes: Sequence[NodeProto], inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
        """Some of the nodes as an ONNX model, with the constants that they need."""
        used = dict.fromkeys([*(name for node in nodes for name in node_inputs(node)), *outputs])
        graph = helper.make_graph(
            nodes,
            "part",
            [helper.make_value_info(name, self.types[name]) for name in inputs],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(self.constants[name], name) for name in used if name in self.constants],
        )
        return helper.make_model(graph, opset_imports=self.opsets, ir_version=IR_VERSION, functions=self.functions)
