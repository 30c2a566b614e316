"""The reader of labelme's own JSON, which has one file for each image."""

import base64
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import (
    DIFFICULT,
    MODEL_LABELLED,
    NORMAL,
    Annotation,
    Annotations,
    Labels,
    annotation_table,
)
from jsk_dl_perception.datasets.labels.formats.outlines import enclosing_box, parse_points
from jsk_dl_perception.datasets.labels.formats.parsing import (
    decode_png,
    naming_faults,
    parse_list,
    parse_name,
    parse_size,
    read_json,
)
from jsk_dl_perception.datasets.labels.formats.parts import (
    VISIBLE,
    Part,
    add_keypoints,
    ellipse_part,
    find_owner,
    join_parts,
    order_keypoints,
    polygon_part,
)
from jsk_dl_perception.datasets.labels.segmentations import MaskWindow
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.masks import Mask

# `rotation` is the oriented rectangle of X-AnyLabeling, which writes the same files.
_ORIENTED_RECTANGLES = ("oriented_rectangle", "rotation")
_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def read_labelme(root: Path, files: Sequence[Path]) -> Labels:
    """Read one JSON file for each frame. Raises InputError for a bad one."""
    labels = Labels(str(root), "labelme")
    for path in files:
        content = read_json(path)
        with naming_faults(str(path)):
            objects = _parse_objects(parse_list(content["shapes"]), path, labels)
            size = parse_size(content.get("imageWidth"), content.get("imageHeight"))
            image = _find_image(path, content.get("imagePath") or path.name)
        flags = content.get("flags")
        is_marked = isinstance(flags, dict) and bool(flags.get(MODEL_LABELLED))
        labels.frames.append(Annotations(annotation_table(objects), str(image), size=size, is_model_labelled=is_marked))
    order_keypoints(labels)
    return labels


def _find_image(path: Path, written: str) -> Path:
    """Return the image that a file labels, or the file itself where its own name is the image's."""
    named = PureWindowsPath(written)
    # `imagePath` outlives a renaming of both files.
    namesake = path.with_name(path.stem + named.suffix)
    if os.path.isfile(namesake) and (named.stem != path.stem or len(named.parts) == 1):
        return namesake
    image = path.parent / named.as_posix()
    if os.path.isfile(image):
        return expand_path(image)
    return path if named.stem == path.stem else path.parent / named.name


def _parse_objects(shapes: list[Any], path: Path, labels: Labels) -> list[Annotation]:
    """Return the objects. As in labelme's own exports, shapes with the same label and `group_id` are one."""
    parts = defaultdict[tuple[int, str], list[Part]](list)
    difficult = set()
    without_area = []
    for index, shape in enumerate(shapes):
        with naming_faults(f"{path}: shapes[{index}]"):
            shape_type = shape.get("shape_type") or "polygon"
            group_id = shape.get("group_id")
            group = f"shape {index}" if group_id is None else f"group {group_id}"
            if shape_type in _WITHOUT_AREA:
                without_area.append((shape_type, shape, group))
            else:
                key = labels.add_class(parse_name(shape["label"])), group
                parts[key].append(_parse_part(shape_type, shape))
                if shape.get("difficult") or (shape.get("flags") or {}).get("difficult"):
                    difficult.add(key)
    objects: list[Annotation] = []
    groups = defaultdict[str, list[int]](list)
    for (class_id, group), own_parts in parts.items():
        groups[group].append(len(objects))
        objects.append(join_parts(own_parts, class_id, DIFFICULT if (class_id, group) in difficult else NORMAL))
    for shape_type, shape, group in without_area:
        if shape_type != "point" or not _add_point(shape, objects, groups[group]):
            labels.shapes_without_area[shape_type] += 1
    return objects


def _add_point(shape: dict[str, Any], objects: list[Annotation], group: Sequence[int]) -> bool:
    """Make a point a keypoint of the object that it belongs to. Return whether that could be done."""
    try:
        ((x, y),) = parse_points(shape["points"])
        name = parse_name(shape["label"]).strip()
    except (KeyError, OverflowError, TypeError, ValueError):
        return False
    return add_keypoints(objects, find_owner(objects, group, (x, y, x, y)), {name: (x, y, VISIBLE)})


def _parse_part(shape_type: str, shape: dict[str, Any]) -> Part:
    points = parse_points(map(parse_list, parse_list(shape["points"])))
    if shape_type == "polygon":
        return polygon_part(points)
    if shape_type == "rectangle":
        return Part(enclosing_box(points))
    if shape_type in _ORIENTED_RECTANGLES:
        return Part(enclosing_box(points), corners=points)
    if shape_type == "circle":
        centre, on_rim = points
        radius = math.dist(centre, on_rim)
        return ellipse_part(centre, radius, radius)
    if shape_type == "mask":
        # The points are the mask's first pixel and its last.
        left, top, right, bottom = enclosing_box(points)
        window = MaskWindow(left, top, partial(_decode_mask, shape.get("mask")))
        return Part((left, top, right + 1, bottom + 1), window)
    raise ValueError(f"the shape_type {shape_type!r:.40} is unknown")


def _decode_mask(written: object) -> Mask:
    """Return the pixels of a PNG in base64."""
    if not isinstance(written, str):
        raise ValueError("the shape has no `mask`")
    pixels = decode_png(base64.b64decode(written))
    return np.asarray(np.atleast_3d(pixels)[..., :3].any(axis=2))
