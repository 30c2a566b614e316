"""The graph that cropping and the CUDA compiler's passes work on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from jsk_dl_perception.graph.builder import IR_VERSION
from jsk_dl_perception.graph.traversal import node_inputs, static_shape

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
