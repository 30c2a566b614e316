"""YOLO's text files: a class and a box's centre and size, as fractions, on each line."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from jsk_dl_perception.datasets.labels.annotations import NORMAL, Annotations, Labels, named, names_near, table
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import read_text

_NAMES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
_ROW = re.compile(r"\s*[-+]?[\d.]+[\s,;]+[-+]?[\d.]")


def read_yolo(root: Path, files: Sequence[Path], names: Sequence[str] | None) -> Labels:
    """An empty file is a frame without objects."""
    # Ultralytics keeps data.yaml above labels/val, and Roboflow above valid/labels.
    above = root.parents[:2] if "labels" in root.parts[-2:] else root.parents[: root.name.startswith("obj")]
    labels = Labels(str(root), "yolo", relative=True)
    names = names or names_near([root, *above], _NAMES)
    labels.list_classes(names or [])
    for path in (file for file in files if file.name not in _NAMES):
        lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
        rows = [(f"{path}, line {number}", line) for number, line in lines if not line.lstrip().startswith("#")]
        # Data sets also hold lists of images and notes.
        if rows and not any(_ROW.match(line) for _, line in rows):
            labels.problems.append(f"{path}: no line starts with a class number and a box; passed over")
        else:
            labels.sheets.append(Annotations(table([_object(*row, names, labels) for row in rows]), str(path)))
    return labels


def _object(where: str, line: str, names: Sequence[str] | None, labels: Labels) -> tuple[object, ...]:
    try:
        # A sixth number is a score, which tools write with their pre-labels.
        number, x, y, width, height, *score = map(float, line.split())
        if len(score) > 1 or not number.is_integer() or number < 0:
            raise ValueError
    except ValueError:
        raise InputError(f"{where}: expected `class x y width height`, but found {line.strip()[:60]!r}") from None
    box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return box, labels.index(named(int(number), names, where)), NORMAL, math.nan, 1
