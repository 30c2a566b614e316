"""The lowering of each ONNX operator that runs on the GPU."""

from collections.abc import Callable

from ..formulas import Tensor
from ..site import Site
from . import arithmetic, movement, products, reductions, resizing, windows

OPERATORS: dict[str, Callable[[Site], list[Tensor]]] = {
    kind: lower
    for module in (arithmetic, movement, products, reductions, resizing, windows)
    for kind, lower in module.OPERATORS.items()
}
