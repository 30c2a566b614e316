"""The readers of Pascal VOC's layout: its XML boxes, and its class and instance maps, which labelme writes too."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jsk_dl_perception.datasets.labels.annotations import (
    DIFFICULT,
    MODEL_LABELLED,
    NORMAL,
    Annotation,
    Annotations,
    Labels,
    annotation_table,
)
from jsk_dl_perception.datasets.labels.formats.outlines import Box, enclosing_box, rotated_corners
from jsk_dl_perception.datasets.labels.formats.parsing import (
    EXPORT_ADVICE,
    MAX_FILE_BYTES,
    child_text,
    class_name,
    files_by_suffix,
    first_file,
    parse_size,
    read_xml,
)
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.images.encodings import check_size
from jsk_dl_perception.models.names import read_names

_EDGES = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")

CLASS_FOLDER = "SegmentationClass"
INSTANCE_FOLDER = "SegmentationObject"
_MAP_SUFFIXES = (".npy", ".png")
_NAMES = "class_names.txt"
_CVAT_LABEL_MAP = "labelmap.txt"
# The name, a colour, parts and actions.
_LABEL_MAP_LINE = re.compile(r"([^#\":][^:]*):[\d,]*:[^:]*:[^:]*")
# What an 8-bit map has for -1: the pixels that are left unlabelled, such as outlines.
_VOID = 255

_Integers = NDArray[np.int64]


def read_voc(root: Path, files: Sequence[Path], names: Sequence[str] | None) -> Labels:
    """Read one XML file for each frame. Raises InputError for a bad one.

    A file labels the image of its own name. Its `filename` is not used, since that outlives a renaming.
    """
    labels = Labels(str(root), "voc")
    listed = names or _read_voc_names(root)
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
        labels.frames.append(Annotations(objects, str(path), size=size))
        if child_text(document, "source/annotation").startswith(MODEL_LABELLED):
            labels.model_labelled += 1
    return labels


def find_voc_names(root: Path) -> list[Path]:
    """Return the file that lists a data set's classes, as a list that is empty if there is none."""
    file = first_file([root, root.parent] if root.name == "Annotations" else [root], [_NAMES, _CVAT_LABEL_MAP])
    return [file] if file else []


def _read_voc_names(root: Path) -> list[str]:
    for file in find_voc_names(root):
        lines = read_names(str(file))
        if file.name == _NAMES:
            return lines
        return [match[1] for match in map(_LABEL_MAP_LINE.fullmatch, lines) if match]
    return []


def _parse_object(element: ElementTree.Element, labels: Labels) -> Annotation:
    for field in ("name", *_EDGES):
        if not child_text(element, field):
            raise ValueError(f"an object has no {field}; {EXPORT_ADVICE}")
    is_difficult = child_text(element, "difficult").lower() in ("1", "1.0", "true")
    class_id = labels.add_class(child_text(element, "name"))
    return Annotation(_parse_box(element), class_id, DIFFICULT if is_difficult else NORMAL)


def _parse_box(element: ElementTree.Element) -> Box:
    x1, y1, x2, y2 = (float(child_text(element, edge)) for edge in _EDGES)
    # CVAT saves a rotated box as it was before the rotation.
    if angle := float(child_text(element, "attributes/attribute[name='rotation']/value") or 0):
        return enclosing_box(rotated_corners((x1, y1, x2, y2), angle))
    left, right = _span(x1, x2)
    top, bottom = _span(y1, y2)
    return left, top, right, bottom


def _span(first: float, last: float) -> tuple[float, float]:
    """Return a box's two edges along one axis. VOC counts pixels from 1, and includes both ends."""
    # labelme may save the corners in the order in which they were drawn.
    if first > last + 1:
        first, last = last, first
    # Equal ends are what a stray click leaves, so they get no area.
    return first - 1 if 1 <= first < last else first, last


def instance_maps(root: Path) -> list[Path]:
    """Return a data set's instance maps: one file for each frame."""
    return list(_find_maps(root / INSTANCE_FOLDER).values())


def class_maps(root: Path) -> list[Path]:
    """Return a data set's class maps: one file for each frame."""
    return list(_find_maps(root / CLASS_FOLDER).values())


def read_instances(root: Path, names: Sequence[str] | None) -> Labels:
    """Read a data set's maps. Raises InputError if a map is bad or missing, or the classes have no names.

    Class 0 is the background, and the first line of class_names.txt. Given `names` may leave it out.
    """
    foreground = _foreground_names(root, names)
    labels = Labels(str(root), "instances")
    labels.declare_classes(foreground)
    class_paths = _find_maps(root / CLASS_FOLDER)
    for stem, path in _find_maps(root / INSTANCE_FOLDER).items():
        if stem not in class_paths:
            raise InputError(f"{path} has no class map of its name in {root / CLASS_FOLDER}")
        instance_map = _read_map(path)
        class_map = _read_map(class_paths[stem])
        if instance_map.shape != class_map.shape:
            raise InputError(f"{path} and {class_paths[stem]} differ in size")
        objects = annotation_table(_find_objects(instance_map, class_map, foreground, labels, str(class_paths[stem])))
        height, width = instance_map.shape
        labels.frames.append(Annotations(objects, f"{root / INSTANCE_FOLDER / stem}.png", size=(width, height)))
    return labels


def _foreground_names(root: Path, given: Sequence[str] | None) -> list[str]:
    """Return the names of the classes from 1 on."""
    file = first_file([root], [_NAMES])
    names = list(given or (read_names(str(file)) if file else ()))
    if not names:
        raise InputError(f"{root} needs {_NAMES}, with the background on its first line; or {EXPORT_ADVICE}")
    # labelme's own list has this line for class -1.
    if names[0] == "__ignore__":
        names = names[1:]
    starts_with_background = not given or (names and "background" in names[0].lower())
    return names[1:] if starts_with_background else names


def _find_maps(folder: Path) -> dict[Path, Path]:
    """Return the maps by their paths below the folder, without the suffix."""
    found = files_by_suffix(folder, _MAP_SUFFIXES)
    # Where there are both, the array wins, since the PNG is only a picture of it.
    return {path.relative_to(folder).with_suffix(""): path for path in (*found[".png"], *found[".npy"])}


def _read_map(path: Path) -> _Integers:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        if path.suffix.lower() == ".npy":
            # Mapped, so that a damaged header cannot ask for memory.
            values = np.load(path, mmap_mode="r")
            if values.ndim == 2:
                check_size(*values.shape[::-1])
        else:
            # From memory, since Pillow asks a file for as many bytes as a damaged chunk states.
            with Image.open(io.BytesIO(path.read_bytes()), formats=["PNG"]) as image:
                check_size(*image.size)
                values = np.asarray(image)
    # The errors of Pillow's and NumPy's readers have no common base.
    except Exception as error:
        raise InputError(f"cannot read {path}: {one_line(error)}") from None
    if not isinstance(values, np.ndarray) or values.ndim != 2 or values.dtype.kind not in "biu":
        raise InputError(f"{path} must hold one whole number for each pixel: an array, or a grey or palette PNG")
    return np.array(values, np.int64)


def _find_objects(
    instance_map: _Integers, class_map: _Integers, names: Sequence[str], labels: Labels, where: str
) -> list[Annotation]:
    """Return each instance's box, with the class that most of its pixels have."""
    objects = []
    for instance_id, rows, columns in _pixels_by_instance(instance_map):
        classes = class_map[rows, columns]
        classes = classes[classes > 0]
        # In a data set with that many classes, the void value is a class.
        if len(names) < _VOID:
            classes = classes[classes != _VOID]
        if len(classes):
            numbers, counts = np.unique(classes, return_counts=True)
            name = class_name(int(numbers[counts.argmax()]), names, where, first=1)
            box = int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1
            objects.append(Annotation(box, labels.add_class(name)))
        elif instance_id != _VOID:
            labels.problems.append(f"{where}: instance {instance_id} has no class; left out")
    return objects


def _pixels_by_instance(instance_map: _Integers) -> Iterator[tuple[int, _Integers, _Integers]]:
    """Yield each instance's id, and the rows and columns of its pixels."""
    rows, columns = np.nonzero(instance_map > 0)
    pixel_ids = instance_map[rows, columns]
    order = np.argsort(pixel_ids, kind="stable")
    instance_ids, starts = np.unique(pixel_ids[order], return_index=True)
    for instance_id, pixels in zip(instance_ids.tolist(), np.split(order, starts[1:]), strict=False):
        yield instance_id, rows[pixels], columns[pixels]
