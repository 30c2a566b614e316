"""ROIAlign and ROI max pooling, as generated kernels that call the functions of kernels/regions.cuh."""

from collections.abc import Sequence

from jsk_dl_perception.engines.cuda.compiler.expressions import (
    Code,
    Index,
    Tensor,
    from_feature_map,
    literal,
    with_axis,
)
from jsk_dl_perception.engines.cuda.compiler.operators.context import ANY_COST, Lowering, LoweringContext
from jsk_dl_perception.engines.cuda.compiler.plan import pad_channels
from jsk_dl_perception.graph.regions import ROI_ALIGN, ROI_MAX_POOL


def _lower_roi_align(context: LoweringContext) -> list[Tensor]:
    settings = context.attributes
    template = f"roi_align({{}}, {settings['size']}, {settings['sampling_ratio']})"
    return [_pool(context, template, settings["scales"], settings["min_areas"])]


def _lower_roi_max_pool(context: LoweringContext) -> list[Tensor]:
    settings = context.attributes
    return [_pool(context, f"roi_max_pool({{}}, {settings['size']})", [settings["scale"]], [0])]


def _pool(context: LoweringContext, template: str, scales: Sequence[float], min_areas: Sequence[float]) -> Tensor:
    """Store and return the pooled regions. `template` is formatted with a map, a box, and a bin's row and column."""
    boxes = context.input(0)
    maps = [context.input(1 + level, ANY_COST) for level in range(len(scales))]
    buffers = [context.program.store_feature_map(each) for each in maps]
    pitch = pad_channels(context.output_shape[1])

    def emit(code: Code, index: Index, _: bool) -> str:
        region, channel, y, x = index
        corners = ", ".join(code.read(boxes, (region, str(corner))) for corner in range(4))
        sources = []
        for tensor, buffer, scale in zip(maps, buffers, scales, strict=True):
            fields = (f"{code.pointer(buffer)} + {channel}", *tensor.shape[2:], pitch, literal(scale))
            sources.append(f"RegionSource{{{', '.join(map(str, fields))}}}")
        code.add(f"const Region box = {{{corners}}};")
        code.add(f"RegionSource map = {sources[0]};")
        for source, min_area in zip(sources[1:], min_areas[1:], strict=True):
            code.add(f"if (box.area() >= {literal(min_area)}) map = {source};")
        return template.format(f"map, box, {y}, {x}")

    # The padding channels are pooled too, so that any number of channels is read eight at a time.
    padded = Tensor(with_axis(context.output_shape, 1, pitch), emit, vectorizable=True)
    return from_feature_map(context.program.store_feature_map(padded), context.output_shape)


OPERATORS: dict[str, Lowering] = {ROI_ALIGN: _lower_roi_align, ROI_MAX_POOL: _lower_roi_max_pool}
