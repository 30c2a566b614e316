"""The reader of Pascal VOC's XML."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from jsk_dl_perception.datasets.labels.annotations import (
    DIFFICULT,
    MODEL_LABELLED,
    NORMAL,
    Annotation,
    Annotations,
    Labels,
    annotation_table,
)
from jsk_dl_perception.datasets.labels.formats.instance_maps import NAMES_FILE
from jsk_dl_perception.datasets.labels.formats.outlines import enclosing_box, rotated_corners
from jsk_dl_perception.datasets.labels.formats.parsing import (
    EXPORT_ADVICE,
    child_text,
    first_file,
    parse_size,
    read_xml,
)
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.models.names import read_names

_EDGES = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")
_ROTATION = "attributes/attribute[name='rotation']/value"
_CVAT_LABEL_MAP = "labelmap.txt"
# The name, a colour, parts and actions.
_LABEL_MAP_LINE = re.compile(r"([^#\":][^:]*):[\d,]*:[^:]*:[^:]*")


def read_voc(root: Path, files: Sequence[Path], names: Sequence[str] | None) -> Labels:
    """Read one XML file for each frame. Raises InputError for a bad one.

    A file labels the image of its own name. Its `filename` is not used, since that outlives a renaming.
    """
    labels = Labels(str(root), "voc")
    listed = names or read_voc_names(root)
    labels.declare_classes(name for name in listed if name.strip("_") not in ("background", "ignore"))
    for path in files:
        document = read_xml(path)
        if document.tag != "annotation":
            fault = f"it starts with <{document.tag[:40]}>, not <annotation>"
            raise InputError(f"{path} is not a Pascal VOC file: {fault}; {EXPORT_ADVICE}")
        try:
            size = parse_size(child_text(document, "size/width"), child_text(document, "size/height"))
            objects = annotation_table([_parse_object(element, labels) for element in document.findall("object")])
        except (OverflowError, ValueError) as error:
            raise InputError(f"{path}: {one_line(error)}") from None
        frame = Annotations(objects, str(path), size=size, is_voc_from_zero=_counts_from_zero(document))
        if not frame.is_voc_from_zero:
            count_from_one(frame)
        frame.is_model_labelled = child_text(document, "source/annotation").startswith(MODEL_LABELLED)
        labels.frames.append(frame)
    return labels


def find_voc_names(root: Path) -> list[Path]:
    """Return the file that lists a data set's classes, as a list that is empty if there is none."""
    file = first_file([root, root.parent] if root.name == "Annotations" else [root], [NAMES_FILE, _CVAT_LABEL_MAP])
    return [file] if file else []


def read_voc_names(root: Path) -> list[str]:
    """Return the classes that a data set lists, if it does. Raises InputError for a bad file."""
    for file in find_voc_names(root):
        lines = read_names(str(file))
        if file.name == NAMES_FILE:
            return lines
        return [match[1] for match in map(_LABEL_MAP_LINE.fullmatch, lines) if match]
    return []


def _parse_object(element: ElementTree.Element, labels: Labels) -> Annotation:
    for field in ("name", *_EDGES):
        if not child_text(element, field):
            raise ValueError(f"an object has no {field}; {EXPORT_ADVICE}")
    is_difficult = child_text(element, "difficult").lower() in ("1", "1.0", "true")
    kind = DIFFICULT if is_difficult else NORMAL
    class_id = labels.add_class(child_text(element, "name"))
    x1, y1, x2, y2 = (float(child_text(element, edge)) for edge in _EDGES)
    # CVAT saves a rotated box as it was before the rotation.
    if angle := float(child_text(element, _ROTATION) or 0):
        corners = rotated_corners((x1, y1, x2, y2), angle)
        return Annotation(enclosing_box(corners), class_id, kind, corners=corners)
    left, right = _in_order(x1, x2)
    top, bottom = _in_order(y1, y2)
    return Annotation((left, top, right, bottom), class_id, kind)


def _in_order(first: float, last: float) -> tuple[float, float]:
    # labelme may save the corners in the order in which they were drawn.
    return (last, first) if first > last + 1 else (first, last)


def _counts_from_zero(document: ElementTree.Element) -> bool:
    """Return whether a file has the marks of a tool that writes a box's edges as they are."""
    # labelImg, which keeps VOC's rule, has only the first of these.
    is_cvat = all(child_text(document, f"source/{tag}") == "Unknown" for tag in ("database", "annotation", "image"))
    is_labelme = all(document.find(tag) is not None for tag in ("database", "annotation", "image"))
    is_label_studio = child_text(document, "owner/name") == "Label Studio"
    return is_cvat or is_labelme or is_label_studio or document.find(f"object/{_ROTATION}") is not None


def count_from_one(frame: Annotations) -> None:
    """Apply VOC's rule to a frame's upright boxes: pixels count from 1, and a box includes both of its ends."""
    for row in frame.objects:
        if row["corners"] is None:
            starts = row["box"][:2]
            # Equal ends are what a stray click leaves, so they get no area.
            starts -= (starts >= 1) & (starts < row["box"][2:])
