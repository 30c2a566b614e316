"""One node as its lowering sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray
from onnx import NodeProto

from jsk_dl_perception.engines.cuda.compiler.formulas import Shape, Tensor, constant
from jsk_dl_perception.engines.cuda.compiler.fusion import Fused
from jsk_dl_perception.engines.cuda.compiler.program import Program
from jsk_dl_perception.graph.ir import Graph
from jsk_dl_perception.graph.traversal import attributes

# A formula that costs this much is stored before a reader that could work it out more than once.
COSTLY = 64


class UnsupportedError(Exception):
    """The node cannot be lowered, so ONNX Runtime gets it."""


@dataclass(frozen=True)
class LoweringContext:
    """A node, its inputs as formulas, and the program that it adds to."""

    node: NodeProto
    graph: Graph
    program: Program
    tensors: Mapping[str, Tensor]
    # Whether a dense convolution comes after it. What follows the last one is box arithmetic, which stays in FP32.
    in_body: bool
    # For a dense convolution: what it takes over from the nodes after it, and who runs it.
    fused: Fused | None = None
    for_cudnn: bool = False

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """The node's attributes."""
        return attributes(self.node)

    @property
    def shapes(self) -> list[Shape]:
        """The shape of each output."""
        return [self.graph.shape(name) or () for name in self.node.output]

    @property
    def shape(self) -> Shape:
        """The shape of the first output."""
        return self.shapes[0]

    def axis(self, default: int = 0) -> int:
        """The `axis` attribute, counted from the front."""
        return int(self.attributes.get("axis", default)) % len(self.graph.shape(self.node.input[0]) or (1,))

    def operand(self, position: int, most: float = COSTLY - 1) -> Tensor:
        """An input, stored first if one value of it costs more than `most`."""
        name = self.node.input[position]
        if name in self.graph.constants:
            return constant(self.graph.constants[name])
        return self.store(self.tensors[name]) if self.tensors[name].cost > most else self.tensors[name]

    def store(self, tensor: Tensor) -> Tensor:
        """The tensor, now in memory."""
        if self.in_body and len(tensor.shape) == 4 and tensor.shape[0] == 1:
            self.program.store_map(tensor)
        else:
            self.program.store_flat(tensor)
        return tensor

    def fixed(self, position: int) -> NDArray[Any] | None:
        """An input that has to be a constant, or None where it is left out."""
        name = self.node.input[position] if position < len(self.node.input) else ""
        if name and name not in self.graph.constants:
            raise UnsupportedError
        return self.graph.constants.get(name)

    def option(self, name: str, position: int, default: Any = None) -> Any:
        """A value that is an attribute in older opsets and an input in newer ones."""
        value = self.fixed(position)
        return self.attributes.get(name, default) if value is None else value.tolist()
