"""The lowering of each ONNX operator that runs on the GPU. Any other operator is left to ONNX Runtime.

A lowering is a function from a `LoweringContext` to one lazy `Tensor` for each of the node's outputs. To add one:

1. Put it in the `OPERATORS` table at the end of the module of its kind. An element-wise operator is one line there,
   `"Sin": _unary("Sin({})")`, and its device function is one line in kernels/values.cuh, `UNARY(Sin, sinf(a))`.
   Any other builds a `Tensor` whose `emit` writes the code for one value; `movement._lower_pad` is a short example.
2. Raise `UnsupportedError` for the forms that it does not handle.
3. Use the operator in test/support/layers.py. The tests then compare it with ONNX Runtime, and need no GPU for that.

The layers that compiler/patterns.py finds among several nodes are lowered by `products` and `attention`.
"""

from jsk_dl_perception.engines.cuda.compiler.operators import (
    convolution,
    elementwise,
    gathers,
    grid_sample,
    movement,
    products,
    proposals,
    reductions,
    regions,
    resize,
    top_k,
)
from jsk_dl_perception.engines.cuda.compiler.operators.context import Lowering

#: The lowerings, by ONNX operator or by that of graph/regions.py.
OPERATORS: dict[str, Lowering] = {
    **convolution.OPERATORS,
    **elementwise.OPERATORS,
    **gathers.OPERATORS,
    **grid_sample.OPERATORS,
    **movement.OPERATORS,
    **products.OPERATORS,
    **proposals.OPERATORS,
    **reductions.OPERATORS,
    **regions.OPERATORS,
    **resize.OPERATORS,
    **top_k.OPERATORS,
}
