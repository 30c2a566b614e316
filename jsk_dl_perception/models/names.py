"""Names of classes and keypoints: the built-in sets, the files that hold names, and fitting them to a model."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
COCO_KEYPOINT_NAMES: list[str] = _SETS["coco_keypoints"]
CHAINER_RCNN_HEADS = ("chainer_mask_rcnn", "chainercv_fpn", "chainercv_faster_rcnn")
_BACKGROUND_NAMES = {"background", "bg", "???", "n/a", "none", "none_of_the_above", "unlabeled"}
# These heads have a background of their own, so an entry of that name never stands for a class.
_HEADS_WITH_BACKGROUND = {"caffe_ssd", "chainercv_ssd", "torchvision", *CHAINER_RCNN_HEADS}
# Darknet's list of COCO's names spells six of them in VOC's way.
_MAX_RESPELT_COCO_NAMES = 8
_MAX_ID_DIGITS = 9


def read_names(given: str | Sequence[str], setting: str = "label_names") -> list[str]:
    """Return the names of a list, a built-in set or a file. Raises InputError, which may name the `setting`."""
    if not isinstance(given, str):
        return list(given)
    if given in BUILT_IN_NAMES:
        return BUILT_IN_NAMES[given]
    path = expand_path(given)
    if not os.path.exists(path):
        raise InputError(
            f"{setting} {given!r} is neither a file nor one of {', '.join(BUILT_IN_NAMES)}"
            f"{did_you_mean(given, BUILT_IN_NAMES)}; write a single name as a list, [{given}]"
        )
    names = _read_names_file(path)
    if not any(names):
        raise InputError(f"{path} holds no names")
    return names


def names_files(given: str | Sequence[str] | None) -> list[Path]:
    """Return the files that `read_names` reads, as far as they can be found."""
    if not given or not isinstance(given, str) or given in BUILT_IN_NAMES:
        return []
    path = expand_path(given)
    if path.suffix.lower() == ".data" and os.path.isfile(path):
        with suppress(InputError):
            if names_file := find_data_file_path(path, read_data_file(path), "names"):
                return [path, names_file]
    return [path]


def parse_name_list(content: object, origin: str) -> list[str]:
    """Return the names of a list, or of a map whose keys count up from 0 or 1. An InputError names the `origin`."""
    if isinstance(content, dict) and all(map(_is_id, content)):
        by_id = {int(key): name for key, name in content.items()}
        first_id = 0 if 0 in by_id else 1
        for class_id in range(first_id, first_id + len(content)):
            if class_id not in by_id:
                raise InputError(f"{origin} has no name for id {class_id}")
        content = [by_id[class_id] for class_id in sorted(by_id)]
    if not isinstance(content, list) or not all(isinstance(name, str) for name in content):
        raise InputError(f"{origin} must hold a list of names, or a map from ids to names")
    return [name.strip() for name in content]


def _is_id(key: object) -> bool:
    return str(key).isdecimal() and len(str(key)) <= _MAX_ID_DIGITS


def _read_names_file(path: Path) -> list[str]:
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml", ".json"):
        return _read_yaml_names(path)
    if suffix in (".prototxt", ".pbtxt"):
        return _read_label_map(path)
    if suffix == ".data":
        return _read_data_file_names(path)
    return _read_lines(path)


def _read_lines(path: Path) -> list[str]:
    """Read a file with one name on each line, or a label map under another suffix."""
    text = read_text(path)
    if re.search(r"^ *item *\{", text, re.MULTILINE):
        return _read_label_map(path)
    return [line.strip() for line in text.rstrip().split("\n")]


def _read_yaml_names(path: Path) -> list[str]:
    """Read a plain list or map, Ultralytics' data set file, a descriptor, or transformers' config.json."""
    content = read_yaml(path)
    for key in ("names", "label_names", "id2label"):
        if isinstance(content, dict) and key in content:
            return parse_name_list(content[key], str(path))
    return parse_name_list(content, str(path))


def _read_label_map(path: Path) -> list[str]:
    """Read a label map. Caffe's numbers its items with `label`, and TensorFlow's with `id`; 0 is the background."""
    by_id: dict[int, str] = {}
    for item in read_prototxt(path).blocks("item"):
        class_id = item.integer("id" if "id" in item.fields else "label", least=0, most=MAX_CLASSES)
        name = item.text("display_name" if "display_name" in item.fields else "name").strip()
        if by_id.setdefault(class_id, name) != name:
            raise item.error(f"id {class_id} is both {by_id[class_id]!r} and {name!r}")
    # An item 0 that is no background shows that the ids count the foreground.
    first_id = 0 if 0 in by_id and not _is_background(by_id[0]) else 1
    # COCO's ids have gaps.
    return [by_id.get(class_id, "") for class_id in range(first_id, max(by_id, default=0) + 1)]


def _read_data_file_names(path: Path) -> list[str]:
    """Read the names that Darknet's obj.data points to."""
    options = read_data_file(path)
    names_file = find_data_file_path(path, options, "names")
    if not names_file:
        raise InputError(f"{path} has no line `names = FILE`")
    names = _read_lines(names_file)
    if "classes" in options and options["classes"] != str(len(names)):
        raise InputError(f"{path} says classes = {options['classes'][:20]}, but {names_file} has {len(names)} names")
    return names


def read_data_file(path: Path) -> dict[str, str]:
    """Read the keys and values of Darknet's obj.data, which names a data set's files."""
    options: dict[str, str] = {}
    for line in read_text(path).split("\n"):
        key, _, value = line.partition("=")
        # Of two equal keys, Darknet takes the first.
        options.setdefault(key.strip(), value.partition("#")[0].strip())
    return options


def find_data_file_path(path: Path, options: Mapping[str, str], key: str) -> Path | None:
    """Return the file that a key of an obj.data names, or None without that key. Raises InputError if it is missing."""
    written = options.get(key, "").replace("\\", "/")
    if not written:
        return None
    # The path starts wherever Darknet was run, which is usually above this file, and often on another machine.
    candidates = [folder / written for folder in path.parents]
    candidates.append(path.parent / written.rpartition("/")[2])
    for candidate in candidates:
        if os.path.isfile(candidate):
            return candidate
    raise InputError(f"{path} names {written[:200]}, which is not there; put that file beside it")


def check_names(names: Sequence[str] | None, class_count: int, head: str = "") -> tuple[str, ...]:
    """Return one name for each of a model's foreground classes. A class without one is named by its id.

    A background entry is dropped. Raises InputError if the number of names cannot be made to fit.
    """
    fitted = list(names or [""] * class_count)
    given_count = len(fitted)
    names_own_background = head in _HEADS_WITH_BACKGROUND and "background" in fitted[0].lower()
    if (names_own_background or given_count != class_count) and _is_background(fitted[0]):
        del fitted[0]
    if len(fitted) != class_count:
        fitted = _renumber_coco(fitted, class_count)
    if len(fitted) != class_count:
        background = " with the background" if len(fitted) < given_count else ""
        raise InputError(f"label_names has {given_count} names{background}, but the model has {class_count} classes")
    # A name copied from a web page may hold a no-break space, which `classes` would never match.
    return tuple(" ".join(name.split()) or str(class_id) for class_id, name in enumerate(fitted))


def check_keypoint_names(
    stated: Sequence[str] | None, in_model: Sequence[str] | None, class_names: Sequence[str] | None
) -> list[str] | None:
    """Return one name for each of a model's keypoints, or None if it has none. Raises InputError unless `stated` fit.

    A descriptor's names win over the model's. Where those are only numbers, a person's 17 keypoints are COCO's.
    """
    numbers = [str(number) for number in range(len(in_model or ()))]
    if stated and len(stated) != len(numbers):
        raise InputError(f"keypoint_names has {len(stated)} names, but the model gives {len(numbers)} keypoints")
    names = list(stated or in_model or ())
    is_person = [name.lower() for name in class_names or ()] == ["person"]
    if not stated and names == numbers and is_person and len(names) == len(COCO_KEYPOINT_NAMES):
        return list(COCO_KEYPOINT_NAMES)
    return [" ".join(name.split()) or number for name, number in zip(names, numbers, strict=True)] or None


def _is_background(name: str) -> bool:
    return name.lower().strip("_") in _BACKGROUND_NAMES


def _renumber_coco(names: list[str], class_count: int) -> list[str]:
    """Return COCO's names in the one of its two numberings that the model uses, and other names as they are."""
    coco80 = BUILT_IN_NAMES["coco"]
    coco91 = BUILT_IN_NAMES["coco91"]
    if {len(names), class_count} != {len(coco80), len(coco91)}:
        return names
    labelled_ids = [coco91.index(name) for name in coco80]
    labelled = names if len(names) == len(coco80) else [names[class_id] for class_id in labelled_ids]
    respelt_count = sum(ours != theirs for ours, theirs in zip(coco80, labelled, strict=True))
    if respelt_count > _MAX_RESPELT_COCO_NAMES:
        return names
    if class_count == len(coco80):
        return labelled
    by_id = dict(zip(labelled_ids, labelled, strict=True))
    return [by_id.get(class_id, name) for class_id, name in enumerate(coco91)]


def class_ids(classes: str | Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the sorted ids of classes that are given by name or by id. Raises InputError for an unknown one."""
    ids = set()
    for wanted in [classes] if isinstance(classes, str) else classes:
        matches = [class_id for class_id, name in enumerate(names) if name == wanted]
        if not matches and wanted.isdecimal() and int(wanted) < len(names):
            matches = [int(wanted)]
        if not matches:
            raise InputError(
                f"classes: none of the model's {len(names)} classes is {wanted!r}{did_you_mean(wanted, names)}"
            )
        ids.update(matches)
    return sorted(ids)
