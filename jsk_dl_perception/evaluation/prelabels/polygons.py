"""Masks as polygons, for the formats that hold nothing else."""

import cv2
import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.datasets.labels.formats.outlines import rotated_corners
from jsk_dl_perception.detections import Detections

# In pixels. A person has to drag the corners, so an outline does not follow every step of a slanted edge.
_TOLERANCE = 0.75


def mask_polygons(found: Detections, index: int) -> list[Array]:
    """Return the outline [N, 2] of each part of a mask, without its holes. An empty mask gives its box."""
    assert found.packed_masks is not None
    crop = found.packed_masks.crop(index)
    left, top, _, _ = found.packed_masks.windows[index].tolist()
    if not crop.any():
        return [np.array(rotated_corners(tuple(found.boxes[index].tolist()), 0))]
    # OpenCV's contours run through the centres of pixels. At twice the size, those round to the pixels' edges.
    doubled = crop.repeat(2, axis=0).repeat(2, axis=1).astype(np.uint8)
    contours, _ = cv2.findContours(doubled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    polygons = []
    for contour in sorted(contours, key=cv2.contourArea, reverse=True):
        exact = (contour + 1) // 2
        simplified = cv2.approxPolyDP(exact, _TOLERANCE, closed=True)
        points = simplified if len(simplified) >= 3 else exact
        polygons.append(points.reshape(-1, 2).astype(np.float64) + np.array([left, top]))
    return polygons


def join_polygons(polygons: list[Array]) -> Array:
    """Return one polygon that reaches each further part by a line there and back, which has no area."""
    joined = polygons[0]
    for part in polygons[1:]:
        distances = np.linalg.norm(joined[:, None] - part, axis=2)
        start, entry = divmod(int(distances.argmin()), len(part))
        joined = np.concatenate([joined[: start + 1], part[entry:], part[: entry + 1], joined[start:]])
    return joined
