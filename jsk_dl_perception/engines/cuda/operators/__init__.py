"""The lowering of each ONNX operator that runs on the GPU."""

from collections.abc import Callable

from ..formulas import Tensor
from ..site import Site
from . import arithmetic, movement, windows

OPERATORS: dict[str, Callable[[Site], list[Tensor]]] = arithmetic.OPERATORS | movement.OPERATORS | windows.OPERATORS
