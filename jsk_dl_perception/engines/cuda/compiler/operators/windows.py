"""Operators that slide a window: convolutions and pooling."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from jsk_dl_perception.engines.cuda.compiler.context import COSTLY, LoweringContext, UnsupportedError
from jsk_dl_perception.engines.cuda.compiler.formulas import Code, Index, Shape, Tensor, constant, in_memory, literal
from jsk_dl_perception.engines.cuda.compiler.operators.arithmetic import combine, per_channel
from jsk_dl_perception.engines.cuda.compiler.plan import Buffer, Convolution, ConvolutionShape, padded
from jsk_dl_perception.graph.ir import Graph
from jsk_dl_perception.graph.traversal import attributes


def is_dense(graph: Graph, node: NodeProto) -> bool:
    """Whether a node is a convolution for tensor cores. Depthwise ones and those with one filter are formulas."""
    if node.op_type != "Conv" or node.input[1] not in graph.constants:
        return False
    return attributes(node).get("group", 1) == 1 and len(graph.constants[node.input[1]]) > 1


@dataclass(frozen=True)
class _Window:
    size: Shape
    taps: Shape
    strides: Shape
    dilations: Shape
    pads: Shape

    @classmethod
    def of(cls, site: LoweringContext, taps: Shape) -> "_Window":
        options = site.attributes
        shape = site.graph.shape(site.node.input[0]) or ()
        if len(shape) != 4 or shape[0] != 1 or len(site.node.output) > 1:
            raise UnsupportedError
        strides, dilations = (tuple(options.get(key, (1, 1))) for key in ("strides", "dilations"))
        pads = tuple(options.get("pads", (0,) * 4))
        mode = options.get("auto_pad", "")
        if mode.startswith("SAME"):
            sides = zip(site.shape[2:], strides, taps, dilations, shape[2:], strict=True)
            totals = [max(0, (out - 1) * stride + (n - 1) * gap + 1 - size) for out, stride, n, gap, size in sides]
            less = tuple(total // 2 for total in totals)
            more = tuple(total - total // 2 for total in totals)
            pads = less + more if mode == "SAME_UPPER" else more + less
        return cls(shape[2:], taps, strides, dilations, pads)

    @contextmanager
    def slide(self, code: Code, index: Index) -> Iterator[tuple[Index, Index]]:
        """Statements for each tap that lies inside the source. Yields the tap, and its row and column there."""
        with code.loop(self.taps[0]) as row, code.loop(self.taps[1]) as column:
            y, x = (
                code.integer(
                    f"{index[2 + axis]} * {self.strides[axis]} + {tap} * {self.dilations[axis]} - {self.pads[axis]}"
                )
                for axis, tap in enumerate((row, column))
            )
            with code.block(f"if ({y} >= 0 && {y} < {self.size[0]} && {x} >= 0 && {x} < {self.size[1]})"):
                yield (row, column), (y, x)


def _max_pool(site: LoweringContext) -> list[Tensor]:
    window = _Window.of(site, tuple(site.attributes["kernel_shape"]))
    source = site.operand(0, 1)

    def formula(code: Code, index: Index, wide: bool) -> str:
        peak = code.variable(wide, literal(-math.inf))
        with window.slide(code, index) as (_, at):
            code.add(f"{peak} = greater({code.read(source, (*index[:2], *at), wide)}, {peak});")
        return peak

    return [Tensor(site.shape, formula, source.wide, COSTLY)]


def _average_pool(site: LoweringContext) -> list[Tensor]:
    window = _Window.of(site, tuple(site.attributes["kernel_shape"]))
    counts_padding = site.attributes.get("count_include_pad")
    axes = zip(site.shape[2:], window.strides, window.taps, window.size, window.pads[:2], window.pads[2:], strict=True)
    if counts_padding and any((n - 1) * stride + taps > size + a + b for n, stride, taps, size, a, b in axes):
        raise UnsupportedError
    source = site.operand(0, 1)

    def formula(code: Code, index: Index, wide: bool) -> str:
        total = code.variable(wide, "0.0f")
        count = code.variable(False, "0.0f")
        with window.slide(code, index) as (_, at):
            code.add(f"{total} = plus({total}, {code.read(source, (*index[:2], *at), wide)}), ++{count};")
        return f"over({total}, {literal(math.prod(window.taps)) if counts_padding else count})"

    return [Tensor(site.shape, formula, source.wide, COSTLY)]


def _conv(site: LoweringContext) -> list[Tensor]:
    weights = site.fixed(1)
    bias = site.fixed(2)
    assert weights is not None
    window = _Window.of(site, weights.shape[2:])
    if not is_dense(site.graph, site.node):
        result = _grouped(site, window, weights)
    elif site.fused:
        return [_dense(site, window, weights, bias)]
    else:
        result = _dense(site, window, weights, None)
    return [result if bias is None else combine("plus({}, {})", [result, per_channel(bias)], site.shape)]


def _grouped(site: LoweringContext, window: _Window, weights: NDArray[Any]) -> Tensor:
    filters, depth = weights.shape[:2]
    per_group = filters // site.attributes.get("group", 1)
    # With one filter and one tap, each value is read once, and storing the source first would gain nothing.
    source = site.operand(0, COSTLY - 1 if weights.size == depth else 1)
    # Filters take the channel axis, so that a depthwise convolution loads eight of them at once.
    table = constant(weights.transpose(1, 0, 2, 3))

    def formula(code: Code, index: Index, wide: bool) -> str:
        total = code.variable(wide, "0.0f")
        with window.slide(code, index) as (tap, at), code.loop(depth) as layer:
            value = code.read(source, ("0", f"{index[1]} / {per_group} * {depth} + {layer}", *at), wide)
            code.add(f"{total} = plus({total}, times({value}, {code.read(table, (layer, index[1], *tap), wide)}));")
        return total

    return Tensor(site.shape, formula, source.wide and table.wide and per_group == 1, COSTLY)


def _dense(site: LoweringContext, window: _Window, weights: NDArray[Any], bias: NDArray[Any] | None) -> Tensor:
    program = site.program
    filters, channels = weights.shape[:2]
    height, width = site.shape[2:]
    source = site.operand(0, math.inf)
    target = program.new_map(filters, height, width)
    if site.for_cudnn or not program.parts_of(source):
        program.store_map(source)
    residual = site.tensors[site.fused.residual].parts[0] if site.fused and site.fused.residual else None
    kernels = np.zeros((padded(filters), *window.taps, padded(channels)), program.dtype)
    shifts = np.zeros(padded(filters), program.dtype)
    kernels[:filters, :, :, :channels] = weights.transpose(0, 2, 3, 1)
    shifts[:filters] = 0 if bias is None else bias
    shape = ConvolutionShape(
        source=(padded(channels), window.size[0], window.size[1]),
        target=(padded(filters), height, width),
        taps=window.taps,
        strides=window.strides,
        dilations=window.dilations,
        pads=window.pads,
        biased=site.fused is not None,
        activation=site.fused.activation if site.fused else "linear",
        slope=site.fused.slope if site.fused else 0.0,
    )
    constants = Buffer.holding(kernels), Buffer.holding(shifts)
    program.steps.append(Convolution(shape, target, source.parts, *constants, residual, site.for_cudnn))
    return in_memory(target, site.shape, True)


OPERATORS: dict[str, Callable[[LoweringContext], list[Tensor]]] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "MaxPool": _max_pool,
}
