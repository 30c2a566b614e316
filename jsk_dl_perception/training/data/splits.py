"""The split into a training and a validation set: the one that the data comes with, or else a new one."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.names import find_data_file_path, read_data_file, read_names
from jsk_dl_perception.training.config import TrainingConfig

_VALIDATION_SHARE = 0.2
# The names that `extract` and other tools give a bag's frames, and a video's.
_STAMP = re.compile(r"(?<!\d)(?:(\d{1,10})[._](\d{9})|(\d{10})(\d{9}))(?!\d)")
_FRAME_NUMBER = re.compile(r"(\D.*)_(\d{6})")
# After so long a pause, the frames are those of another recording.
_MAX_PAUSE_NANOSECONDS = 60 * 10**9


class Splits(NamedTuple):
    """The folders or lists of the training set and the validation set, if there is one."""

    train: Path
    val: Path | None
    #: Names for classes that the labels only number.
    class_names: list[str] | None


def find_splits(config: TrainingConfig) -> Splits:
    """Return the sets that the settings name, or that Darknet's obj.data, VOC's lists or a folder's layout name."""
    data = Path(config.data)
    val = Path(config.val) if config.val else None
    class_names = read_names(config.truth_names, "--truth-names") if config.truth_names else None
    if data.suffix.lower() == ".data" and not data.is_dir():
        return _darknet_splits(data, val, class_names)
    voc_train = data / "ImageSets/Main/train.txt"
    voc_val = data / "ImageSets/Main/val.txt"
    if not val and voc_train.is_file() and voc_val.is_file():
        return Splits(voc_train, voc_val, class_names)
    # Taking all of a folder that is already split would train on its test set.
    if not config.labels and (train := _split_folder(data, "train")):
        return Splits(train, val or _split_folder(data, "val") or _split_folder(data, "valid"), class_names)
    return Splits(data, val, class_names)


def _darknet_splits(data_file: Path, val: Path | None, class_names: list[str] | None) -> Splits:
    options = read_data_file(data_file)
    train = find_data_file_path(data_file, options, "train")
    if not train:
        raise InputError(f"{data_file} has no line `train = FILE`")
    val = val or find_data_file_path(data_file, options, "valid")
    # Darknet's guides point `valid` at the training list where there is no other.
    if val == train:
        val = None
    return Splits(train, val, class_names or read_names(str(data_file)))


def _split_folder(root: Path, name: str) -> Path | None:
    """Return the folder of one split's images. Ultralytics has images/train, and Roboflow train/images."""
    candidates = [root / "images" / name]
    if (root / name / "labels").is_dir():
        candidates.append(root / name / "images")
    candidates.append(root / name)
    return next(filter(Path.is_dir, candidates), None)


def hold_out(paths: Sequence[Path]) -> tuple[set[Path], str]:
    """Return a fifth of the images, at least one and never all, and in words how they were chosen.

    Neighbouring frames look alike, so a recording is split by time.
    """
    recordings, photos = _group_by_recording(paths)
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


def _group_by_recording(paths: Sequence[Path]) -> tuple[list[list[Path]], list[Path]]:
    """Return each recording's frames in the order of time, and the images whose names tell no time."""
    sequences = defaultdict[tuple[Path, str], list[tuple[int, Path]]](list)
    photos = []
    for path in paths:
        if stamps := _STAMP.findall(path.stem):
            nanoseconds = int("".join(stamps[-1]))
            # Cameras that recorded together are cut at the same time, so the topic plays no part.
            sequences[path.parent, ""].append((nanoseconds, path))
        elif numbered := _FRAME_NUMBER.fullmatch(path.stem):
            video, number = numbered.groups()
            sequences[path.parent, video].append((int(number), path))
        else:
            photos.append(path)
    recordings: list[list[Path]] = []
    for frames in sequences.values():
        recordings += _cut_at_pauses(sorted(frames))
    return recordings, photos


def _cut_at_pauses(frames: Sequence[tuple[int, Path]]) -> Iterator[list[Path]]:
    recording = [frames[0][1]]
    for (previous_time, _), (time, path) in pairwise(frames):
        if time - previous_time > _MAX_PAUSE_NANOSECONDS:
            yield recording
            recording = []
        recording.append(path)
    yield recording
