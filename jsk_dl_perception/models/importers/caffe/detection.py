"""Convert the two layers that SSD added to Caffe for its head: PriorBox and DetectionOutput."""

import math

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.importers.building_blocks import FeatureMap, Priors, decode_offsets, grid_priors
from jsk_dl_perception.models.importers.caffe.layers import check_is_image
from jsk_dl_perception.models.limits import MAX_BOXES, MAX_CLASSES
from jsk_dl_perception.models.model import Decoded, NmsRules
from jsk_dl_perception.models.prototxt import Block

# The least size, step and aspect ratio, and the least variance: all must be above 0.
_MIN_LENGTH = 1e-3
_MIN_VARIANCE = 1e-9
_MAX_LISTED = 64
# Caffe takes two aspect ratios that are nearer than this for the same.
_RATIO_TOLERANCE = 1e-6


def convert_prior_box(layer: Block, features: FeatureMap, image: FeatureMap, limit: int) -> Priors:
    """Return a row for each prior, up to `limit` of them: its corners from 0 to 1, then its four variances."""
    check_is_image(layer, features)
    check_is_image(layer, image)
    options = layer.block("prior_box_param")
    sizes = _prior_sizes(options)
    if len(sizes) * math.prod(features.spatial_shape) > limit:
        raise layer.error(f"the layers have more than the limit of {MAX_BOXES} priors")
    rows, columns = features.spatial_shape
    height = options.integer("img_h", options.integer("img_size", image.spatial_shape[0]))
    width = options.integer("img_w", options.integer("img_size", image.spatial_shape[1]))
    step_y = options.number("step_h", options.number("step", height / rows, least=_MIN_LENGTH), least=_MIN_LENGTH)
    step_x = options.number("step_w", options.number("step", width / columns, least=_MIN_LENGTH), least=_MIN_LENGTH)
    priors = grid_priors(features.spatial_shape, (step_y, step_x), options.number("offset", 0.5), sizes)
    priors = priors / [width, height, width, height]
    variances = options.numbers("variance", least=_MIN_VARIANCE) or [0.1]
    if len(variances) not in (1, 4):
        raise options.error("variance takes one value or four", "variance")
    if options.flag("clip", False):
        priors = priors.clip(0, 1)
    return np.hstack([priors, np.broadcast_to(variances, priors.shape)])


def _prior_sizes(options: Block) -> NDArray[np.float64]:
    """Return the width and height of each prior of a cell, in Caffe's order."""
    min_sizes = options.numbers("min_size", least=_MIN_LENGTH)
    max_sizes = options.numbers("max_size", least=_MIN_LENGTH)
    listed_ratios = options.numbers("aspect_ratio", least=_MIN_LENGTH)
    sizes_fit = 1 <= len(min_sizes) <= _MAX_LISTED and len(max_sizes) in (0, len(min_sizes))
    if not sizes_fit or len(listed_ratios) > _MAX_LISTED:
        raise options.error(
            f"it needs 1 to {_MAX_LISTED} min_size, as many max_size or none, and up to {_MAX_LISTED} aspect_ratio"
        )
    flip = options.flag("flip", True)
    ratios: list[float] = []
    for ratio in listed_ratios:
        if all(abs(ratio - known) >= _RATIO_TOLERANCE for known in (1, *ratios)):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sizes = []
    for index, side in enumerate(min_sizes):
        sizes.append((side, side))
        if max_sizes:
            between = math.sqrt(side * max_sizes[index])
            sizes.append((between, between))
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios]
    return np.array(sizes)


def convert_detection_output(
    builder: Builder, layer: Block, offsets: FeatureMap, scores: FeatureMap, priors: Priors, input_size: tuple[int, int]
) -> Decoded:
    """Add the nodes that give each prior's box and its foreground scores."""
    options = layer.block("detection_output_param")
    columns = options.integer("num_classes", least=2, most=MAX_CLASSES)
    offset_count = math.prod(offsets.shape)
    score_count = math.prod(scores.shape)
    if offset_count != len(priors) * 4 or score_count != len(priors) * columns:
        raise layer.error(
            f"{len(priors)} priors and num_classes: {columns} do not fit its bottoms, "
            f"which have {offset_count} offsets and {score_count} scores"
        )
    boxes = _decode_boxes(builder, options, offsets, priors, input_size)
    background = options.integer("background_label_id", 0, least=-1, most=columns - 1)
    foreground = [column for column in range(columns) if column != background]
    foreground_scores = builder.op("Gather", builder.op("Reshape", scores.tensor, [-1, columns]), foreground, axis=1)
    nms_options = options.block("nms_param")
    # Any other eta would make the threshold adaptive.
    nms_options.number("eta", 1, least=1, most=1)
    # For both limits, -1 means none.
    keep_top_k = max(0, options.integer("keep_top_k", -1, least=-1))
    top_k = max(0, nms_options.integer("top_k", -1, least=-1))
    return Decoded(
        boxes=boxes,
        scores=foreground_scores,
        class_count=len(foreground),
        nms_thresh=nms_options.number("nms_threshold", 0.3, least=0, most=1),
        nms_in_file=True,
        box_limit=keep_top_k or None,
        nms_rules=NmsRules(class_limit=top_k),
    )


def _decode_boxes(
    builder: Builder, options: Block, offsets: FeatureMap, priors: Priors, input_size: tuple[int, int]
) -> str:
    if options.text("code_type", "CORNER") != "CENTER_SIZE":
        raise options.error("only code_type: CENTER_SIZE is supported", "code_type")
    if not options.flag("share_location", True):
        raise options.error("only share_location: true is supported", "share_location")
    variances = np.ones((1, 4)) if options.flag("variance_encoded_in_target", False) else priors[:, 4:]
    far_corner_twice = (*input_size, *input_size)
    rows = builder.op("Reshape", offsets.tensor, [-1, 4])
    centre_offsets = builder.slice(rows, 0, 2)
    size_offsets = builder.slice(rows, 2, 4)
    boxes = decode_offsets(builder, centre_offsets, size_offsets, priors[:, :4] * far_corner_twice, variances)
    # OpenCV added this for its face detector.
    if options.flag("clip", False):
        boxes = builder.op("Min", builder.op("Max", boxes, 0.0), np.array(far_corner_twice, np.float32))
    return boxes
