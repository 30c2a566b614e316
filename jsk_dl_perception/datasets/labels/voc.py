"""The reader of Pascal VOC's XML."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from jsk_dl_perception.datasets.labels.annotations import (
    DIFFICULT,
    MAX_FILE_BYTES,
    MODEL_LABELLED,
    NORMAL,
    Annotation,
    Annotations,
    Labels,
    annotation_table,
    find_class_names,
)
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.files import read_text

_EDGES = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")


def read_voc(root: Path, files: Sequence[Path], names: Sequence[str] | None) -> Labels:
    """Read one XML file for each frame. Raises InputError for a bad one.

    A file labels the image of its own name. Its `filename` is not used, since that outlives a renaming.
    """
    labels = Labels(str(root), "voc")
    folders = [root, root.parent] if root.name == "Annotations" else [root]
    listed = names or find_class_names(folders, ["class_names.txt"]) or []
    labels.declare_classes(name for name in listed if name.strip("_") not in ("background", "ignore"))
    for path in files:
        document = _parse_xml(path)
        try:
            width = int(float(_text(document, "size/width") or 0))
            height = int(float(_text(document, "size/height") or 0))
            objects = annotation_table([_parse_object(element, labels) for element in document.findall("object")])
        except (OverflowError, ValueError) as error:
            raise InputError(f"{path}: {one_line(error)}") from None
        labels.frames.append(Annotations(objects, str(path), size=(width, height) if width and height else None))
        if _text(document, "source/annotation").startswith(MODEL_LABELLED):
            labels.model_labelled += 1
    return labels


def _parse_xml(path: Path) -> ElementTree.Element:
    try:
        # As text, because Expat refuses the encodings that editors declare, and a blank line before them.
        document = ElementTree.fromstring(read_text(path, MAX_FILE_BYTES).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML: {one_line(error)}") from None
    if document.tag != "annotation":
        raise InputError(f"{path} is not a Pascal VOC file: it starts with <{document.tag[:40]}>, not <annotation>")
    return document


def _parse_object(element: ElementTree.Element, labels: Labels) -> Annotation:
    for field in ("name", *_EDGES):
        if not _text(element, field):
            raise ValueError(f"an object has no {field}")
    left, top, right, bottom = (float(_text(element, edge)) for edge in _EDGES)
    # VOC counts pixels from 1, and includes both ends. Equal ends are what a stray click leaves, so they get no area.
    if 1 <= left < right:
        left -= 1
    if 1 <= top < bottom:
        top -= 1
    is_difficult = _text(element, "difficult").lower() in ("1", "1.0", "true")
    class_id = labels.add_class(_text(element, "name"))
    return Annotation((left, top, right, bottom), class_id, DIFFICULT if is_difficult else NORMAL)


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
