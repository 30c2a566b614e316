"""The geometry of oriented boxes: corners, extents and exact IoU.

An oriented box is its centre's x and y, its width, its height and an angle in radians. The angle turns the width from
the x axis toward the y axis, which is clockwise on the screen, as in OpenCV and Ultralytics. Functions broadcast.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
#: Rounding gives oriented boxes that do not touch an IoU of up to this.
MIN_ORIENTED_IOU = 1e-5
# In halves of the width and the height, clockwise on the screen from the top left.
_CORNER_SIGNS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
_MIN_UNION = 1e-30
_PAIRS_PER_BLOCK = 2048


def from_upright(boxes: Array) -> Array:
    """Return upright boxes [..., 4], which are x1, y1, x2, y2, as oriented ones [..., 5] with an angle of 0."""
    boxes = np.asarray(boxes, np.float64)
    starts = boxes[..., :2]
    ends = boxes[..., 2:]
    return np.concatenate([(starts + ends) / 2, ends - starts, np.zeros_like(boxes[..., :1])], axis=-1)


def corners(boxes: Array) -> Array:
    """Return the corners [..., 4, 2] of boxes [..., 5], in order round the box."""
    boxes = np.asarray(boxes, np.float64)[..., None, :]
    return np.asarray(boxes[..., :2] + _rotate(_CORNER_SIGNS * boxes[..., 2:4] / 2, boxes[..., 4]))


def points_inside(boxes: Array, count: int) -> Array:
    """Return the centres [..., count * count, 2] of the cells of an even grid on boxes [..., 5]."""
    boxes = np.asarray(boxes, np.float64)[..., None, :]
    grid = (np.indices((count, count)).reshape(2, -1).T + 0.5) / count - 0.5
    return np.asarray(boxes[..., :2] + _rotate(grid * boxes[..., 2:4], boxes[..., 4]))


def enclosing_boxes(boxes: Array) -> Array:
    """Return the smallest upright boxes [..., 4] round oriented boxes [..., 5]."""
    points = corners(boxes)
    return np.concatenate([points.min(axis=-2), points.max(axis=-2)], axis=-1)


def enclosing_oriented_box(boxes: Array) -> Array:
    """Return the smallest box round boxes [N, 5] that has the angle of the longest one."""
    angle = np.float64(boxes[boxes[:, 2:4].max(axis=1).argmax(), 4])
    points = _rotate(corners(boxes).reshape(-1, 2), np.asarray(-angle))
    start = points.min(axis=0)
    end = points.max(axis=0)
    return np.concatenate([_rotate((start + end) / 2, np.asarray(angle)), end - start, [angle]])


def oriented_iou(boxes: Array, polygons: Array) -> Array:
    """Return the IoU of boxes [..., 5] with polygons [..., points, 2], such as the `corners` of other boxes."""
    boxes = np.asarray(boxes, np.float64)
    polygons = np.asarray(polygons, np.float64)
    shared = _intersection(boxes, polygons)
    union = boxes[..., 2] * boxes[..., 3] + polygon_area(polygons) - shared
    return np.asarray(shared / np.maximum(union, _MIN_UNION))


def pair_intersections(first: Array, second: Array) -> Array:
    """Return the area that each of boxes [N, 5] shares with its own of boxes [N, 5], in bounded memory."""
    shared = np.empty(len(first))
    for start in range(0, len(first), _PAIRS_PER_BLOCK):
        block = slice(start, start + _PAIRS_PER_BLOCK)
        shared[block] = _intersection(np.asarray(first[block], np.float64), corners(second[block]))
    return shared


def polygon_area(points: Array) -> Array:
    """Return the area of polygons [..., points, 2] whose sides do not cross."""
    following = np.roll(points, -1, axis=-2)
    return np.asarray(np.abs((points[..., 0] * following[..., 1] - points[..., 1] * following[..., 0]).sum(-1)) / 2)


def _intersection(boxes: Array, polygons: Array) -> Array:
    """Return the area that a box and a polygon share. engines/cuda/kernels/oriented_nms.cu does the same.

    In the box's own axes, moving each point of the polygon's outline to the nearest point of the box gives the outline
    of the intersection. That outline bends only where a side crosses one of the box's four lines. Unlike clipping,
    this has no special case for sides that coincide.
    """
    half_size = boxes[..., None, None, 2:4] / 2
    starts = _rotate(polygons - boxes[..., None, :2], -boxes[..., None, 4])[..., None, :]
    sides = np.roll(starts, -1, axis=-3) - starts
    divisors = np.where(sides == 0, np.inf, sides)
    crossings = np.concatenate([(-half_size - starts) / divisors, (half_size - starts) / divisors], axis=-1)
    fractions = np.sort(np.concatenate([np.zeros_like(crossings[..., :1]), crossings.clip(0, 1)], axis=-1))
    outline = np.clip(starts + np.swapaxes(fractions, -1, -2) * sides, -half_size, half_size)
    return polygon_area(outline.reshape(*outline.shape[:-3], outline.shape[-3] * outline.shape[-2], 2))


def _rotate(points: Array, angles: Array) -> Array:
    x = points[..., 0]
    y = points[..., 1]
    return np.stack([x * np.cos(angles) - y * np.sin(angles), x * np.sin(angles) + y * np.cos(angles)], axis=-1)
