"""Operators that sum along an axis: reductions, softmax and layer normalisation (kernels/rows.cuh).

Totals are stored in FP32, since a sum of squares would overflow FP16.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.expressions import (
    Code,
    Index,
    Shape,
    Tensor,
    constant,
    from_row_major,
    literal,
    unravel,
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
from jsk_dl_perception.engines.cuda.compiler.operators.movement import reshape
from jsk_dl_perception.engines.cuda.compiler.plan import Buffer
from jsk_dl_perception.engines.cuda.compiler.program import KernelTemplate

# An input is read once for each total and again for the result, so only a cheap one stays an expression.
_MAX_INPUT_COST = 8
_MAX_UNROLLED_SUM = 16
_WARP_SIZE = 32
_ROW_AND_COLUMN = "int row, int column"
# One thread goes through a shorter row by itself.
_MIN_LONG_ROW = 2 * _WARP_SIZE
# A longer row would not fit into a warp's registers.
_MAX_NORMALISED_ROW = 48 * _WARP_SIZE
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


def _add_row_kernel(context: LoweringContext, template: KernelTemplate, code: Code, rows: int, shape: Shape) -> Tensor:
    """Add a step in which a warp takes each row, and return its output, which has this shape."""
    output = Buffer(np.dtype(np.float32), math.prod(shape))
    context.program.included.add("rows.cuh")
    context.program.add_kernel(template, code, output, threads=rows * _WARP_SIZE)
    return from_row_major(output, shape)


def _is_along_long_rows(source: Tensor, axis: int) -> bool:
    return axis == len(source.shape) - 1 and source.shape[axis] >= _MIN_LONG_ROW


def _reduce_rows(context: LoweringContext, source: Tensor, total: str) -> Tensor:
    """Store and return a `RowTotal` of kernels/rows.cuh along the last axis, which stays with a size of 1."""
    rows = math.prod(source.shape[:-1])
    code = Code()
    code.add(f"return {code.read(source, (*unravel('row', source.shape[:-1]), 'column'))};")
    function = f"reduce_rows<{rows}, {source.shape[-1]}, {total}>"
    template = KernelTemplate(function, _ROW_AND_COLUMN, name="reduce_rows")
    return _add_row_kernel(context, template, code, rows, (*source.shape[:-1], 1))


def _reduce_axis(context: LoweringContext, source: Tensor, axis: int, function: str, initial: float) -> Tensor:
    if _is_along_long_rows(source, axis):
        return _reduce_rows(context, source, "ROW_SUM" if function == "Add" else "ROW_MAX")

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


def _lower_sum(context: LoweringContext) -> list[Tensor]:
    """Lower a ReduceSum. A short one before a linear layer stays lazy: deformable attention is then one kernel."""
    *kept_shape, length = context.input_shape(0) or (1,)
    is_last_axis = context.attribute_or_input("axes", 1) in ([-1], [len(kept_shape)])
    if not (context.feeds_linear and is_last_axis and length <= _MAX_UNROLLED_SUM):
        return _reduce_operator(_sum)(context)
    source = context.input(0, 2 * LOOP_COST)

    def emit(code: Code, index: Index, _: bool) -> str:
        total = code.variable("0.0f")
        with code.loop(length, unrolled=True) as position:
            code.add(f"{total} += {code.read(source, (*index, position))};")
        return total

    return [reshape(Tensor(tuple(kept_shape), emit, cost=LOOP_COST), context.output_shape)]


def _lower_global_average_pool(context: LoweringContext) -> list[Tensor]:
    return [_mean(context, context.input(0), axes=range(2, len(context.output_shape)))]


def _lower_layer_norm(context: LoweringContext) -> list[Tensor]:
    if len(context.node.output) > 1:
        raise UnsupportedError
    shape = context.output_shape
    axes = range(context.axis(default=-1), len(shape))
    epsilon = literal(context.attributes.get("epsilon", DEFAULT_EPSILON))
    if math.prod(shape[axes.start :]) <= _MAX_NORMALISED_ROW:
        return [_layer_norm_kernel(context, axes.start)]
    source = _cheap_input(context)
    centred = elementwise("Sub({}, {})", [source, _mean(context, source, axes)], shape)
    variance = _mean(context, _square(centred), axes)
    template = f"Mul(Div({{}}, Sqrt(Add({{}}, {epsilon}))), {{}})"
    scaled = elementwise(template, [centred, variance, context.input(1)], shape)
    if not context.has_input(2):
        return [scaled]
    return [elementwise("Add({}, {})", [scaled, context.input(2)], shape)]


def _layer_norm_kernel(context: LoweringContext, first_axis: int) -> Tensor:
    """Add the step that normalises each row in one pass, and return its output."""
    shape = context.output_shape
    rows = math.prod(shape[:first_axis])
    columns = math.prod(shape[first_axis:])
    bias = context.input(2) if context.has_input(2) else constant(np.zeros(()))
    code = Code()
    index = (*unravel("row", shape[:first_axis]), *unravel("column", shape[first_axis:]))
    operands = (_cheap_input(context), context.input(1), bias)
    terms = [code.read(operand, index[len(shape) - len(operand.shape) :]) for operand in operands]
    code.add(f"return LayerNormTerms{{{', '.join(terms)}}};")
    epsilon = context.attributes.get("epsilon", DEFAULT_EPSILON)
    template = KernelTemplate(f"layer_norm<{rows}, {columns}>", _ROW_AND_COLUMN, (epsilon,), name="layer_norm")
    return _add_row_kernel(context, template, code, rows, shape)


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

    if _is_along_long_rows(source, axis):
        log_sum_exp = _reduce_rows(context, source, "ROW_LOG_SUM_EXP")
    else:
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


OPERATORS: dict[str, Lowering] = {
    "GlobalAveragePool": _lower_global_average_pool,
    "Hardmax": _lower_hardmax,
    "LayerNormalization": _lower_layer_norm,
    "ReduceL2": _reduce_operator(_l2_norm),
    "ReduceMax": _reduce_operator(_max),
    "ReduceMean": _reduce_operator(_mean),
    "ReduceSum": _lower_sum,
    "Softmax": _lower_softmax,
}
