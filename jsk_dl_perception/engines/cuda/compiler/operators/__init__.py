"""The lowering of each ONNX operator that runs on the GPU."""

from collections.abc import Callable

from jsk_dl_perception.engines.cuda.compiler.context import LoweringContext
from jsk_dl_perception.engines.cuda.compiler.formulas import Tensor
from jsk_dl_perception.engines.cuda.compiler.operators import (
    arithmetic,
    movement,
    products,
    reductions,
    resizing,
    windows,
)

OPERATORS: dict[str, Callable[[LoweringContext], list[Tensor]]] = {
    kind: lower
    for module in (arithmetic, movement, products, reductions, resizing, windows)
    for kind, lower in module.OPERATORS.items()
}
