"""One pass over one recording, kept as compactly as its detections allow."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import Table, format_stamp
from jsk_dl_perception.datasets.playback import NO_STAMP, Playback
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.detector import SteadyDetector
from jsk_dl_perception.evaluation.inference.loop import outcomes
from jsk_dl_perception.progress import with_progress

#: `end` is the number of detections up to and with this frame's. A frame that is not `done` was skipped.
FRAME_DTYPE = np.dtype(
    [("stamp", "i8"), ("time", "i8"), ("tag", "u4"), ("size", "u4", 2), ("end", "i8"), ("ms", "f4"), ("done", "?")]
)
DETECTION_DTYPE = np.dtype([("box", "f4", 4), ("score", "f4"), ("name", "u4")])
_MOST_REASONS = 100


@dataclass
class Run:
    """A frame's `tag` indexes `tags`, and a detection's `name` indexes `names`. Detections are best first.

    `skipped` says why the first frames that were skipped were. `losses` says what is missing from the recording.
    """

    recording: Recording
    topic: str | None
    names: list[str]
    frames: Table
    tags: list[str]
    detections: Table
    skipped: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    #: Of recorded detections: what was odd about them, and whether `names` has more than the classes that occur.
    notes: list[str] = field(default_factory=list)
    lists_classes: bool = True

    def found_in(self, index: int) -> Table:
        """One frame's detections."""
        ends = self.frames["end"]
        return self.detections[ends[index - 1] if index else 0 : ends[index]]

    def tag(self, index: int) -> str:
        """One frame's frame_id, or its file's name."""
        return self.tags[int(self.frames["tag"][index])]

    def title(self, index: int) -> str:
        """What to call a frame in a message."""
        if self.recording.kind == "images":
            return self.tag(index)
        stamp = int(self.frames["stamp"][index])
        stamped = self.recording.kind == "bag" and stamp != NO_STAMP
        return f"{self.recording.path.name} frame {index}" + (f", stamp {format_stamp(stamp)}" if stamped else "")

    def lose(self, losses: Sequence[str]) -> None:
        """Add what is missing from a bag that its labels or detections came from."""
        self.losses += [loss for loss in losses if loss not in self.losses]

    def skip(self, index: int, reason: str) -> None:
        """Leave a frame out."""
        self.frames["done"][index] = False
        if len(self.skipped) < _MOST_REASONS:
            self.skipped.append(f"{self.title(index)}: {reason}")


def as_table(found: Detections) -> Table:
    """A detector's result as rows of DETECTION."""
    rows = np.empty(len(found), DETECTION_DTYPE)
    rows["box"] = found.boxes
    rows["score"] = found.scores
    rows["name"] = found.class_ids
    return rows


def read_through(playback: Playback, detector: SteadyDetector | None, quietly: bool = False) -> Run:
    """Decode every frame and detect in it. Raises InputError if no frame can be read."""
    frames = bytearray()
    detections = bytearray()
    tags = dict[str, int]()
    reasons = dict[int, str]()
    recording = playback.recording
    shots = playback.shots()
    with closing(
        outcomes(shots if quietly else with_progress(shots, recording.path.name, playback.length), detector)
    ) as flow:
        for index, (shot, size, found, spent, trouble) in enumerate(flow):
            if trouble and len(reasons) < _MOST_REASONS:
                reasons[index] = trouble
            if found:
                detections += as_table(found).tobytes()
            tag = tags.setdefault(shot.tag, len(tags))
            end = len(detections) // DETECTION_DTYPE.itemsize
            frames += np.array((shot.stamp, shot.time, tag, size, end, spent, trouble is None), FRAME_DTYPE).tobytes()
    topic = playback.topic.name if playback.topic else None
    names = list(detector.label_names if detector else ())
    run = Run(
        recording,
        topic,
        names,
        np.frombuffer(frames, FRAME_DTYPE),
        list(tags),
        np.frombuffer(detections, DETECTION_DTYPE),
    )
    for index, reason in reasons.items():
        run.skip(index, reason)
    run.lose(playback.losses)
    if not run.frames["done"].any():
        raise InputError(f"no frame of {recording.path} can be read: {'; '.join(run.skipped[:1] + run.losses)}")
    return run
