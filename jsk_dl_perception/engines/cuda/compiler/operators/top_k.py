"""TopK, as the steps of kernels/top_k.cu. Of equal values, the one with the lower index comes first, as in ONNX."""

import math

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.expressions import Code, Index, Tensor, ravel, row_major_strides, with_axis
from jsk_dl_perception.engines.cuda.compiler.operators.context import Lowering, LoweringContext
from jsk_dl_perception.engines.cuda.compiler.operators.movement import transpose
from jsk_dl_perception.engines.cuda.compiler.plan import BLOCK_SIZE, Buffer, Launch, ceil_div
from jsk_dl_perception.engines.cuda.compiler.program import Program

# The same as in kernels/top_k.cu.
_SORTED_RUN = 1024
_MERGED_RUNS = 8
_KEY = np.dtype(np.uint64)


def sort_keys(
    program: Program,
    kernel: str,
    inputs: tuple[Buffer, ...],
    scalars: tuple[int | float, ...],
    *,
    rows: int,
    length: int,
    count: int,
) -> Buffer:
    """Add the steps that rank rows of `length` candidates. `kernel` makes sorted runs of their keys.

    Returns rows of keys, each of which starts with those of the `count` best.
    """
    program.included.update(("rank_keys.cuh", "top_k.cu"))
    run_count = ceil_div(length, _SORTED_RUN)
    run_length = _SORTED_RUN
    runs = Buffer(_KEY, rows * run_count * run_length)
    program.steps.append(Launch(kernel, (runs, *inputs), rows * run_count, scalars, block_size=_SORTED_RUN // 2))
    while run_count > 1:
        merged_count = ceil_div(run_count, _MERGED_RUNS)
        merged_length = min(count, _MERGED_RUNS * run_length)
        merged = Buffer(_KEY, rows * merged_count * merged_length)
        row_blocks = ceil_div(merged_count * _MERGED_RUNS * run_length, BLOCK_SIZE)
        sizes = (run_count, run_length, merged_length, row_blocks)
        program.steps.append(Launch("top_k_merge", (merged, runs), rows * row_blocks, sizes))
        runs = merged
        run_count = merged_count
        run_length = merged_length
    return runs


def _lower_top_k(context: LoweringContext) -> list[Tensor]:
    source = context.input(0)
    axis = context.axis(default=-1)
    order = [*(other for other in range(len(source.shape)) if other != axis), axis]
    scores = transpose(source, order)
    *row_shape, length = scores.shape
    rows = math.prod(row_shape)
    inputs = (context.program.store_row_major(scores),)
    scalars = (length, 1.0 if context.attributes.get("largest", 1) else -1.0)
    count = context.output_shape[axis]
    keys = sort_keys(context.program, "top_k_sort", inputs, scalars, rows=rows, length=length, count=count)
    strides = row_major_strides((*row_shape, keys.count // rows))

    def position(code: Code, index: Index) -> str:
        return code.integer(f"ranked_index({code.pointer(keys)}[{ravel([index[each] for each in order], strides)}])")

    def emit_value(code: Code, index: Index, _: bool) -> str:
        found = with_axis(index, axis, position(code, index))
        return code.read(scores, [found[each] for each in order])

    def emit_index(code: Code, index: Index, _: bool) -> str:
        return f"static_cast<float>({position(code, index)})"

    return [Tensor(context.output_shape, emit_value, cost=2), Tensor(context.output_shape, emit_index)]


OPERATORS: dict[str, Lowering] = {"TopK": _lower_top_k}
