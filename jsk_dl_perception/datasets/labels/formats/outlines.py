"""The shapes that labelling tools draw, their outlines, and the upright box round each.

Angles are in degrees, and run clockwise on the screen.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

Point = tuple[float, float]
#: x1, y1, x2, y2.
Box = tuple[float, float, float, float]

# A polygon of so many lacks 0.13% of an ellipse's area.
_ELLIPSE_POINTS = 72
# In pixels. Shapes are drawn by hand.
_TOLERANCE = 2


def parse_points(pairs: Iterable[Sequence[float | str]]) -> list[Point]:
    """Return pairs of numbers, or of their text, as points."""
    return [(float(x), float(y)) for x, y in pairs]


def pair_up(values: Sequence[float]) -> list[Point]:
    """Return the points of x1, y1, x2, y2 and so on."""
    return parse_points(zip(values[::2], values[1::2], strict=True))


def enclosing_box(points: Sequence[Point]) -> Box:
    """Return the box round the points. It has no area if there are none, or if one is NaN."""
    xs = [x for x, _ in points]
    ys = [y for _, y in points]
    if not points or any(map(math.isnan, xs + ys)):
        return math.nan, math.nan, math.nan, math.nan
    return min(xs), min(ys), max(xs), max(ys)


def box_from_centre(x: float, y: float, width: float, height: float) -> Box:
    """Return the corners of a box that is given by its centre and size."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def rotated_corners(box: Box, angle: float, pivot: Point | None = None) -> list[Point]:
    """Return a box's four corners after a rotation about `pivot`, or else about its centre."""
    left, top, right, bottom = box
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    if not angle:
        return corners
    return _rotate(corners, angle, pivot or ((left + right) / 2, (top + bottom) / 2))


def ellipse_outline(centre: Point, radius_x: float, radius_y: float, angle: float) -> list[Point]:
    """Return a polygon for an ellipse that is rotated about its centre."""
    x, y = centre
    turns = [2 * math.pi * step / _ELLIPSE_POINTS for step in range(_ELLIPSE_POINTS)]
    return _rotate([(x + radius_x * math.cos(turn), y + radius_y * math.sin(turn)) for turn in turns], angle, centre)


def _rotate(points: Sequence[Point], angle: float, pivot: Point) -> list[Point]:
    pivot_x, pivot_y = pivot
    cos = math.cos(math.radians(angle))
    sin = math.sin(math.radians(angle))
    offsets = [(x - pivot_x, y - pivot_y) for x, y in points]
    return [(pivot_x + x * cos - y * sin, pivot_y + x * sin + y * cos) for x, y in offsets]


def ellipse_box(centre: Point, radius_x: float, radius_y: float, angle: float = 0) -> Box:
    """Return the box round an ellipse that is rotated about its centre."""
    cos = math.cos(math.radians(angle))
    sin = math.sin(math.radians(angle))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return box_from_centre(*centre, 2 * half_width, 2 * half_height)


def union_box(boxes: Iterable[Box]) -> Box:
    """Return the box round the parts of one object."""
    return enclosing_box([corner for box in boxes for corner in pair_up(box)])


def holds(box: Box, other: Box) -> bool:
    """Return whether the other box is inside this one, or all but."""
    margins = other[0] - box[0], other[1] - box[1], box[2] - other[2], box[3] - other[3]
    return all(margin >= -_TOLERANCE for margin in margins)


def as_quadrilateral(segmentation: object) -> object:
    """Return the 8 values of a mask that is one polygon of four points, or else None."""
    if not isinstance(segmentation, list) or len(segmentation) != 1 or not isinstance(segmentation[0], np.ndarray):
        return None
    values = segmentation[0].ravel()
    # Some tools close a polygon with its first point.
    is_closed = len(values) == 10 and (values[:2] == values[8:]).all()
    return values[:8] if len(values) == 8 or is_closed else None
