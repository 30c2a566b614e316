"""Operators that work value by value."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.context import COSTLY, LoweringContext, UnsupportedError
from jsk_dl_perception.engines.cuda.compiler.formulas import Code, Index, Shape, Tensor, constant, literal
from jsk_dl_perception.engines.cuda.compiler.fusion import batch_norm_terms

# Arithmetic reads each value once, so it may follow a costly formula. This only bounds the size of a kernel.
_LONGEST_CHAIN = 16 * COSTLY


def combine(template: str, operands: Sequence[Tensor], shape: Shape) -> Tensor:
    """The tensor whose values are `template`, filled with those of the broadcast operands."""

    def spans_channels(operand: Tensor) -> bool:
        return len(operand.shape) >= 3 and operand.shape[-3] > 1

    def formula(code: Code, index: Index, wide: bool) -> str:
        values = (code.read(o, index[len(shape) - len(o.shape) :], wide and spans_channels(o)) for o in operands)
        return template.format(*values)

    wide = all(operand.wide for operand in operands if spans_channels(operand))
    return Tensor(shape, formula, wide, 1 + sum(operand.cost for operand in operands))


def per_channel(values: object, rank: int = 4) -> Tensor:
    """One constant for each channel, shaped to broadcast."""
    return constant(np.reshape(np.asarray(values), (1, -1, *[1] * (rank - 2))))


def _apply(site: LoweringContext, template: str, count: int = 1) -> list[Tensor]:
    operands = []
    for position in range(count):
        repeated = site.graph.shape(site.node.input[position]) != site.shape
        operands.append(site.operand(position, COSTLY - 1 if repeated else _LONGEST_CHAIN))
    return [combine(template, operands, site.shape)]


def _plain(template: str) -> Callable[[LoweringContext], list[Tensor]]:
    return lambda site: _apply(site, template)


def _chained(function: str) -> Callable[[LoweringContext], list[Tensor]]:
    def lower(site: LoweringContext) -> list[Tensor]:
        count = len(site.node.input)
        return _apply(site, reduce(lambda a, b: f"{function}({a}, {b})", ["{}"] * count), count)

    return lower


def _clamped(expression: str, low: float, high: float) -> str:
    return f"lesser(greater({expression}, {literal(low)}), {literal(high)})"


def _clip(site: LoweringContext) -> list[Tensor]:
    low, high = (np.ravel(site.option(*bound))[0] for bound in (("min", 1, -math.inf), ("max", 2, math.inf)))
    return _apply(site, _clamped("{}", low, high))


def _ramp(slope: float, shift: float) -> str:
    return _clamped(f"plus(times({{0}}, {literal(slope)}), {literal(shift)})", 0, 1)


def _batch_norm(site: LoweringContext) -> list[Tensor]:
    terms = batch_norm_terms(site.graph, site.node)
    if terms is None:
        raise UnsupportedError
    operands = [site.operand(0, _LONGEST_CHAIN), *(per_channel(term, len(site.shape)) for term in terms)]
    return [combine("plus(times({}, {}), {})", operands, site.shape)]


def _power(site: LoweringContext) -> list[Tensor]:
    exponent = site.graph.constants.get(site.node.input[1])
    if exponent is not None and exponent.size == 1 and exponent.item() == 2:
        return _apply(site, "times({0}, {0})")
    return _apply(site, "power({}, {})", 2)


def _gelu(site: LoweringContext) -> list[Tensor]:
    if site.attributes.get("approximate", "none") != "none":
        raise UnsupportedError
    return _apply(site, "times(times({0}, 0.5f), plus(error_function(times({0}, 0.70710678f)), 1.0f))")


OPERATORS: dict[str, Callable[[LoweringContext], list[Tensor]]] = {
    "Add": _chained("plus"),
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Cos": _plain("cosine({})"),
    "Div": _chained("over"),
    "Erf": _plain("error_function({})"),
    "Expand": _plain("{}"),
    "Floor": _plain("round_down({})"),
    "Gelu": _gelu,
    "Exp": _plain("exponential({})"),
    "HardSigmoid": lambda site: _apply(
        site, _ramp(site.attributes.get("alpha", 0.2), site.attributes.get("beta", 0.5))
    ),
    "HardSwish": _plain(f"times({{0}}, {_ramp(1 / 6, 0.5)})"),
    "IsNaN": _plain("is_nan({})"),
    "LeakyRelu": lambda site: _apply(site, f"leaky({{}}, {literal(site.attributes.get('alpha', 0.01))})"),
    "Max": _chained("greater"),
    "Min": _chained("lesser"),
    "Mish": _plain("times({0}, hyperbolic_tangent(softplus({0})))"),
    "Mul": _chained("times"),
    "Pow": _power,
    "Relu": _plain("greater({}, 0.0f)"),
    "Sigmoid": _plain("sigmoid({})"),
    "Sin": _plain("sine({})"),
    "Softplus": _plain("softplus({})"),
    "Sqrt": _plain("root({})"),
    "Sub": _chained("minus"),
    "Tanh": _plain("hyperbolic_tangent({})"),
    "Where": lambda site: _apply(site, "choose({}, {}, {})", 3),
}
