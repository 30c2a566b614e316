"""The operators of an R-CNN that ONNX has no single node for: choosing proposals, and pooling features in them.

Each is one node that calls a function of standard operators, which the model holds. So any ONNX runtime runs it, at any
input size and from opset 11 on, while the CUDA engine reads the node's attributes and runs kernels of its own.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper

from jsk_dl_perception.graph.ir import Builder, attributes

DOMAIN = "jsk_dl"
SELECT_PROPOSALS = "SelectProposals"
ROI_ALIGN = "PyramidRoiAlign"
ROI_MAX_POOL = "RoiMaxPool"

_ATTRIBUTE_TYPES = {
    SELECT_PROPOSALS: {
        **dict.fromkeys(("pre_nms_count", "count", "min_size_first"), AttributeProto.INT),
        **dict.fromkeys(("nms_thresh", "min_score"), AttributeProto.FLOAT),
    },
    ROI_ALIGN: {
        **dict.fromkeys(("size", "sampling_ratio"), AttributeProto.INT),
        **dict.fromkeys(("scales", "min_areas"), AttributeProto.FLOATS),
    },
    ROI_MAX_POOL: {"size": AttributeProto.INT, "scale": AttributeProto.FLOAT},
}
_LOWEST = float(np.finfo(np.float32).min)
#: From this opset on, RoiAlign shifts by half a pixel unless it is told not to.
HALF_PIXEL_OPSET = 16


def select_proposals(
    builder: Builder,
    boxes: Sequence[str],
    scores: Sequence[str],
    *,
    pre_nms_count: int,
    count: int,
    nms_thresh: float,
    min_size: float | str = 0.0,
    min_size_first: bool = False,
    min_score: float = _LOWEST,
) -> tuple[str, str]:
    """Add the choice of proposals from each level's `boxes` [n, 4], which are decoded and clipped, and `scores` [n].

    Each level's best `pre_nms_count` go through NMS, which drops a box whose IoU with a better one is above
    `nms_thresh`. A box with a side under `min_size`, which may be a tensor of one value, is dropped before NMS, or with
    `min_size_first` before the best are taken. So is one whose score is under `min_score`, or is minus infinity.

    Returns the best of all levels [count, 4], in order and padded with zeros, and a factor [count] for their scores:
    1 for a proposal and 0 for padding, or NaN throughout if the network gave NaN or overflowed.
    """
    proposals, factors = _call(
        builder,
        SELECT_PROPOSALS,
        _select_proposals,
        [min_size if isinstance(min_size, str) else builder.constant(float(min_size)), *boxes, *scores],
        pre_nms_count=pre_nms_count,
        count=count,
        nms_thresh=float(nms_thresh),
        min_size_first=int(min_size_first),
        min_score=max(float(min_score), _LOWEST),
    )
    return proposals, factors


def roi_align(
    builder: Builder,
    features: Sequence[str],
    scales: Sequence[float],
    boxes: str,
    *,
    size: int,
    sampling_ratio: int = 0,
    canonical_size: float = 224.0,
    canonical_scale: float = 1 / 16,
) -> str:
    """Add ROIAlign, without the half-pixel shift, of `boxes` [R, 4]: x1, y1, x2, y2. Returns [R, channels, size, size].

    `features` are one map [1, channels, height, width] or a pyramid, finest first, and `scales` their cells per pixel.
    A box of `canonical_size` pixels reads the map of `canonical_scale`, one twice as large the next, and so on.
    A bin has `sampling_ratio` samples each way, or with 0 one for each cell that it spans.
    """
    # FPN's rule, floor(log2(size / canonical_size) + 1e-6), as the area from which each later map is read.
    min_areas = [0.0, *((canonical_size * canonical_scale / scale * 2**-1e-6) ** 2 for scale in scales[1:])]
    (pooled,) = _call(
        builder,
        ROI_ALIGN,
        _roi_align,
        [boxes, *features],
        scales=[float(scale) for scale in scales],
        min_areas=min_areas,
        size=size,
        sampling_ratio=sampling_ratio,
    )
    return pooled


def roi_max_pool(builder: Builder, features: str, scale: float, boxes: str, *, size: int) -> str:
    """Add Fast R-CNN's pooling, as Chainer rounds it on the CPU. The arguments and the result are as `roi_align`'s."""
    (pooled,) = _call(builder, ROI_MAX_POOL, _roi_max_pool, [boxes, features], scale=float(scale), size=size)
    return pooled


def region_operator(node: NodeProto) -> str | None:
    """Return which of this module's operators a node is, or None."""
    operator = node.op_type.partition("_")[0]
    if node.domain != DOMAIN or operator not in _ATTRIBUTE_TYPES:
        return None
    # The node may come from a damaged export, and kernels are written from its attributes.
    types = {attribute.name: attribute.type for attribute in node.attribute}
    return operator if types == _ATTRIBUTE_TYPES[operator] else None


def output_shapes(node: NodeProto, input_shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Return the shapes of the float32 outputs of one of this module's nodes, or none if its inputs do not fit it."""
    settings = attributes(node)
    if region_operator(node) == SELECT_PROPOSALS:
        counts = [math.prod(shape) for shape in input_shapes[1 + len(input_shapes) // 2 :]]
        expected = [*((count, 4) for count in counts), *((count,) for count in counts)]
        if not counts or list(input_shapes[1:]) != expected or min(*counts, settings["pre_nms_count"]) < 1:
            return []
        return [(settings["count"], 4), (settings["count"],)]
    boxes, *maps = input_shapes
    level_counts = {len(settings.get(name, [0])) for name in ("scales", "min_areas")}
    are_alike = all(len(shape) == 4 and shape[:2] == (1, maps[0][1]) for shape in maps)
    if boxes[1:] != (4,) or level_counts != {len(maps)} or not are_alike:
        return []
    return [(boxes[0], maps[0][1], settings["size"], settings["size"])]


def _call(
    builder: Builder, operator: str, write_body: Callable[..., list[str]], inputs: Sequence[str], **settings: Any
) -> list[str]:
    """Add a node, and the function that it calls. The settings are built into that, so they are part of its name."""
    body = Builder()
    body.opset = builder.opset
    parameters = [f"input_{index}" for index in range(len(inputs))]
    results = write_body(body, *parameters, **settings)
    constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in body.constants]
    digest = hashlib.sha256(repr((len(inputs), settings)).encode()).hexdigest()
    function = helper.make_function(
        DOMAIN,
        f"{operator}_{digest[:8]}",
        parameters,
        results,
        [*constants, *body.nodes],
        [helper.make_opsetid("", builder.opset)],
        attributes=list(settings),
    )
    return builder.call(function, inputs, **settings)


def _select_proposals(
    body: Builder,
    min_size: str,
    *levels: str,
    pre_nms_count: int,
    count: int,
    nms_thresh: float,
    min_size_first: int,
    min_score: float,
) -> list[str]:
    kept_boxes = []
    kept_scores = []
    faults = []
    level_count = len(levels) // 2
    for boxes, scores in zip(levels[:level_count], levels[level_count:], strict=True):
        # NaN is less than nothing.
        sound_boxes = body.op("Less", body.op("Abs", boxes), np.inf)
        sound_scores = body.op("Less", scores, np.inf)
        faults += [_count(body, body.op("Not", sound)) for sound in (sound_boxes, sound_scores)]
        boxes = body.op("Where", sound_boxes, boxes, 0.0)
        scores = body.op("Where", sound_scores, scores, -np.inf)

        if min_size_first:
            scores = _drop_small(body, boxes, scores, min_size)
        boxes, scores = _best(body, [boxes], [scores], pre_nms_count)
        scores = _drop_small(body, boxes, scores, min_size)
        scores = body.op("Where", body.op("Less", scores, min_score), -np.inf, scores)

        batch = (body.op("Reshape", boxes, [1, -1, 4]), body.op("Reshape", scores, [1, 1, -1]))
        selected = body.op("NonMaxSuppression", *batch, [count], [nms_thresh], [_LOWEST])
        rows = body.op("Gather", selected, 2, axis=1)
        kept_boxes.append(body.op("Gather", boxes, rows))
        kept_scores.append(body.op("Gather", scores, rows))

    proposals, scores = _best(body, kept_boxes, kept_scores, count)
    is_real = body.to_float(body.op("Greater", scores, -np.inf))
    return [proposals, body.op("Where", body.op("Greater", body.op("Sum", *faults), 0.0), np.nan, is_real)]


def _count(body: Builder, flags: str) -> str:
    return body.op("ReduceSum", body.to_float(flags), keepdims=0)


def _sides(body: Builder, boxes: str) -> tuple[str, str]:
    """Return the widths and the heights [n] of boxes."""
    sides = body.op("Sub", body.slice(boxes, 2, 4), body.slice(boxes, 0, 2))
    return body.op("Gather", sides, 0, axis=1), body.op("Gather", sides, 1, axis=1)


def _drop_small(body: Builder, boxes: str, scores: str, min_size: str) -> str:
    return body.op("Where", body.op("Less", body.op("Min", *_sides(body, boxes)), min_size), -np.inf, scores)


def _best(body: Builder, boxes: Sequence[str], scores: Sequence[str], count: int) -> tuple[str, str]:
    """Return the `count` best of several lists of boxes, and their scores. What is missing has minus infinity."""
    all_boxes = body.op("Concat", *boxes, body.op("Expand", 0.0, [count, 4]), axis=0)
    all_scores = body.op("Concat", *scores, body.op("Expand", -np.inf, [count]), axis=0)
    best_scores, rows = _top_k(body, all_scores, body.constant([count]))
    return body.op("Gather", all_boxes, rows), best_scores


def _top_k(body: Builder, values: str, count: str, largest: int = 1) -> tuple[str, str]:
    best = body.op("TopK", values, count, axis=0, largest=largest)
    body.nodes[-1].output.append(f"{best}_rows")
    return best, f"{best}_rows"


def _roi_align(
    body: Builder,
    boxes: str,
    *features: str,
    scales: list[float],
    min_areas: list[float],
    size: int,
    sampling_ratio: int,
) -> list[str]:
    settings: dict[str, Any] = {"output_height": size, "output_width": size, "sampling_ratio": sampling_ratio}
    if body.opset >= HALF_PIXEL_OPSET:
        settings["coordinate_transformation_mode"] = "output_half_pixel"

    def align(level: int, chosen: str) -> str:
        frames = body.op("Expand", 0, body.slice(body.op("Shape", chosen), 0, 1, axis=0))
        return body.op("RoiAlign", features[level], chosen, frames, spatial_scale=scales[level], **settings)

    if len(features) == 1:
        return [align(0, boxes)]

    areas = body.op("Mul", *_sides(body, boxes))
    reached = [body.op("Not", body.op("Less", areas, min_area)) for min_area in min_areas[1:]]
    middle_levels = (body.op("Xor", this, following) for this, following in pairwise(reached))
    on_level = [body.op("Not", reached[0]), *middle_levels, reached[-1]]
    rows = [body.op("Reshape", body.op("NonZero", flags), [-1]) for flags in on_level]
    parts = [align(level, body.op("Gather", boxes, chosen)) for level, chosen in enumerate(rows)]
    # Sorting the rows' numbers tells where each box has gone.
    order = body.op("Concat", *rows, axis=0)
    _, places = _top_k(body, body.to_float(order), body.op("Shape", order), largest=0)
    return [body.op("Gather", body.op("Concat", *parts, axis=0), places)]


def _roi_max_pool(body: Builder, boxes: str, features: str, scale: float, size: int) -> list[str]:
    """Pool each bin as a region of its own, since MaxRoiPool rounds its bins otherwise than Chainer."""
    corners = body.op("Round", body.op("Mul", boxes, scale))
    near = body.slice(corners, 0, 2)
    lengths = body.op("Max", body.op("Add", body.op("Sub", body.slice(corners, 2, 4), near), 1.0), 1.0)

    def to_double(tensor: Any) -> str:
        return body.op("Cast", tensor, to=TensorProto.DOUBLE)

    # From here on [R, bins, 2]. In float64, 7 * (29 / 7) is above 29, and that bin takes a cell more.
    steps = body.op("Reshape", body.op("Div", to_double(lengths), to_double(size)), [-1, 1, 2])
    near = body.op("Reshape", near, [-1, 1, 2])
    bins = np.array([(column, row) for row in range(size) for column in range(size)])

    def rounded_down(values: str) -> str:
        """Floor has no float64 in older ONNX Runtimes, but a cast cuts off the fraction of what is not negative."""
        return body.op("Cast", values, to=TensorProto.INT64)

    first = body.to_float(rounded_down(body.op("Mul", steps, to_double(bins))))
    ends = body.op("Mul", steps, to_double(bins + 1))
    whole_ends = rounded_down(ends)
    has_fraction = body.to_float(body.op("Less", to_double(whole_ends), ends))
    last = body.op("Add", body.to_float(whole_ends), body.op("Sub", has_fraction, 1.0))

    regions = body.op("Concat", body.op("Add", near, first), body.op("Add", near, last), axis=2)
    # The first column is the frame's number.
    regions = body.op("Pad", body.op("Reshape", regions, [-1, 4]), [0, 1, 0, 0])
    pooled = body.op("MaxRoiPool", features, regions, pooled_shape=[1, 1])
    channels = body.slice(body.op("Shape", features), 1, 2, axis=0)
    pooled = body.op("Reshape", pooled, body.op("Concat", [-1, size, size], channels, axis=0))
    return [body.op("Transpose", pooled, perm=(0, 3, 1, 2))]
