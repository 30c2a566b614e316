"""Text files that have a row of numbers on each line, and the reader of MOTChallenge's.

A MOT row is frame, track, left, top, width, height and a flag.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from jsk_dl_perception.datasets.labels.annotations import (
    DIFFICULT,
    NORMAL,
    Annotation,
    Annotations,
    Labels,
    annotation_table,
    parse_track_id,
)
from jsk_dl_perception.datasets.labels.formats.parsing import EXPORT_ADVICE, MAX_FILE_BYTES, class_name, first_file
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import read_text
from jsk_dl_perception.models.names import read_names

_STARTS_WITH_TWO_NUMBERS = re.compile(r'[\s"]*[-+]?[\d.]+(?:[eE][-+]?\d+)?[\s,;"]+[-+]?[\d.]')
_NUMBER_CELL = re.compile(r"[-+]?\.?\d")
_CELL_PADDING = '",; \t'

_PEDESTRIAN = 1
# A person on a vehicle, a static person, a distractor and a reflection: MOT16 neither asks for them nor punishes them.
_DISTRACTORS = (2, 7, 8, 12)
# MOT20 adds vehicles without a motor, such as prams.
_DISTRACTORS_OF_MOT20 = (*_DISTRACTORS, 6)


def read_lines(path: Path) -> dict[int, str]:
    """Return the lines that are neither empty nor comments, by line number. Raises InputError."""
    lines = enumerate(read_text(path, MAX_FILE_BYTES).split("\n"), 1)
    stripped = ((number, line.strip().strip(_CELL_PADDING)) for number, line in lines)
    return {number: line for number, line in stripped if line and not line.startswith("#")}


def without_titles(lines: dict[int, str]) -> dict[int, str]:
    """Return the lines from the first that has a number in two cells. A spreadsheet has titles above it."""

    def is_title(item: tuple[int, str]) -> bool:
        return (
            not is_row_of_numbers(item[1]) and sum(bool(_NUMBER_CELL.match(cell)) for cell in split_cells(item[1])) < 2
        )

    return dict(dropwhile(is_title, lines.items()))


def is_row_of_numbers(line: str) -> bool:
    """Return whether a line starts with two numbers."""
    return bool(_STARTS_WITH_TWO_NUMBERS.match(line))


def split_cells(line: str) -> list[str]:
    """Return a line's cells, without quotes and without the empty ones at its ends."""
    text = line.strip(_CELL_PADDING)
    # Where semicolons separate the cells, a comma is a decimal one, and is refused with its number.
    separator = next((each for each in ";," if each in text), None)
    return [cell.strip('" \t') for cell in text.split(separator)]


def find_mot_names(path: Path) -> list[Path]:
    """Return the file that names a sequence's classes, as a list that is empty if there is none."""
    file = first_file([path.parent], ["labels.txt"])
    return [file] if file and file != path else []


class _Row(NamedTuple):
    """One line, with frames and pixels counted from 0."""

    frame_index: int
    track_id: int
    box: tuple[float, float, float, float]
    class_number: int
    is_ignored: bool


def read_mot(path: Path, names: Sequence[str] | None) -> Labels:
    """Read a sequence's labels. The labelled frames are those that have a line. Raises InputError for a bad line."""
    labels = Labels(str(path), "mot")
    if not names and (name_files := find_mot_names(path)):
        names = read_names(str(name_files[0]))
    labels.declare_classes(names or ["person"])
    # Only the name tells, as in MOT20-01/gt/gt.txt.
    is_mot20 = any(part.upper().startswith("MOT20-") for part in path.parts[-3:])
    distractors = _DISTRACTORS_OF_MOT20 if is_mot20 else _DISTRACTORS
    by_frame = defaultdict[int, list[Annotation]](list)
    for number, line in without_titles(read_lines(path)).items():
        where = f"{path}, line {number}"
        row = _parse_row(line, where)
        # The frame counts as labelled even if its only object is left out.
        objects = by_frame[row.frame_index]
        is_distractor = not names and row.is_ignored and row.class_number in distractors
        name = "person" if is_distractor else _class_of(row, names, where)
        if name is not None:
            kind = DIFFICULT if row.is_ignored else NORMAL
            is_dropped = row.is_ignored and not is_distractor
            objects.append(
                Annotation(row.box, labels.add_class(name), kind, track_id=row.track_id, is_dropped=is_dropped)
            )
    labels.frames = [Annotations(annotation_table(by_frame[index]), index=index) for index in sorted(by_frame)]
    return labels


def _parse_row(line: str, where: str) -> _Row:
    try:
        frame, track, left, top, width, height, *rest = map(float, split_cells(line))
        if not frame.is_integer():
            raise ValueError
    except ValueError:
        expected = "frame, track, left, top, width, height"
        raise InputError(f"{where}: expected `{expected}`, but found {line[:60]!r}; {EXPORT_ADVICE}") from None
    if frame < 1:
        raise InputError(f"{where}: MOT counts frames from 1, but this is frame {frame:g}")
    # After the flag come a class and perhaps its visibility. In ten columns the last three are a position instead.
    has_class = len(rest) in (2, 3) and rest[1] >= 0 and rest[1].is_integer()
    left -= 1
    top -= 1
    return _Row(
        frame_index=int(frame) - 1,
        track_id=parse_track_id(track),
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
            return None
    return class_name(row.class_number, names, where, first=1)
