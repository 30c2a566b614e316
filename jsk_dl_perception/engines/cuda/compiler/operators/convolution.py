"""Operators that slide a window over a feature map: convolution and pooling."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from jsk_dl_perception.engines.cuda.compiler.expressions import (
    Code,
    Index,
    Shape,
    Tensor,
    constant,
    from_feature_map,
    literal,
)
from jsk_dl_perception.engines.cuda.compiler.fusion import Epilogue
from jsk_dl_perception.engines.cuda.compiler.operators.context import (
    ANY_COST,
    BELOW_LOOP_COST,
    LOAD_COST,
    LOOP_COST,
    Lowering,
    LoweringContext,
    UnsupportedError,
)
from jsk_dl_perception.engines.cuda.compiler.operators.elementwise import elementwise, per_channel
from jsk_dl_perception.engines.cuda.compiler.plan import (
    VECTOR_WIDTH,
    WEIGHT_BLOCK,
    Buffer,
    ChannelSlice,
    Convolution,
    ConvolutionSpec,
    MapShape,
    pad_channels,
)
from jsk_dl_perception.graph.ir import Graph, attributes

_SPATIAL_AXES = (0, 1)


def is_dense_convolution(graph: Graph, node: NodeProto) -> bool:
    """Return whether a node becomes a `Convolution` step. Grouped ones and those with one filter stay expressions."""
    if node.op_type != "Conv" or node.input[1] not in graph.constants:
        return False
    return attributes(node).get("group", 1) == 1 and len(graph.constants[node.input[1]]) > 1


@dataclass(frozen=True)
class _Window:
    """The geometry of a 2D sliding window. Each pair is height, then width."""

    input_size: Shape
    output_size: Shape
    kernel_size: Shape
    strides: Shape
    dilations: Shape
    #: Top, left, bottom, right.
    pads: Shape

    @classmethod
    def of(cls, context: LoweringContext, kernel_size: Shape) -> "_Window":
        """Return a node's window. Raises UnsupportedError unless it is 2D and has one output."""
        input_shape = context.input_shape(0)
        if len(input_shape) != 4 or len(context.node.output) > 1:
            raise UnsupportedError
        window = cls(
            input_size=input_shape[2:],
            output_size=context.output_shape[2:],
            kernel_size=kernel_size,
            strides=tuple(context.attributes.get("strides", (1, 1))),
            dilations=tuple(context.attributes.get("dilations", (1, 1))),
            pads=tuple(context.attributes.get("pads", (0, 0, 0, 0))),
        )
        auto_pad = context.attributes.get("auto_pad", "")
        if not auto_pad.startswith("SAME"):
            return window
        totals = [max(0, window.needed_padding(axis)) for axis in _SPATIAL_AXES]
        smaller = tuple(total // 2 for total in totals)
        larger = tuple(total - total // 2 for total in totals)
        return replace(window, pads=smaller + larger if auto_pad == "SAME_UPPER" else larger + smaller)

    def needed_padding(self, axis: int) -> int:
        """Return by how much all positions of the window together are longer than the input along an axis."""
        span = (self.kernel_size[axis] - 1) * self.dilations[axis] + 1
        return (self.output_size[axis] - 1) * self.strides[axis] + span - self.input_size[axis]

    def overhangs_padding(self) -> bool:
        """Return whether the last window, taken without dilation, reaches beyond the padding, as `ceil_mode` allows."""
        undilated = replace(self, dilations=(1, 1))
        return any(undilated.needed_padding(axis) > self.pads[axis] + self.pads[2 + axis] for axis in _SPATIAL_AXES)

    @contextmanager
    def slide(self, code: Code, index: Index) -> Iterator[tuple[Index, Index]]:
        """Repeat the statements that are added meanwhile for each position of the window that lies inside the input.

        Yields that position's row and column in the kernel, and in the input.
        """
        height, width = self.input_size
        with code.loop(self.kernel_size[0]) as kernel_y, code.loop(self.kernel_size[1]) as kernel_x:
            y = code.integer(f"{index[2]} * {self.strides[0]} + {kernel_y} * {self.dilations[0]} - {self.pads[0]}")
            x = code.integer(f"{index[3]} * {self.strides[1]} + {kernel_x} * {self.dilations[1]} - {self.pads[1]}")
            with code.block(f"if ({y} >= 0 && {y} < {height} && {x} >= 0 && {x} < {width})"):
                yield (kernel_y, kernel_x), (y, x)


def _lower_max_pool(context: LoweringContext) -> list[Tensor]:
    window = _Window.of(context, tuple(context.attributes["kernel_shape"]))
    source = context.input(0, LOAD_COST)

    def emit(code: Code, index: Index, vector: bool) -> str:
        maximum = code.variable(literal(-math.inf), vector)
        with window.slide(code, index) as (_, pixel):
            value = code.read(source, (*index[:2], *pixel), vector)
            code.add(f"{maximum} = Max({value}, {maximum});")
        return maximum

    return [Tensor(context.output_shape, emit, source.vectorizable, LOOP_COST)]


def _lower_average_pool(context: LoweringContext) -> list[Tensor]:
    window = _Window.of(context, tuple(context.attributes["kernel_shape"]))
    counts_padding = context.attributes.get("count_include_pad")
    if counts_padding and window.overhangs_padding():
        raise UnsupportedError
    source = context.input(0, LOAD_COST)

    def emit(code: Code, index: Index, vector: bool) -> str:
        total = code.variable("0.0f", vector)
        count = code.variable("0.0f")
        with window.slide(code, index) as (_, pixel):
            value = code.read(source, (*index[:2], *pixel), vector)
            code.add(f"{total} = Add({total}, {value}), ++{count};")
        divisor = literal(math.prod(window.kernel_size)) if counts_padding else count
        return f"Div({total}, {divisor})"

    return [Tensor(context.output_shape, emit, source.vectorizable, LOOP_COST)]


def _lower_conv(context: LoweringContext) -> list[Tensor]:
    weights = context.constant_input(1)
    bias = context.constant_input(2) if context.has_input(2) else None
    window = _Window.of(context, weights.shape[2:])
    if context.epilogue:
        return [_dense_convolution(context, window, weights, bias)]
    if is_dense_convolution(context.graph, context.node):
        result = _dense_convolution(context, window, weights, bias=None)
    else:
        result = _grouped_convolution(context, window, weights)
    if bias is None:
        return [result]
    return [elementwise("Add({}, {})", [result, per_channel(bias)], context.output_shape)]


def _grouped_convolution(context: LoweringContext, window: _Window, weights: NDArray[Any]) -> Tensor:
    """Return a convolution, without its bias, as an expression."""
    filters, group_channels = weights.shape[:2]
    group_filters = filters // context.attributes.get("group", 1)
    # With one filter of one pixel, each value is read once, and storing the input first would gain nothing.
    reads_once = weights.size == group_channels
    source = context.input(0, BELOW_LOOP_COST if reads_once else LOAD_COST)
    # Filters take the channel axis, so that a depthwise convolution loads eight of them at once.
    weight_table = constant(weights.transpose(1, 0, 2, 3))

    def emit(code: Code, index: Index, vector: bool) -> str:
        filter_index = index[1]
        total = code.variable("0.0f", vector)
        with window.slide(code, index) as (kernel_position, pixel), code.loop(group_channels) as group_channel:
            channel = f"{filter_index} / {group_filters} * {group_channels} + {group_channel}"
            value = code.read(source, (index[0], channel, *pixel), vector)
            weight = code.read(weight_table, (group_channel, filter_index, *kernel_position), vector)
            code.add(f"{total} = Add({total}, Mul({value}, {weight}));")
        return total

    vectorizable = source.vectorizable and weight_table.vectorizable and group_filters == 1
    return Tensor(context.output_shape, emit, vectorizable, LOOP_COST)


def _dense_convolution(
    context: LoweringContext, window: _Window, weights: NDArray[Any], bias: NDArray[Any] | None
) -> Tensor:
    """Add a `Convolution` step with the context's epilogue, and return its output."""
    program = context.program
    epilogue = context.epilogue or Epilogue()
    source = context.input(0, ANY_COST)
    if context.for_cudnn or not program.readable_slices(source):
        program.store_feature_map(source)

    filters, channels = weights.shape[:2]
    padded_weights = np.zeros((pad_channels(filters), *window.kernel_size, pad_channels(channels)), program.dtype)
    padded_weights[:filters, :, :, :channels] = weights.transpose(0, 2, 3, 1)
    padded_bias = np.zeros(pad_channels(filters), program.dtype)
    if bias is not None:
        padded_bias[:filters] = bias

    spec = ConvolutionSpec(
        input=MapShape(pad_channels(channels), *window.input_size),
        output=MapShape(pad_channels(filters), *window.output_size),
        kernel_size=window.kernel_size,
        strides=window.strides,
        dilations=window.dilations,
        pads=window.pads,
        has_bias=context.epilogue is not None,
        activation=epilogue.activation,
        negative_slope=epilogue.negative_slope,
        residual_first=epilogue.residual_first,
        images=context.output_shape[0],
    )
    inputs = source.slices
    if spec.images > 1 and _covers_whole_input(window):
        # A fully connected layer is a matrix product, which is faster as one: each image is a pixel of all its values.
        length = math.prod(spec.input)
        inputs = (ChannelSlice(program.store_feature_map(source), 0, length, pitch=length),)
        spec = replace(spec, input=MapShape(length, 1, 1), kernel_size=(1, 1))
    elif not context.for_cudnn and len(inputs) == 1 and _suits_direct_kernel(spec):
        spec = replace(spec, is_direct=True)
        padded_weights = _blocked(padded_weights)
    step = Convolution(
        spec,
        output=program.new_feature_map(context.output_shape),
        inputs=inputs,
        weights=Buffer.constant(padded_weights),
        bias=Buffer.constant(padded_bias),
        residual=context.tensors[epilogue.residual].slices[0] if epilogue.residual else None,
        for_cudnn=context.for_cudnn,
    )
    program.steps.append(step)
    return from_feature_map(step.output, context.output_shape)


def _suits_direct_kernel(spec: ConvolutionSpec) -> bool:
    is_plain_3x3 = spec.kernel_size == (3, 3) and spec.dilations == (1, 1) and spec.strides in ((1, 1), (2, 2))
    return is_plain_3x3 and spec.input.channels >= WEIGHT_BLOCK


def _blocked(weights: NDArray[Any]) -> NDArray[Any]:
    """Return weights [filters, 3, 3, channels] in the blocked layout of kernels/im2col.cuh."""
    filters, _, _, channels = weights.shape
    padded = np.pad(weights, [(0, -filters % WEIGHT_BLOCK), (0, 0), (0, 0), (0, -channels % WEIGHT_BLOCK)])
    blocks = padded.reshape(len(padded) // WEIGHT_BLOCK, 4, 2, 2, 9, -1, 2, VECTOR_WIDTH)
    return blocks.transpose(5, 0, 2, 4, 6, 1, 3, 7)


def _covers_whole_input(window: _Window) -> bool:
    return window.kernel_size == window.input_size and window.dilations == (1, 1) and not any(window.pads)


OPERATORS: dict[str, Lowering] = {
    "AveragePool": _lower_average_pool,
    "Conv": _lower_conv,
    "MaxPool": _lower_max_pool,
}
