"""Operators that go along an axis. Their totals are stored in FP32, since a sum of squares would overflow FP16."""

import math
from collections.abc import Callable, Iterable

from jsk_dl_perception.engines.cuda.compiler.context import LoweringContext, UnsupportedError
from jsk_dl_perception.engines.cuda.compiler.formulas import Code, Index, Tensor, literal
from jsk_dl_perception.engines.cuda.compiler.operators.arithmetic import combine
from jsk_dl_perception.engines.cuda.compiler.operators.movement import reshaped

# A source is read once for each total and again for the result, so only a cheap one stays a formula.
_CHEAP = 8


def _along(
    site: LoweringContext, source: Tensor, axis: int, write: Callable[[Code, Callable[[str], None]], str]
) -> Tensor:
    """Store one value for each line along an axis. `write` may loop a statement, with `{}` for the line's values."""

    def formula(code: Code, index: Index, _: bool) -> str:
        def loop(statement: str) -> None:
            with code.loop(source.shape[axis]) as at:
                code.add(statement.format(code.read(source, (*index[:axis], at, *index[axis + 1 :])), at=at))

        return write(code, loop)

    totals = Tensor((*source.shape[:axis], 1, *source.shape[axis + 1 :]), formula)
    site.program.store_flat(totals)
    return totals


def _reduced(
    site: LoweringContext, source: Tensor, axes: Iterable[int], function: str = "plus", start: float = 0
) -> Tensor:
    def write(code: Code, loop: Callable[[str], None]) -> str:
        total = code.variable(False, literal(start))
        loop(f"{total} = {function}({{}}, {total});")
        return total

    # One axis at a time, which keeps more threads busy than one long loop would.
    for axis in sorted(axes):
        source = _along(site, source, axis, write)
    return source


def _mean(site: LoweringContext, source: Tensor, axes: Iterable[int]) -> Tensor:
    total = _reduced(site, source, axes)
    return combine(f"times({{}}, {literal(math.prod(total.shape) / math.prod(source.shape))})", [total], total.shape)


def _length(site: LoweringContext, source: Tensor, axes: Iterable[int]) -> Tensor:
    total = _reduced(site, combine("times({0}, {0})", [source], source.shape), axes)
    return combine("root({})", [total], total.shape)


def _source(site: LoweringContext) -> Tensor:
    source = site.operand(0, math.inf)
    if source.cost > _CHEAP:
        site.program.store_flat(source)
    return source


def _reduction(
    how: Callable[[LoweringContext, Tensor, Iterable[int]], Tensor],
) -> Callable[[LoweringContext], list[Tensor]]:
    def lower(site: LoweringContext) -> list[Tensor]:
        rank = len(site.graph.shape(site.node.input[0]) or ())
        axes = site.option("axes", 1)
        if not axes and site.attributes.get("noop_with_empty_axes"):
            raise UnsupportedError
        return [reshaped(how(site, _source(site), {axis % rank for axis in axes or range(rank)}), site.shape)]

    return lower


def _layer_norm(site: LoweringContext) -> list[Tensor]:
    if len(site.node.output) > 1:
        raise UnsupportedError
    source = _source(site)
    axes = range(site.axis(-1), len(site.shape))
    shape = site.shape
    centred = combine("minus({}, {})", [source, _mean(site, source, axes)], shape)
    variance = _mean(site, combine("times({0}, {0})", [centred], shape), axes)
    template = f"times(over({{}}, root(plus({{}}, {literal(site.attributes.get('epsilon', 1e-5))}))), {{}})"
    scaled = combine(template, [centred, variance, site.operand(1)], shape)
    return [combine("plus({}, {})", [scaled, site.operand(2)], shape) if any(site.node.input[2:]) else scaled]


def _softmax_axis(site: LoweringContext) -> int:
    modern = site.graph.opset >= 13
    axis = site.axis(-1 if modern else 1)
    # Before opset 13 it ran over all the axes from `axis` on.
    if not modern and math.prod(site.shape[axis + 1 :]) > 1:
        raise UnsupportedError
    return axis


def _softmax(site: LoweringContext) -> list[Tensor]:
    def log_of_sum(code: Code, loop: Callable[[str], None]) -> str:
        peak = code.variable(False, literal(-math.inf))
        total = code.variable(False, "0.0f")
        loop(f"{peak} = greater({{}}, {peak});")
        loop(f"{total} += exponential({{}} - {peak});")
        return f"{peak} + logarithm({total})"

    axis = _softmax_axis(site)
    source = site.operand(0)
    return [combine("exponential(minus({}, {}))", [source, _along(site, source, axis, log_of_sum)], site.shape)]


def _hardmax(site: LoweringContext) -> list[Tensor]:
    def first_peak(code: Code, loop: Callable[[str], None]) -> str:
        peak = code.variable(False, literal(-math.inf))
        best = code.variable(False, "0.0f")
        loop(f"if ({{0}} > {peak}) {peak} = {{0}}, {best} = {{at}};")
        return best

    axis = _softmax_axis(site)
    places = _along(site, site.operand(0), axis, first_peak)
    return [Tensor(site.shape, lambda code, index, _: f"({code.read(places, index)} == {index[axis]} ? 1.0f : 0.0f)")]


OPERATORS: dict[str, Callable[[LoweringContext], list[Tensor]]] = {
    "GlobalAveragePool": lambda site: [_mean(site, site.operand(0), range(2, len(site.shape)))],
    "Hardmax": _hardmax,
    "LayerNormalization": _layer_norm,
    "ReduceL2": _reduction(_length),
    "ReduceMax": _reduction(lambda site, source, axes: _reduced(site, source, axes, "greater", -math.inf)),
    "ReduceMean": _reduction(_mean),
    "ReduceSum": _reduction(_reduced),
    "Softmax": _softmax,
}
