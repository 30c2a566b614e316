"""GridSample in 2D, with nearest or linear interpolation. The sampling locations stay in FP32."""

from jsk_dl_perception.engines.cuda.compiler.expressions import Code, Index, Tensor, literal
from jsk_dl_perception.engines.cuda.compiler.operators.context import (
    ANY_COST,
    Lowering,
    LoweringContext,
    UnsupportedError,
)

# Each value is read for four neighbours.
_MAX_SOURCE_COST = 2


def _lower_grid_sample(context: LoweringContext) -> list[Tensor]:
    mode = context.attributes.get("mode", "linear")
    padding = context.attributes.get("padding_mode", "zeros")
    aligns_corners = bool(context.attributes.get("align_corners"))
    if len(context.output_shape) != 4 or mode not in ("bilinear", "linear", "nearest") or padding == "reflection":
        raise UnsupportedError
    source = context.input(0, _MAX_SOURCE_COST)
    grid = context.input(1, ANY_COST)
    # Every channel reads the same locations.
    context.program.store_row_major(grid)
    _, _, height, width = source.shape

    def neighbours(code: Code, location: str, size: int) -> list[tuple[str, str]]:
        """Return the cells along one axis from which a location from -1 to 1 is interpolated, and their weights."""
        span = literal(size - 1 if aligns_corners else size)
        exact = f"(({location} + 1.0f) * {span} - {literal(0 if aligns_corners else 1)}) * 0.5f"
        # Further out, the result is the same. Max and Min keep a NaN, which then spoils the weights.
        margin = 0 if padding == "border" else 1
        position = code.variable(f"Min(Max({exact}, {literal(-margin)}), {literal(size - 1 + margin)})")
        first = code.variable(f"{'Round' if mode == 'nearest' else 'Floor'}({position})")
        cell = code.integer(f"static_cast<int>(fmaxf({first}, -1.0f))")
        fraction = f"({position} - {first})"
        if mode == "nearest":
            return [(cell, f"(1.0f + 0.0f * {fraction})")]
        return [(cell, f"(1.0f - {fraction})"), (code.integer(f"{cell} + 1"), fraction)]

    def emit(code: Code, index: Index, _: bool) -> str:
        image, channel, *point = index
        columns = neighbours(code, code.read(grid, (image, *point, "0")), width)
        rows = neighbours(code, code.read(grid, (image, *point, "1")), height)
        terms = []
        for y, y_weight in rows:
            for x, x_weight in columns:
                # A cell outside is loaded from the border and then dropped, so that no load waits for a branch.
                inner_y = code.integer(f"min(max({y}, 0), {height - 1})")
                inner_x = code.integer(f"min(max({x}, 0), {width - 1})")
                value = code.read(source, (image, channel, inner_y, inner_x))
                terms.append(f"({y} == {inner_y} && {x} == {inner_x} ? {value} : 0.0f) * ({y_weight} * {x_weight})")
        return " + ".join(terms)

    return [Tensor(context.output_shape, emit, cost=2 + 4 * source.cost)]


OPERATORS: dict[str, Lowering] = {"GridSample": _lower_grid_sample}
