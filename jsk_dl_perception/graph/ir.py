"""`Graph`, the form of an ONNX model that rewrites and the CUDA compiler work on, and the traversal of its nodes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, helper, numpy_helper

# What ONNX Runtime 1.18 reads; newer onnx packages would write a later one.
IR_VERSION = 8
#: The two names of the domain of ONNX's own operators.
STANDARD_DOMAINS = ("", "ai.onnx")
#: For each tensor, the nodes that read it. None stands for the graph's caller.
Readers = dict[str, list[NodeProto | None]]


@dataclass(frozen=True)
class Graph:
    """ONNX nodes in topological order, with the constants as arrays and the tensor types that are known."""

    nodes: list[NodeProto]
    constants: dict[str, NDArray[Any]]
    types: dict[str, onnx.TypeProto]
    inputs: list[str]
    outputs: list[str]
    opsets: list[onnx.OperatorSetIdProto]
    functions: list[onnx.FunctionProto]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Graph":
        """Return the graph of an ONNX model."""
        graph = model.graph
        return cls(
            nodes=list(graph.node),
            constants={tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer},
            types={value.name: value.type for value in graph.input},
            inputs=[value.name for value in graph.input],
            outputs=[value.name for value in graph.output],
            opsets=list(model.opset_import),
            functions=list(model.functions),
        )

    @property
    def opset(self) -> int:
        """The version of the standard operators."""
        return standard_opset(self.opsets)

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Return a tensor's shape, or None unless it is the same for every frame."""
        if name in self.constants:
            return self.constants[name].shape
        return static_shape(self.types[name]) if name in self.types else None

    def readers(self) -> Readers:
        """Return, for each tensor, the nodes that read it."""
        readers: Readers = {name: [None] for name in self.outputs}
        for node in self.nodes:
            for name in dict.fromkeys(node_inputs(node)):
                readers.setdefault(name, []).append(node)
        return readers

    def extract(self, nodes: Sequence[NodeProto], inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
        """Return some of the nodes as an ONNX model, with the constants that they need."""
        read = [name for node in nodes for name in node_inputs(node)]
        constants = [name for name in dict.fromkeys([*read, *outputs]) if name in self.constants]
        graph = helper.make_graph(
            nodes,
            name="part",
            inputs=[helper.make_value_info(name, self.types[name]) for name in inputs],
            outputs=[helper.make_empty_tensor_value_info(name) for name in outputs],
            initializer=[numpy_helper.from_array(self.constants[name], name) for name in constants],
        )
        return helper.make_model(graph, opset_imports=self.opsets, ir_version=IR_VERSION, functions=self.functions)


def standard_opset(opsets: Iterable[onnx.OperatorSetIdProto]) -> int:
    """Return the version of the standard operators among a model's opsets."""
    return max(int(entry.version) for entry in opsets if entry.domain in STANDARD_DOMAINS)


def attributes(node: NodeProto) -> dict[str, Any]:
    """Return a node's attributes as Python values, with strings decoded."""
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """Return the bodies of a Loop, an If or a Scan."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def walk_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield every node, those inside subgraphs too."""
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from walk_nodes(body.node)


def node_inputs(node: NodeProto) -> list[str]:
    """Return the tensors that a node needs, with those that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for body in subgraphs(node):
        local = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        local.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in node_inputs(inner)]
        used += [value.name for value in body.output]
        names += [name for name in used if name not in local]
    return names


def ancestors(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """Return the nodes that the outputs depend on, in their order."""
    needed = set(outputs)
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node_inputs(node))
            kept.append(node)
    return kept[::-1]


def static_shape(tensor_type: onnx.TypeProto) -> tuple[int, ...] | None:
    """Return a tensor type's shape, or None unless all of it is known."""
    if not tensor_type.tensor_type.HasField("shape"):
        return None
    dims = tensor_type.tensor_type.shape.dim
    if all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims):
        return tuple(dim.dim_value for dim in dims)
    return None
