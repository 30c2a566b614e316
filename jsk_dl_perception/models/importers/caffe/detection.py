"""SSD's PriorBox and DetectionOutput layers."""

import math
from dataclasses import dataclass

import numpy as np

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.importers.building_blocks import FeatureMap, Priors, decode_offsets, grid_priors
from jsk_dl_perception.models.importers.caffe.layers import check_is_image
from jsk_dl_perception.models.limits import MAX_BOXES, MAX_CLASSES
from jsk_dl_perception.models.model import NmsRules
from jsk_dl_perception.models.prototxt import Block


@dataclass(frozen=True)
class Detection:
    """What a DetectionOutput layer comes to."""

    boxes: str
    scores: str
    class_count: int
    nms_thresh: float
    box_limit: int | None
    nms_rules: NmsRules


def prior_boxes(layer: Block, features: FeatureMap, image: FeatureMap, room: int) -> Priors:
    """One row for each prior: its corners from 0 to 1, then its four variances. No more than `room` are made."""
    for bottom in (features, image):
        check_is_image(layer, bottom)
    options = layer.block("prior_box_param")
    sizes = _prior_sizes(options)
    if len(sizes) * math.prod(features.spatial_shape) > room:
        raise layer.error(f"the layers have more than the limit of {MAX_BOXES} priors")
    axes = list(zip("hw", image.spatial_shape, features.spatial_shape, strict=True))
    full = [options.integer(f"img_{axis}", options.integer("img_size", side)) for axis, side, _ in axes]
    steps = tuple(
        options.number(f"step_{axis}", options.number("step", side / cells, 1e-3), 1e-3)
        for (axis, _, cells), side in zip(axes, full, strict=True)
    )
    priors = grid_priors(features.spatial_shape, steps, options.number("offset", 0.5), sizes) / (full[::-1] * 2)
    variances = options.numbers("variance", 1e-9) or [0.1]
    if len(variances) not in (1, 4):
        raise options.error("variance takes one value or four", "variance")
    clipped = priors.clip(0, 1) if options.flag("clip", False) else priors
    return np.hstack([clipped, np.broadcast_to(variances, priors.shape)])


def _prior_sizes(options: Block) -> Priors:
    least, most, given = (options.numbers(key, 1e-3) for key in ("min_size", "max_size", "aspect_ratio"))
    if not 1 <= len(least) <= 64 or len(most) not in (0, len(least)) or len(given) > 64:
        raise options.error("it needs 1 to 64 min_size, as many max_size or none, and up to 64 aspect_ratio")
    ratios = [1.0]
    flip = options.flag("flip", True)
    for ratio in given:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio][: 1 + flip]
    sizes = []
    for index, side in enumerate(least):
        sizes += [(side, side), *((math.sqrt(side * larger),) * 2 for larger in most[index : index + 1])]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return np.array(sizes)


def detect(
    builder: Builder, layer: Block, offsets: FeatureMap, scores: FeatureMap, priors: Priors, size: tuple[int, int]
) -> Detection:
    """Add the nodes that give each prior's box and its foreground scores."""
    options = layer.block("detection_output_param")
    columns = options.integer("num_classes", least=2, most=MAX_CLASSES)
    if (math.prod(offsets.shape), math.prod(scores.shape)) != (len(priors) * 4, len(priors) * columns):
        raise layer.error(
            f"{len(priors)} priors and num_classes: {columns} do not fit its bottoms, "
            f"which have {math.prod(offsets.shape)} offsets and {math.prod(scores.shape)} scores"
        )
    if options.text("code_type", "CORNER") != "CENTER_SIZE":
        raise options.error("only code_type: CENTER_SIZE is supported", "code_type")
    if not options.flag("share_location", True):
        raise options.error("only share_location: true is supported", "share_location")
    variances = np.ones((1, 4)) if options.flag("variance_encoded_in_target", False) else priors[:, 4:]
    rows = builder.op("Reshape", offsets.tensor, [-1, 4])
    cut = builder.slice
    boxes = decode_offsets(builder, cut(rows, 0, 2), cut(rows, 2, 4), priors[:, :4] * (size * 2), variances)
    # OpenCV added this for its face detector.
    if options.flag("clip", False):
        boxes = builder.op("Min", builder.op("Max", boxes, 0.0), np.array(size * 2, np.float32))
    background = options.integer("background_label_id", 0, -1, columns - 1)
    kept = [column for column in range(columns) if column != background]
    foreground = builder.op("Gather", builder.op("Reshape", scores.tensor, [-1, columns]), kept, axis=1)
    nms = options.block("nms_param")
    nms.number("eta", 1, 1, 1)
    keep, top = (max(0, block.integer(key, -1, least=-1)) for block, key in ((options, "keep_top_k"), (nms, "top_k")))
    threshold = nms.number("nms_threshold", 0.3, 0, 1)
    return Detection(boxes, foreground, len(kept), threshold, keep or None, NmsRules(class_limit=top))
