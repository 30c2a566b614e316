"""What models see in a recording's frames: which objects, and where their results are in doubt."""

from collections import deque
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

import numpy as np

from jsk_dl_perception.boxes import Array, greedy_match, pairwise_iou
from jsk_dl_perception.datasets.labels.classes import make_finder
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.detector import FixedBackendDetector
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.tracking.tracker import Tracker

# A score is unsure if its odds are within this factor of the threshold's, however high the model's scores run.
_UNSURE_FACTOR = 2
_MIN_SCORE = 1e-4
# The tracker gets scores that are scaled to a threshold of 0.5, and starts a track for every one of them.
_TRACK_THRESH = 0.3
# Its clock counts only the frames that it sees, so a track outlasts a still stretch.
_SECONDS_PER_FRAME = 0.1
# A track that is lost for up to so many frames flickers. One that is lost for longer was probably hidden.
_MAX_FLICKER_FRAMES = 3
_MAX_IDLE_FRAMES = 100
_SAME_OBJECT_IOU = 0.5


@dataclass(eq=False)
class TrackedObject:
    """One object, for as long as its track lasts."""

    #: Its class when it was last above the threshold.
    label: str
    #: In how many frames it was above the threshold, and the number of the last of those.
    hits: int = 0
    last_hit: int = 0
    last_seen: int = 0


class Doubt(NamedTuple):
    """A sign that an object's pre-label is wrong in a frame."""

    kind: Literal["unsure", "flicker", "disagreement"]
    subject: TrackedObject
    #: From 0 to 1.
    strength: float
    text: str


@dataclass
class Findings:
    """What was seen in one frame. The next few frames may add to its doubts."""

    #: Those above the threshold.
    objects: list[TrackedObject] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)


class _Model:
    """A detector that also gives the boxes a little below its threshold."""

    def __init__(self, detector: FixedBackendDetector) -> None:
        self.name = PurePosixPath(detector.info.model).name
        self._detector = detector
        self._threshold = detector.info.identity.score_thresh

    def detect(self, frame: Frame) -> tuple[Detections, Array]:
        """Return the boxes, and for each the ratio of its score's odds to the threshold's."""
        odds = float(_odds(np.array(self._threshold)))
        found = self._detector.detect(frame, score_thresh=min(self._threshold, odds / (odds + _UNSURE_FACTOR)))
        return found, _odds(found.scores) / odds


def _odds(scores: Array) -> Array:
    clipped = scores.astype(np.float64).clip(_MIN_SCORE, 1 - _MIN_SCORE)
    return np.asarray(clipped / (1 - clipped))


class Examiner:
    """Runs a model, and perhaps a second, on frames in their order. Raises InputError if the two share no class."""

    def __init__(self, detector: FixedBackendDetector, second: FixedBackendDetector | None = None) -> None:
        self._first = _Model(detector)
        self._second = _Model(second) if second else None
        find = make_finder(detector.info.reported_classes)
        #: The first model's name for each class of the second that both have.
        self._shared = {name: own for name in second.info.reported_classes if (own := find(name))} if second else {}
        if self._second and not self._shared:
            raise InputError(
                f"{self._first.name} and {self._second.name} have no class of the same name, so they cannot disagree; "
                "name the second's with --second-label-names"
            )
        self._tracker = Tracker(track_thresh=_TRACK_THRESH)
        self._objects: dict[int, TrackedObject] = {}
        self._recent = deque[Findings](maxlen=_MAX_FLICKER_FRAMES)
        self._frame_number = 0
        self._sequence = 0

    def examine(self, frame: Frame, starts_sequence: bool) -> Findings:
        """Return what the models see in the next frame. With `starts_sequence`, no track goes on into it."""
        self._frame_number += 1
        self._sequence += starts_sequence
        found, ratios = self._first.detect(frame)
        only_first, only_second = self._compare(frame, found, ratios)
        subjects = self._track(frame, found, ratios, only_second)

        findings = Findings()
        for row, subject in enumerate(subjects[: len(found)]):
            if subject is None:
                continue
            label = found.labels[row]
            closeness = 1 - abs(float(np.log(ratios[row]) / np.log(_UNSURE_FACTOR)))
            if closeness > 0:
                findings.doubts.append(Doubt("unsure", subject, closeness, f"{label} at {found.scores[row]:.2g}"))
            if row in only_first:
                findings.doubts.append(Doubt("disagreement", subject, 1, f"only {self._first.name} finds {label}"))
            if ratios[row] > 1:
                self._count_hit(subject, label, findings)
        for label, subject in zip(only_second.labels, subjects[len(found) :], strict=True):
            if self._second:
                text = f"only {self._second.name} finds {label}"
                findings.doubts.append(Doubt("disagreement", subject or TrackedObject(label), 1, text))
        self._recent.append(findings)
        return findings

    def _compare(self, frame: Frame, found: Detections, ratios: Array) -> tuple[set[int], Detections]:
        """Return the rows that only the first model has, and the boxes that only the second has.

        A box that one has just above its threshold and the other just below is no disagreement.
        """
        if not self._second:
            return set(), Detections.empty()
        other, other_ratios = self._second.detect(frame)
        labels = [self._shared.get(label, "") for label in other.labels]
        same_class = np.array(found.labels, str)[:, None] == np.array(labels, str)
        pairs = greedy_match(pairwise_iou(found.boxes, other.boxes) * same_class, _SAME_OBJECT_IOU)
        shared = set(self._shared.values())
        rows = {row for row, label in enumerate(found.labels) if ratios[row] > 1 and label in shared}
        columns = {column for column, label in enumerate(labels) if other_ratios[column] > 1 and label}
        alone = sorted(columns - {column for _, column in pairs})
        only_second = Detections(
            other.boxes[alone], other.scores[alone], other.class_ids[alone], [labels[column] for column in alone]
        )
        return rows - {row for row, _ in pairs}, only_second

    def _track(
        self, frame: Frame, found: Detections, ratios: Array, only_second: Detections
    ) -> list[TrackedObject | None]:
        """Return the object of each box of both, or None for one that repeats another under a second class."""
        ratios = np.concatenate([ratios, np.ones(len(only_second))])
        both = Detections(
            np.concatenate([found.boxes, only_second.boxes]),
            (ratios / (1 + ratios)).astype(np.float32),
            np.concatenate([found.class_ids, only_second.class_ids]),
            [*found.labels, *only_second.labels],
        )
        now = self._frame_number
        tracked = self._tracker.update(both, frame.pixels, now * _SECONDS_PER_FRAME, sequence=self._sequence)
        self._objects = {key: each for key, each in self._objects.items() if now - each.last_seen < _MAX_IDLE_FRAMES}
        subjects: list[TrackedObject | None] = []
        for label, track_id in zip(both.labels, tracked.track_id_list(), strict=True):
            subject = None if track_id is None else self._objects.setdefault(track_id, TrackedObject(label))
            if subject:
                subject.last_seen = now
            subjects.append(subject)
        return subjects

    def _count_hit(self, subject: TrackedObject, label: str, findings: Findings) -> None:
        """Note that an object is above the threshold, and whether its track has flickered."""
        gap = self._frame_number - subject.last_hit - 1
        if subject.hits and gap <= _MAX_FLICKER_FRAMES:
            for earlier in list(self._recent)[len(self._recent) - gap :]:
                earlier.doubts.append(Doubt("flicker", subject, 1 / gap, f"{label} is lost and found again"))
            if label != subject.label:
                findings.doubts.append(Doubt("flicker", subject, 1, f"{subject.label} turns into {label}"))
        subject.label = label
        subject.hits += 1
        subject.last_hit = self._frame_number
        findings.objects.append(subject)
