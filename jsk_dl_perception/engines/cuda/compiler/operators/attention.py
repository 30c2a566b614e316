"""Fused attention, as a generated kernel that calls kernels/attention.cuh.

It needs FP16 and compute capability 8.0. Otherwise its matrix products and its softmax are lowered one by one.
"""

import math

from jsk_dl_perception.engines.cuda.compiler.expressions import (
    Code,
    Layout,
    Shape,
    Tensor,
    address,
    from_layout,
    ravel,
    row_major_strides,
    unravel,
)
from jsk_dl_perception.engines.cuda.compiler.operators.context import ANY_COST, LoweringContext, UnsupportedError
from jsk_dl_perception.engines.cuda.compiler.operators.movement import swap_last_axes
from jsk_dl_perception.engines.cuda.compiler.plan import VECTOR_WIDTH, Buffer, ceil_div
from jsk_dl_perception.engines.cuda.compiler.program import KernelTemplate, Program

# The same as in kernels/attention.cuh.
_BLOCK_QUERIES = 64
_BLOCK_SIZE = 128
# A thread keeps its share of a query and of its sums in registers.
_MAX_DEPTH = 128
# A mask is read for every head.
_MAX_MASK_COST = 2


def lower_attention(context: LoweringContext) -> list[Tensor]:
    """Lower the attention of compiler/patterns.py."""
    if not context.hardware.use_tiles:
        raise UnsupportedError
    is_transposed = context.attributes["transposed"]
    queries = context.input(0, ANY_COST)
    keys = swap_last_axes(context.input(1, ANY_COST))
    values = swap_last_axes(context.input(2, ANY_COST)) if is_transposed else context.input(2, ANY_COST)
    *heads_shape, query_count, key_depth = queries.shape
    key_count, value_depth = values.shape[-2:]
    if any(depth % VECTOR_WIDTH or depth > _MAX_DEPTH for depth in (key_depth, value_depth)):
        raise UnsupportedError

    program = context.program
    layouts = [_rows_in_memory(program, operand) for operand in (queries, keys, values)]
    query_layout, key_layout, value_layout = layouts
    head_count = math.prod(heads_shape)
    output = Buffer(program.dtype, head_count * query_count * value_depth)
    output_strides = _strides_with_heads_side_by_side((*heads_shape, query_count, value_depth))

    code = Code()
    head = [code.integer(at) for at in unravel("head", tuple(heads_shape))]
    rows = ("query", "key", "key")
    terms = [address(code, layout, (*head, row, "0")) for layout, row in zip(layouts, rows, strict=True)]
    terms.append(ravel((*head, "query", "0"), output_strides))
    # Only the zero with a sign changes no number when it is added, so that the compiler drops the addition.
    terms.append(_read_mask(context, code, (*head, "query", "key")) if context.has_input(3) else "-0.0f")
    code.add(f"return AttentionTerms{{{', '.join(terms)}}};")
    sizes = (query_count, key_count, key_depth, value_depth, context.attributes["zero_if_all_masked"])
    scale = context.attributes["scale"] * query_layout.scale * key_layout.scale
    function = f"attention<{', '.join(map(str, sizes))}>"
    template = KernelTemplate(function, "int head, int query, int key", (scale,), "attention", _BLOCK_SIZE)
    program.included.update(("rows.cuh", "tensor_cores.cuh", "attention.cuh"))
    program.add_kernel(template, code, output, head_count * ceil_div(query_count, _BLOCK_QUERIES) * _BLOCK_SIZE)

    layout = Layout(output, output_strides, scale=value_layout.scale)
    result = from_layout(layout, (*heads_shape, query_count, value_depth))
    return [swap_last_axes(result) if is_transposed else result]


def _rows_in_memory(program: Program, operand: Tensor) -> Layout:
    """Return a layout in FP16 whose rows are contiguous and aligned. The operand is stored unless it has one."""
    layout = operand.layout
    is_contiguous = layout and layout.buffer.dtype == program.dtype and layout.strides[-1] == 1
    if layout and is_contiguous and math.gcd(layout.offset, *layout.strides[:-1]) % VECTOR_WIDTH == 0:
        return layout
    return Layout(program.store_operand(operand), row_major_strides(operand.shape))


def _strides_with_heads_side_by_side(shape: Shape) -> Shape:
    """Return strides for [..., heads, queries, depth] with which the next linear layer reads it in place."""
    if len(shape) == 2:
        return row_major_strides(shape)
    *images, heads, queries, depth = shape
    *image_strides, query_stride, head_stride, _ = row_major_strides((*images, queries, heads, depth))
    return *image_strides, head_stride, query_stride, 1


def _read_mask(context: LoweringContext, code: Code, index: tuple[str, ...]) -> str:
    mask = context.input(3, ANY_COST)
    if mask.cost > _MAX_MASK_COST:
        # In FP32, since a mask's usual values overflow FP16.
        context.program.store_row_major(mask)
    return code.read(mask, index[len(index) - len(mask.shape) :])
