"""Which of the labels' classes are which of the detector's."""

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


@dataclass(frozen=True)
class ClassMapping:
    """`names` are the classes that are scored, as the labels spell them. The two maps lead to their indices."""

    names: list[str]
    of_labels: dict[str, int]
    of_detector: dict[str, int]
    only_in_labels: list[str]
    only_in_detector: list[str]


def parse_class_map(given: Sequence[str]) -> dict[str, str]:
    """Read values such as `pedestrian=person,van=car`."""
    pairs = [pair.rpartition("=") for text in given for pair in text.split(",") if pair.strip()]
    if bad := ["".join(pair) for pair in pairs if not (pair[0].strip() and pair[2].strip())]:
        raise InputError(f"--class-map takes pairs such as pedestrian=person, not {bad[0]!r}")
    return {old.strip(): new.strip() for old, _, new in pairs}


def normalise_name(name: str) -> str:
    """A name without what differs between spellings of it."""
    bare = re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())
    return _SYNONYMS.get(bare, bare)


def renamer(renames: Mapping[str, str]) -> Callable[[str], str]:
    """Applies a class map, to a name in any spelling."""
    spellings = {normalise_name(old): new for old, new in renames.items()}
    return lambda name: renames.get(name) or spellings.get(normalise_name(name), name)


def finder(names: Iterable[str]) -> Callable[[str], str | None]:
    """Gives the one of these that a name stands for, if there is one."""
    alike = defaultdict[str, set[str]](set)
    for name in names:
        alike[normalise_name(name)].add(name)

    def find(name: str) -> str | None:
        # A model of letters has both `a` and `A`, so a loose match counts only if it is the only one.
        candidates = alike.get(normalise_name(name), set())
        return name if name in candidates else min(candidates) if len(candidates) == 1 else None

    return find


def match_classes(
    labelled: Sequence[str],
    detected: Sequence[str],
    renames: Mapping[str, str],
    score_unmatched: bool = False,
) -> ClassMapping:
    """Match by name, after `renames` on both sides. `score_unmatched` also scores the classes that no detection has."""
    renamed = renamer(renames)
    find = finder(map(renamed, detected))
    names = list[str]()
    indices = dict[str, int]()
    of_labels = dict[str, int]()
    unmatched = list[str]()
    for name in labelled:
        ours = renamed(name)
        if (found := find(ours)) is None:
            unmatched.append(name)
        if found is not None or score_unmatched:
            partner = found or ours
            if partner not in indices:
                indices[partner] = len(names)
                names.append(ours)
            of_labels[name] = indices[partner]
    of_detector = {name: indices[renamed(name)] for name in detected if renamed(name) in indices}
    if labelled and detected and not of_detector:
        raise InputError(
            f"no class of the labels ({_some(labelled)}) is one of the detector's ({_some(detected)}); "
            "name them with --label-names or --truth-names, or pair them with --class-map"
        )
    return ClassMapping(
        names, of_labels, of_detector, unmatched, [name for name in detected if name not in of_detector]
    )


def warn_of_unused(renames: Mapping[str, str], names: Sequence[str]) -> None:
    """A name that is on neither side may be mistyped, or just not occur in these recordings."""
    for old in renames:
        if normalise_name(old) not in map(normalise_name, names):
            _LOG.warning("--class-map: neither the labels nor the detector have %r%s", old, did_you_mean(old, names))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + ", ..." * (len(names) > 6)
