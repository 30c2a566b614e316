"""The reader of DOTA's labels: a text file for each image, with a row for each object.

A row has x and y of four corners in pixels, the class, and perhaps a flag for a difficult object.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jsk_dl_perception.datasets.labels.annotations import (
    DIFFICULT,
    NORMAL,
    Annotation,
    Annotations,
    Labels,
    annotation_table,
)
from jsk_dl_perception.datasets.labels.formats.outlines import enclosing_box, pair_up
from jsk_dl_perception.datasets.labels.formats.parsing import class_name
from jsk_dl_perception.datasets.labels.formats.text_rows import (
    is_row_of_numbers,
    read_lines,
    split_cells,
    without_titles,
)
from jsk_dl_perception.datasets.labels.formats.yolo import MAX_FRACTION
from jsk_dl_perception.errors import InputError

#: The folder that a data set has beside `images`.
LABEL_FOLDER = "labelTxt"
_HEADER_LINE = re.compile(r'[\s"]*(imagesource|gsd|acquisition dates?)\s*:', re.IGNORECASE)
_CORNER_VALUES = 8
_LINES_TO_RECOGNISE = 20
# 2 marks an object that was cut when its image was split into tiles.
_KINDS = {"0": NORMAL, "1": DIFFICULT, "2": DIFFICULT}


def is_dota(path: Path, text: str) -> bool | None:
    """Return whether a text file has DOTA's header or rows, or None if it has neither a header nor any row."""
    lines = text.split("\n", _LINES_TO_RECOGNISE)[:_LINES_TO_RECOGNISE]
    if any(map(_HEADER_LINE.match, lines)):
        return True
    rows = list(filter(is_row_of_numbers, lines))
    for row in rows:
        with suppress(ValueError):
            values, name, _ = _split_row(row)
            # With a class by number, the row could be MOT's or YOLO's.
            is_in_place = path.parent.name.startswith(LABEL_FOLDER) and max(values[1:]) > MAX_FRACTION
            if is_in_place or not _is_numbers(name):
                return True
    return False if rows else None


def read_dota(root: Path, files: Sequence[Path], names: Sequence[str] | None) -> Labels:
    """Read one text file for each frame. One without rows is a frame without objects. Raises InputError for a bad line.

    `names` are for classes that are given by number.
    """
    labels = Labels(str(root), "dota")
    for path in files:
        lines = {number: line for number, line in read_lines(path).items() if not _HEADER_LINE.match(line)}
        rows = without_titles(lines)
        if lines and not rows:
            labels.problems.append(f"{path}: no line starts with four corners; passed over")
            continue
        objects = [_parse_object(line, f"{path}, line {number}", names, labels) for number, line in rows.items()]
        labels.frames.append(Annotations(annotation_table(objects), str(path)))
    return labels


def _parse_object(line: str, where: str, names: Sequence[str] | None, labels: Labels) -> Annotation:
    try:
        values, name, kind = _split_row(line)
        if _is_numbers(name):
            name = class_name(int(name), names, where)
    except InputError:
        raise
    except ValueError:
        expected = "x1 y1 x2 y2 x3 y3 x4 y4 class difficult"
        raise InputError(f"{where}: expected DOTA's `{expected}`, but found {line[:80]!r}") from None
    corners = pair_up(values)
    return Annotation(enclosing_box(corners), labels.add_class(name), kind, corners=corners)


def _split_row(line: str) -> tuple[list[float], str, int]:
    """Return a row's coordinates, its class and its kind. Raises ValueError."""
    cells = split_cells(line)
    values = [float(cell) for cell in cells[:_CORNER_VALUES]]
    # A class may have spaces in its name.
    words = " ".join(cells[_CORNER_VALUES:]).split()
    flag = words.pop().removesuffix(".0") if len(words) > 1 and _is_numbers(words[-1]) else "0"
    if not words or flag not in _KINDS:
        raise ValueError
    return values, " ".join(words), _KINDS[flag]


def _is_numbers(text: str) -> bool:
    try:
        for word in text.split():
            float(word)
    except ValueError:
        return False
    return True
