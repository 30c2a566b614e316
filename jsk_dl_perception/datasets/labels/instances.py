"""Class and instance maps, as labelme and Pascal VOC write them. Each instance becomes the box round it."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from jsk_dl_perception.datasets.labels.annotations import (
    NORMAL,
    Annotations,
    Labels,
    Table,
    files_below,
    named,
    names_near,
    table,
)
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.images.encodings import check_size

CLASSES = "SegmentationClass"
INSTANCES = "SegmentationObject"
_SUFFIXES = (".npy", ".png")
# What an 8-bit map has for -1: the pixels that are left unlabelled, such as outlines.
_VOID = 255


def instance_maps(root: Path) -> list[Path]:
    """One file for each frame."""
    return list(_maps(root / INSTANCES).values())


def _maps(folder: Path) -> dict[Path, Path]:
    """By their stems. Where there are both kinds, the PNG is only a picture of the array."""
    found = files_below(folder, _SUFFIXES)
    return {path.relative_to(folder).with_suffix(""): path for suffix in _SUFFIXES[::-1] for path in found[suffix]}


def read_instances(root: Path, names: Sequence[str] | None) -> Labels:
    """Class 0 is the background, and the first line of class_names.txt. Given names may leave it out."""
    given = bool(names)
    listed = list(names or names_near([root], ["class_names.txt"]) or ())
    if not listed:
        raise InputError(f"{root} needs class_names.txt, with the background on its first line")
    # labelme's own list has this line for class -1.
    listed = listed[listed[0] == "__ignore__" :]
    foreground = listed[not given or "background" in "".join(listed[:1]).lower() :]
    labels = Labels(str(root), "instances")
    partners = _maps(root / CLASSES)
    labels.list_classes(foreground)
    for stem, path in _maps(root / INSTANCES).items():
        if stem not in partners:
            raise InputError(f"{path} has no class map of its name in {root / CLASSES}")
        ids = _read_map(path)
        kinds = _read_map(partners[stem])
        if ids.shape != kinds.shape:
            raise InputError(f"{path} and {partners[stem]} differ in size")
        objects = _objects(ids, kinds, foreground, labels, str(partners[stem]))
        labels.sheets.append(Annotations(objects, f"{root / INSTANCES / stem}.png", size=(ids.shape[1], ids.shape[0])))
    return labels


def _read_map(path: Path) -> Table:
    try:
        if path.suffix.lower() == ".npy":
            # Mapped, so that a damaged header cannot ask for memory.
            values = np.load(path, "r")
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


def _objects(ids: Table, kinds: Table, names: Sequence[str], labels: Labels, where: str) -> Table:
    rows, columns = np.nonzero(ids > 0)
    order = np.argsort(ids[rows, columns], kind="stable")
    found = []
    numbers, starts = np.unique(ids[rows, columns][order], return_index=True)
    for number, own in zip(numbers, np.split(order, starts[1:]), strict=False):
        votes = kinds[rows[own], columns[own]]
        votes = votes[(votes > 0) & ((votes != _VOID) | (len(names) >= _VOID))]
        if len(votes):
            choices, counts = np.unique(votes, return_counts=True)
            name = named(int(choices[counts.argmax()]), names, where, first=1)
            box = columns[own].min(), rows[own].min(), columns[own].max() + 1, rows[own].max() + 1
            found.append((box, labels.index(name), NORMAL, math.nan, 1))
        elif number != _VOID:
            labels.problems.append(f"{where}: instance {number} has no class; left out")
    return table(found)
