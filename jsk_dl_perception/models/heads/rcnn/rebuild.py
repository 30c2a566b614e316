"""The nodes of fixed shape that take the place of an exported R-CNN's own, between the layers that it keeps."""

import math

import onnx

from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.graph.regions import roi_align, select_proposals
from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.heads.rcnn.layout import Layout, Pooling
from jsk_dl_perception.models.model import KEPT_BOXES, NO_NMS, PIXELS, Decoded, MaskHead, NmsRules
from jsk_dl_perception.models.rcnn import (
    class_scores,
    clip_boxes,
    finish_mask_head,
    image_extent,
    name_features,
    short_sides,
    zero_where_less,
)


def rebuild(builder: Builder, proto: onnx.ModelProto, layout: Layout, canvas: Canvas) -> Decoded:
    """Replace the stages of changing shape in a builder that holds the export's nodes, and return its new ends."""
    # On such a canvas the export would resize by 1, but in float32 that sometimes loses a row.
    is_resized_already = canvas.resize == "short_side" and layout.size_limits.issuperset(canvas.size)
    if is_resized_already:
        resize = next(node for node in builder.nodes if layout.resized in node.output)
        later = _cut_at(builder, layout.resized)
        builder.op("Identity", resize.input[0], output=layout.resized)
        builder.nodes += later

    later = _cut_at(builder, layout.box_pooling.output)
    proposals, factors = add_proposals(builder, layout)
    builder.op("Identity", add_pooling(builder, layout.box_pooling, proposals), output=layout.box_pooling.output)
    builder.nodes += later
    boxes, scores = add_candidates(builder, layout, proposals, factors)

    zoom = None
    if not is_resized_already:
        canvas_extent = builder.to_float(builder.op("Gather", builder.op("Shape", PIXELS), [2, 1, 2, 1]))
        zoom = builder.op("Div", image_extent(builder, layout.resized), canvas_extent)
        boxes = builder.op("Div", boxes, zoom)
    return Decoded(
        boxes,
        scores,
        layout.class_count,
        NO_NMS,
        nms_in_file=True,
        box_limit=layout.box_selection.limit,
        nms_rules=NmsRules(box_per_class=True, max_iou=layout.box_selection.nms_thresh),
        mask_head=_mask_head(builder, proto, layout, zoom),
    )


def add_proposals(builder: Builder, layout: Layout) -> tuple[str, str]:
    """Add the choice of proposals, and return what `select_proposals` does."""
    op = builder.op
    boxes = clip_boxes(builder, op("Reshape", layout.anchor_boxes, [-1, 4]), image_extent(builder, layout.resized))
    logits = [op("Reshape", name, [-1]) for name in layout.objectness]
    level_boxes = []
    start = builder.constant([0])
    for level_logits in logits:
        end = op("Add", start, op("Shape", level_logits))
        level_boxes.append(op("Slice", boxes, start, end, [0]))
        start = end
    selection = layout.proposal_selection
    return select_proposals(
        builder,
        level_boxes,
        logits,
        pre_nms_count=layout.pre_nms_count,
        count=selection.limit,
        nms_thresh=selection.nms_thresh,
        min_size=selection.min_side,
        min_score=_logit(selection.min_score),
    )


def add_pooling(builder: Builder, pooling: Pooling, boxes: str, features: list[str] | None = None) -> str:
    """Add a head's ROIAlign of some boxes. `features` are other names for the maps that it reads."""
    return roi_align(
        builder,
        features or pooling.features,
        pooling.scales,
        boxes,
        size=pooling.size,
        sampling_ratio=pooling.sampling_ratio,
        canonical_size=pooling.canonical_size,
        canonical_scale=pooling.canonical_scale,
    )


def add_candidates(builder: Builder, layout: Layout, proposals: str, factors: str) -> tuple[str, str]:
    """Add each class's box on the resized image, and its score, which is 0 if the export drops it before NMS."""
    class_count = layout.class_count
    boxes = layout.box_coder.class_boxes(builder, proposals, layout.box_deltas, class_count)
    boxes = clip_boxes(builder, boxes, image_extent(builder, layout.resized))
    scores = class_scores(builder, layout.class_logits, factors, class_count)
    scores = zero_where_less(builder, scores, scores, layout.box_selection.min_score)
    sides = short_sides(builder, boxes, class_count)
    return boxes, zero_where_less(builder, scores, sides, layout.box_selection.min_side)


def _mask_head(main: Builder, proto: onnx.ModelProto, layout: Layout, zoom: str | None) -> MaskHead | None:
    """Return the export's mask head as a graph of its own. `zoom` takes a box from the canvas to the resized image."""
    pooling = layout.mask_pooling
    if not pooling or not layout.mask_logits:
        return None
    features = name_features(main, [*pooling.features, zoom] if zoom else pooling.features)
    builder = Builder(proto)
    boxes = builder.op("Mul", KEPT_BOXES, features[-1]) if zoom else KEPT_BOXES
    pooled = add_pooling(builder, pooling, boxes, features[: len(pooling.features)])
    builder.op("Identity", pooled, output=pooling.output)
    builder.nodes += [node for node in proto.graph.node if pooling.output not in node.output]
    return finish_mask_head(builder, layout.mask_logits, features, has_background=True)


def _cut_at(builder: Builder, tensor: str) -> list[onnx.NodeProto]:
    """Take the node that computes a tensor out of the builder, and all after it. Return those after it."""
    position = next(index for index, node in enumerate(builder.nodes) if tensor in node.output)
    later = builder.nodes[position + 1 :]
    del builder.nodes[position:]
    return later


def _logit(probability: float) -> float:
    if not 0 < probability < 1:
        return math.inf if probability >= 1 else -math.inf
    return math.log(probability / (1 - probability))
