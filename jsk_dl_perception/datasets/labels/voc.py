"""The readers of Pascal VOC's layout: its XML boxes, and its class and instance maps, which labelme writes too."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jsk_dl_perception.datasets.labels.annotations import (
    DIFFICULT,
    MAX_FILE_BYTES,
    MODEL_LABELLED,
    NORMAL,
    Annotation,
    Annotations,
    Labels,
    annotation_table,
    class_name,
    files_by_suffix,
    find_class_names,
)
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.files import read_text
from jsk_dl_perception.images.encodings import check_size

_EDGES = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")

CLASS_FOLDER = "SegmentationClass"
INSTANCE_FOLDER = "SegmentationObject"
MAP_SUFFIXES = (".npy", ".png")
# What an 8-bit map has for -1: the pixels that are left unlabelled, such as outlines.
_VOID = 255

_Integers = NDArray[np.int64]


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


def instance_maps(root: Path) -> list[Path]:
    """Return a data set's instance maps: one file for each frame."""
    return list(_find_maps(root / INSTANCE_FOLDER).values())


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
    names = list(given or find_class_names([root], ["class_names.txt"]) or ())
    if not names:
        raise InputError(f"{root} needs class_names.txt, with the background on its first line")
    # labelme's own list has this line for class -1.
    if names[0] == "__ignore__":
        names = names[1:]
    starts_with_background = not given or (names and "background" in names[0].lower())
    return names[1:] if starts_with_background else names


def _find_maps(folder: Path) -> dict[Path, Path]:
    """Return the maps by their paths below the folder, without the suffix."""
    found = files_by_suffix(folder, MAP_SUFFIXES)
    # Where there are both, the array wins, since the PNG is only a picture of it.
    return {path.relative_to(folder).with_suffix(""): path for path in (*found[".png"], *found[".npy"])}


def _read_map(path: Path) -> _Integers:
    try:
        if path.suffix.lower() == ".npy":
            # Mapped, so that a damaged header cannot ask for memory.
            values = np.load(path, mmap_mode="r")
        else:
            with Image.open(path, formats=["PNG"]) as image:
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
