"""Element-wise operators. Each is a template that calls the functions of kernels/values.cuh."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto

from jsk_dl_perception.engines.cuda.compiler.expressions import Code, Index, Shape, Tensor, constant, literal
from jsk_dl_perception.engines.cuda.compiler.fusion import DEFAULT_NEGATIVE_SLOPE, batch_norm_terms, scalar_factor
from jsk_dl_perception.engines.cuda.compiler.integers import is_integer
from jsk_dl_perception.engines.cuda.compiler.operators.context import (
    ANY_COST,
    BELOW_LOOP_COST,
    LOOP_COST,
    Lowering,
    LoweringContext,
    UnsupportedError,
)

# These operators read each value once, so they may follow a costly expression. This only bounds a kernel's size.
_MAX_CHAIN_COST = 16 * LOOP_COST


def elementwise(template: str, operands: Sequence[Tensor], shape: Shape) -> Tensor:
    """Return the tensor whose values are `template`, formatted with those of the operands, broadcast to `shape`."""

    def has_channels(operand: Tensor) -> bool:
        return len(operand.shape) >= 3 and operand.shape[-3] > 1

    def emit(code: Code, index: Index, vector: bool) -> str:
        values = []
        for operand in operands:
            last_axes = index[len(shape) - len(operand.shape) :]
            values.append(code.read(operand, last_axes, vector and has_channels(operand)))
        return template.format(*values)

    vectorizable = all(operand.vectorizable for operand in operands if has_channels(operand))
    return Tensor(shape, emit, vectorizable, cost=1 + sum(operand.cost for operand in operands))


def per_channel(values: ArrayLike, rank: int = 4) -> Tensor:
    """Return one constant for each channel, shaped to broadcast over a tensor of this rank."""
    spatial_axes = (1,) * (rank - 2)
    return constant(np.reshape(values, (1, -1, *spatial_axes)))


def _apply(context: LoweringContext, template: str, input_count: int = 1) -> list[Tensor]:
    """Lower a node to a template of its first inputs."""
    operands = []
    for position in range(input_count):
        is_broadcast = context.input_shape(position) != context.output_shape
        operands.append(context.input(position, BELOW_LOOP_COST if is_broadcast else _MAX_CHAIN_COST))
    return [elementwise(template, operands, context.output_shape)]


def _unary(template: str) -> Lowering:
    """Return the lowering of an operator that has one input and no attribute."""
    return lambda context: _apply(context, template)


def _binary(template: str) -> Lowering:
    """Return the lowering of an operator that has two inputs and no attribute."""
    return lambda context: _apply(context, template, input_count=2)


def _variadic(function: str) -> Lowering:
    """Return the lowering of an operator that folds a binary function over all its inputs."""

    def lower(context: LoweringContext) -> list[Tensor]:
        input_count = len(context.node.input)
        template = "{}"
        for _ in range(input_count - 1):
            template = f"{function}({template}, {{}})"
        return _apply(context, template, input_count)

    return lower


def _clip(template: str, low: float, high: float) -> str:
    return f"Min(Max({template}, {literal(low)}), {literal(high)})"


def _hard_sigmoid(alpha: float, beta: float) -> str:
    return _clip(f"Add(Mul({{0}}, {literal(alpha)}), {literal(beta)})", 0, 1)


def _lower_batch_norm(context: LoweringContext) -> list[Tensor]:
    terms = batch_norm_terms(context.graph, context.node)
    if terms is None:
        raise UnsupportedError
    source = context.input(0, _MAX_CHAIN_COST)
    factor, shift = (per_channel(term, len(context.output_shape)) for term in terms)
    return [elementwise("Add(Mul({}, {}), {})", [source, factor, shift], context.output_shape)]


def _lower_cast(context: LoweringContext) -> list[Tensor]:
    """Lower a cast. Values of every type are held as floats, and all arithmetic is FP32."""
    element_type = context.attributes["to"]
    if element_type == TensorProto.BOOL:
        return _apply(context, "Sub(1.0f, Equal({}, 0.0f))")
    if element_type in (TensorProto.INT32, TensorProto.INT64):
        return _apply(context, "Truncate({})")
    return [context.input(0, ANY_COST)]


def _lower_clip(context: LoweringContext) -> list[Tensor]:
    if not all(name in context.graph.constants for name in context.node.input[1:] if name):
        low_bound = context.input(1) if context.has_input(1) else constant(np.array(-math.inf))
        high_bound = context.input(2) if context.has_input(2) else constant(np.array(math.inf))
        operands = [context.input(0, _MAX_CHAIN_COST), low_bound, high_bound]
        return [elementwise("Min(Max({}, {}), {})", operands, context.output_shape)]
    low = np.ravel(context.attribute_or_input("min", 1, -math.inf))[0]
    high = np.ravel(context.attribute_or_input("max", 2, math.inf))[0]
    return _apply(context, _clip("{}", low, high))


def _lower_div(context: LoweringContext) -> list[Tensor]:
    if is_integer(context.graph, context.node.output[0]):
        return _apply(context, "Truncate(Div({}, {}))", input_count=2)
    return _scale(context, "Div({}, {})")


def _lower_mul(context: LoweringContext) -> list[Tensor]:
    return _scale(context, "Mul({}, {})")


def _scale(context: LoweringContext, template: str) -> list[Tensor]:
    """Lower a product or a quotient. With one number, a tensor keeps its layout, so attention reads it in place."""
    (result,) = _apply(context, template, input_count=2)
    if scaling := scalar_factor(context.graph, context.node):
        name, factor = scaling
        if layout := context.tensors[name].layout:
            result.layout = replace(layout, scale=layout.scale * factor)
    return [result]


def _lower_mod(context: LoweringContext) -> list[Tensor]:
    if not is_integer(context.graph, context.node.output[0]):
        raise UnsupportedError
    rounding = "Truncate" if context.attributes.get("fmod") else "Floor"
    return _apply(context, f"Sub({{0}}, Mul({rounding}(Div({{0}}, {{1}})), {{1}}))", input_count=2)


def _lower_elu(context: LoweringContext) -> list[Tensor]:
    alpha = literal(context.attributes.get("alpha", 1))
    return _apply(context, f"Add(Max({{0}}, 0.0f), Mul(Sub(Exp(Min({{0}}, 0.0f)), 1.0f), {alpha}))")


def _lower_gelu(context: LoweringContext) -> list[Tensor]:
    if context.attributes.get("approximate", "none") != "none":
        inner = "Mul(Add({0}, Mul(Mul(Mul({0}, {0}), {0}), 0.044715f)), 0.79788456f)"
        return _apply(context, f"Mul(Mul({{0}}, 0.5f), Add(Tanh({inner}), 1.0f))")
    return _apply(context, "Mul(Mul({0}, 0.5f), Add(Erf(Mul({0}, 0.70710678f)), 1.0f))")


def _lower_hard_sigmoid(context: LoweringContext) -> list[Tensor]:
    return _apply(context, _hard_sigmoid(context.attributes.get("alpha", 0.2), context.attributes.get("beta", 0.5)))


def _lower_leaky_relu(context: LoweringContext) -> list[Tensor]:
    negative_slope = context.attributes.get("alpha", DEFAULT_NEGATIVE_SLOPE)
    return _apply(context, f"LeakyRelu({{}}, {literal(negative_slope)})")


def _lower_pow(context: LoweringContext) -> list[Tensor]:
    exponent = context.graph.constants.get(context.node.input[1])
    if exponent is not None and exponent.size == 1 and exponent.item() == 2:
        return _apply(context, "Mul({0}, {0})")
    return _apply(context, "Pow({}, {})", input_count=2)


def _lower_where(context: LoweringContext) -> list[Tensor]:
    return _apply(context, "Where({}, {}, {})", input_count=3)


OPERATORS: dict[str, Lowering] = {
    "Abs": _unary("Abs({})"),
    "Add": _variadic("Add"),
    "And": _binary("Mul({}, {})"),
    "BatchNormalization": _lower_batch_norm,
    "Cast": _lower_cast,
    "Ceil": _unary("Ceil({})"),
    "Clip": _lower_clip,
    "Cos": _unary("Cos({})"),
    "Div": _lower_div,
    "Elu": _lower_elu,
    "Equal": _binary("Equal({}, {})"),
    "Erf": _unary("Erf({})"),
    "Exp": _unary("Exp({})"),
    "Expand": _unary("{}"),
    "Floor": _unary("Floor({})"),
    "Gelu": _lower_gelu,
    "Greater": _binary("Less({1}, {0})"),
    "GreaterOrEqual": _binary("LessOrEqual({1}, {0})"),
    "HardSigmoid": _lower_hard_sigmoid,
    "HardSwish": _unary(f"Mul({{0}}, {_hard_sigmoid(1 / 6, 0.5)})"),
    "IsNaN": _unary("IsNaN({})"),
    "LeakyRelu": _lower_leaky_relu,
    "Less": _binary("Less({}, {})"),
    "LessOrEqual": _binary("LessOrEqual({}, {})"),
    "Log": _unary("Log({})"),
    "Max": _variadic("Max"),
    "Min": _variadic("Min"),
    "Mish": _unary("Mul({0}, Tanh(Softplus({0})))"),
    "Mod": _lower_mod,
    "Mul": _lower_mul,
    "Neg": _unary("Mul({}, -1.0f)"),
    "Not": _unary("Sub(1.0f, {})"),
    "Or": _binary("Max({}, {})"),
    "Pow": _lower_pow,
    "Reciprocal": _unary("Div(1.0f, {})"),
    "Relu": _unary("Max({}, 0.0f)"),
    "Round": _unary("Round({})"),
    "Sigmoid": _unary("Sigmoid({})"),
    "Sin": _unary("Sin({})"),
    "Softplus": _unary("Softplus({})"),
    "Sqrt": _unary("Sqrt({})"),
    "Sub": _variadic("Sub"),
    "Sum": _variadic("Add"),
    "Tanh": _unary("Tanh({})"),
    "Where": _lower_where,
    "Xor": _binary("Abs(Sub({}, {}))"),
}
