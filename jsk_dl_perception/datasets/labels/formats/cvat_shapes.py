"""The shapes in CVAT's own XML, and how those of one frame make its objects."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import Annotation, Labels
from jsk_dl_perception.datasets.labels.formats.outlines import Point, enclosing_box, holds, parse_points
from jsk_dl_perception.datasets.labels.formats.parts import (
    NOT_LABELLED,
    OCCLUDED,
    VISIBLE,
    NamedKeypoints,
    Part,
    add_keypoints,
    ellipse_part,
    join_parts,
    polygon_part,
    rectangle_part,
)
from jsk_dl_perception.datasets.labels.segmentations import MaskWindow
from jsk_dl_perception.detections import NO_TRACK
from jsk_dl_perception.images.encodings import check_size
from jsk_dl_perception.masks import Mask

WITHOUT_AREA = ("points", "polyline", "skeleton")
_NO_GROUP = "0"


class Shape(NamedTuple):
    """A shape in one frame."""

    element: Element
    #: The element that has its label and group: the shape itself, or its track.
    owner: Element
    track_id: int = NO_TRACK

    @property
    def group(self) -> str:
        """The id of its group."""
        return self.owner.get("group_id", _NO_GROUP)


def parse_objects(shapes: Iterable[Shape], labels: Labels, skeletons_are_objects: bool) -> list[Annotation]:
    """Return a frame's objects.

    The outlines of a group are the mask of the group's box, or else one object. Its skeleton is that object's too.
    """
    objects: list[Annotation] = []
    #: The indices of each group's objects.
    groups = defaultdict[str, list[int]](list)
    outlines = defaultdict[tuple[int, str], list[Part]](list)
    without_area = []
    for shape in shapes:
        if shape.element.tag in WITHOUT_AREA:
            without_area.append(shape)
        elif not shape.owner.attrib["label"].strip():
            labels.problems.append(f"{labels.origin} has a {shape.element.tag} without a label; left out")
        elif shape.element.tag == "box" or shape.group == _NO_GROUP:
            groups[shape.group].append(len(objects))
            whole = join_parts([_parse_part(shape.element)], labels.add_class(shape.owner.attrib["label"]))
            objects.append(whole._replace(track_id=shape.track_id))
        else:
            outlines[labels.add_class(shape.owner.attrib["label"]), shape.group].append(_parse_part(shape.element))
    for (class_id, group), parts in outlines.items():
        if boxes := [index for index in groups[group] if objects[index].class_id == class_id]:
            for index in boxes:
                own = [part for part in parts if len(boxes) == 1 or holds(objects[index].box, part.box)]
                objects[index] = objects[index]._replace(segmentation=join_parts(own, class_id).segmentation)
        else:
            groups[group].append(len(objects))
            objects.append(join_parts(parts, class_id))
    for shape in without_area:
        try:
            keypoints = _parse_keypoints(shape)
        except (KeyError, ValueError):
            keypoints = {}
        owners = [] if shape.group == _NO_GROUP else groups[shape.group]
        if keypoints and skeletons_are_objects and shape.element.tag == "skeleton":
            objects += _skeleton_as_objects(shape, keypoints, labels)
        elif not (keypoints and len(owners) == 1 and add_keypoints(objects, owners[0], keypoints)):
            labels.shapes_without_area[shape.element.tag] += 1
    return objects


def _skeleton_as_objects(shape: Shape, keypoints: NamedKeypoints, labels: Labels) -> list[Annotation]:
    """Return an object with the box round the skeleton, as in CVAT's COCO, or none if no point of it is seen."""
    points = [(x, y) for x, y, visibility in keypoints.values() if visibility != NOT_LABELLED]
    if not points:
        return []
    class_id = labels.add_class(shape.owner.attrib["label"])
    return [Annotation(enclosing_box(points), class_id, keypoints=keypoints, track_id=shape.track_id)]


def _parse_keypoints(shape: Shape) -> NamedKeypoints:
    """Return the points of a skeleton or of a shape of points, which has numbers for names if they are several."""
    if shape.element.tag == "skeleton":
        elements = [(each.attrib["label"], each) for each in shape.element.iterfind("points")]
    elif shape.element.tag == "points" and shape.group != _NO_GROUP:
        elements = [(shape.owner.attrib["label"], shape.element)]
    else:
        return {}
    keypoints = {}
    for name, element in elements:
        visibility = OCCLUDED if element.get("occluded") == "1" else VISIBLE
        if element.get("outside") == "1":
            visibility = NOT_LABELLED
        points = _parse_points(element)
        for number, (x, y) in enumerate(points):
            keypoints[name.strip() if len(points) == 1 else str(number)] = x, y, visibility
    return keypoints


def _parse_points(element: Element) -> list[Point]:
    return parse_points(pair.split(",") for pair in element.attrib["points"].split(";"))


def _parse_part(element: Element) -> Part:
    def numbers(*keys: str) -> list[float]:
        return [float(element.attrib[key]) for key in keys]

    angle = float(element.get("rotation", 0))
    if element.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        return rectangle_part((left, top, right, bottom), angle)
    if element.tag == "polygon":
        return polygon_part(_parse_points(element))
    if element.tag == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        return ellipse_part((x, y), radius_x, radius_y, angle)
    if element.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        window = MaskWindow(left, top, partial(_decode_mask, element.get("rle", ""), width, height))
        return Part((left, top, left + width, top + height), window)
    if element.tag == "cuboid":
        corners = [f"{corner}{face}" for corner in ("tl", "bl", "tr", "br") for face in (1, 2)]
        return Part(enclosing_box(parse_points(numbers(f"x{corner}", f"y{corner}") for corner in corners)))
    raise ValueError(f"the shape <{element.tag[:40]}> is unknown")


def _decode_mask(text: str, stated_width: float, stated_height: float) -> Mask:
    """Return the pixels of run lengths that start with the background and go along the rows."""
    runs = [int(run) for run in text.replace(",", " ").split()]
    width = int(stated_width)
    height = int(stated_height)
    # Older releases state a window that is one pixel short on each side.
    if sum(runs) == (width + 1) * (height + 1):
        width += 1
        height += 1
    check_size(width, height)
    if sum(runs) != width * height or min(runs) < 0:
        raise ValueError(f"its run lengths do not add up to {width}x{height} pixels")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
