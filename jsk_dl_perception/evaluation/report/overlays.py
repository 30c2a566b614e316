"""What a report draws over a frame for each detection and object: its box, mask and keypoints, as SVG paths."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_masks

from jsk_dl_perception import oriented_boxes
from jsk_dl_perception.boxes import Array
from jsk_dl_perception.datasets.labels.annotations import Table
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.evaluation.inference.shapes import RLES
from jsk_dl_perception.evaluation.scoring.measures import KeypointMeasure, MaskMeasure, Measure, OrientedMeasure
from jsk_dl_perception.images.drawing import mask_outlines
from jsk_dl_perception.images.skeletons import skeleton
from jsk_dl_perception.masks import PackedMasks, Rle


class Style(Enum):
    """How a curve, a bar or an overlay is drawn. Each value is a class in style.css."""

    A = "a"
    B = "b"
    TRUE_POSITIVE = "true-positive"
    FALSE_POSITIVE = "false-positive"
    FALSE_NEGATIVE = "false-negative"
    NEUTRAL = "neutral"


class Overlay(NamedTuple):
    """One detection or object. What is empty is not drawn."""

    #: x1, y1, x2, y2.
    box: list[float]
    style: Style
    caption: str
    #: The data of paths. The oriented box is drawn in place of the upright one.
    oriented_box: str = ""
    mask: str = ""
    limbs: str = ""
    keypoints: str = ""


def detection_overlays(
    found: Detections, style: Style, keypoint_names: Sequence[str], caption_prefix: str | None = None
) -> list[Overlay]:
    """Return a run's detections in reverse, so that the best lies on top. Without a prefix they have no captions."""
    overlays = []
    for row in reversed(range(len(found))):
        caption = "" if caption_prefix is None else f"{caption_prefix}{found.labels[row]} {found.scores[row]:.2f}"
        overlay = Overlay(found.boxes[row].tolist(), style, caption)
        if found.oriented_boxes is not None:
            overlay = _with_corners(overlay, oriented_boxes.corners(found.oriented_boxes[row]))
        if RLES in found.extras:
            overlay = _with_mask(overlay, found.extras[RLES][row])
        if found.keypoints is not None:
            overlay = _with_keypoints(overlay, found.keypoints[row], keypoint_names)
        overlays.append(overlay)
    return overlays


def object_overlays(objects: Table, style: Style, measure: Measure, captions: Sequence[str] = ()) -> list[Overlay]:
    """Return objects that a measure has prepared, with the shape by which it matches."""
    overlays = []
    for row, (each, lacks_shape) in enumerate(zip(objects, measure.lacks_shape(objects), strict=True)):
        overlay = Overlay(each["box"].tolist(), style, captions[row] if captions else "")
        if isinstance(measure, OrientedMeasure) and each["corners"] is not None:
            overlay = _with_corners(overlay, each["corners"])
        if isinstance(measure, MaskMeasure) and not lacks_shape:
            overlay = _with_mask(overlay, each["segmentation"])
        if isinstance(measure, KeypointMeasure) and not lacks_shape:
            overlay = _with_keypoints(overlay, each["keypoints"], measure.names)
        overlays.append(overlay)
    return overlays


def _with_corners(overlay: Overlay, corners: Array) -> Overlay:
    return overlay._replace(oriented_box=_path([corners], closed=True))


def _with_mask(overlay: Overlay, rle: Rle) -> Overlay:
    masks = PackedMasks.from_full(coco_masks.decode(rle)[None])
    # The outlines run through the pixels' centres.
    return overlay._replace(mask=_path((outline + 0.5 for outline in mask_outlines(masks, 0)), closed=True))


def _with_keypoints(overlay: Overlay, keypoints: Array, names: Sequence[str]) -> Overlay:
    points, limbs = skeleton(keypoints, names)
    # A closed line of one point is drawn as a dot.
    return overlay._replace(limbs=_path(limbs, closed=False), keypoints=_path(points[:, None], closed=True))


def _path(lines: Iterable[Array], closed: bool) -> str:
    """Return the path along lines that are each [points, 2]."""
    end = "z" if closed else ""
    return "".join(f"M{' '.join(f'{value:g}' for value in np.round(line, 1).ravel().tolist())}{end}" for line in lines)
