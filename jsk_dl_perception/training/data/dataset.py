"""The training, validation and test sets of a run: how they are split, their classes, and what is wrong with them."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import NORMAL, Labels
from jsk_dl_perception.datasets.labels.classes import (
    make_finder,
    make_renamer,
    match_classes,
    normalise_name,
    parse_class_map,
    warn_of_unused,
)
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.names import find_data_file_path, read_data_file, read_names
from jsk_dl_perception.training.config import TrainingConfig
from jsk_dl_perception.training.data.examples import Example, LabelledImages, check_examples, find_labelled_images

_VALIDATION_SHARE = 0.2
# The names that `extract` and other tools give a bag's frames, and a video's.
_STAMP = re.compile(r"(?<!\d)(?:(\d{1,10})[._](\d{9})|(\d{10})(\d{9}))(?!\d)")
_FRAME_NUMBER = re.compile(r"(\D.*)_(\d{6})")
# After so long a pause, the frames are those of another recording.
_MAX_PAUSE_NANOSECONDS = 60 * 10**9


_UNKNOWN_CLASS = -1
_MAX_NAMES_SHOWN = 4
# Numbered classes are padded to this many digits, so that 2 sorts before 10.
_SORT_DIGITS = 20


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


@dataclass
class Dataset:
    """All examples of a run. An object's `class_id` indexes `class_names`."""

    class_names: list[str]
    train: list[Example]
    val: list[Example]
    test: list[Example]
    #: Where the validation set comes from, in words.
    val_origin: str
    #: What is wrong with single images and labels.
    problems: list[str]
    #: What is doubtful about the data set as a whole.
    warnings: list[str]

    def class_counts(self, examples: Sequence[Example]) -> list[int]:
        """Return how many objects of each class these examples have, without crowds and difficult objects."""
        class_ids = []
        for example in examples:
            objects = example.objects
            class_ids += objects["class_id"][objects["kind"] == NORMAL].tolist()
        return list(map(int, np.bincount(np.array(class_ids, int), minlength=len(self.class_names))))

    def fingerprint(self) -> str:
        """Return a hash that changes with all that training reads, but not with where that is. Checkpoints store it."""
        digest = hashlib.sha256(repr((self.class_names, len(self.train))).encode())
        for example in (*self.train, *self.val):
            digest.update(example.digest)
            for column in ("box", "class_id", "kind"):
                digest.update(example.objects[column].tobytes())
        return digest.hexdigest()


def read_dataset(config: TrainingConfig) -> Dataset:
    """Read and check every image and label. Raises InputError if there is nothing to train or to validate on."""
    splits = find_splits(config)
    renames = parse_class_map([config.class_map or ""])
    training_images = find_labelled_images(splits.train, config.labels, splits.class_names, config.dataset_type)
    class_names = _class_names(training_images.labels, renames)
    reader = _ExampleReader(config, class_names, splits.class_names, renames)

    train = reader.check(training_images)
    if splits.val:
        val = reader.read(splits.val, config.val_labels)
        val_origin = str(splits.val)
    elif config.val_labels:
        raise InputError("--val-labels needs --val, which has the images")
    else:
        train, val, val_origin = _split(train)
    dataset = Dataset(
        class_names=class_names,
        train=train,
        val=val,
        test=reader.read(Path(config.test), config.test_labels) if config.test else [],
        val_origin=val_origin,
        problems=list(dict.fromkeys(reader.problems)),
        warnings=list(_label_warnings(training_images.labels)),
    )
    _require_objects(dataset, "training", dataset.train)
    _require_objects(dataset, "validation", dataset.val, remedy="" if splits.val else "; give one with --val")
    _require_objects(dataset, "test", dataset.test)
    dataset.warnings += _class_warnings(dataset)
    dataset.warnings += _leakage_warnings(dataset)
    return dataset


class _ExampleReader:
    """Reads one set after another, gives their objects the training set's class ids, and collects the problems."""

    def __init__(
        self,
        config: TrainingConfig,
        class_names: list[str],
        names_of_numbers: list[str] | None,
        renames: dict[str, str],
    ) -> None:
        self.problems: list[str] = []
        self._config = config
        self._names_of_numbers = names_of_numbers
        self._rename = make_renamer(renames)
        self._find_class = make_finder(class_names)
        self._class_ids: dict[str | None, int] = {name: class_id for class_id, name in enumerate(class_names)}

    def read(self, path: Path, labels_path: str | None) -> list[Example]:
        """Return the examples of a validation or test set."""
        if not labels_path and path.is_file():
            # Lists of images are cut from one set of labels.
            labels_path = self._config.labels
        return self.check(find_labelled_images(path, labels_path, self._names_of_numbers, self._config.dataset_type))

    def check(self, found: LabelledImages) -> list[Example]:
        """Return the examples that can be used, without the objects of classes that the training set lacks."""
        examples, problems = check_examples(found, self._config.unlabelled_is_empty, self._config.threads)
        self.problems += problems
        own_names = found.labels.names
        new_ids = np.array([self._class_id(name) for name in own_names], int)
        renumbered = []
        for example in examples:
            class_ids = new_ids[example.objects["class_id"]]
            known = class_ids != _UNKNOWN_CLASS
            for own_id in np.unique(example.objects["class_id"][~known]):
                self.problems.append(f"{example.path}: the training set has no class {own_names[own_id]!r}; left out")
            objects = example.objects[known]
            objects["class_id"] = class_ids[known]
            renumbered.append(replace(example, objects=objects))
        return renumbered

    def _class_id(self, name: str) -> int:
        return self._class_ids.get(self._find_class(self._rename(name)), _UNKNOWN_CLASS)


def _class_names(labels: Labels, renames: dict[str, str]) -> list[str]:
    """Return the classes to train: the training labels' own after `--class-map`, sorted unless the labels list them."""
    names = labels.names
    if not labels.lists_classes:
        names = sorted(names, key=lambda name: name.zfill(_SORT_DIGITS) if name.isdigit() else name)
    warn_of_unused(renames, names)
    return match_classes(names, [], renames, score_unmatched=True).names


def _split(examples: Sequence[Example]) -> tuple[list[Example], list[Example], str]:
    """Return a training set, a validation set, and in words how that was chosen."""
    if len(examples) < 2:
        raise InputError("one labelled image cannot be split into a training and a validation set; label more")
    held_out, method = hold_out([example.path for example in examples])
    train = [example for example in examples if example.path not in held_out]
    val = [example for example in examples if example.path in held_out]
    return train, val, method


def _require_objects(dataset: Dataset, title: str, examples: Sequence[Example], remedy: str = "") -> None:
    if examples and not any(dataset.class_counts(examples)):
        raise InputError(f"the {title} set has no object of the classes to train{remedy}")


def _label_warnings(labels: Labels) -> Iterator[str]:
    if labels.format == "yolo" and not labels.lists_classes:
        yield "the labels have no class names, so the model has numbers; give --truth-names"
    if labels.model_labelled:
        yield f"{labels.model_labelled} images are marked as model-labelled; their mistakes will be learnt"


def _class_warnings(dataset: Dataset) -> Iterator[str]:
    names = dataset.class_names
    train_counts = dict(zip(names, dataset.class_counts(dataset.train), strict=True))
    val_counts = dict(zip(names, dataset.class_counts(dataset.val), strict=True))
    if absent := [name for name in names if not train_counts[name]]:
        yield f"the training set has no object of {_first_few(absent)}, which the model will not find"
    if absent := [name for name in names if train_counts[name] and not val_counts[name]]:
        yield f"the validation set has no object of {_first_few(absent)}, so its AP says nothing of that"
    first_spellings: dict[str, str] = {}
    for name in names:
        first = first_spellings.setdefault(normalise_name(name), name)
        if first != name:
            yield f"{first!r} and {name!r} are two classes; --class-map merges them"


def _leakage_warnings(dataset: Dataset) -> Iterator[str]:
    training_digests = {example.digest for example in dataset.train}
    for title, examples in (("validation", dataset.val), ("test", dataset.test)):
        if leaked := [example.path.name for example in examples if example.digest in training_digests]:
            shown = _first_few(leaked)
            yield f"{len(leaked)} {title} images are training images too ({shown}), so that AP will be too high"


def _first_few(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    return shown if len(names) <= _MAX_NAMES_SHOWN else f"{shown} and {len(names) - _MAX_NAMES_SHOWN} more"
