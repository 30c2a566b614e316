"""Matching the labels' classes to the detector's by name, with `--class-map` and across spellings."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from jsk_dl_perception.errors import InputError, did_you_mean

_LOG = logging.getLogger(__name__)
# VOC's and Darknet's spellings of COCO's names. The others differ only in their spaces.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_MAX_NAMES_QUOTED = 6


@dataclass(frozen=True)
class ClassMapping:
    """The classes that are scored, and which classes of the labels and of the detector belong to each."""

    #: The scored classes, as the labels spell them.
    names: list[str]
    #: From a class name of the labels, and from one of the detector, to an index into `names`.
    of_labels: dict[str, int]
    of_detector: dict[str, int]
    only_in_labels: list[str]
    only_in_detector: list[str]


def parse_class_map(given: Sequence[str]) -> dict[str, str]:
    """Return each old name's new one, from values such as `pedestrian=person,van=car`. Raises InputError."""
    renames = {}
    for pair in ",".join(given).split(","):
        if not pair.strip():
            continue
        old, _, new = pair.rpartition("=")
        if not old.strip() or not new.strip():
            raise InputError(f"--class-map takes pairs such as pedestrian=person, not {pair!r}")
        renames[old.strip()] = new.strip()
    return renames


def normalise_name(name: str) -> str:
    """Return a class name without what differs between its spellings: case, separators and known synonyms."""
    bare = re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())
    return _SYNONYMS.get(bare, bare)


def make_renamer(renames: Mapping[str, str]) -> Callable[[str], str]:
    """Return a function that applies a class map to a name in any spelling."""
    by_normal_name = {normalise_name(old): new for old, new in renames.items()}
    return lambda name: renames.get(name) or by_normal_name.get(normalise_name(name), name)


def make_finder(names: Iterable[str]) -> Callable[[str], str | None]:
    """Return a function that gives the one of `names` that a name in any spelling stands for, or None."""
    spellings = defaultdict[str, set[str]](set)
    for name in names:
        spellings[normalise_name(name)].add(name)

    def find(name: str) -> str | None:
        candidates = spellings.get(normalise_name(name), set())
        if name in candidates:
            return name
        # A model of letters has both `a` and `A`, so a loose match counts only if it is the only one.
        return next(iter(candidates)) if len(candidates) == 1 else None

    return find


def match_classes(
    labelled: Sequence[str],
    detected: Sequence[str],
    renames: Mapping[str, str],
    score_unmatched: bool = False,
) -> ClassMapping:
    """Match the labels' class names to the detector's, after applying `renames` to both.

    With `score_unmatched`, a labelled class that the detector lacks is scored too.
    Raises InputError if the two have no class in common.
    """
    rename = make_renamer(renames)
    find_detected = make_finder(map(rename, detected))
    names: list[str] = []
    #: Each scored class's index, by the detector's spelling after renaming.
    indices: dict[str, int] = {}
    of_labels = {}
    only_in_labels = []
    for name in labelled:
        renamed = rename(name)
        counterpart = find_detected(renamed)
        if counterpart is None:
            only_in_labels.append(name)
            if not score_unmatched:
                continue
        key = counterpart or renamed
        if key not in indices:
            indices[key] = len(names)
            names.append(renamed)
        of_labels[name] = indices[key]
    of_detector = {name: indices[rename(name)] for name in detected if rename(name) in indices}
    if labelled and detected and not of_detector:
        raise InputError(
            f"no class of the labels ({_first_few(labelled)}) is one of the detector's ({_first_few(detected)}); "
            "name them with --label-names or --truth-names, or pair them with --class-map"
        )
    return ClassMapping(
        names=names,
        of_labels=of_labels,
        of_detector=of_detector,
        only_in_labels=only_in_labels,
        only_in_detector=[name for name in detected if name not in of_detector],
    )


def warn_of_unused(renames: Mapping[str, str], names: Sequence[str]) -> None:
    """Log a warning for each old name of a class map that is not among `names`.

    It is no error: the name may be mistyped, but it may also just not occur in these recordings.
    """
    known = set(map(normalise_name, names))
    for old in renames:
        if normalise_name(old) not in known:
            _LOG.warning("--class-map: neither the labels nor the detector have %r%s", old, did_you_mean(old, names))


def _first_few(names: Sequence[str]) -> str:
    quoted = ", ".join(names[:_MAX_NAMES_QUOTED])
    return f"{quoted}, ..." if len(names) > _MAX_NAMES_QUOTED else quoted
