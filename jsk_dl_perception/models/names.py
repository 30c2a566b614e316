"""Class names: the built-in sets, names files, and their fit to a model."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.files import expand_path, read_text, read_yaml
from jsk_dl_perception.models.limits import MAX_CLASSES
from jsk_dl_perception.models.prototxt import read_prototxt

_SETS = read_yaml(Path(__file__).with_name("names.yaml"))
BUILT_IN_NAMES: dict[str, list[str]] = {
    "coco": [name for name in _SETS["coco91"] if name not in _SETS["coco91_unlabelled"]],
    "coco91": _SETS["coco91"],
    "voc": _SETS["voc"],
}
_BACKGROUND = {"background", "bg", "???", "n/a", "none", "none_of_the_above", "unlabeled"}
# These heads have a background of their own, so an entry of that name never stands for a class.
_OWN_BACKGROUND = {"caffe_ssd", "chainercv_ssd", "torchvision"}


def listed(content: object, origin: str) -> list[str]:
    """Names from a YAML list, or from a map whose keys count up from 0 or 1."""
    if isinstance(content, dict) and all(str(key).isdecimal() and len(str(key)) < 10 for key in content):
        by_id = {int(key): name for key, name in content.items()}
        first = int(0 not in by_id)
        if gaps := [index for index in range(first, first + len(content)) if index not in by_id]:
            raise InputError(f"{origin} has no name for id {gaps[0]}")
        content = [by_id[index] for index in sorted(by_id)]
    if not isinstance(content, list) or not all(isinstance(name, str) for name in content):
        raise InputError(f"{origin} must hold a list of names, or a map from ids to names")
    return [name.strip() for name in content]


def read_names(given: str | Sequence[str], called: str = "label_names") -> list[str]:
    """The names behind a `label_names` value, or that of a flag like it."""
    if not isinstance(given, str):
        return list(given)
    if given in BUILT_IN_NAMES:
        return BUILT_IN_NAMES[given]
    path = expand_path(given)
    if not os.path.exists(path):
        raise InputError(
            f"{called} {given!r} is neither a file nor one of {', '.join(BUILT_IN_NAMES)}"
            f"{did_you_mean(given, BUILT_IN_NAMES)}; "
            f"write a single name as a list, [{given}]"
        )
    names = _READERS.get(path.suffix.lower(), _read_lines)(path)
    if not any(names):
        raise InputError(f"{path} holds no names")
    return names


def _read_lines(path: Path) -> list[str]:
    text = read_text(path)
    if re.search(r"^ *item *\{", text, re.MULTILINE):
        return _read_label_map(path)
    return [line.strip() for line in text.rstrip().split("\n")]


def _read_yaml(path: Path) -> list[str]:
    content = read_yaml(path)
    if isinstance(content, dict):
        content = content.get("names", content.get("label_names", content.get("id2label", content)))
    return listed(content, str(path))


def _read_label_map(path: Path) -> list[str]:
    """Caffe's numbers its items with `label`, and TensorFlow's with `id`. In both 0 is the background."""
    by_id: dict[int, str] = {}
    for item in read_prototxt(path).blocks("item"):
        number = item.integer("id" if "id" in item.fields else "label", least=0, most=MAX_CLASSES)
        name = item.text("display_name" if "display_name" in item.fields else "name").strip()
        if by_id.setdefault(number, name) != name:
            raise item.error(f"id {number} is both {by_id[number]!r} and {name!r}")
    # COCO's ids have gaps. An item 0 that is no background shows that the ids count the foreground.
    first = int(_is_background(by_id.get(0, "background")))
    return [by_id.get(number, "") for number in range(first, max(by_id, default=0) + 1)]


def _read_darknet_data(path: Path) -> list[str]:
    options = read_data_file(path)
    if not (found := find_data_file_path(path, options, "names")):
        raise InputError(f"{path} has no line `names = FILE`")
    names = _read_lines(found)
    if options.get("classes", str(len(names))) != str(len(names)):
        raise InputError(f"{path} says classes = {options['classes'][:20]}, but {found} has {len(names)} names")
    return names


_READERS = {
    **dict.fromkeys((".yaml", ".yml", ".json"), _read_yaml),
    **dict.fromkeys((".prototxt", ".pbtxt"), _read_label_map),
    ".data": _read_darknet_data,
}


def _is_background(name: str) -> bool:
    return name.lower().strip("_") in _BACKGROUND


def check_names(names: Sequence[str] | None, class_count: int, head: str = "") -> tuple[str, ...]:
    """One name for each of a model's foreground classes. A class without one is named by its id."""
    fitted = list(names or [""] * class_count)
    given = len(fitted)
    surely = head in _OWN_BACKGROUND and "background" in fitted[0].lower()
    if (surely or given != class_count) and _is_background(fitted[0]):
        del fitted[0]
    if len(fitted) != class_count:
        fitted = _renumbered(fitted, class_count)
    if len(fitted) != class_count:
        counted = " with the background" * (len(fitted) < given)
        raise InputError(f"label_names has {given} names{counted}, but the model has {class_count} classes")
    # A name copied from a web page may hold a no-break space, which `classes` would never match.
    return tuple(" ".join(name.split()) or str(index) for index, name in enumerate(fitted))


def _renumbered(names: list[str], class_count: int) -> list[str]:
    """COCO's two numberings name the same objects, so either stands for the one that the model uses."""
    short = BUILT_IN_NAMES["coco"]
    long = BUILT_IN_NAMES["coco91"]
    ids = [long.index(name) for name in short]
    if {len(names), class_count} != {len(short), len(long)}:
        return names
    labelled = names if len(names) == len(short) else [names[index] for index in ids]
    # Darknet's list spells six of them in VOC's way.
    if sum(ours != theirs for ours, theirs in zip(short, labelled, strict=True)) > 8:
        return names
    spelt = dict(zip(ids, labelled, strict=True))
    return labelled if class_count == len(short) else [spelt.get(index, name) for index, name in enumerate(long)]


def class_ids(classes: str | Sequence[str], names: Sequence[str]) -> list[int]:
    """The ids of classes that are given by name or by id."""
    ids = set()
    for wanted in [classes] if isinstance(classes, str) else classes:
        matches = [index for index, name in enumerate(names) if name == wanted]
        if not matches and wanted.isdecimal() and int(wanted) < len(names):
            matches = [int(wanted)]
        if not matches:
            raise InputError(
                f"classes: none of the model's {len(names)} classes is {wanted!r}{did_you_mean(wanted, names)}"
            )
        ids.update(matches)
    return sorted(ids)


def read_data_file(path: Path) -> dict[str, str]:
    """Read the keys and values of Darknet's obj.data. Of two equal keys, Darknet takes the first."""
    pairs = (line.partition("=") for line in reversed(read_text(path).split("\n")))
    return {key.strip(): value.partition("#")[0].strip() for key, _, value in pairs}


def find_data_file_path(path: Path, options: Mapping[str, str], key: str) -> Path | None:
    """Return the file that a key of an obj.data names, or None without that key."""
    if not (written := options.get(key, "").replace("\\", "/")):
        return None
    places = [*(folder / written for folder in path.parents), path.parent / written.rpartition("/")[2]]
    if not (found := next(filter(os.path.isfile, places), None)):
        raise InputError(f"{path} names {written[:200]}, which is not there; put that file beside it")
    return found


BUILT_IN = BUILT_IN_NAMES  # TEMPORARY
