"""The reader of class and instance maps in Pascal VOC's layout, which labelme writes too."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.datasets.labels.annotations import Annotation, Annotations, Labels, annotation_table
from jsk_dl_perception.datasets.labels.formats.outlines import Box
from jsk_dl_perception.datasets.labels.formats.parsing import (
    EXPORT_ADVICE,
    MAX_FILE_BYTES,
    class_name,
    decode_png,
    files_by_suffix,
    first_file,
)
from jsk_dl_perception.datasets.labels.segmentations import rle_of_window
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.images.encodings import check_size
from jsk_dl_perception.masks import Rle
from jsk_dl_perception.models.names import read_names

CLASS_FOLDER = "SegmentationClass"
INSTANCE_FOLDER = "SegmentationObject"
NAMES_FILE = "class_names.txt"
_MAP_SUFFIXES = (".npy", ".png")
# What an 8-bit map has for -1: the pixels that are left unlabelled, such as outlines.
_VOID = 255
# VOC's boxes and masks were drawn apart, and a box need not hold a thin limb.
_MIN_SHARE_IN_BOX = 0.8

_Integers = NDArray[np.int64]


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


def add_masks_to_boxes(root: Path, labels: Labels) -> None:
    """Give the objects of VOC's XML files their masks, where there is a map: instance N is a file's Nth object.

    The boxes do not need them, so what is wrong only goes to the labels' problems.
    """
    maps = {root / "Annotations" / stem: path for stem, path in _find_maps(root / INSTANCE_FOLDER).items()}
    for frame in labels.frames:
        if path := maps.get(Path(frame.title).with_suffix("")):
            try:
                _add_masks(path, frame, labels.problems)
            except InputError as error:
                labels.problems.append(f"{error}; its masks are left out")


def _add_masks(path: Path, frame: Annotations, problems: list[str]) -> None:
    instance_map = _read_map(path)
    for instance_id, rows, columns in _pixels_by_instance(instance_map):
        if instance_id == _VOID:
            continue
        if instance_id <= len(frame.objects):
            left, top, right, bottom = frame.objects["box"][instance_id - 1]
            is_inside = (left <= columns) & (columns < right) & (top <= rows) & (rows < bottom)
            if is_inside.mean() >= _MIN_SHARE_IN_BOX:
                _, frame.objects["segmentation"][instance_id - 1] = _box_and_mask(rows, columns, instance_map)
                continue
        problems.append(f"{path}: instance {instance_id} is not in the XML file's box of that number; left out")


def _foreground_names(root: Path, given: Sequence[str] | None) -> list[str]:
    """Return the names of the classes from 1 on."""
    file = first_file([root], [NAMES_FILE])
    names = list(given or (read_names(str(file)) if file else ()))
    if not names:
        raise InputError(f"{root} needs {NAMES_FILE}, with the background on its first line; or {EXPORT_ADVICE}")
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
            values = decode_png(path.read_bytes())
    # The errors of NumPy's reader have no common base.
    except Exception as error:
        raise InputError(f"cannot read {path}: {one_line(error)}") from None
    if not isinstance(values, np.ndarray) or values.ndim != 2 or values.dtype.kind not in "biu":
        raise InputError(f"{path} must hold one whole number for each pixel: an array, or a grey or palette PNG")
    return np.array(values, np.int64)


def _find_objects(
    instance_map: _Integers, class_map: _Integers, names: Sequence[str], labels: Labels, where: str
) -> list[Annotation]:
    """Return each instance's box and mask, with the class that most of its pixels have."""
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
            box, mask = _box_and_mask(rows, columns, instance_map)
            objects.append(Annotation(box, labels.add_class(name), segmentation=mask))
        elif instance_id != _VOID:
            labels.problems.append(f"{where}: instance {instance_id} has no class; left out")
    return objects


def _box_and_mask(rows: _Integers, columns: _Integers, instance_map: _Integers) -> tuple[Box, Rle]:
    left, top, right, bottom = int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1
    crop = np.zeros((bottom - top, right - left), np.bool_)
    crop[rows - top, columns - left] = True
    height, width = instance_map.shape
    return (left, top, right, bottom), rle_of_window(crop, left, top, (width, height))


def _pixels_by_instance(instance_map: _Integers) -> Iterator[tuple[int, _Integers, _Integers]]:
    """Yield each instance's id, and the rows and columns of its pixels."""
    rows, columns = np.nonzero(instance_map > 0)
    pixel_ids = instance_map[rows, columns]
    order = np.argsort(pixel_ids, kind="stable")
    instance_ids, starts = np.unique(pixel_ids[order], return_index=True)
    for instance_id, pixels in zip(instance_ids.tolist(), np.split(order, starts[1:]), strict=False):
        yield instance_id, rows[pixels], columns[pixels]
