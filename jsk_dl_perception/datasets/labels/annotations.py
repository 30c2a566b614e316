"""A sheet against the frame that it labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.files import natural_sort_key
from jsk_dl_perception.models.names import read_names

# Labels in one form, whatever they were read from.

#: A difficult object need not be found. Any number of detections may lie inside a crowd.
NORMAL, DIFFICULT, CROWD = range(3)
#: `box` is x1, y1, x2, y2, and `name` an index. `area` is COCO's, which may be a mask's; NaN stands for the box's.
ANNOTATION_DTYPE = np.dtype([("box", "f8", 4), ("name", "u4"), ("kind", "u1"), ("area", "f8"), ("score", "f4")])
Table = NDArray[Any]
MODEL_LABELLED = "model-labelled"
MAX_FILE_BYTES = 2 << 30


@dataclass(slots=True)
class Annotations:
    """All objects of one frame. The frame is known by an image's `path`, by its `index`, or by its `stamp`.

    `size` is the frame's, where the labels state it. `id` is COCO's image id.
    """

    objects: Table
    path: str | None = None
    index: int | None = None
    stamp: int | None = None
    frame_id: str = ""
    size: tuple[int, int] | None = None
    id: int | str | None = None

    @property
    def title(self) -> str:
        """What to call it in a message."""
        if self.stamp is not None:
            return f"stamp {format_stamp(self.stamp)}"
        return self.path or f"frame number {(self.index or 0) + 1}"


@dataclass
class Labels:
    """`names` are the classes that were labelled. `problems` says what was left out or changed, and why."""

    origin: str
    format: str
    sheets: list[Annotations] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    #: What is missing from the bag that they were read from.
    losses: list[str] = field(default_factory=list)
    #: COCO's category id for each name.
    category_ids: dict[str, int | str] = field(default_factory=dict)
    #: Whether the source lists its classes. If not, `names` holds only those that occur.
    lists_classes: bool = False
    #: Whether boxes are fractions of the frame's size.
    relative: bool = False
    #: How many sheets still carry the mark that `jsk-dl extract` gave them.
    model_labelled: int = 0
    _indices: dict[str, int] = field(default_factory=dict, repr=False, compare=False)

    def index(self, name: str) -> int:
        """The index of a class, which is added if it is new."""
        name = " ".join(name.split())
        if name not in self._indices:
            self._indices[name] = len(self.names)
            self.names.append(name)
        return self._indices[name]

    def list_classes(self, names: Iterable[str]) -> None:
        """Take these as labelled, also where they have no object."""
        for name in filter(None, names):
            self.index(name)
            self.lists_classes = True


def table(rows: Sequence[tuple[Any, ...]]) -> Table:
    """Objects from rows of OBJECT's fields."""
    with np.errstate(over="ignore"):
        return np.array(rows, ANNOTATION_DTYPE)


def format_stamp(stamp: int) -> str:
    """A stamp as ROS prints it."""
    return "{}.{:09d}".format(*divmod(stamp, 10**9))


def named(number: int, names: Sequence[str] | None, where: str, first: int = 0) -> str:
    """The class that a number stands for, or the number if there are no names."""
    if names is not None and not 0 <= number - first < len(names):
        raise InputError(f"{where}: class {number} has no name; there are {len(names)}, numbered from {first}")
    return (names[number - first] if names else "") or str(number)


def names_near(folders: Iterable[Path], files: Sequence[str]) -> list[str] | None:
    """The names in the first of these files that one of the folders holds."""
    found = next((path for folder in folders for file in files if (path := folder / file).is_file()), None)
    return read_names(str(found)) if found else None


def files_below(path: Path, suffixes: Sequence[str]) -> dict[str, list[Path]]:
    """By suffix: the file itself, or those at any depth of a folder, but not hidden ones."""
    below = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    files = list(below) if path.is_dir() else [path]
    return {
        suffix: sorted((f for f in files if f.suffix.lower() == suffix), key=natural_sort_key) for suffix in suffixes
    }


# Tools round, and differ in whether they count pixels from 0 or 1.
_SLACK = 1.0


def check_annotations(sheet: Annotations, labels: Labels, size: tuple[int, int], problems: list[str]) -> Table:
    """The sheet's objects in the frame's pixels, without the bad ones. A size of 0 x 0 is unknown.

    Raises InputError if the sheet is for a frame of another size.
    """
    if sheet.size and all(size) and sheet.size != size:
        turned = " (was it labelled without its EXIF rotation?)" * (sheet.size == size[::-1])
        raise InputError(
            "{}: labelled as {}x{}, but the frame is {}x{}".format(sheet.title, *sheet.size, *size) + turned
        )
    if labels.relative and not all(size):
        raise InputError(f"{sheet.title}: its boxes are fractions of the frame, but the bag has no images")
    objects = sheet.objects.copy()
    boxes = objects["box"]
    limits = np.array(size * 2 if all(size) else [np.inf] * 4)
    with np.errstate(invalid="ignore", over="ignore"):
        if labels.relative:
            boxes *= limits
        inside = boxes.clip(0, limits)
        empty = ~(np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1))
        outside = ~empty & (inside[:, 2:] <= inside[:, :2]).any(axis=1)
        beyond = ~empty & ~outside & (np.abs(boxes - inside) > _SLACK).any(axis=1)
    for index in np.flatnonzero(empty | outside | beyond):
        fault = "has no area" if empty[index] else "lies outside the frame" if outside[index] else "reaches outside"
        corners = ", ".join(f"{edge:g}" for edge in boxes[index])
        name = labels.names[objects["name"][index]]
        problems.append(f"{sheet.title}: {name} at {corners} {fault}; {'clipped' if beyond[index] else 'left out'}")
    boxes[beyond] = inside[beyond]
    return np.asarray(objects[~(empty | outside)])
