"""The readers of the text formats that have one box on each line: YOLO's and MOTChallenge's.

A YOLO row is a class and a box's centre and size, as fractions. A MOT row is frame, track, left, top, width, height and
a flag.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jsk_dl_perception.datasets.labels.annotations import (
    DIFFICULT,
    MAX_FILE_BYTES,
    NORMAL,
    Annotation,
    Annotations,
    Labels,
    annotation_table,
    class_name,
    find_class_names,
)
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import read_text

_NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
_STARTS_WITH_TWO_NUMBERS = re.compile(r"\s*[-+]?[\d.]+[\s,;]+[-+]?[\d.]")

_PEDESTRIAN = 1
# A person on a vehicle, a static person, a distractor and a reflection: MOT16 neither asks for them nor punishes them.
_PERSON_LIKE = (2, 7, 8, 12)


def read_yolo(root: Path, files: Sequence[Path], names: Sequence[str] | None) -> Labels:
    """Read one text file for each frame. An empty one is a frame without objects. Raises InputError for a bad line."""
    labels = Labels(str(root), "yolo", relative=True)
    names = names or find_class_names(_folders_with_names(root), _NAME_FILES)
    labels.declare_classes(names or [])
    for path in files:
        if path.name in _NAME_FILES:
            continue
        lines = _read_lines(path)
        # Data sets also hold lists of images and notes.
        if lines and not any(map(_STARTS_WITH_TWO_NUMBERS.match, lines.values())):
            labels.problems.append(f"{path}: no line starts with a class number and a box; passed over")
            continue
        objects = [_parse_line(line, f"{path}, line {number}", names, labels) for number, line in lines.items()]
        labels.frames.append(Annotations(annotation_table(objects), str(path)))
    return labels


def _folders_with_names(root: Path) -> list[Path]:
    """Return the folders that may hold the class names, nearest first."""
    # Ultralytics keeps data.yaml above labels/val, and Roboflow above valid/labels.
    if "labels" in root.parts[-2:]:
        return [root, *root.parents[:2]]
    # Darknet keeps obj.names beside the folder obj.
    if root.name.startswith("obj"):
        return [root, root.parent]
    return [root]


def _read_lines(path: Path) -> dict[int, str]:
    """Return the lines that are neither blank nor comments, by line number."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return {number: line for number, line in lines if line.strip() and not line.lstrip().startswith("#")}


def _parse_line(line: str, where: str, names: Sequence[str] | None, labels: Labels) -> Annotation:
    try:
        # A sixth number is a score, which tools write with their pre-labels.
        class_number, x, y, width, height, *score = map(float, line.split())
        if len(score) > 1 or not class_number.is_integer() or class_number < 0:
            raise ValueError
    except ValueError:
        raise InputError(f"{where}: expected `class x y width height`, but found {line.strip()[:60]!r}") from None
    box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return Annotation(box, labels.add_class(class_name(int(class_number), names, where)))


class _Row(NamedTuple):
    """One line, with frames and pixels counted from 0."""

    frame_index: int
    box: tuple[float, float, float, float]
    class_number: int
    is_ignored: bool


def read_mot(path: Path, names: Sequence[str] | None) -> Labels:
    """Read a sequence's labels. The labelled frames are those that have a line. Raises InputError for a bad line."""
    labels = Labels(str(path), "mot")
    names = names or find_class_names([path.parent], ["labels.txt"])
    labels.declare_classes(names or ["person"])
    by_frame = defaultdict[int, list[Annotation]](list)
    for number, line in enumerate(read_text(path, MAX_FILE_BYTES).split("\n"), 1):
        cells = _split_cells(line)
        is_column_titles = not by_frame and not re.search(r"\d", line)
        if not cells or cells[0].startswith("#") or is_column_titles:
            continue
        where = f"{path}, line {number}"
        row = _parse_row(cells, line, where)
        # The frame counts as labelled even if its only object is left out.
        objects = by_frame[row.frame_index]
        name = _class_of(row, names, where)
        if name is not None:
            objects.append(Annotation(row.box, labels.add_class(name), DIFFICULT if row.is_ignored else NORMAL))
    labels.frames = [Annotations(annotation_table(by_frame[index]), index=index) for index in sorted(by_frame)]
    return labels


def _split_cells(line: str) -> list[str]:
    text = line.strip(",; \t")
    # Where semicolons separate the cells, a comma is a decimal one, and is refused with its number.
    separator = next((each for each in ";," if each in text), None)
    return [cell.strip('" \t') for cell in text.split(separator)]


def _parse_row(cells: Sequence[str], line: str, where: str) -> _Row:
    try:
        frame, _, left, top, width, height, *rest = map(float, cells)
        if not frame.is_integer():
            raise ValueError
    except ValueError:
        expected = "frame, track, left, top, width, height"
        raise InputError(f"{where}: expected `{expected}`, but found {line.strip()[:60]!r}") from None
    if frame < 1:
        raise InputError(f"{where}: MOT counts frames from 1, but this is frame {frame:g}")
    # After the flag come a class and perhaps its visibility. In ten columns the last three are a position instead.
    has_class = len(rest) in (2, 3) and rest[1] >= 0 and rest[1].is_integer()
    left -= 1
    top -= 1
    return _Row(
        frame_index=int(frame) - 1,
        box=(left, top, left + width, top + height),
        class_number=int(rest[1]) if has_class else _PEDESTRIAN,
        is_ignored=bool(rest) and rest[0] == 0,
    )


def _class_of(row: _Row, names: Sequence[str] | None, where: str) -> str | None:
    """Return the name of a row's class, or None if the row is to be left out."""
    if not names:
        if row.class_number == _PEDESTRIAN:
            return "person"
        if row.is_ignored:
            return "person" if row.class_number in _PERSON_LIKE else None
    return class_name(row.class_number, names, where, first=1)
