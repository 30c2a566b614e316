"""Operators that work value by value, and softmax."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from ..formulas import Code, Index, Shape, Tensor, constant, literal
from ..fusion import batch_norm_terms
from ..site import COSTLY, Site, UnsupportedError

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


def _apply(site: Site, template: str, count: int = 1) -> list[Tensor]:
    operands = []
    for position in range(count):
        repeated = site.graph.shape(site.node.input[position]) != site.shape
        operands.append(site.operand(position, COSTLY - 1 if repeated else _LONGEST_CHAIN))
    return [combine(template, operands, site.shape)]


def _plain(template: str) -> Callable[[Site], list[Tensor]]:
    return lambda site: _apply(site, template)


def _chained(function: str) -> Callable[[Site], list[Tensor]]:
    def lower(site: Site) -> list[Tensor]:
        count = len(site.node.input)
        return _apply(site, reduce(lambda a, b: f"{function}({a}, {b})", ["{}"] * count), count)

    return lower


def _clamped(expression: str, low: float, high: float) -> str:
    return f"lesser(greater({expression}, {literal(low)}), {literal(high)})"


def _clip(site: Site) -> list[Tensor]:
    low, high = (np.ravel(site.option(*bound))[0] for bound in (("min", 1, -math.inf), ("max", 2, math.inf)))
    return _apply(site, _clamped("{}", low, high))


def _ramp(slope: float, shift: float) -> str:
    return _clamped(f"plus(times({{0}}, {literal(slope)}), {literal(shift)})", 0, 1)


def _batch_norm(site: Site) -> list[Tensor]:
    terms = batch_norm_terms(site.graph, site.node)
    if terms is None:
        raise UnsupportedError
    operands = [site.operand(0, _LONGEST_CHAIN), *(per_channel(term, len(site.shape)) for term in terms)]
    return [combine("plus(times({}, {}), {})", operands, site.shape)]


def _softmax(site: Site) -> list[Tensor]:
    shape, modern = site.shape, site.graph.opset >= 13
    axis = site.axis(-1 if modern else 1)
    # Before opset 13 it ran over all the axes from `axis` on.
    if not modern and math.prod(shape[axis + 1 :]) > 1:
        raise UnsupportedError
    source = site.operand(0)

    def log_of_sum(code: Code, index: Index, _: bool) -> str:
        peak, total = code.variable(False, literal(-math.inf)), code.variable(False, "0.0f")
        for statement in (f"{peak} = greater({{}}, {peak});", f"{total} += exponential({{}} - {peak});"):
            with code.loop(shape[axis]) as position:
                code.add(statement.format(code.read(source, (*index[:axis], position, *index[axis + 1 :]))))
        return f"{peak} + logarithm({total})"

    normaliser = Tensor((*shape[:axis], 1, *shape[axis + 1 :]), log_of_sum)
    site.program.store_flat(normaliser)
    return [combine("exponential(minus({}, {}))", [source, normaliser], shape)]


OPERATORS: dict[str, Callable[[Site], list[Tensor]]] = {
    "Add": _chained("plus"),
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Div": _chained("over"),
    "Exp": _plain("exponential({})"),
    "HardSigmoid": lambda site: _apply(
        site, _ramp(site.attributes.get("alpha", 0.2), site.attributes.get("beta", 0.5))
    ),
    "HardSwish": _plain(f"times({{0}}, {_ramp(1 / 6, 0.5)})"),
    "LeakyRelu": lambda site: _apply(site, f"leaky({{}}, {literal(site.attributes.get('alpha', 0.01))})"),
    "Max": _chained("greater"),
    "Min": _chained("lesser"),
    "Mul": _chained("times"),
    "Relu": _plain("greater({}, 0.0f)"),
    "Sigmoid": _plain("sigmoid({})"),
    "Softmax": _softmax,
    "Softplus": _plain("softplus({})"),
    "Sub": _chained("minus"),
    "Tanh": _plain("hyperbolic_tangent({})"),
}
