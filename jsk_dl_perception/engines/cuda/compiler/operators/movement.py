"""Operators that only move values. Each becomes a change of index in its readers' code."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.context import LoweringContext, UnsupportedError
from jsk_dl_perception.engines.cuda.compiler.formulas import (
    Code,
    Index,
    Shape,
    Tensor,
    constant,
    in_memory,
    literal,
    offset,
    row_major,
    unravel,
)
from jsk_dl_perception.engines.cuda.compiler.plan import Part


def _view(source: Tensor, shape: Shape, locate: Callable[[Code, Index], Sequence[str]], wide: bool = False) -> Tensor:
    def formula(code: Code, index: Index, wide: bool) -> str:
        return code.read(source, locate(code, index), wide)

    return Tensor(shape, formula, wide and source.wide, source.cost + 1)


def _same(site: LoweringContext) -> list[Tensor]:
    return [site.operand(0, math.inf)]


def reshaped(source: Tensor, shape: Shape) -> Tensor:
    """The same values in another shape."""
    if source.shape == shape:
        return source
    if source.flat:
        return in_memory(source.flat, shape, False)
    strides = row_major(shape)
    return _view(source, shape, lambda code, index: unravel(code.integer(offset(index, strides)), source.shape))


def transposed(source: Tensor, order: list[int]) -> Tensor:
    """The tensor with its axes in another order."""
    shape = tuple(source.shape[axis] for axis in order)
    return _view(source, shape, lambda _, index: [index[order.index(axis)] for axis in range(len(order))])


def _reshape(site: LoweringContext) -> list[Tensor]:
    if site.graph.shape(site.node.input[0]) == site.shape:
        return _same(site)
    return [reshaped(site.operand(0), site.shape)]


def _transpose(site: LoweringContext) -> list[Tensor]:
    axes = list(range(len(site.shape)))
    order = site.attributes.get("perm", axes[::-1])
    return _same(site) if order == axes else [transposed(site.operand(0), order)]


def _section(source: Tensor, shape: Shape, spans: dict[int, tuple[int, int]]) -> Tensor:
    """A part of a tensor, from a start and a step for some of its axes."""

    def locate(_: Code, index: Index) -> list[str]:
        return [f"{spans[axis][0]} + {at} * {spans[axis][1]}" if axis in spans else at for axis, at in enumerate(index)]

    start, step = spans.get(1, (0, 1))
    section = _view(source, shape, locate, start % 8 == 0 and step == 1)
    if section.wide and spans.keys() == {1}:
        section.parts = tuple(_channels(source.parts, start, start + shape[1]))
    return section


def _channels(parts: Sequence[Part], start: int, end: int) -> Iterator[Part]:
    for part in parts:
        low = max(start, 0)
        high = min(end, part.channels)
        if low < high:
            yield replace(part, first=part.first + low, channels=high - low)
        start = start - part.channels
        end = end - part.channels


def _slice(site: LoweringContext) -> list[Tensor]:
    source = site.operand(0)
    starts = site.option("starts", 1)
    axes = site.option("axes", 3, range(len(starts)))
    steps = site.option("steps", 4, [1] * len(starts))
    spans = {
        axis % len(source.shape): (max(0, slice(start, None, step).indices(source.shape[axis])[0]), step)
        for axis, start, step in zip(axes, starts, steps, strict=True)
    }
    return [_section(source, site.shape, spans)]


def _split(site: LoweringContext) -> list[Tensor]:
    source = site.operand(0)
    axis = site.axis()
    starts = accumulate((shape[axis] for shape in site.shapes), initial=0)
    return [_section(source, shape, {axis: (start, 1)}) for shape, start in zip(site.shapes, starts, strict=False)]


def _concat(site: LoweringContext) -> list[Tensor]:
    if len(site.node.input) == 1:
        return _same(site)
    parts = [site.operand(position) for position in range(len(site.node.input))]
    axis = site.axis()
    starts = list(accumulate((part.shape[axis] for part in parts), initial=0))

    def formula(code: Code, index: Index, wide: bool) -> str:
        result = code.variable(wide, "0.0f")
        for number, (part, start) in enumerate(zip(parts, starts, strict=False)):
            with code.block(f"{'else ' * (number > 0)}if ({index[axis]} < {starts[number + 1]})"):
                value = code.read(part, (*index[:axis], f"{index[axis]} - {start}", *index[axis + 1 :]), wide)
                code.add(f"{result} = {value};")
        return result

    joined = Tensor(site.shape, formula, all(part.wide for part in parts), 1 + sum(part.cost for part in parts))
    if axis == 1 and all(part.wide and part.parts for part in parts):
        joined.parts = tuple(stored for part in parts for stored in part.parts)
    return [joined]


def _gather(site: LoweringContext) -> list[Tensor]:
    chosen = site.fixed(1)
    axis = site.axis()
    source = site.operand(0)
    assert chosen is not None
    table = constant(chosen % source.shape[axis])
    end = axis + chosen.ndim

    def locate(code: Code, index: Index) -> Index:
        return *index[:axis], f"static_cast<int>({code.read(table, index[axis:end])})", *index[end:]

    return [_view(source, site.shape, locate)]


def _pad(site: LoweringContext) -> list[Tensor]:
    if site.attributes.get("mode", "constant") != "constant" or any(site.node.input[3:]):
        raise UnsupportedError
    pads = site.option("pads", 1)
    fill = float(np.ravel(site.option("value", 2, 0))[0])
    if not any(pads):
        return _same(site)
    source = site.operand(0)
    rank = len(site.shape)
    changed = [axis for axis in range(rank) if pads[axis] or pads[rank + axis]]

    def formula(code: Code, index: Index, wide: bool) -> str:
        at = [code.integer(f"{part} - ({pads[axis]})") if pads[axis] else part for axis, part in enumerate(index)]
        result = code.variable(wide, literal(fill))
        with code.block(
            f"if ({' && '.join(f'{at[axis]} >= 0 && {at[axis]} < {source.shape[axis]}' for axis in changed)})"
        ):
            code.add(f"{result} = {code.read(source, at, wide)};")
        return result

    return [Tensor(site.shape, formula, source.wide and 1 not in changed, source.cost + 1)]


OPERATORS: dict[str, Callable[[LoweringContext], list[Tensor]]] = {
    # Only nodes that yield floats get here, and all arithmetic is FP32.
    "Cast": _same,
    "Concat": _concat,
    "Flatten": _reshape,
    "Gather": _gather,
    "Identity": _same,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _reshape,
    "Transpose": _transpose,
    "Unsqueeze": _reshape,
}
