"""The reader of YOLO's text files, which have a class and a box's centre and size, as fractions, on each line."""

import re
from collections.abc import Sequence
from pathlib import Path

from jsk_dl_perception.datasets.labels.annotations import (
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
