"""Which of a model's keypoints each labelled keypoint is, and the sigma with which OKS weighs its error."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.datasets.labels.annotations import Table
from jsk_dl_perception.datasets.labels.classes import normalise_name
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth
from jsk_dl_perception.evaluation.scoring.measures import KeypointMeasure
from jsk_dl_perception.metrics.overlaps import PERSON_SIGMAS
from jsk_dl_perception.models.names import COCO_KEYPOINT_NAMES

_Value = TypeVar("_Value")


class MismatchError(Exception):
    """The model's keypoints cannot be paired with those of the labels."""


def pair_keypoints(
    detected: Sequence[str], objects: Table, ground_truth: GroundTruth, problems: list[str]
) -> KeypointMeasure:
    """Return the measure for a model's named keypoints and for objects that all have some. Doubts go into `problems`.

    They are paired by name if the model has all of the labels' names, and else by order. Raises MismatchError.
    """
    counts = sorted({len(keypoints) for keypoints in objects["keypoints"]})
    if len(counts) > 1:
        raise MismatchError(f"some objects have {counts[0]} and some {counts[-1]}; choose one class with --classes")
    (count,) = counts
    labelled = _the_only(ground_truth.keypoint_names, count, "names")
    indices = _pair_by_name(detected, labelled, problems) if labelled else None
    if indices is None:
        if count != len(detected):
            raise MismatchError(f"the model gives {len(detected)}, but the labels have {count}")
        if labelled:
            _check_order(detected, labelled, problems)
        indices = list(range(count))
    names = labelled or detected
    stated = _the_only(ground_truth.keypoint_sigmas, count, "sigmas")
    return KeypointMeasure(names, indices, np.array(stated) if stated else _default_sigmas(names, len(detected)))


def _the_only(stated: Sequence[tuple[_Value, ...]], count: int, what: str) -> tuple[_Value, ...] | None:
    """Return the list that the label sources give for so many keypoints. Any other is of a class that is not scored."""
    fitting = [each for each in stated if len(each) == count]
    if len(fitting) > 1:
        raise MismatchError(f"the label files differ in the keypoints' {what} or their order; score each on its own")
    return fitting[0] if fitting else None


def _indices_in(known: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return where each name stands among the known ones, in any spelling."""
    indices = {normalise_name(name): index for index, name in enumerate(known)}
    return [indices.get(normalise_name(name)) for name in names]


def _pair_by_name(detected: Sequence[str], labelled: Sequence[str], problems: list[str]) -> list[int] | None:
    indices = [index for index in _indices_in(detected, labelled) if index is not None]
    if len(set(indices)) < len(labelled):
        return None
    if len(labelled) < len(detected):
        problems.append(f"the labels have {len(labelled)} of the model's {len(detected)} keypoints; paired by name")
    elif indices != sorted(indices):
        problems.append("the labels have the keypoints in another order than the model; paired by name")
    return indices


def _check_order(detected: Sequence[str], labelled: Sequence[str], problems: list[str]) -> None:
    """Raise MismatchError if a name that both have shows that the order is not the same."""
    # Numbers say nothing of what a keypoint is, and count from 0 or from 1.
    if all(map(str.isdigit, detected)) or all(map(str.isdigit, labelled)):
        return
    indices = _indices_in(detected, labelled)
    differing = [place for place, name in enumerate(labelled) if _indices_in([detected[place]], [name]) != [0]]
    for place in differing:
        if indices[place] is not None:
            raise MismatchError(
                f"their names and their order differ: {labelled[place]} is the labels' keypoint {place}, but the "
                f"model's {indices[place]}; give the model the labels' names with `keypoint_names` in a descriptor"
            )
    if differing:
        first = differing[0]
        problems.append(f"the model's keypoint {detected[first]} is paired by order with the labels' {labelled[first]}")


def _default_sigmas(names: Sequence[str], detected_count: int) -> Array:
    """Return COCO's for its names or for any 17, and else 1 over the model's number of keypoints, as in Ultralytics."""
    indices = [index for index in _indices_in(COCO_KEYPOINT_NAMES, names) if index is not None]
    if len(indices) == len(names):
        return PERSON_SIGMAS[indices]
    return PERSON_SIGMAS if len(names) == len(PERSON_SIGMAS) else np.full(len(names), 1 / detected_count)
