"""How well detections fit objects, for masks, keypoints and oriented boxes.

Each function returns a matrix with a row for each detection and a column for each object. In the column of a crowd,
an IoU is the share of the detection that lies inside it, as in COCO.
"""

from collections.abc import Sequence

import numpy as np
from pycocotools import mask as coco_masks
from pycocotools.cocoeval import Params

from jsk_dl_perception.boxes import Array, pairwise_iou
from jsk_dl_perception.masks import Rle
from jsk_dl_perception.oriented_boxes import enclosing_boxes, oriented_iou, polygon_area

#: Those of the 17 keypoints of COCO's persons.
PERSON_SIGMAS: Array = Params("keypoints").kpt_oks_sigmas
_MIN_AREA = 1e-30


def mask_ious(masks: Sequence[Rle], objects: Sequence[Rle], is_crowd: Array) -> Array:
    """Return the IoUs of masks of one frame."""
    ious = coco_masks.iou(list(masks), list(objects), is_crowd.tolist())
    return np.reshape(ious, (len(masks), len(objects)))


def oriented_ious(boxes: Array, corners: Array, is_crowd: Array) -> Array:
    """Return the exact IoUs of oriented boxes [N, 5] with quadrilaterals [M, 4, 2]."""
    boxes = boxes.astype(np.float64)
    extents = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
    # An aerial image has thousands of objects, of which few touch.
    rows, columns = np.nonzero(pairwise_iou(enclosing_boxes(boxes), extents) > 0)
    paired = oriented_iou(boxes[rows], corners[columns])
    box_areas = boxes[rows, 2] * boxes[rows, 3]
    shared_areas = paired * (box_areas + polygon_area(corners[columns])) / (1 + paired)
    ious = np.zeros((len(boxes), len(corners)))
    ious[rows, columns] = np.where(is_crowd[columns], shared_areas / box_areas.clip(min=_MIN_AREA), paired)
    return ious


def keypoint_similarities(keypoints: Array, labelled: Array, boxes: Array, areas: Array, sigmas: Array) -> Array:
    """Return COCO's object keypoint similarity (OKS) of keypoints [N, K, 3] with the objects' [M, K, 3].

    For an object with no labelled keypoint, distances are taken to its box, grown by its own size on every side.
    """
    points = keypoints[:, :, :2].astype(np.float64)
    similarities = np.zeros((len(keypoints), len(labelled)))
    for column, (targets, box, area) in enumerate(zip(labelled, boxes, areas, strict=True)):
        is_labelled = targets[:, 2] > 0
        if is_labelled.any():
            offsets = points - targets[:, :2]
            counted = is_labelled
        else:
            size = box[2:] - box[:2]
            offsets = points - points.clip(box[:2] - size, box[2:] + size)
            counted = ~is_labelled
        exponents = (offsets**2).sum(axis=2) / (2 * sigmas) ** 2 / (area + np.spacing(1)) / 2
        similarities[:, column] = np.nan_to_num(np.exp(-exponents[:, counted])).mean(axis=1)
    return similarities
