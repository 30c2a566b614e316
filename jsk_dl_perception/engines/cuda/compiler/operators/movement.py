"""Operators that only move values. Each becomes a change of index in its readers' code."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.expressions import (
    Code,
    Index,
    Shape,
    Tensor,
    constant,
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

    def source_index(code: Code, index: Index) -> Index:
        offset = code.integer(ravel(index, row_major_strides(shape)))
        return unravel(offset, source.shape)

    return _view(source, shape, source_index)


def transpose(source: Tensor, permutation: list[int]) -> Tensor:
    """Return the tensor with its axes in another order."""

    def source_index(_: Code, index: Index) -> Index:
        return tuple(index[permutation.index(axis)] for axis in range(len(permutation)))

    return _view(source, tuple(source.shape[axis] for axis in permutation), source_index)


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


def _lower_reshape(context: LoweringContext) -> list[Tensor]:
    if context.input_shape(0) == context.output_shape:
        return _lower_identity(context)
    return [reshape(context.input(0), context.output_shape)]


def _lower_transpose(context: LoweringContext) -> list[Tensor]:
    axes = list(range(len(context.output_shape)))
    permutation = context.attributes.get("perm", axes[::-1])
    if permutation == axes:
        return _lower_identity(context)
    return [transpose(context.input(0), permutation)]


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


def _lower_gather(context: LoweringContext) -> list[Tensor]:
    indices = context.constant_input(1)
    axis = context.axis()
    source = context.input(0)
    table = constant(indices % source.shape[axis])
    end = axis + indices.ndim

    def source_index(code: Code, index: Index) -> Index:
        position = code.read(table, index[axis:end])
        return *index[:axis], f"static_cast<int>({position})", *index[end:]

    return [_view(source, context.output_shape, source_index)]


def _lower_gather_elements(context: LoweringContext) -> list[Tensor]:
    axis = context.axis()
    source = context.input(0)
    positions = context.input(1)
    size = source.shape[axis]

    def source_index(code: Code, index: Index) -> Index:
        # The positions may come from the frame, and none must read outside the tensor.
        position = code.read(positions, index)
        bounded = code.integer(f"static_cast<int>(fminf(fmaxf({position}, {-size}), {size - 1}))")
        return with_axis(index, axis, f"({bounded} + {size}) % {size}")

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
    "Gather": _lower_gather,
    "GatherElements": _lower_gather_elements,
    "Identity": _lower_identity,
    "Pad": _lower_pad,
    "Reshape": _lower_reshape,
    "Slice": _lower_slice,
    "Split": _lower_split,
    "Squeeze": _lower_reshape,
    "Transpose": _lower_transpose,
    "Unsqueeze": _lower_reshape,
}
