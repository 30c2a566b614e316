"""MOTChallenge's text file: frame, track, left, top, width, height, and a flag, on each line."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from jsk_dl_perception.datasets.labels.annotations import (
    DIFFICULT,
    MAX_FILE_BYTES,
    NORMAL,
    Annotations,
    Labels,
    named,
    names_near,
    table,
)
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import read_text

_PEDESTRIAN = 1
# A person on a vehicle, a static person, a distractor and a reflection: MOT16 neither asks for them nor punishes them.
_PERSON_LIKE = (2, 7, 8, 12)


def read_mot(path: Path, names: Sequence[str] | None) -> Labels:
    """Frames and pixels count from 1. The frames that have a row are the labelled ones."""
    labels = Labels(str(path), "mot")
    rows = defaultdict[int, list[tuple[object, ...]]](list)
    names = names or names_near([path.parent], ["labels.txt"])
    labels.list_classes(names or ["person"])
    for number, line in enumerate(read_text(path, MAX_FILE_BYTES).split("\n"), 1):
        where = f"{path}, line {number}"
        words = _cells(line)
        # A blank line, a comment, or the columns' titles.
        if not words or words[0].startswith("#") or (not rows and not re.search(r"\d", line)):
            continue
        try:
            frame, _, left, top, width, height, *rest = map(float, words)
            # In ten columns the last three are a position in the world, and no class.
            kind = int(rest[1]) if len(rest) in (2, 3) and rest[1] >= 0 and rest[1].is_integer() else _PEDESTRIAN
            if not frame.is_integer():
                raise ValueError
        except (OverflowError, ValueError):
            expected = "frame, track, left, top, width, height"
            raise InputError(f"{where}: expected `{expected}`, but found {line.strip()[:60]!r}") from None
        if frame < 1:
            raise InputError(f"{where}: MOT counts frames from 1, but this is frame {frame:g}")
        objects = rows[int(frame) - 1]
        ignored = rest[:1] == [0]
        if not names and (kind == _PEDESTRIAN or (ignored and kind in _PERSON_LIKE)):
            name = "person"
        elif names or not ignored:
            name = named(kind, names, where, first=1)
        else:
            continue
        box = left - 1, top - 1, left - 1 + width, top - 1 + height
        objects.append((box, labels.index(name), DIFFICULT if ignored else NORMAL, math.nan, 1))
    labels.sheets = [Annotations(table(objects), index=index) for index, objects in sorted(rows.items())]
    return labels


def _cells(line: str) -> list[str]:
    """Where semicolons part the cells, a comma is a decimal one, and is refused with its number."""
    text = line.strip(",; \t")
    return [cell.strip('" \t') for cell in text.split(";" if ";" in text else "," if "," in text else None)]
