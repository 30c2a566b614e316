"""A model's graph, run by PyTorch. So what is trained is the very graph that the engines will run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor
from torch.nn import functional

from jsk_dl_perception.graph.traversal import ancestors, attributes
from jsk_dl_perception.models.model import PIXELS
from jsk_dl_perception.training.operators import OPERATORS, TAKE_LISTS

_MOMENTUM = 0.05


@dataclass(frozen=True)
class _Step:
    kind: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]
    #: The tensors that no later step reads.
    spent: list[str]


def statistics_of(model: onnx.ModelProto) -> set[str]:
    """The names of batch norm's means and variances, which are measured and not learnt."""
    return {name for node in model.graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]}


class Network:
    """From PIXELS to `outputs`, at one size. `stored` are the constants that it is given at each call."""

    def __init__(self, model: onnx.ModelProto, outputs: Sequence[str], stored: set[str], device: torch.device) -> None:
        nodes = ancestors(_with_activations(model.graph.node), outputs)
        self._outputs = list(outputs)
        last = {name: index for index, node in enumerate(nodes) for name in node.input if name not in outputs}
        self._steps = [
            _Step(n.op_type, list(n.input), n.output[0], attributes(n), [x for x in n.input if last.get(x) == index])
            for index, n in enumerate(nodes)
        ]
        lists = {name for node in nodes if node.op_type in TAKE_LISTS for name in node.input[1:]}
        needed = last.keys() - stored
        fixed = {c.name: numpy_helper.to_array(c) for c in model.graph.initializer if c.name in needed}
        self._constants: dict[str, Any] = {"": None} | {
            name: array.tolist() if name in lists else torch.tensor(array, device=device if array.ndim else "cpu")
            for name, array in fixed.items()
        }

    def __call__(
        self, pixels: Tensor, stored: Mapping[str, Tensor], measured: dict[str, Tensor] | None = None
    ) -> list[Tensor]:
        """With `measured` it trains, and puts batch norm's new statistics there. `stored` is never changed."""
        values = {**self._constants, **stored, PIXELS: pixels}
        for step in self._steps:
            inputs = [values[name] for name in step.inputs]
            if step.kind == "BatchNormalization":
                values[step.output] = _normalise(step, inputs, measured)
            else:
                values[step.output] = OPERATORS[step.kind](*inputs, **step.attributes)
            for name in step.spent:
                values.pop(name, None)
        return [values[name] for name in self._outputs]


def _normalise(step: _Step, inputs: Sequence[Tensor], measured: dict[str, Tensor] | None) -> Tensor:
    x, scale, bias, mean, variance = inputs
    epsilon = step.attributes["epsilon"]
    # One value has no variance.
    if measured is None or x.numel() == x.shape[1]:
        return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
    mean = mean.clone()
    variance = variance.clone()
    measured.update(zip(step.inputs[3:], (mean, variance), strict=True))
    return functional.batch_norm(x, mean, variance, scale, bias, training=True, momentum=_MOMENTUM, eps=epsilon)


def _with_activations(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Swish and Mish as one node each, since their parts would each keep a map for the backward pass."""
    makers = {node.output[0]: node for node in nodes}
    result = []

    def source(name: str, kind: str) -> str:
        return makers[name].input[0] if name in makers and makers[name].op_type == kind else ""

    for node in nodes:
        x, gate = node.input if node.op_type == "Mul" else (None, "")
        kind = {source(gate, "Sigmoid"): "Swish", source(source(gate, "Tanh"), "Softplus"): "Mish"}.get(x or "none")
        result.append(onnx.helper.make_node(kind, node.input[:1], node.output) if kind else node)
    return result
