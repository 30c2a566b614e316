"""The importer for the snapshots of Chainer's R-CNNs. It joins a network's layers by the stages that all share."""

from collections.abc import Sequence
from dataclasses import replace

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.graph.regions import select_proposals
from jsk_dl_perception.images.preprocess import FRAME_SIZE, Canvas
from jsk_dl_perception.models.descriptor import (
    ASSUMPTION,
    DESCRIPTOR,
    Descriptor,
    InputSpec,
    Provenance,
    RcnnSpec,
    resolve_input,
)
from jsk_dl_perception.models.importers.building_blocks import FeatureMap, input_feature_map, rows_per_anchor
from jsk_dl_perception.models.importers.chainer_layers import Layers
from jsk_dl_perception.models.importers.chainer_networks import (
    ABOVE_ZERO,
    MAX_MASKS,
    FasterRcnnVgg,
    Fpn,
    MaskRcnnC4,
    Network,
)
from jsk_dl_perception.models.importers.npz import NpzReader, check_class_count
from jsk_dl_perception.models.model import Decoded, MaskHead, Model, NmsRules, build_model, make_canvas
from jsk_dl_perception.models.rcnn import (
    BoxCoder,
    class_scores,
    clip_boxes,
    finish_mask_head,
    grid_anchors,
    image_extent,
    name_features,
    short_sides,
    zero_where_less,
)

RCNNS: tuple[type[Network], ...] = (MaskRcnnC4, Fpn, FasterRcnnVgg)
_PROPOSAL_NMS_THRESH = 0.7
_BOX_WEIGHTS = (10, 10, 5, 5)


def import_rcnn(descriptor: Descriptor, kind: type[Network], archive: NpzReader, prefix: str) -> Model:
    """Build one of RCNNS around the arrays that a snapshot has under `prefix`."""
    layers = Layers(archive, prefix)
    builder = layers.builder
    network = kind(layers)
    provenance = _resolve(descriptor, network)
    spec = provenance.rcnn
    canvas = make_canvas(provenance.input, network.float_resize)
    if canvas.resize == "short_side":
        canvas = replace(canvas, scaling=network.name)
    deltas_layer, logits_layer = network.box_layers
    class_count = check_class_count(layers.width(logits_layer) - 1)

    image = input_feature_map(builder, provenance.input)
    scale, extent = _frame_on_canvas(builder, canvas, image)
    image = _pad(builder, image, network.size_step)
    maps = network.extract(layers, image)
    proposals, factors = _propose(layers, network, spec, maps, image, scale)

    maps = list(network.pooled_maps(maps))
    features = network.box_features(layers, maps, proposals, spec)
    deltas = _x_first(builder, layers.linear(features, deltas_layer, outputs=4 * (1 + class_count)).tensor)
    boxes = BoxCoder(_BOX_WEIGHTS, network.max_growth).class_boxes(builder, proposals, deltas, class_count)
    boxes = clip_boxes(builder, boxes, extent)
    scores = class_scores(builder, layers.linear(features, logits_layer).tensor, factors, class_count)
    # A box without an area is never reported, so it must not count towards the limit.
    measured = boxes
    if network.measures_rounded_boxes:
        measured = builder.op("Floor", builder.op("Add", builder.op("Div", boxes, scale), 0.5))
    scores = zero_where_less(builder, scores, short_sides(builder, measured, class_count), ABOVE_ZERO)

    decoded = Decoded(boxes, scores, class_count, network.nms_thresh, nms_rules=NmsRules(box_per_class=True))
    if network.has_masks:
        decoded = replace(decoded, box_limit=MAX_MASKS, mask_head=_mask_head(layers, network, spec, maps, class_count))
    return build_model(builder, canvas, decoded, provenance)


def _resolve(descriptor: Descriptor, network: Network) -> Provenance:
    """Merge the descriptor with the tool's defaults. Raises InputError if the result does not fit the arrays."""
    assumed_input, assumed = network.assumptions()
    assumed_input = replace(assumed_input, resize="short_side")
    provenance = resolve_input(descriptor, network.name, InputSpec(), assumed_input, any_size=True)
    keys = [key for key, value in vars(assumed).items() if value is not None]
    stated = {key: value for key, value in vars(descriptor.rcnn).items() if value is not None}
    if foreign := stated.keys() - keys:
        raise InputError(f"a {network.name} has no rcnn.{min(foreign)}; its keys under `rcnn` are {', '.join(keys)}")
    spec = replace(assumed, **stated)

    anchor_count = len(network.anchor_grids(spec)[0].sizes)
    if anchor_count != network.anchor_count:
        advice = "; set rcnn.anchor_scales and rcnn.anchor_ratios in a descriptor to those it was trained with"
        raise InputError(
            f"it has {network.anchor_count} anchors for each cell, not {anchor_count}"
            + (advice if spec.anchor_scales else "")
        )
    caution = ""
    if spec.roi_size and "roi_size" not in stated:
        caution = (
            f"its rcnn.roi_size is taken to be {spec.roi_size}, as jsk_perception's node takes it; "
            "that package's training uses 14, which a descriptor can set"
        )
    origins = dict(provenance.origins)
    for key in keys:
        origins[f"rcnn.{key}"] = DESCRIPTOR if key in stated else ASSUMPTION
    return replace(provenance, rcnn=spec, origins=origins, caution=caution)


def _frame_on_canvas(builder: Builder, canvas: Canvas, image: FeatureMap) -> tuple[str, str]:
    """Add `ResizeTransform.scale` as one number, and the frame's extent at that scale.

    The tools clip boxes to the frame, whose scaled edge lies up to a pixel beside that of the rounded canvas.
    """
    op = builder.op
    canvas_extent = image_extent(builder, image.tensor)
    if not canvas.scaling:
        return builder.constant([1.0]), canvas_extent
    width = builder.slice(FRAME_SIZE, 0, 1, axis=0)
    height = builder.slice(FRAME_SIZE, 1, 2, axis=0)
    if canvas.scaling == "chainercv_faster_rcnn":
        scale = op("Div", builder.slice(canvas_extent, 0, 1, axis=0), width)
    else:
        by_short_side = op("Div", float(min(canvas.size)), op("Min", width, height))
        by_long_side = op("Div", float(max(canvas.size)), op("Max", width, height))
        scale = op("Min", by_short_side, by_long_side)
    return scale, op("Mul", op("Concat", FRAME_SIZE, FRAME_SIZE, axis=0), scale)


def _pad(builder: Builder, image: FeatureMap, step: int) -> FeatureMap:
    """Add zeros below and to the right of the normalised image, up to a multiple of `step`."""
    if step == 1:
        return image
    op = builder.op
    missing = op("Mod", op("Neg", builder.slice(op("Shape", image.tensor), 2, 4, axis=0)), step)
    tensor = op("Pad", image.tensor, op("Concat", [0] * 6, missing, axis=0))
    return FeatureMap(tensor, (*image.shape[:2], *(side + -side % step for side in image.spatial_shape)))


def _propose(
    layers: Layers, network: Network, spec: RcnnSpec, maps: Sequence[FeatureMap], image: FeatureMap, scale: str
) -> tuple[str, str]:
    """Add the region proposal network, and return what `select_proposals` does."""
    assert spec.proposals
    builder = layers.builder
    hidden_layer, deltas_layer, logits_layer = network.rpn_layers
    columns = network.logits_per_anchor
    extent = image_extent(builder, image.tensor)
    coder = BoxCoder(max_growth=network.max_growth)
    level_boxes = []
    level_logits = []
    for features, grid in zip(maps, network.anchor_grids(spec), strict=True):
        hidden = layers.relu(layers.conv(features, hidden_layer, kernel=3))
        deltas = layers.conv(hidden, deltas_layer, filters=4 * network.anchor_count)
        logits = layers.conv(hidden, logits_layer, filters=columns * network.anchor_count)
        anchors = grid_anchors(builder, features.tensor, *grid)
        boxes = coder.decode(builder, anchors, _x_first(builder, rows_per_anchor(builder, deltas.tensor, 4)))
        level_boxes.append(clip_boxes(builder, boxes, extent))
        level_logits.append(builder.op("Gather", rows_per_anchor(builder, logits.tensor, columns), columns - 1, axis=1))
    return select_proposals(
        builder,
        level_boxes,
        level_logits,
        pre_nms_count=network.pre_nms_count,
        count=spec.proposals,
        nms_thresh=_PROPOSAL_NMS_THRESH,
        min_size=builder.op("Mul", scale, network.min_proposal_side),
        min_size_first=network.min_side_first,
    )


def _x_first(builder: Builder, deltas: str) -> str:
    """Add the nodes that make rows of x, y, width and height from Chainer's deltas, which have y first."""
    return builder.op("Gather", builder.op("Reshape", deltas, [-1, 4]), [1, 0, 3, 2], axis=1)


def _mask_head(
    main: Layers, network: Network, spec: RcnnSpec, maps: Sequence[FeatureMap], class_count: int
) -> MaskHead:
    names = name_features(main.builder, [x.tensor for x in maps])
    inputs = [replace(x, tensor=name) for x, name in zip(maps, names, strict=True)]
    layers = main.for_new_graph()
    logits = network.mask_logits(layers, inputs, spec, class_count)
    return finish_mask_head(
        layers.builder,
        logits.tensor,
        names,
        has_background=logits.channels > class_count,
        covers_far_corner=network.covers_far_corner,
    )
