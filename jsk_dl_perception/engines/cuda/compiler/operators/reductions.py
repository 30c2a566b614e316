"""Operators that sum along an axis: reductions, normalisations and matrix products (kernels/matmul.cu).

Totals are stored in FP32, since a sum of squares would overflow FP16.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.expressions import (
    Code,
    Index,
    Tensor,
    constant,
    from_row_major,
    literal,
    with_axis,
)
from jsk_dl_perception.engines.cuda.compiler.fusion import DEFAULT_EPSILON
from jsk_dl_perception.engines.cuda.compiler.operators.context import (
    ANY_COST,
    LOOP_COST,
    Lowering,
    LoweringContext,
    UnsupportedError,
)
from jsk_dl_perception.engines.cuda.compiler.operators.elementwise import elementwise
from jsk_dl_perception.engines.cuda.compiler.operators.movement import reshape, transpose
from jsk_dl_perception.engines.cuda.compiler.plan import PLAIN_TILE, Buffer, Launch, ceil_div

# An input is read once for each total and again for the result, so only a cheap one stays an expression.
_MAX_INPUT_COST = 8
#: Reduces a tensor along some axes, which stay with a size of 1.
_Reduction = Callable[[LoweringContext, Tensor, Iterable[int]], Tensor]


@contextmanager
def _loop_along(code: Code, source: Tensor, index: Index, axis: int) -> Iterator[tuple[str, str]]:
    """Repeat the statements that are added meanwhile along an axis. Yields the position and the source's value."""
    with code.loop(source.shape[axis]) as position:
        yield position, code.read(source, with_axis(index, axis, position))


def _store_reduced(
    context: LoweringContext, source: Tensor, axis: int, emit: Callable[[Code, Index, bool], str]
) -> Tensor:
    """Store and return a tensor that has the source's shape, but a size of 1 along the axis."""
    reduced = Tensor(with_axis(source.shape, axis, 1), emit)
    context.program.store_row_major(reduced)
    return reduced


def _reduce_axis(context: LoweringContext, source: Tensor, axis: int, function: str, initial: float) -> Tensor:
    def emit(code: Code, index: Index, _: bool) -> str:
        total = code.variable(literal(initial))
        with _loop_along(code, source, index, axis) as (_position, value):
            code.add(f"{total} = {function}({value}, {total});")
        return total

    return _store_reduced(context, source, axis, emit)


def _reduce(context: LoweringContext, source: Tensor, axes: Iterable[int], function: str, initial: float) -> Tensor:
    # One axis at a time, which keeps more threads busy than one long loop would.
    for axis in sorted(axes):
        source = _reduce_axis(context, source, axis, function, initial)
    return source


def _sum(context: LoweringContext, source: Tensor, axes: Iterable[int]) -> Tensor:
    return _reduce(context, source, axes, "Add", initial=0)


def _max(context: LoweringContext, source: Tensor, axes: Iterable[int]) -> Tensor:
    return _reduce(context, source, axes, "Max", initial=-math.inf)


def _mean(context: LoweringContext, source: Tensor, axes: Iterable[int]) -> Tensor:
    axes = sorted(axes)
    if source.vectorizable and source.shape[0] > 1 and axes == [2, 3]:
        return _mean_of_each_region(source)
    total = _sum(context, source, axes)
    reciprocal_count = math.prod(total.shape) / math.prod(source.shape)
    return elementwise(f"Mul({{}}, {literal(reciprocal_count)})", [total], total.shape)


def _mean_of_each_region(source: Tensor) -> Tensor:
    """Return the means of many small feature maps, which keep enough threads busy with one loop each."""
    regions, channels, height, width = source.shape

    def emit(code: Code, index: Index, vector: bool) -> str:
        total = code.variable("0.0f", vector)
        with code.loop(height) as y, code.loop(width) as x:
            code.add(f"{total} = Add({total}, {code.read(source, (*index[:2], y, x), vector)});")
        return f"Mul({total}, {literal(1 / (height * width))})"

    return Tensor((regions, channels, 1, 1), emit, vectorizable=True, cost=LOOP_COST)


def _l2_norm(context: LoweringContext, source: Tensor, axes: Iterable[int]) -> Tensor:
    total = _sum(context, _square(source), axes)
    return elementwise("Sqrt({})", [total], total.shape)


def _square(source: Tensor) -> Tensor:
    return elementwise("Mul({0}, {0})", [source], source.shape)


def _cheap_input(context: LoweringContext) -> Tensor:
    """Return the first input, which is stored in FP32 unless it is cheap."""
    source = context.input(0, ANY_COST)
    if source.cost > _MAX_INPUT_COST:
        context.program.store_row_major(source)
    return source


def _reduce_operator(reduction: _Reduction) -> Lowering:
    """Return the lowering of one of ONNX's Reduce operators."""

    def lower(context: LoweringContext) -> list[Tensor]:
        rank = len(context.input_shape(0))
        given_axes = context.attribute_or_input("axes", 1)
        if not given_axes and context.attributes.get("noop_with_empty_axes"):
            raise UnsupportedError
        axes = {axis % rank for axis in given_axes or range(rank)}
        return [reshape(reduction(context, _cheap_input(context), axes), context.output_shape)]

    return lower


def _lower_global_average_pool(context: LoweringContext) -> list[Tensor]:
    return [_mean(context, context.input(0), axes=range(2, len(context.output_shape)))]


def _lower_layer_norm(context: LoweringContext) -> list[Tensor]:
    if len(context.node.output) > 1:
        raise UnsupportedError
    shape = context.output_shape
    axes = range(context.axis(default=-1), len(shape))
    epsilon = literal(context.attributes.get("epsilon", DEFAULT_EPSILON))
    source = _cheap_input(context)
    centred = elementwise("Sub({}, {})", [source, _mean(context, source, axes)], shape)
    variance = _mean(context, _square(centred), axes)
    template = f"Mul(Div({{}}, Sqrt(Add({{}}, {epsilon}))), {{}})"
    scaled = elementwise(template, [centred, variance, context.input(1)], shape)
    if not context.has_input(2):
        return [scaled]
    return [elementwise("Add({}, {})", [scaled, context.input(2)], shape)]


def _softmax_axis(context: LoweringContext) -> int:
    """Return the axis of a Softmax or a Hardmax."""
    if context.graph.opset >= 13:
        return context.axis(default=-1)
    # Before opset 13 they ran over all the axes from `axis` on.
    axis = context.axis(default=1)
    if math.prod(context.output_shape[axis + 1 :]) > 1:
        raise UnsupportedError
    return axis


def _lower_softmax(context: LoweringContext) -> list[Tensor]:
    axis = _softmax_axis(context)
    source = context.input(0)

    def emit_log_sum_exp(code: Code, index: Index, _: bool) -> str:
        maximum = code.variable(literal(-math.inf))
        total = code.variable("0.0f")
        with _loop_along(code, source, index, axis) as (_position, value):
            code.add(f"{maximum} = Max({value}, {maximum});")
        with _loop_along(code, source, index, axis) as (_position, value):
            code.add(f"{total} += Exp({value} - {maximum});")
        return f"{maximum} + Log({total})"

    log_sum_exp = _store_reduced(context, source, axis, emit_log_sum_exp)
    return [elementwise("Exp(Sub({}, {}))", [source, log_sum_exp], context.output_shape)]


def _lower_hardmax(context: LoweringContext) -> list[Tensor]:
    axis = _softmax_axis(context)
    source = context.input(0)

    def emit_argmax(code: Code, index: Index, _: bool) -> str:
        maximum = code.variable(literal(-math.inf))
        best = code.variable("0.0f")
        with _loop_along(code, source, index, axis) as (position, value):
            code.add(f"if ({value} > {maximum}) {maximum} = {value}, {best} = {position};")
        return best

    argmax = _store_reduced(context, source, axis, emit_argmax)

    def emit_one_hot(code: Code, index: Index, _: bool) -> str:
        return f"({code.read(argmax, index)} == {index[axis]} ? 1.0f : 0.0f)"

    return [Tensor(context.output_shape, emit_one_hot)]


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


OPERATORS: dict[str, Lowering] = {
    "Gemm": _lower_gemm,
    "GlobalAveragePool": _lower_global_average_pool,
    "Hardmax": _lower_hardmax,
    "LayerNormalization": _lower_layer_norm,
    "MatMul": _lower_matmul,
    "ReduceL2": _reduce_operator(_l2_norm),
    "ReduceMax": _reduce_operator(_max),
    "ReduceMean": _reduce_operator(_mean),
    "ReduceSum": _reduce_operator(_sum),
    "Softmax": _lower_softmax,
}
