"""Operators that only move values. Each becomes a change of index in its readers' code."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.expressions import (
    Code,
    Index,
    Layout,
    Shape,
    Tensor,
    from_layout,
    from_row_major,
    literal,
    ravel,
    row_major_strides,
    unravel,
    with_axis,
)
from jsk_dl_perception.engines.cuda.compiler.operators.context import (
    ANY_COST,
    Lowering,
    LoweringContext,
    UnsupportedError,
)
from jsk_dl_perception.engines.cuda.compiler.plan import VECTOR_WIDTH, ChannelSlice

_CHANNEL_AXIS = 1
#: Some axes before a reshape, and those that they become.
_AxisGroup = tuple[list[int], list[int]]


class _Range(NamedTuple):
    """The positions that a slice takes along one axis. The output's shape says how many."""

    start: int = 0
    step: int = 1


def reshape(source: Tensor, shape: Shape) -> Tensor:
    """Return the same values in another shape."""
    if source.shape == shape:
        return source
    if source.row_major:
        return from_row_major(source.row_major, shape)

    groups = list(_matching_axes(source.shape, shape))
    layout = source.layout and _reshaped_layout(source.layout, source.shape, shape, groups)

    def source_index(code: Code, index: Index) -> Index:
        result = ["0"] * len(source.shape)
        for old_axes, new_axes in groups:
            offset = ravel([index[axis] for axis in new_axes], row_major_strides(_pick(shape, new_axes)))
            for axis, at in zip(old_axes, unravel(code.integer(offset), _pick(source.shape, old_axes)), strict=True):
                result[axis] = at
        return tuple(result)

    result = _rearranged(source, shape, source_index, layout)
    result.reshaped_from = None if source.layout else source.reshaped_from or source
    return result


def _matching_axes(old_shape: Shape, new_shape: Shape) -> Iterator[_AxisGroup]:
    """Yield the shortest runs of two shapes' axes that hold the same values. Axes of size 1 are in none."""
    old_axes, new_axes = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old_shape, new_shape))
    while old_axes:
        old = [old_axes.pop(0)]
        new = [new_axes.pop(0)]
        while surplus := math.prod(_pick(old_shape, old)) - math.prod(_pick(new_shape, new)):
            if surplus < 0:
                old.append(old_axes.pop(0))
            else:
                new.append(new_axes.pop(0))
        yield old, new


def _reshaped_layout(layout: Layout, old_shape: Shape, new_shape: Shape, groups: list[_AxisGroup]) -> Layout | None:
    """Return the layout of the same memory in another shape, or None if axes are merged that are not contiguous."""
    strides = [0] * len(new_shape)
    for old_axes, new_axes in groups:
        step = layout.strides[old_axes[-1]]
        contiguous = tuple(step * stride for stride in row_major_strides(_pick(old_shape, old_axes)))
        if _pick(layout.strides, old_axes) != contiguous:
            return None
        for axis, stride in zip(new_axes, row_major_strides(_pick(new_shape, new_axes)), strict=True):
            strides[axis] = step * stride
    return replace(layout, strides=tuple(strides))


def _pick(values: Shape, axes: Sequence[int]) -> Shape:
    return tuple(values[axis] for axis in axes)


def transpose(source: Tensor, permutation: list[int]) -> Tensor:
    """Return the tensor with its axes in another order."""
    shape = _pick(source.shape, permutation)
    moved = [axis for axis in permutation if source.shape[axis] > 1]
    if moved == sorted(moved):
        return reshape(source, shape)
    layout = source.layout and replace(source.layout, strides=_pick(source.layout.strides, permutation))

    def source_index(_: Code, index: Index) -> Index:
        return tuple(index[permutation.index(axis)] for axis in range(len(permutation)))

    return _rearranged(source, shape, source_index, layout)


def _rearranged(
    source: Tensor, shape: Shape, source_index: Callable[[Code, Index], Index], layout: Layout | None
) -> Tensor:
    """Return a view with this layout. It loads its values straight from memory if they lie there as they are."""
    if layout and layout.scale == 1:
        return from_layout(layout, shape)
    return replace(_view(source, shape, source_index), layout=layout)


def swap_last_axes(source: Tensor) -> Tensor:
    """Return a matrix, or each of a stack of matrices, transposed."""
    *stack_axes, row_axis, column_axis = range(len(source.shape))
    return transpose(source, [*stack_axes, column_axis, row_axis])


def columns(matrix: Tensor, start: int, end: int) -> Tensor:
    """Return `matrix[:, start:end]`."""
    return _slice(matrix, (matrix.shape[0], end - start), {1: _Range(start)})


def _view(
    source: Tensor, shape: Shape, source_index: Callable[[Code, Index], Index], keeps_vectors: bool = False
) -> Tensor:
    """Return the tensor whose value at an index is the source's at `source_index` of it."""

    def emit(code: Code, index: Index, vector: bool) -> str:
        return code.read(source, source_index(code, index), vector)

    return Tensor(shape, emit, vectorizable=keeps_vectors and source.vectorizable, cost=source.cost + 1)


def _slice(source: Tensor, shape: Shape, ranges: dict[int, _Range]) -> Tensor:
    """Return a part of a tensor, given a range for some of its axes."""

    def source_index(_: Code, index: Index) -> Index:
        for axis, (start, step) in ranges.items():
            index = with_axis(index, axis, f"{start} + {index[axis]} * {step}")
        return index

    channels = ranges.get(_CHANNEL_AXIS, _Range())
    keeps_vectors = channels.start % VECTOR_WIDTH == 0 and channels.step == 1
    result = _view(source, shape, source_index, keeps_vectors)
    if layout := source.layout:
        offset = layout.offset + sum(start * layout.strides[axis] for axis, (start, _) in ranges.items())
        strides = tuple(stride * ranges.get(axis, _Range()).step for axis, stride in enumerate(layout.strides))
        result.layout = replace(layout, strides=strides, offset=offset)
    if result.vectorizable and ranges.keys() == {_CHANNEL_AXIS}:
        result.slices = tuple(_select_channels(source.slices, channels.start, channels.start + shape[_CHANNEL_AXIS]))
    return result


def _select_channels(slices: Sequence[ChannelSlice], start: int, end: int) -> Iterator[ChannelSlice]:
    """Yield the slices that hold the channels from `start` to `end` of the concatenation of `slices`."""
    offset = 0
    for each in slices:
        first = max(start - offset, 0)
        last = min(end - offset, each.channels)
        if first < last:
            yield replace(each, first_channel=each.first_channel + first, channels=last - first)
        offset += each.channels


def _lower_identity(context: LoweringContext) -> list[Tensor]:
    return [context.input(0, ANY_COST)]


def _rearranged_input(context: LoweringContext) -> Tensor:
    return context.input(0, ANY_COST) if context.feeds_linear else context.input(0)


def _lower_reshape(context: LoweringContext) -> list[Tensor]:
    if context.input_shape(0) == context.output_shape:
        return _lower_identity(context)
    return [reshape(_rearranged_input(context), context.output_shape)]


def _lower_transpose(context: LoweringContext) -> list[Tensor]:
    axes = list(range(len(context.output_shape)))
    permutation = context.attributes.get("perm", axes[::-1])
    if permutation == axes:
        return _lower_identity(context)
    return [transpose(_rearranged_input(context), permutation)]


def _lower_slice(context: LoweringContext) -> list[Tensor]:
    source = context.input(0)
    starts = context.attribute_or_input("starts", 1)
    axes = context.attribute_or_input("axes", 3, default=range(len(starts)))
    steps = context.attribute_or_input("steps", 4, default=[1] * len(starts))
    ranges = {}
    for axis, start, step in zip(axes, starts, steps, strict=True):
        clamped_start, _, _ = slice(start, None, step).indices(source.shape[axis])
        ranges[axis % len(source.shape)] = _Range(max(0, clamped_start), step)
    return [_slice(source, context.output_shape, ranges)]


def _lower_split(context: LoweringContext) -> list[Tensor]:
    source = context.input(0)
    axis = context.axis()
    outputs = []
    start = 0
    for shape in context.output_shapes:
        outputs.append(_slice(source, shape, {axis: _Range(start)}))
        start += shape[axis]
    return outputs


def _lower_concat(context: LoweringContext) -> list[Tensor]:
    if len(context.node.input) == 1:
        return _lower_identity(context)
    return [concatenate([context.input(position) for position in range(len(context.node.input))], context.axis())]


def concatenate(sources: Sequence[Tensor], axis: int) -> Tensor:
    """Return the tensors joined along an axis."""
    bounds = list(accumulate((source.shape[axis] for source in sources), initial=0))

    def emit(code: Code, index: Index, vector: bool) -> str:
        result = code.variable("0.0f", vector)
        keyword = "if"
        for source, (start, end) in zip(sources, pairwise(bounds), strict=True):
            with code.block(f"{keyword} ({index[axis]} < {end})"):
                value = code.read(source, with_axis(index, axis, f"{index[axis]} - {start}"), vector)
                code.add(f"{result} = {value};")
            keyword = "else if"
        return result

    vectorizable = all(source.vectorizable for source in sources)
    shape = with_axis(sources[0].shape, axis, bounds[-1])
    output = Tensor(shape, emit, vectorizable, cost=1 + sum(source.cost for source in sources))
    if axis == _CHANNEL_AXIS and vectorizable and all(source.slices for source in sources):
        output.slices = tuple(each for source in sources for each in source.slices)
    return output


def _lower_tile(context: LoweringContext) -> list[Tensor]:
    source = context.input(0)

    def source_index(_: Code, index: Index) -> Index:
        return tuple(f"{at} % {size}" for at, size in zip(index, source.shape, strict=True))

    return [_view(source, context.output_shape, source_index)]


def _lower_depth_to_space(context: LoweringContext) -> list[Tensor]:
    side = context.attributes["blocksize"]
    channels = context.output_shape[_CHANNEL_AXIS]
    channels_last = context.attributes.get("mode", "DCR") == "DCR"

    def source_index(_: Code, index: Index) -> Index:
        image, channel, y, x = index
        phase = f"({y} % {side} * {side} + {x} % {side})"
        depth = f"{phase} * {channels} + {channel}" if channels_last else f"{channel} * {side * side} + {phase}"
        return image, depth, f"{y} / {side}", f"{x} / {side}"

    return [_view(context.input(0), context.output_shape, source_index, keeps_vectors=channels_last)]


def _lower_pad(context: LoweringContext) -> list[Tensor]:
    if context.attributes.get("mode", "constant") != "constant" or context.has_input(3):
        raise UnsupportedError
    pads = context.attribute_or_input("pads", 1)
    fill = float(np.ravel(context.attribute_or_input("value", 2, default=0))[0])
    if not any(pads):
        return _lower_identity(context)
    source = context.input(0)
    rank = len(source.shape)
    padded_axes = [axis for axis in range(rank) if pads[axis] or pads[rank + axis]]

    def emit(code: Code, index: Index, vector: bool) -> str:
        shifted = [code.integer(f"{at} - ({pads[axis]})") if pads[axis] else at for axis, at in enumerate(index)]
        checks = [f"{shifted[axis]} >= 0 && {shifted[axis]} < {source.shape[axis]}" for axis in padded_axes]
        result = code.variable(literal(fill), vector)
        with code.block(f"if ({' && '.join(checks)})"):
            value = code.read(source, shifted, vector)
            code.add(f"{result} = {value};")
        return result

    vectorizable = source.vectorizable and _CHANNEL_AXIS not in padded_axes
    return [Tensor(context.output_shape, emit, vectorizable, cost=source.cost + 1)]


OPERATORS: dict[str, Lowering] = {
    "Concat": _lower_concat,
    "DepthToSpace": _lower_depth_to_space,
    "Flatten": _lower_reshape,
    "Identity": _lower_identity,
    "Pad": _lower_pad,
    "Reshape": _lower_reshape,
    "Slice": _lower_slice,
    "Split": _lower_split,
    "Squeeze": _lower_reshape,
    "Tile": _lower_tile,
    "Transpose": _lower_transpose,
    "Unsqueeze": _lower_reshape,
}
