"""One pass over the labelled frames, which gives each detection its marks. Every figure is made of these."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jsk_dl_perception.boxes import Array, greedy_match, pairwise_iou
from jsk_dl_perception.datasets.labels.annotations import CROWD, NORMAL, Table
from jsk_dl_perception.datasets.labels.classes import ClassMapping
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth
from jsk_dl_perception.metrics import coco, voc
from jsk_dl_perception.progress import with_progress

MARK = np.dtype([("score", "f4"), ("name", "u4"), ("outcome", "u1"), *coco.FIELDS])
#: At the working threshold. The worst miss is the largest, as a share of the frame; the worst alarm scores highest.
TALLY = np.dtype([("hits", "u4"), ("misses", "u4"), ("alarms", "u4"), ("worst_miss", "f4"), ("worst_alarm", "f4")])
#: In the confusion matrix: the column of an object that nothing found, and the row of a detection of nothing.
NOTHING = -1


@dataclass(frozen=True)
class FrameMatches:
    """One frame. `name` is an index of the scored classes in both tables, and `overlap` is 0 between classes."""

    objects: Table
    found: Table
    overlap: Array
    outcomes: Array
    #: At the working threshold: which objects were missed, and which detections were hits and false alarms.
    missed: Array
    hits: Array
    alarms: Array


class FrameMatcher:
    """Marks frames of `truth` by their number."""

    def __init__(
        self, runs: Sequence[Run], truth: GroundTruth, classes: ClassMapping, working: float, iou: float
    ) -> None:
        self.runs = runs
        self.truth = truth
        self.classes = classes
        self.working = working
        self.iou = iou
        self._of_labels = _lookup(truth.names, classes.of_labels)
        self._of_runs = [_lookup(run.names, classes.of_detector) for run in runs]

    def objects_in(self, number: int) -> Table:
        """A frame's objects of the classes that are scored."""
        return _scored(self.truth.objects_in(number), self._of_labels)

    def frame(self, number: int) -> FrameMatches:
        """Match a frame's detections by VOC's rule."""
        run, index = self.truth.frames[number]
        objects = self.objects_in(number)
        found = _scored(self.runs[run].found_in(index), self._of_runs[run])
        overlap = pairwise_iou(found["box"], objects["box"], objects["kind"] == CROWD)
        overlap *= found["name"][:, None] == objects["name"]
        outcomes, nearest = voc.match(overlap, objects, self.iou)
        above = found["score"] > np.float32(self.working)
        missed = objects["kind"] == NORMAL
        hits = above & (outcomes == voc.TRUE_POSITIVE)
        missed[nearest[hits]] = False
        return FrameMatches(objects, found, overlap, outcomes, missed, hits, above & (outcomes == voc.FALSE_POSITIVE))


@dataclass(frozen=True)
class Matches:
    """`ends` counts the `detections` up to and with each frame's. `confusion` is by labelled and detected class."""

    marker: FrameMatcher
    #: The numbers of the frames of the marker's truth that were marked.
    frames: Array
    detections: Table
    ends: Array
    tallies: Table
    confusion: Counter[tuple[int, int]]
    #: How many objects each class has: all that count, and those in each of COCO's ranges of area.
    objects: Array
    objects_by_area: Array


def match_frames(marker: FrameMatcher, frames: Array) -> Matches:
    """Mark these frames of the marker's truth."""
    most = sum(len(marker.runs[run].found_in(index)) for run, index in marker.truth.frames[frames])
    detections = np.zeros(most, MARK)
    ends = np.zeros(len(frames), np.int64)
    tallies = np.zeros(len(frames), TALLY)
    counts = np.zeros(len(marker.classes.names), np.int64)
    confusion = Counter[tuple[int, int]]()
    matcher = coco.Matcher(detections, len(counts))
    start = 0
    for place, number in enumerate(with_progress(frames, "scoring", len(frames))):
        frame = marker.frame(number)
        run, index = marker.truth.frames[number]
        own = detections[start : start + len(frame.found)]
        own["score"] = frame.found["score"]
        own["name"] = frame.found["name"]
        own["outcome"] = frame.outcomes
        matcher.add(start, frame.found, frame.objects, frame.overlap)
        start = ends[place] = start + len(own)
        np.add.at(counts, frame.objects["name"][frame.objects["kind"] == NORMAL], 1)
        tallies[place] = _tally(frame, float(marker.runs[run].frames["size"][index].prod()))
        confusion.update(_confusions(frame, marker.iou))
    matcher.flush()
    return Matches(marker, frames, detections[:start], ends, tallies, confusion, counts, matcher.objects)


def _lookup(names: Sequence[str], indices: Mapping[str, int]) -> Array:
    return np.array([indices.get(name, NOTHING) for name in names], np.int64)


def _scored(rows: Table, lookup: Array) -> Table:
    names = lookup[rows["name"]]
    kept: Table = rows[names != NOTHING]
    kept["name"] = names[names != NOTHING]
    return kept


def _tally(frame: FrameMatches, pixels: float) -> tuple[float, ...]:
    missed = frame.objects["box"][frame.missed]
    largest = (missed[:, 2:] - missed[:, :2]).prod(axis=1).max(initial=0) / max(pixels, 1)
    return frame.hits.sum(), len(missed), frame.alarms.sum(), largest, frame.found["score"][frame.alarms].max(initial=0)


def _confusions(frame: FrameMatches, iou: float) -> list[tuple[int, int]]:
    """Hits come first, so that the diagonal agrees with recall. Then a false alarm may explain another class's miss."""
    missed = frame.objects[frame.missed]
    alarms = frame.found[frame.alarms]
    labelled = missed["name"].tolist()
    detected = alarms["name"].tolist()
    overlap = pairwise_iou(alarms["box"], missed["box"]) * (alarms["name"][:, None] != missed["name"])
    taken = dict(greedy_match(overlap, iou))
    cells = [(name, name) for name in frame.found["name"][frame.hits].tolist()]
    cells += [(labelled[taken[row]] if row in taken else NOTHING, name) for row, name in enumerate(detected)]
    return cells + [(name, NOTHING) for column, name in enumerate(labelled) if column not in taken.values()]
