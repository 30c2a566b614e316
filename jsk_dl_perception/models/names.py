"""Class names: the built-in sets, names files, and their fit to a model."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError, nearest
from ..paths import expand, read_text, read_yaml

_SETS = read_yaml(Path(__file__).with_name("names.yaml"))
BUILT_IN: dict[str, list[str]] = {
    "coco": [name for name in _SETS["coco91"] if name not in _SETS["coco91_unlabelled"]],
    "coco91": _SETS["coco91"],
    "voc": _SETS["voc"],
}
_BACKGROUND = {"background", "bg", "???", "n/a", "none", "none_of_the_above", "unlabeled"}


def listed(content: object, origin: str) -> list[str]:
    """Names from a YAML list, or from a map whose keys count up from 0 or 1."""
    if isinstance(content, dict) and all(str(key).isdecimal() for key in content):
        by_id = {int(key): name for key, name in content.items()}
        first = int(0 not in by_id)
        if gaps := [index for index in range(first, first + len(content)) if index not in by_id]:
            raise InputError(f"{origin} has no name for id {gaps[0]}")
        content = [by_id[index] for index in sorted(by_id)]
    if not isinstance(content, list) or not all(isinstance(name, str) for name in content):
        raise InputError(f"{origin} must hold a list of names, or a map from ids to names")
    return [name.strip() for name in content]


def read_names(given: str | Sequence[str]) -> list[str]:
    """The names behind a `label_names` value."""
    if not isinstance(given, str):
        return list(given)
    if given in BUILT_IN:
        return BUILT_IN[given]
    path = expand(given)
    if not path.exists():
        raise InputError(
            f"label_names {given!r} is neither a file nor one of {', '.join(BUILT_IN)}{nearest(given, BUILT_IN)}; "
            f"write a single name as a list, [{given}]"
        )
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        content = read_yaml(path)
        if isinstance(content, dict):
            content = content.get("names", content.get("label_names", content))
        names = listed(content, str(path))
    else:
        names = [line.strip() for line in read_text(path).rstrip().split("\n")]
    if not any(names):
        raise InputError(f"{path} holds no names")
    return names


def fit_names(names: Sequence[str] | None, class_count: int) -> tuple[str, ...]:
    """One name for each of a model's foreground classes. A class without one is named by its id."""
    fitted = list(names or [""] * class_count)
    if len(fitted) == class_count + 1 and fitted[0].lower().strip("_") in _BACKGROUND:
        del fitted[0]
    # COCO's two numberings name the same objects, so either stands for the one that the model uses.
    numberings = BUILT_IN["coco"], BUILT_IN["coco91"]
    if fitted in numberings:
        fitted = next((numbering for numbering in numberings if len(numbering) == class_count), fitted)
    if len(fitted) != class_count:
        raise InputError(f"label_names has {len(fitted)} names, but the model has {class_count} classes")
    # A name copied from a web page may hold a no-break space, which `classes` would never match.
    return tuple(" ".join(name.split()) or str(index) for index, name in enumerate(fitted))


def class_ids(classes: str | Sequence[str], names: Sequence[str]) -> list[int]:
    """The ids of classes that are given by name or by id."""
    ids = set()
    for wanted in [classes] if isinstance(classes, str) else classes:
        matches = [index for index, name in enumerate(names) if name == wanted]
        if not matches and wanted.isdecimal() and int(wanted) < len(names):
            matches = [int(wanted)]
        if not matches:
            raise InputError(f"classes: none of the model's {len(names)} classes is {wanted!r}{nearest(wanted, names)}")
        ids.update(matches)
    return sorted(ids)
