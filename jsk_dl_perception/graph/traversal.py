"""Questions about ONNX nodes that importers and the CUDA compiler share."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
from onnx import GraphProto, NodeProto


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
