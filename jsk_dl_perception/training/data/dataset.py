"""The training, validation and test sets of a run: their examples, their classes, and what is wrong with them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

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
from jsk_dl_perception.datasets.labels.formats.voc import count_from_one
from jsk_dl_perception.datasets.labels.manifest import Manifest
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.training.config import TrainingConfig
from jsk_dl_perception.training.data.example_checks import check_examples
from jsk_dl_perception.training.data.examples import Example, metrics_note
from jsk_dl_perception.training.data.hold_out import hold_out
from jsk_dl_perception.training.data.image_sets import ImageSet
from jsk_dl_perception.training.data.splits import find_splits

_UNKNOWN_CLASS = -1
_MAX_NAMES_SHOWN = 4
# Numbered classes are padded to this many digits, so that 2 sorts before 10.
_SORT_DIGITS = 20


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
            for row, mask in enumerate(example.objects["segmentation"]):
                if mask is not None:
                    parts = [mask["counts"].encode()] if isinstance(mask, dict) else [part.tobytes() for part in mask]
                    digest.update(repr((row, list(map(len, parts)))).encode() + b"".join(parts))
        return digest.hexdigest()


def read_dataset(
    config: TrainingConfig,
    resumed_names: Sequence[str] = (),
    resumed_fingerprint: str | None = None,
    with_masks: bool = False,
) -> Dataset:
    """Read and check every image and label. Raises InputError if there is nothing to train or to validate on.

    `resumed_names` are the classes of a checkpoint that is resumed. They stay if they cover the labels' objects.
    `with_masks` keeps the objects' masks, and then every set must have some.
    """
    dataset = _read_dataset(config, resumed_names, with_masks, all_voc_from_one=False)
    if resumed_fingerprint not in (None, dataset.fingerprint()):
        # An earlier release counted the pixels of every tool's VOC files from 1, and a run keeps its boxes.
        return _read_dataset(config, resumed_names, with_masks, all_voc_from_one=True)
    return dataset


def _read_dataset(
    config: TrainingConfig, resumed_names: Sequence[str], with_masks: bool, all_voc_from_one: bool
) -> Dataset:
    splits = find_splits(config, with_masks)
    renames = parse_class_map([config.class_map or ""])
    labels = splits.train.read_labels(splits.class_names, with_masks)
    class_names = _class_names(labels, renames)
    if resumed_names:
        class_names, renames = _resumed_classes(labels, list(resumed_names), class_names, renames)
    reader = _ExampleReader(config, class_names, splits.class_names, renames, with_masks, all_voc_from_one)

    train = reader.check(splits.train, labels)
    if splits.val:
        val = reader.read(splits.val)
        val_origin = splits.val.origin
    else:
        train, val, val_origin = _split(train, labels.manifest)
    dataset = Dataset(
        class_names=class_names,
        train=train,
        val=val,
        test=reader.read(splits.test) if splits.test else [],
        val_origin=val_origin,
        problems=list(dict.fromkeys(reader.problems)),
        warnings=list(_label_warnings(labels)),
    )
    _require_objects(dataset, "training", dataset.train)
    _require_objects(dataset, "validation", dataset.val, remedy="" if splits.val else "; give one with --val")
    _require_objects(dataset, "test", dataset.test)
    if with_masks:
        dataset.warnings += _check_masks(dataset)
    dataset.warnings += _agreement_warnings(dataset)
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
        with_masks: bool,
        all_voc_from_one: bool,
    ) -> None:
        self.problems: list[str] = []
        self._config = config
        self._with_masks = with_masks
        self._all_voc_from_one = all_voc_from_one
        self._names_of_numbers = names_of_numbers
        self._rename = make_renamer(renames)
        self._find_class = make_finder(class_names)
        self._class_ids: dict[str | None, int] = {name: class_id for class_id, name in enumerate(class_names)}

    def read(self, found: ImageSet) -> list[Example]:
        """Return the examples of a validation or test set."""
        return self.check(found, found.read_labels(self._names_of_numbers, self._with_masks))

    def check(self, found: ImageSet, labels: Labels) -> list[Example]:
        """Return the examples that can be used, without the objects of classes that the training set lacks."""
        for frame in labels.frames:
            if self._all_voc_from_one and frame.is_voc_from_zero:
                count_from_one(frame)
        examples, problems = check_examples(found, labels, self._config.unlabelled_is_empty, self._config.threads)
        self.problems += problems
        own_names = labels.names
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


def _resumed_classes(
    labels: Labels, resumed: list[str], class_names: list[str], renames: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the classes and the renames with which the labels fit a checkpoint's network, or else those given.

    An earlier release may have made a class of a parent category, or have missed the file with YOLO's names.
    """
    if (
        labels.format == "yolo"
        and not renames
        and all(map(str.isdecimal, resumed))
        and set(resumed).isdisjoint(class_names)
    ):
        return resumed, {name: str(number) for number, name in enumerate(labels.names)}
    class_ids = {class_id for frame in labels.frames for class_id in frame.objects["class_id"].tolist()}
    rename = make_renamer(renames)
    find_class = make_finder(resumed)
    is_covered = all(find_class(rename(labels.names[class_id])) for class_id in class_ids)
    return (resumed if is_covered else class_names), renames


def _split(examples: Sequence[Example], manifest: Manifest | None) -> tuple[list[Example], list[Example], str]:
    """Return a training set, a validation set, and in words how that was chosen."""
    if len(examples) < 2:
        raise InputError("one labelled image cannot be split into a training and a validation set; label more")
    held_out, method = hold_out([example.path for example in examples], manifest)
    train = [example for example in examples if example.path not in held_out]
    val = [example for example in examples if example.path in held_out]
    return train, val, method


def _require_objects(dataset: Dataset, title: str, examples: Sequence[Example], remedy: str = "") -> None:
    if examples and not any(dataset.class_counts(examples)):
        raise InputError(f"the {title} set has no object of the classes to train{remedy}")


def _check_masks(dataset: Dataset) -> Iterator[str]:
    """Yield a warning for each set in which some objects have no mask. Raises InputError if none has one."""
    for title, examples in (("training", dataset.train), ("validation", dataset.val), ("test", dataset.test)):
        total = sum(dataset.class_counts(examples))
        names = []
        for example in examples:
            masks = example.objects["segmentation"][example.objects["kind"] == NORMAL]
            names += [example.path.name for mask in masks if mask is None]
        if names and len(names) == total:
            raise InputError(
                f"the {title} set has no masks, which a segmentation model needs; label polygons, "
                "train a detection model, or give --dataset-type bbox to train the boxes alone"
            )
        if names:
            shown = _first_few(list(dict.fromkeys(names)))
            yield f"{len(names)} of the {title} set's {total} objects have a box but no mask (in {shown})"


def _label_warnings(labels: Labels) -> Iterator[str]:
    if labels.format == "yolo" and not labels.lists_classes:
        yield "the labels have no class names, so the model has numbers; give --truth-names"
    if labels.model_labelled:
        yield f"{labels.model_labelled} images are marked as model-labelled; their mistakes will be learnt"


def _agreement_warnings(dataset: Dataset) -> Iterator[str]:
    for title, examples in (("validation", dataset.val), ("test", dataset.test)):
        if note := metrics_note(examples):
            yield f"the {title} set's AP is {note}"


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
