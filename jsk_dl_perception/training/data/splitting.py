"""A validation set cut from the training set. Neighbouring frames look alike, so those are split by time."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

_SHARE = 0.2
# The names that `extract` and other tools give a bag's frames, and a video's.
_STAMP = re.compile(r"(?<!\d)(?:(\d{1,10})[._](\d{9})|(\d{10})(\d{9}))(?!\d)")
_NUMBER = re.compile(r"(\D.*)_(\d{6})")
# After so long a pause, the frames are those of another recording.
_PAUSE = 60 * 10**9


def held_out(paths: Sequence[Path]) -> tuple[set[Path], str]:
    """A fifth of the images, at least one and never all, and in words how they were chosen."""
    timed = defaultdict[tuple[Path, str], list[tuple[int, Path]]](list)
    others = list[Path]()
    for path in paths:
        if stamps := _STAMP.findall(path.stem):
            # Cameras that recorded together are cut at the same time, so the topic plays no part.
            timed[path.parent, ""].append((int("".join(stamps[-1])), path))
        elif number := _NUMBER.fullmatch(path.stem):
            timed[path.parent, number[1]].append((int(number[2]), path))
        else:
            others.append(path)
    # By name, so that few images change sides when more are labelled.
    others.sort(key=lambda path: hashlib.sha256(bytes(Path(path.name))).digest())
    stretches = [*(stretch for frames in timed.values() for stretch in _stretches(sorted(frames))), others]
    chosen = set[Path]()
    seen = 0
    for stretch in stretches:
        seen += len(stretch)
        chosen.update(stretch[len(stretch) - (round(seen * _SHARE) - len(chosen)) :])
    how = "the last fifth of each recording" if len(others) < len(paths) / 2 else "a fifth, chosen by name"
    return chosen or {next(stretch for stretch in stretches if stretch)[-1]}, how


def _stretches(frames: Sequence[tuple[int, Path]]) -> Iterator[list[Path]]:
    stretch = [frames[0][1]]
    for (before, _), (time, path) in pairwise(frames):
        if time - before > _PAUSE:
            yield stretch
            stretch = []
        stretch.append(path)
    yield stretch
