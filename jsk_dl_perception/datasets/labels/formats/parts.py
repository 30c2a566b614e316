"""Putting an object together from what a labelling tool saves apart: the shapes of a group, and single keypoints."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import NORMAL, Annotation, Labels
from jsk_dl_perception.datasets.labels.formats.outlines import (
    Box,
    Point,
    ellipse_box,
    ellipse_outline,
    enclosing_box,
    holds,
    rotated_corners,
    union_box,
)
from jsk_dl_perception.datasets.labels.segmentations import MaskWindow, Polygon
from jsk_dl_perception.images.files import natural_sort_key
from jsk_dl_perception.masks import Rle

#: COCO's visibilities.
NOT_LABELLED, OCCLUDED, VISIBLE = range(3)
#: x, y and a visibility, by the keypoint's name. An object has these until `order_keypoints` makes them an array.
NamedKeypoints = dict[str, tuple[float, float, int]]
# Every object gets a row for each name. A whole body has 133, and a dense face 478.
_MAX_KEYPOINT_NAMES = 1000


class Part(NamedTuple):
    """One drawn shape that has an area."""

    box: Box
    #: Its share of the object's mask. A rectangle has none.
    mask: Polygon | Rle | MaskWindow | None = None
    #: Those of a rotated rectangle.
    corners: Sequence[Point] | None = None


def polygon_part(points: Sequence[Point]) -> Part:
    """Return a polygon as a part."""
    return Part(enclosing_box(points), np.ravel(points))


def rectangle_part(box: Box, angle: float, pivot: Point | None = None) -> Part:
    """Return a rectangle that is rotated about `pivot`, or else about its centre, as a part."""
    corners = rotated_corners(box, angle, pivot)
    return Part(enclosing_box(corners), corners=corners if angle else None)


def ellipse_part(centre: Point, radius_x: float, radius_y: float, angle: float = 0) -> Part:
    """Return an ellipse that is rotated about its centre as a part."""
    outline = ellipse_outline(centre, radius_x, radius_y, angle)
    return Part(ellipse_box(centre, radius_x, radius_y, angle), np.ravel(outline))


def join_parts(parts: Sequence[Part], class_id: int, kind: int = NORMAL) -> Annotation:
    """Return the object that has these parts. Rectangles alone give it no mask."""
    box = union_box(part.box for part in parts)
    masks = [part.mask for part in parts if part.mask is not None]
    # A rectangle round all the rest is the object's box. Any other is a piece of the object.
    frames = [part for part in parts if part.mask is None and holds(part.box, box)]
    if masks and not frames:
        masks += [np.ravel(part.corners or rotated_corners(part.box, 0)) for part in parts if part.mask is None]
    corners = frames[0].corners if len(frames) == 1 else None
    return Annotation(box, class_id, kind, segmentation=masks or None, corners=corners)


def find_owner(objects: Sequence[Annotation], group: Sequence[int], extent: Box) -> int | None:
    """Return the index of the object that a shape belongs to, or None if there is no such object or there are several.

    `group` has the indices of the objects that the shape is grouped with. Without any, a box must hold its `extent`.
    """
    owners = group or [index for index, each in enumerate(objects) if holds(each.box, extent)]
    return owners[0] if len(owners) == 1 else None


def add_keypoints(objects: list[Annotation], owner: int | None, keypoints: NamedKeypoints) -> bool:
    """Give keypoints to the object at an index. Return False if there is none, or if it has one of their names."""
    if owner is None:
        return False
    earlier = objects[owner].keypoints
    known: NamedKeypoints = earlier if isinstance(earlier, dict) else {}
    if not known.keys().isdisjoint(keypoints):
        return False
    known.update(keypoints)
    objects[owner] = objects[owner]._replace(keypoints=known)
    return True


def order_keypoints(labels: Labels, listed_names: Iterable[str] = ()) -> None:
    """Turn all objects' `NamedKeypoints` into arrays of one order: that of the listed names, and then by name."""
    columns = [frame.objects["keypoints"] for frame in labels.frames]
    used = {name for column in columns for named in column if named for name in named}
    if not used:
        return
    names = list(dict.fromkeys([*listed_names, *sorted(sorted(used), key=natural_sort_key)]))
    if len(names) > _MAX_KEYPOINT_NAMES:
        labels.problems.append(f"{labels.origin} has more than {_MAX_KEYPOINT_NAMES} kinds of keypoint; left out")
        names = []
    labels.keypoint_names = names or None
    for column in columns:
        for row, named in enumerate(column):
            if named is not None:
                keypoints = [named.get(name, (0, 0, NOT_LABELLED)) for name in names]
                column[row] = np.array(keypoints, np.float64) if names else None
