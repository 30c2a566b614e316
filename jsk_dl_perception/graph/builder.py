"""`Builder`: writes ONNX graphs node by node, in whichever opset the rest of the graph has."""

import re
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jsk_dl_perception.graph.ir import IR_VERSION, ancestors, node_inputs, standard_opset

OPSET = 17
# The opsets from which these operators take their bounds or axes as inputs, and no longer as attributes.
_SLICE_INPUTS_OPSET = 10
_REDUCE_SUM_INPUTS_OPSET = 13
_REDUCE_INPUTS_OPSET = 18


class Builder:
    """Collects nodes and constants, and makes a model of them.

    With `base`, it starts with that model's constants, opsets and functions, but not with its nodes.
    """

    def __init__(self, base: onnx.ModelProto | None = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants = list(base.graph.initializer) if base else []
        self.opsets = list(base.opset_import) if base else [helper.make_opsetid("", OPSET)]
        self.opset = standard_opset(self.opsets)
        self._base = base
        # The base may have been written by a Builder too, so the numbers go on from where that one stopped.
        self._serial = count(_last_serial(base) + 1 if base else 1)

    def op(self, op_type: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Add a node, and return the name of its one output. An input is a tensor's name or a constant's value."""
        output = output or f"jsk_dl/{op_type}_{next(self._serial)}"
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def constant(self, value: Any, name: str | None = None) -> str:
        """Add a constant, and return its name. Python's floats and float64 arrays become float32."""
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        name = name or f"jsk_dl/constant_{next(self._serial)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def slice(self, tensor: str, start: int, end: int, axis: int = 1) -> str:
        """Add `tensor[start:end]` along one axis."""
        if self.opset < _SLICE_INPUTS_OPSET:
            return self.op("Slice", tensor, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", tensor, [start], [end], [axis])

    def reduce(self, reduction: str, tensor: str, axis: int, keep: bool = True) -> str:
        """Add the `Max` or the `Sum` along one axis, which stays with a length of 1 if `keep` is set."""
        if self.opset < (_REDUCE_SUM_INPUTS_OPSET if reduction == "Sum" else _REDUCE_INPUTS_OPSET):
            return self.op(f"Reduce{reduction}", tensor, axes=[axis], keepdims=int(keep))
        return self.op(f"Reduce{reduction}", tensor, [axis], keepdims=int(keep))

    def to_float(self, tensor: str) -> str:
        """Add a cast to float32."""
        return self.op("Cast", tensor, to=onnx.TensorProto.FLOAT)

    def finish(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """Return the model, without the nodes and constants that its outputs do not need."""
        nodes = ancestors(self.nodes, (value.name for value in outputs))
        used = {name for node in nodes for name in node_inputs(node)}
        constants = [constant for constant in self.constants if constant.name in used]
        graph = helper.make_graph(nodes, "detector", inputs, outputs, initializer=constants)
        model = helper.make_model(graph, opset_imports=self.opsets, ir_version=IR_VERSION)
        if self._base:
            model.functions.extend(self._base.functions)
        return model


def _last_serial(model: onnx.ModelProto) -> int:
    """Return the highest number in the tensor names that a Builder has given, or 0."""
    names = (name for node in model.graph.node for name in (*node_inputs(node), *node.output))
    matches = (re.fullmatch(r"jsk_dl/\w+_(\d+)", name) for name in names)
    return max((int(match[1]) for match in matches if match), default=0)
