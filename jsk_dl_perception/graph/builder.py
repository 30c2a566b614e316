"""A small way to write ONNX graphs, in whichever opset the rest of the graph has."""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jsk_dl_perception.graph.ir import IR_VERSION, ancestors, node_inputs

OPSET = 17


def _serials(model: onnx.ModelProto | None) -> Iterator[int]:
    for node in model.graph.node if model else ():
        for name in (*node_inputs(node), *node.output):
            if match := re.fullmatch(r"jsk_dl/\w+_(\d+)", name):
                yield int(match[1])


class Builder:
    """Collects nodes and constants. An input is a tensor's name or a constant, and Python floats become float32."""

    def __init__(self, base: onnx.ModelProto | None = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants = list(base.graph.initializer) if base else []
        self.opsets = list(base.opset_import) if base else [helper.make_opsetid("", OPSET)]
        self.opset = max(entry.version for entry in self.opsets if entry.domain in ("", "ai.onnx"))
        self._base = base
        # The base may have been written by a Builder too, so the numbers go on from where that one stopped.
        self._serial = count(1 + max(_serials(base), default=0))

    def op(self, kind: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Add a node, and return the name of its one output."""
        output = output or f"jsk_dl/{kind}_{next(self._serial)}"
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def constant(self, value: Any, name: str | None = None) -> str:
        """Add a constant, and return its name."""
        array = np.asarray(value)
        name = name or f"jsk_dl/constant_{next(self._serial)}"
        self.constants.append(numpy_helper.from_array(array.astype("f4") if array.dtype == "f8" else array, name))
        return name

    def slice(self, tensor: str, start: int, end: int, axis: int = 1) -> str:
        """`tensor[start:end]` along one axis."""
        if self.opset < 10:
            return self.op("Slice", tensor, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", tensor, [start], [end], [axis])

    cut = slice  # TEMPORARY

    def reduce(self, how: str, tensor: str, axis: int, keep: bool = True) -> str:
        """The `Max` or the `Sum` along one axis."""
        if self.opset < (13 if how == "Sum" else 18):
            return self.op(f"Reduce{how}", tensor, axes=[axis], keepdims=int(keep))
        return self.op(f"Reduce{how}", tensor, [axis], keepdims=int(keep))

    def to_float(self, tensor: str) -> str:
        """The tensor as float32."""
        return self.op("Cast", tensor, to=onnx.TensorProto.FLOAT)

    def finish(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """The model, without the nodes and constants that its outputs do not need."""
        nodes = ancestors(self.nodes, (value.name for value in outputs))
        used = {name for node in nodes for name in node_inputs(node)}
        graph = helper.make_graph(nodes, "detector", inputs, outputs, [c for c in self.constants if c.name in used])
        model = helper.make_model(graph, opset_imports=self.opsets, ir_version=IR_VERSION)
        if self._base:
            model.functions.extend(self._base.functions)
        return model
