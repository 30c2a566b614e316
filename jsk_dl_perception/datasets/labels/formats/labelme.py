"""The reader of labelme's own JSON, which has one file for each image."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from jsk_dl_perception.datasets.labels.annotations import (
    DIFFICULT,
    NORMAL,
    Annotation,
    Annotations,
    Labels,
    annotation_table,
)
from jsk_dl_perception.datasets.labels.formats.outlines import Box, ellipse_box, enclosing_box, parse_points, union_box
from jsk_dl_perception.datasets.labels.formats.parsing import (
    naming_faults,
    parse_list,
    parse_name,
    parse_size,
    read_json,
)
from jsk_dl_perception.files import expand_path

# `rotation` is the oriented rectangle of X-AnyLabeling, which writes the same files.
_OUTLINES = ("rectangle", "polygon", "oriented_rectangle", "rotation")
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
        labels.frames.append(Annotations(annotation_table(objects), str(image), size=size))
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
    parts = defaultdict[tuple[int, str], list[Box]](list)
    difficult = set()
    for index, shape in enumerate(shapes):
        with naming_faults(f"{path}: shapes[{index}]"):
            shape_type = shape.get("shape_type") or "polygon"
            if shape_type in _WITHOUT_AREA:
                labels.shapes_without_area[shape_type] += 1
                continue
            group_id = shape.get("group_id")
            group = f"shape {index}" if group_id is None else f"group {group_id}"
            key = labels.add_class(parse_name(shape["label"])), group
            parts[key].append(_parse_box(shape_type, shape["points"]))
            if shape.get("difficult") or (shape.get("flags") or {}).get("difficult"):
                difficult.add(key)
    return [
        Annotation(union_box(boxes), class_id, DIFFICULT if (class_id, group) in difficult else NORMAL)
        for (class_id, group), boxes in parts.items()
    ]


def _parse_box(shape_type: str, pairs: object) -> Box:
    points = parse_points(map(parse_list, parse_list(pairs)))
    if shape_type in _OUTLINES:
        return enclosing_box(points)
    if shape_type == "circle":
        centre, on_rim = points
        radius = math.dist(centre, on_rim)
        return ellipse_box(centre, radius, radius)
    if shape_type == "mask":
        # The points are the mask's first pixel and its last.
        left, top, right, bottom = enclosing_box(points)
        return left, top, right + 1, bottom + 1
    raise ValueError(f"the shape_type {shape_type!r:.40} is unknown")
