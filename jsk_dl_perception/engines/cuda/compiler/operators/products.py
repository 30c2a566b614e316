"""Matrix products. In FP16 a linear layer runs on tensor cores, as a convolution. All others run kernels/matmul.cu."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from jsk_dl_perception.engines.cuda.compiler.expressions import (
    Code,
    Index,
    Tensor,
    constant,
    from_feature_map,
    from_row_major,
    literal,
)
from jsk_dl_perception.engines.cuda.compiler.fusion import Epilogue
from jsk_dl_perception.engines.cuda.compiler.hardware import CUDNN_ACTIVATIONS
from jsk_dl_perception.engines.cuda.compiler.operators import convolution
from jsk_dl_perception.engines.cuda.compiler.operators.context import (
    ANY_COST,
    Lowering,
    LoweringContext,
    UnsupportedError,
)
from jsk_dl_perception.engines.cuda.compiler.operators.elementwise import elementwise
from jsk_dl_perception.engines.cuda.compiler.operators.movement import reshape, swap_last_axes, transpose
from jsk_dl_perception.engines.cuda.compiler.plan import VECTOR_WIDTH, Activation, Buffer, Launch, ceil_div

# The side of the square that a block of each kernel of kernels/matmul.cu computes.
_LARGE_TILE = 64
_SMALL_TILE = 16
# Fewer large tiles leave most of a GPU idle, which matters unless they are done after one slab of terms.
_MIN_LARGE_TILES = 64
_LARGE_TILE_DEPTH = 32
# A product with a shorter side gains nothing from tensor cores, and its values are often coordinates.
_MIN_TENSOR_CORE_SIDE = 16
# One thread adds up this many terms of a product with a single column.
_MAX_WEIGHTED_TERMS = 16
# By the attribute of the linear layer that asks for each.
_ACTIVATIONS = {"relu": Activation.RELU, "silu": Activation.SILU}
_ACTIVATION_CODE = {Activation.RELU: "Max({}, 0.0f)", Activation.SILU: "Mul({0}, Sigmoid({0}))"}


def lower_linear(context: LoweringContext) -> list[Tensor]:
    """Lower the linear layer of compiler/patterns.py."""
    weights = context.constant_input(1)
    if context.attributes["transposed"]:
        weights = weights.T
    depth, columns = weights.shape
    bias = context.constant_input(2).ravel() if context.has_input(2) else np.zeros(columns)
    source = context.input(0, ANY_COST)
    rows = math.prod(source.shape) // depth
    activation = next((each for name, each in _ACTIVATIONS.items() if context.attributes[name]), Activation.LINEAR)
    fits_tensor_cores = min(rows, columns, depth) >= _MIN_TENSOR_CORE_SIDE and depth % VECTOR_WIDTH == 0
    if context.program.dtype == np.float16 and fits_tensor_cores and not context.attributes.get("sensitive"):
        return [reshape(_as_convolution(context, source, weights, bias, activation), context.output_shape)]
    if columns == 1 and depth <= _MAX_WEIGHTED_TERMS:
        product = _weighted_sums(context, reshape(source, (rows, depth)), weights.ravel(), float(bias[0]))
    else:
        product = _multiply(context, reshape(source, (rows, depth)), constant(weights), bias)
    product = reshape(product, context.output_shape)
    return [_activate(product, activation)]


def _activate(tensor: Tensor, activation: Activation) -> Tensor:
    if activation is Activation.LINEAR:
        return tensor
    return elementwise(_ACTIVATION_CODE[activation], [tensor], tensor.shape)


def _weighted_sums(context: LoweringContext, source: Tensor, weights: NDArray[Any], bias: float) -> Tensor:
    """Store and return a sum for each short row, as of YOLO's distributions of distances. The rows are not stored."""
    factors = constant(weights)

    def emit(code: Code, index: Index, _: bool) -> str:
        total = code.variable(literal(bias))
        with code.loop(len(weights), unrolled=True) as position:
            code.add(f"{total} += {code.read(source, (*index, position))} * {code.read(factors, (position,))};")
        return total

    sums = Tensor(source.shape[:1], emit)
    context.program.store_row_major(sums)
    return sums


def _as_convolution(
    context: LoweringContext, source: Tensor, weights: NDArray[Any], bias: NDArray[Any], activation: Activation
) -> Tensor:
    """Add a 1x1 convolution of a feature map that has one pixel for each row, and return its output's rows."""
    depth, columns = weights.shape
    rows = math.prod(source.shape) // depth
    shapes = {"input": (1, depth, 1, rows), "output": (1, columns, 1, rows)}
    filters = weights.T.reshape(columns, depth, 1, 1)
    node = helper.make_node("Conv", ["input", "filters", "bias"], ["output"])
    types = {name: helper.make_tensor_type_proto(TensorProto.FLOAT, shape) for name, shape in shapes.items()}
    for_cudnn = context.hardware.prefers_cudnn(filters.shape, shapes["output"], activation)
    is_fused = not for_cudnn or activation in CUDNN_ACTIVATIONS
    layer = replace(
        context,
        node=node,
        graph=replace(context.graph, nodes=[node], constants={"filters": filters, "bias": bias}, types=types),
        tensors={"input": from_feature_map(context.program.store_operand(source), shapes["input"])},
        epilogue=Epilogue(activation if is_fused else Activation.LINEAR),
        for_cudnn=for_cudnn,
    )
    (output,) = convolution.OPERATORS["Conv"](layer)
    product = transpose(output, [0, 2, 3, 1])
    return product if is_fused else _activate(product, activation)


def _lower_matmul(context: LoweringContext) -> list[Tensor]:
    return [_multiply(context, _matrix_input(context, 0), _matrix_input(context, 1))]


def _lower_gemm(context: LoweringContext) -> list[Tensor]:
    left = _matrix_input(context, 0, transposed=context.attributes.get("transA", 0))
    right = _matrix_input(context, 1, transposed=context.attributes.get("transB", 0))
    operands = [_multiply(context, left, right)]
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
        return swap_last_axes(context.input(position))
    return context.input(position, ANY_COST)


def _multiply(context: LoweringContext, left: Tensor, right: Tensor, bias: NDArray[Any] | None = None) -> Tensor:
    """Add the step that multiplies two matrices, or two stacks of them, in FP32, and return its output."""
    if min(len(left.shape), len(right.shape)) < 2:
        raise UnsupportedError
    stack_shape = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    rows, depth = left.shape[-2:]
    columns = right.shape[-1]
    product_count = math.prod(stack_shape)

    def store(operand: Tensor) -> tuple[Buffer, int]:
        """Store an operand, and return its buffer and the stride from one product's matrix to the next one's."""
        matrix_shape = operand.shape[-2:]
        matrix_count = math.prod(operand.shape[:-2])
        if matrix_count == 1:
            return context.program.store_row_major(operand), 0
        if matrix_count != product_count:
            # The kernel has only one stride, so a broadcast along some of the axes is written out.
            operand = elementwise("{}", [operand], (*stack_shape, *matrix_shape))
        return context.program.store_row_major(operand), math.prod(matrix_shape)

    def blocks(tile: int) -> int:
        return product_count * ceil_div(rows, tile) * ceil_div(columns, tile)

    left_buffer, left_stride = store(left)
    right_buffer, right_stride = store(right)
    bias_buffer = Buffer.constant(np.zeros(columns, np.float32) if bias is None else bias.astype(np.float32))
    output = Buffer(np.dtype(np.float32), product_count * rows * columns)
    is_small = columns <= _SMALL_TILE or (blocks(_LARGE_TILE) < _MIN_LARGE_TILES and depth > _LARGE_TILE_DEPTH)
    kernel, tile = ("matmul_small", _SMALL_TILE) if is_small else ("matmul", _LARGE_TILE)
    buffers = (output, left_buffer, right_buffer, bias_buffer)
    scalars = (rows, columns, depth, left_stride, right_stride)
    context.program.steps.append(Launch(kernel, buffers, blocks(tile), scalars))
    return from_row_major(output, (*stack_shape, rows, columns))


OPERATORS: dict[str, Lowering] = {"Gemm": _lower_gemm, "MatMul": _lower_matmul}
