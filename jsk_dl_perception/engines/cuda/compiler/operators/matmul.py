"""Matrix products, which attention and fully connected layers are made of. They run on kernels/matmul.cu."""

import math

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.expressions import Tensor, constant, from_row_major, literal
from jsk_dl_perception.engines.cuda.compiler.operators.context import (
    ANY_COST,
    Lowering,
    LoweringContext,
    UnsupportedError,
)
from jsk_dl_perception.engines.cuda.compiler.operators.elementwise import elementwise
from jsk_dl_perception.engines.cuda.compiler.operators.movement import transpose
from jsk_dl_perception.engines.cuda.compiler.plan import PLAIN_TILE, Buffer, Launch, ceil_div


def _lower_matmul(context: LoweringContext) -> list[Tensor]:
    return [_product(context, _matrix_input(context, 0), _matrix_input(context, 1))]


def _lower_gemm(context: LoweringContext) -> list[Tensor]:
    left = _matrix_input(context, 0, transposed=context.attributes.get("transA", 0))
    right = _matrix_input(context, 1, transposed=context.attributes.get("transB", 0))
    operands = [_product(context, left, right)]
    template = f"Mul({{}}, {literal(context.attributes.get('alpha', 1))})"
    if context.has_input(2):
        operands.append(context.input(2))
        template = f"Add({template}, Mul({{}}, {literal(context.attributes.get('beta', 1))}))"
    return [elementwise(template, operands, context.output_shape)]


def _matrix_input(context: LoweringContext, position: int, transposed: bool = False) -> Tensor:
    weights = context.graph.constants.get(context.node.input[position])
    if weights is not None:
        return constant(weights.T if transposed else weights)
    if transposed:
        return transpose(context.input(position), [1, 0])
    return context.input(position, ANY_COST)


def _product(context: LoweringContext, left: Tensor, right: Tensor) -> Tensor:
    """Add the step that multiplies two matrices, or two stacks of them, and return its output."""
    if min(len(left.shape), len(right.shape)) < 2:
        raise UnsupportedError
    *stack_shape, rows, columns = context.output_shape
    depth = left.shape[-1]
    product_count = math.prod(stack_shape)
    left_buffer, left_stride = _store_operand(context, left)
    right_buffer, right_stride = _store_operand(context, right)
    output = Buffer(np.dtype(np.float32), product_count * rows * columns)
    blocks = product_count * ceil_div(rows, PLAIN_TILE) * ceil_div(columns, PLAIN_TILE)
    scalars = (rows, columns, depth, left_stride, right_stride)
    context.program.steps.append(Launch("matmul", (output, left_buffer, right_buffer), blocks, scalars))
    return from_row_major(output, context.output_shape)


def _store_operand(context: LoweringContext, operand: Tensor) -> tuple[Buffer, int]:
    """Store an operand, and return its buffer and the stride from one product's matrix to the next one's."""
    stack_shape = context.output_shape[:-2]
    matrix_shape = operand.shape[-2:]
    matrix_count = math.prod(operand.shape[:-2])
    if matrix_count == 1:
        return context.program.store_row_major(operand), 0
    if matrix_count != math.prod(stack_shape):
        # The kernel has only one stride, so a broadcast along some of the axes is written out.
        operand = elementwise("{}", [operand], (*stack_shape, *matrix_shape))
    return context.program.store_row_major(operand), math.prod(matrix_shape)


OPERATORS: dict[str, Lowering] = {"Gemm": _lower_gemm, "MatMul": _lower_matmul}
