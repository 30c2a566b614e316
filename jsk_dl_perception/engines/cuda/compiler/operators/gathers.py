"""Operators that pick values at indices, which may be computed from the frame."""

from collections.abc import Callable

from jsk_dl_perception.engines.cuda.compiler.expressions import Code, Index, Tensor, with_axis
from jsk_dl_perception.engines.cuda.compiler.operators.context import Lowering, LoweringContext

#: Takes the index in the indices and the size of the axis that they point into, and returns a position along it.
_ReadPosition = Callable[[Index, int], str]


def _gather(context: LoweringContext, source_index: Callable[[Index, _ReadPosition], Index]) -> list[Tensor]:
    """Lower a node whose value at an index is its first input's at `source_index` of it."""
    source = context.input(0)
    indices = context.input(1)

    def emit(code: Code, index: Index, _: bool) -> str:
        values = []

        def read_position(at: Index, size: int) -> str:
            values.append(code.read(indices, at))
            # No index may read outside the tensor, whatever the frame.
            bounded = code.integer(f"static_cast<int>(fminf(fmaxf({values[-1]}, {-size}), {size - 1}))")
            return f"{bounded} < 0 ? {bounded} + {size} : {bounded}"

        picked = code.read(source, source_index(index, read_position))
        # An index that was cast from NaN must not pick a sound value.
        total = " + ".join(values)
        return f"Where(IsNaN({total}), {total}, {picked})"

    return [Tensor(context.output_shape, emit, cost=1 + source.cost + indices.cost)]


def _lower_gather(context: LoweringContext) -> list[Tensor]:
    axis = context.axis()
    size = context.input_shape(0)[axis]
    end = axis + len(context.input_shape(1))
    return _gather(context, lambda index, read: (*index[:axis], read(index[axis:end], size), *index[end:]))


def _lower_gather_elements(context: LoweringContext) -> list[Tensor]:
    axis = context.axis()
    size = context.input_shape(0)[axis]
    return _gather(context, lambda index, read: with_axis(index, axis, read(index, size)))


def _lower_gather_nd(context: LoweringContext) -> list[Tensor]:
    batch_rank = context.attributes.get("batch_dims", 0)
    *picks_shape, indexed_rank = context.input_shape(1)
    sizes = context.input_shape(0)[batch_rank : batch_rank + indexed_rank]
    end = len(picks_shape)

    def source_index(index: Index, read: _ReadPosition) -> Index:
        positions = [read((*index[:end], str(axis)), size) for axis, size in enumerate(sizes)]
        return *index[:batch_rank], *positions, *index[end:]

    return _gather(context, source_index)


OPERATORS: dict[str, Lowering] = {
    "Gather": _lower_gather,
    "GatherElements": _lower_gather_elements,
    "GatherND": _lower_gather_nd,
}
