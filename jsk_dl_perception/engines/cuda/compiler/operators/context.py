"""`LoweringContext`: what an operator's lowering is given."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray
from onnx import NodeProto

from jsk_dl_perception.engines.cuda.compiler.expressions import Shape, Tensor, constant
from jsk_dl_perception.engines.cuda.compiler.fusion import Epilogue
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.integers import is_integer
from jsk_dl_perception.engines.cuda.compiler.program import Program
from jsk_dl_perception.graph.ir import Graph, attributes

#: The cost of an expression with a loop. It is stored before a reader that could compute a value more than once.
LOOP_COST = 64
# Values for `max_cost`: only a load stays lazy; all that is cheaper than a loop does; everything does.
LOAD_COST = 1
BELOW_LOOP_COST = LOOP_COST - 1
ANY_COST = math.inf


class UnsupportedError(Exception):
    """The node cannot be lowered, so ONNX Runtime gets it."""


@dataclass(frozen=True)
class LoweringContext:
    """One node, its inputs as lazy tensors, and the program to which it may add steps."""

    node: NodeProto
    graph: Graph
    program: Program
    #: The tensors that have been lowered so far, by name.
    tensors: Mapping[str, Tensor]
    hardware: Hardware
    #: Whether a dense convolution comes after it. What follows the last one is box decoding, which stays in FP32.
    feeds_convolution: bool
    #: Whether it is only reshaped and transposed on its way to a linear layer, which stores it in the order it needs.
    feeds_linear: bool = False
    #: For a dense convolution: the work that it takes over from the nodes after it, and whether cuDNN is to run it.
    epilogue: Epilogue | None = None
    for_cudnn: bool = False

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """The node's attributes, by name."""
        return attributes(self.node)

    @property
    def output_shapes(self) -> list[Shape]:
        """The shape of each output."""
        return [self.graph.shape(name) or () for name in self.node.output]

    @property
    def output_shape(self) -> Shape:
        """The shape of the first output."""
        return self.output_shapes[0]

    def input_shape(self, position: int) -> Shape:
        """Return the shape of an input."""
        return self.graph.shape(self.node.input[position]) or ()

    def has_input(self, position: int) -> bool:
        """Return whether an optional input is given."""
        return position < len(self.node.input) and bool(self.node.input[position])

    def input(self, position: int, max_cost: float = BELOW_LOOP_COST) -> Tensor:
        """Return an input, which is first stored if one value of it costs more than `max_cost`.

        The more often a lowering reads each value, the lower the limit that it should give.
        """
        name = self.node.input[position]
        if name in self.graph.constants:
            return constant(self.graph.constants[name])
        tensor = self.tensors[name]
        if tensor.cost > max_cost:
            # FP16 would round an index.
            if self.feeds_convolution and len(tensor.shape) == 4 and not is_integer(self.graph, name):
                self.program.store_feature_map(tensor)
            else:
                self.program.store_row_major(tensor)
        return tensor

    def constant_input(self, position: int) -> NDArray[Any]:
        """Return an input's values. Raises UnsupportedError if it is not a constant."""
        name = self.node.input[position]
        if name not in self.graph.constants:
            raise UnsupportedError
        return self.graph.constants[name]

    def attribute_or_input(self, name: str, position: int, default: Any = None) -> Any:
        """Return a value that is an attribute in older opsets and a constant input in newer ones."""
        if self.has_input(position):
            return self.constant_input(position).tolist()
        return self.attributes.get(name, default)

    def axis(self, default: int = 0) -> int:
        """Return the `axis` attribute, counted from the front."""
        rank = max(len(self.input_shape(0)), 1)
        return int(self.attributes.get("axis", default)) % rank


#: Returns one tensor for each of a node's outputs, or raises UnsupportedError.
Lowering = Callable[[LoweringContext], list[Tensor]]
