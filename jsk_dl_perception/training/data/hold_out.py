"""Choosing a validation set from the training images, where the data set has none of its own."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from jsk_dl_perception.datasets.labels.manifest import Manifest

_VALIDATION_SHARE = 0.2
# The names that `extract` and other tools give a bag's frames, and a video's.
_STAMP = re.compile(r"(?<!\d)(?:(\d{1,10})[._](\d{9})|(\d{10})(\d{9}))(?!\d)")
_FRAME_NUMBER = re.compile(r"(\D.*)_(\d{6})")
# After so long a pause, the frames are those of another recording.
_MAX_PAUSE_NANOSECONDS = 60 * 10**9


def hold_out(paths: Sequence[Path], manifest: Manifest | None = None) -> tuple[set[Path], str]:
    """Return a fifth of the images, at least one and never all, and in words how they were chosen.

    Neighbouring frames look alike, so a recording is split by time. A manifest tells the recording where a name cannot.
    """
    recordings, photos = _group_by_recording(paths, manifest)
    # By a hash of the name, so that few images change sides when more are labelled.
    photos.sort(key=lambda path: hashlib.sha256(bytes(Path(path.name))).digest())
    groups = [group for group in (*recordings, photos) if group]
    chosen = set[Path]()
    total = 0
    for group in groups:
        total += len(group)
        # The share is taken of the running total, so that rounding errors do not add up over short recordings.
        count = round(total * _VALIDATION_SHARE) - len(chosen)
        chosen.update(group[len(group) - count :])
    if not chosen:
        chosen.add(groups[0][-1])
    method = "the last fifth of each recording" if len(photos) < len(paths) / 2 else "a fifth, chosen by name"
    return chosen, method


def _group_by_recording(paths: Sequence[Path], manifest: Manifest | None) -> tuple[list[list[Path]], list[Path]]:
    """Return each recording's frames in the order of time, and the images whose names tell no time."""
    # Each frame's time, and its index for where stamps stand still.
    sequences = defaultdict[tuple[Path, str], list[tuple[int, int, Path]]](list)
    photos = []
    for path in paths:
        image = manifest.find(path.as_posix()) if manifest else None
        place = path.parent
        index = 0
        if image and isinstance(image.frame, int):
            place = Path(image.recording)
            index = image.frame
        if stamps := _STAMP.findall(path.stem):
            nanoseconds = int("".join(stamps[-1]))
            # Cameras that recorded together are cut at the same time, so the topic plays no part.
            sequences[place, ""].append((nanoseconds, index, path))
        elif image and isinstance(image.frame, int):
            sequences[place, image.source].append((index, index, path))
        elif numbered := _FRAME_NUMBER.fullmatch(path.stem):
            video, number = numbered.groups()
            sequences[place, video].append((int(number), index, path))
        else:
            photos.append(path)
    recordings: list[list[Path]] = []
    for frames in sequences.values():
        recordings += _cut_at_pauses(sorted(frames))
    return recordings, photos


def _cut_at_pauses(frames: Sequence[tuple[int, int, Path]]) -> Iterator[list[Path]]:
    recording = [frames[0][-1]]
    for (previous_time, _, _), (time, _, path) in pairwise(frames):
        if time - previous_time > _MAX_PAUSE_NANOSECONDS:
            yield recording
            recording = []
        recording.append(path)
    yield recording
