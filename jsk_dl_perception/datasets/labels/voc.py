"""Pascal VOC's XML."""

import math
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from jsk_dl_perception.datasets.labels.annotations import (
    DIFFICULT,
    MAX_FILE_BYTES,
    MODEL_LABELLED,
    NORMAL,
    Annotations,
    Labels,
    names_near,
    table,
)
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.files import read_text


def read_voc(root: Path, files: Sequence[Path], names: Sequence[str] | None) -> Labels:
    """A file is about the image of its own name. Its `filename` is not used, since it outlives a renaming."""
    labels = Labels(str(root), "voc")
    folders = [root, *[root.parent] * (root.name == "Annotations")]
    listed = names or names_near(folders, ["class_names.txt"]) or []
    labels.list_classes(name for name in listed if name.strip("_") not in ("background", "ignore"))
    for path in files:
        try:
            # As text, because Expat refuses the encodings that editors declare, and a blank line before them.
            top = ElementTree.fromstring(read_text(path, MAX_FILE_BYTES).lstrip())
        except ElementTree.ParseError as error:
            raise InputError(f"{path} is not valid XML: {one_line(error)}") from None
        if top.tag != "annotation":
            raise InputError(f"{path} is not a Pascal VOC file: it starts with <{top.tag[:40]}>, not <annotation>")
        try:
            width, height = (int(float(_text(top, f"size/{side}") or 0)) for side in ("width", "height"))
            objects = table([_object(element, labels) for element in top.findall("object")])
        except (OverflowError, ValueError) as error:
            raise InputError(f"{path}: {one_line(error)}") from None
        labels.sheets.append(Annotations(objects, str(path), size=(width, height) if width and height else None))
        labels.model_labelled += _text(top, "source/annotation").startswith(MODEL_LABELLED)
    return labels


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _object(element: ElementTree.Element, labels: Labels) -> tuple[object, ...]:
    fields = ["name", *(f"bndbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax"))]
    if missing := [field for field in fields if not _text(element, field)]:
        raise ValueError(f"an object has no {missing[0]}")
    left, top, right, bottom = (float(_text(element, field)) for field in fields[1:])
    # VOC counts pixels from 1, and includes both ends. Equal ends are what a stray click leaves, so they get no area.
    box = left - (1 <= left < right), top - (1 <= top < bottom), right, bottom
    hard = _text(element, "difficult").lower() in ("1", "1.0", "true")
    return box, labels.index(_text(element, "name")), DIFFICULT if hard else NORMAL, math.nan, 1
