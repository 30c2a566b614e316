"""Pascal VOC's matching and its AP, in the three forms that Darknet's `-points` chooses between."""

import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.datasets.labels.annotations import CROWD, DIFFICULT, NORMAL, Table

#: What a detection turns out to be.
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = range(3)
# Each point is the nearest float to its fraction, as a recall is. Steps of 0.1 would pass 0.3 and 0.7 by a hair.
POINTS = {"all_points": None, "11_points": np.arange(11) / 10, "101_points": np.arange(101) / 100}


def match(overlap: Array, objects: Table, least: float) -> tuple[Array, Array]:
    """Each detection's outcome, and the object that it is nearest to. `overlap` is 0 between classes.

    A detection goes for the object that it overlaps most. If a better one has found that, it is a false alarm.
    """
    outcomes = np.full(len(overlap), FALSE_POSITIVE, np.uint8)
    kinds = objects["kind"]
    if not overlap.size:
        return outcomes, np.zeros(len(overlap), np.intp)
    single = overlap * (kinds != CROWD)
    nearest = single.argmax(axis=1)
    close = single.max(axis=1) >= least
    in_crowd = (overlap[:, kinds == CROWD] >= least).any(axis=1)
    outcomes[in_crowd | (close & (kinds[nearest] == DIFFICULT))] = IGNORED
    finders = np.flatnonzero(close & (kinds[nearest] == NORMAL))
    outcomes[finders[np.unique(nearest[finders], return_index=True)[1]]] = TRUE_POSITIVE
    return outcomes, nearest


def curve(scores: Array, outcomes: Array, objects: int) -> tuple[Array, Array]:
    """Recall and precision at each hit of one class."""
    ranked = outcomes[np.argsort(-scores, kind="stable")]
    places = np.flatnonzero(ranked[ranked != IGNORED] == TRUE_POSITIVE)
    hits = np.arange(1, len(places) + 1)
    return hits / objects, hits / (places + 1)


def envelope(precision: Array) -> Array:
    """The best precision at each recall or any higher one, along the last axis."""
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]


def average_precision(recall: Array, precision: Array, points: Array | None) -> Array:
    """The mean of the envelope over `points` of recall, or over all of them, along the last axis."""
    passed = recall if points is None else np.searchsorted(points, recall, side="right") / len(points)
    return np.asarray((envelope(precision) * np.diff(passed, prepend=0)).sum(axis=-1))


def precision_at(points: Array, recall: Array, precision: Array) -> Array:
    """The envelope at points of recall, which is 0 at those that are never reached."""
    return np.asarray(np.append(envelope(precision), 0)[np.searchsorted(recall, points)])
