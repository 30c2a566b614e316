"""Matrix products, which attention and fully connected layers are made of."""

import math
from collections.abc import Callable

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.context import LoweringContext, UnsupportedError
from jsk_dl_perception.engines.cuda.compiler.formulas import Tensor, constant, in_memory, literal
from jsk_dl_perception.engines.cuda.compiler.operators.arithmetic import combine
from jsk_dl_perception.engines.cuda.compiler.operators.movement import transposed
from jsk_dl_perception.engines.cuda.compiler.plan import Buffer, Launch, tiles


def _multiply(site: LoweringContext, left: Tensor, right: Tensor) -> Tensor:
    if min(len(left.shape), len(right.shape)) < 2:
        raise UnsupportedError
    *batch, rows, columns = site.shape
    length = left.shape[-1]
    count = math.prod(batch)
    buffers = []
    steps = []
    for operand in (left, right):
        shared = math.prod(operand.shape[:-2]) == 1
        full = shared or math.prod(operand.shape[:-2]) == count
        whole = operand if full else combine("{}", [operand], (*batch, *operand.shape[-2:]))
        buffers.append(site.program.store_flat(whole))
        steps.append(0 if shared else math.prod(operand.shape[-2:]))
    target = Buffer(np.dtype(np.float32), count * rows * columns)
    blocks = count * tiles(rows) * tiles(columns)
    site.program.steps.append(Launch("multiply", (target, *buffers), blocks, (rows, columns, length, *steps)))
    return in_memory(target, site.shape, False)


def _matrix(site: LoweringContext, position: int, flipped: bool = False) -> Tensor:
    weights = site.graph.constants.get(site.node.input[position])
    if weights is not None:
        return constant(weights.T if flipped else weights)
    return transposed(site.operand(position), [1, 0]) if flipped else site.operand(position, math.inf)


def _gemm(site: LoweringContext) -> list[Tensor]:
    options = site.attributes
    product = _multiply(site, _matrix(site, 0, options.get("transA", 0)), _matrix(site, 1, options.get("transB", 0)))
    scaled = f"times({{}}, {literal(options.get('alpha', 1))})"
    if not any(site.node.input[2:]):
        return [combine(scaled, [product], site.shape)]
    template = f"plus({scaled}, times({{}}, {literal(options.get('beta', 1))}))"
    return [combine(template, [product, site.operand(2)], site.shape)]


OPERATORS: dict[str, Callable[[LoweringContext], list[Tensor]]] = {
    "Gemm": _gemm,
    "MatMul": lambda site: [_multiply(site, _matrix(site, 0), _matrix(site, 1))],
}
