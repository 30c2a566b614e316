"""The training, validation and test sets of a recipe, with one list of classes."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import NORMAL
from jsk_dl_perception.datasets.labels.classes import (
    finder,
    match_classes,
    normalise_name,
    parse_class_map,
    renamer,
    warn_of_unused,
)
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.importers.darknet.data_file import named_file, read_options
from jsk_dl_perception.models.names import read_names
from jsk_dl_perception.training.config import TrainingConfig
from jsk_dl_perception.training.data.examples import Example, check
from jsk_dl_perception.training.data.sources import Source, open_source
from jsk_dl_perception.training.data.splitting import held_out

_LISTS = "ImageSets/Main"


@dataclass
class Dataset:
    """An object's `name` indexes `names`. `problems` are faults of single labels, and `cautions` of the whole."""

    names: list[str] = field(default_factory=list)
    train: list[Example] = field(default_factory=list)
    val: list[Example] = field(default_factory=list)
    test: list[Example] = field(default_factory=list)
    #: Where the validation set comes from, in words.
    split: str = ""
    problems: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)

    def counts(self, examples: Sequence[Example]) -> list[int]:
        """How many objects of each class must be found in these."""
        names = [name for each in examples for name in each.objects["name"][each.objects["kind"] == NORMAL].tolist()]
        return list(map(int, np.bincount(np.array(names, int), minlength=len(self.names))))

    def fingerprint(self) -> str:
        """Changes with all that training reads, but not with where that is."""
        digest = hashlib.sha256(repr((self.names, len(self.train))).encode())
        for example in (*self.train, *self.val):
            objects = example.objects
            digest.update(example.digest + b"".join(objects[key].tobytes() for key in ("box", "name", "kind")))
        return digest.hexdigest()


def read_dataset(recipe: TrainingConfig) -> Dataset:
    """Read and check every image and label."""
    train, val, names = _places(recipe)
    dataset = Dataset(split=str(val))
    renames = parse_class_map([recipe.class_map or ""])
    source = open_source(train, recipe.labels, names, recipe.dataset_type)
    labelled = source.labels.names if source.labels.lists_classes else sorted(source.labels.names, key=_in_order)
    warn_of_unused(renames, labelled)
    dataset.names = match_classes(labelled, [], renames, score_unmatched=True).names
    if source.labels.format == "yolo" and not source.labels.lists_classes:
        dataset.cautions.append("the labels have no class names, so the model has numbers; give --truth-names")
    if marked := source.labels.model_labelled:
        dataset.cautions.append(f"{marked} images are marked as model-labelled; their mistakes will be learnt")

    def examples(source: Source) -> list[Example]:
        found = check(source, recipe.unlabelled_is_empty, recipe.threads, dataset.problems)
        return _renumbered(found, source.labels.names, dataset, renames)

    def other(path: Path, labels: str | None) -> list[Example]:
        # Lists of images are cut from one set of labels.
        shared = recipe.labels if path.is_file() else None
        return examples(open_source(path, labels or shared, names, recipe.dataset_type))

    dataset.train = examples(source)
    if val:
        dataset.val = other(val, recipe.val_labels)
    elif recipe.val_labels:
        raise InputError("--val-labels needs --val, which has the images")
    else:
        _split(dataset)
    dataset.test = other(Path(recipe.test), recipe.test_labels) if recipe.test else []
    for title, part in (("training", dataset.train), ("validation", dataset.val), ("test", dataset.test)):
        if part and not any(dataset.counts(part)):
            hint = "; give one with --val" * (part is dataset.val and not val)
            raise InputError(f"the {title} set has no object of the classes to train{hint}")
    dataset.problems = list(dict.fromkeys(dataset.problems))
    dataset.cautions += _doubts(dataset)
    return dataset


def _places(recipe: TrainingConfig) -> tuple[Path, Path | None, list[str] | None]:
    """The training set, the validation set if there is one, and the names of numbered classes."""
    data = Path(recipe.data)
    val = Path(recipe.val) if recipe.val else None
    names = read_names(recipe.truth_names, "--truth-names") if recipe.truth_names else None
    if data.suffix.lower() == ".data" and not data.is_dir():
        options = read_options(data)
        if not (train := named_file(data, options, "train")):
            raise InputError(f"{data} has no line `train = FILE`")
        # Darknet's guides point `valid` at the training list where there is no other.
        listed = val or named_file(data, options, "valid")
        return train, None if listed == train else listed, names or read_names(str(data))
    if not val and (data / _LISTS / "train.txt").is_file() and (data / _LISTS / "val.txt").is_file():
        return data / _LISTS / "train.txt", data / _LISTS / "val.txt", names
    # Taking all of a folder that is already split would train on its test set.
    if not recipe.labels and (train := _part(data, "train")):
        return train, val or _part(data, "val") or _part(data, "valid"), names
    return data, val, names


def _part(root: Path, name: str) -> Path | None:
    """Ultralytics has images/train, and Roboflow train/images."""
    places = [root / "images" / name, *[root / name / "images"] * (root / name / "labels").is_dir(), root / name]
    return next(filter(Path.is_dir, places), None)


def _in_order(name: str) -> str:
    return name.zfill(20) if name.isdigit() else name


def _renumbered(
    examples: Sequence[Example], labelled: Sequence[str], dataset: Dataset, renames: dict[str, str]
) -> list[Example]:
    renamed = renamer(renames)
    find = finder(dataset.names)
    indices: dict[str | None, int] = {name: index for index, name in enumerate(dataset.names)}
    numbers = np.array([indices.get(find(renamed(name)), -1) for name in labelled], int)
    result = []
    for example in examples:
        own = numbers[example.objects["name"]]
        for name in np.unique(example.objects["name"][own < 0]):
            dataset.problems.append(f"{example.path}: the training set has no class {labelled[name]!r}; left out")
        objects = example.objects[own >= 0]
        objects["name"] = own[own >= 0]
        result.append(replace(example, objects=objects))
    return result


def _split(dataset: Dataset) -> None:
    if len(dataset.train) < 2:
        raise InputError("one labelled image cannot be split into a training and a validation set; label more")
    chosen, dataset.split = held_out([example.path for example in dataset.train])
    dataset.val = [example for example in dataset.train if example.path in chosen]
    dataset.train = [example for example in dataset.train if example.path not in chosen]


def _doubts(dataset: Dataset) -> Iterator[str]:
    names = dataset.names
    trained = dataset.counts(dataset.train)
    validated = dataset.counts(dataset.val)
    if absent := [name for name, count in zip(names, trained, strict=True) if not count]:
        yield f"the training set has no object of {_some(absent)}, which the model will not find"
    if absent := [name for name, ours, theirs in zip(names, trained, validated, strict=True) if ours and not theirs]:
        yield f"the validation set has no object of {_some(absent)}, so its AP says nothing of that"
    first: dict[str, str] = {}
    for name in names:
        if first.setdefault(normalise_name(name), name) != name:
            yield f"{first[normalise_name(name)]!r} and {name!r} are two classes; --class-map merges them"
    known = {example.digest for example in dataset.train}
    for title, part in (("validation", dataset.val), ("test", dataset.test)):
        if twice := [example.path.name for example in part if example.digest in known]:
            yield f"{len(twice)} {title} images are training images too ({_some(twice)}), so that AP will be too high"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
