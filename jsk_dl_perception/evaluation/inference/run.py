"""`Run`: the frames and detections of one pass over one recording.

A run is two compact tables, a third if it is tracked, and a record of shapes for each frame if the detections have any.
Checkpoints store the tables as they are, so their dtypes and field names must not change.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.datasets.labels.annotations import Table, format_stamp
from jsk_dl_perception.datasets.playback import NO_STAMP
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.detections import NO_TRACK, Detections
from jsk_dl_perception.evaluation.inference.shapes import NO_SHAPES, ShapeKinds
from jsk_dl_perception.evaluation.inference.spool import Spool

FRAME_DTYPE = np.dtype(
    [
        ("stamp", "i8"),  # The header's stamp, in nanoseconds.
        ("time", "i8"),  # When it was recorded.
        ("tag", "u4"),  # An index into `Run.tags`.
        ("size", "u4", 2),  # Width and height, or zeros if they are unknown.
        ("end", "i8"),  # The number of detections up to and including this frame's.
        ("ms", "f4"),  # The latency, or NaN if it was not measured.
        ("done", "?"),  # False if it was skipped.
    ]
)
#: `name` is the class id: an index into `Run.names`.
DETECTION_DTYPE = np.dtype([("box", "f4", 4), ("score", "f4"), ("name", "u4")])
#: A box that has a track id. `frame` is an index into `Run.frames`.
TRACK_DTYPE = np.dtype([("frame", "i8"), ("track_id", "i8"), ("box", "f4", 4), ("score", "f4"), ("name", "u4")])
_MAX_SKIP_REASONS = 100


@dataclass
class Run:
    """What one detector found in one recording. `RunBuilder` makes one."""

    recording: Recording
    topic: str | None
    #: The detector's class names.
    names: list[str]
    #: Of FRAME_DTYPE.
    frames: Table
    #: The frames' distinct frame_ids, or the images' paths below the recording's folder.
    tags: list[str]
    #: Of DETECTION_DTYPE, frame after frame, and best first within each.
    detections: Table
    #: Why frames were skipped. Only the first reasons are kept.
    skipped: list[str] = field(default_factory=list)
    #: What is missing from the recording.
    losses: list[str] = field(default_factory=list)
    #: What was odd about recorded detections.
    notes: list[str] = field(default_factory=list)
    #: False if `names` has only the classes that occur, as recorded detections may.
    lists_classes: bool = True
    #: What the detections have beside their boxes. If that is anything, each frame has a record of it.
    shapes: ShapeKinds = NO_SHAPES
    shape_records: Spool = field(default_factory=Spool)
    #: Of TRACK_DTYPE: what a node that tracks reports. These are other boxes than the `detections` that AP asks for.
    tracks: Table = field(default_factory=lambda: np.zeros(0, TRACK_DTYPE))

    def detections_in(self, index: int) -> Detections:
        """Return one frame's detections, with their shapes. Their boxes and scores are views of the table."""
        ends = self.frames["end"]
        start = ends[index - 1] if index else 0
        rows = self.detections[start : ends[index]]
        class_ids = rows["name"].astype(np.int32)
        labels = [self.names[class_id] for class_id in class_ids.tolist()]
        found = Detections(rows["box"], rows["score"], class_ids, labels)
        return self.shapes.decode(self.shape_records[index], found, self.frame_size(index)) if self.shapes else found

    def frame_size(self, index: int) -> tuple[int, int]:
        """Return a frame's width and height, or zeros if they are unknown."""
        width, height = self.frames["size"][index].tolist()
        return width, height

    def detection_counts(self) -> NDArray[np.int64]:
        """Return each frame's number of detections."""
        return np.diff(self.frames["end"], prepend=0)

    def set_detections(self, by_frame: Iterable[Detections | None], shapes: ShapeKinds = NO_SHAPES) -> None:
        """Replace all detections by ones that have these shapes. `by_frame` has one item for each frame."""
        rows = bytearray()
        tracks = bytearray()
        self.shapes = shapes
        self.shape_records = Spool()
        for index, found in enumerate(by_frame):
            packed = PackedDetections.of(found, shapes)
            rows += packed.rows
            self.frames["end"][index] = len(rows) // DETECTION_DTYPE.itemsize
            _pack_tracks(found, index, tracks)
            if shapes:
                self.shape_records.append(packed.shape_record)
        self.detections = np.frombuffer(rows, DETECTION_DTYPE)
        self.tracks = np.frombuffer(tracks, TRACK_DTYPE)

    def tag(self, index: int) -> str:
        """Return a frame's frame_id, or its image's path below the recording's folder."""
        return self.tags[int(self.frames["tag"][index])]

    def title(self, index: int) -> str:
        """Return what to call a frame in a message."""
        if self.recording.kind == "images":
            return self.tag(index)
        title = f"{self.recording.path.name} frame {index}"
        stamp = int(self.frames["stamp"][index])
        if self.recording.kind == "bag" and stamp != NO_STAMP:
            title += f", stamp {format_stamp(stamp)}"
        return title

    def add_losses(self, losses: Sequence[str]) -> None:
        """Record what is missing from the recording, or from a bag that its labels or detections came from."""
        self.losses += [loss for loss in losses if loss not in self.losses]

    def skip(self, index: int, reason: str) -> None:
        """Leave a frame out of the scoring."""
        self.frames["done"][index] = False
        if len(self.skipped) < _MAX_SKIP_REASONS:
            self.skipped.append(f"{self.title(index)}: {reason}")


class PackedDetections(NamedTuple):
    """One frame's detections as a run keeps them."""

    #: Of DETECTION_DTYPE.
    rows: bytes
    shape_record: bytes

    @classmethod
    def of(cls, found: Detections | None, shapes: ShapeKinds) -> "PackedDetections":
        """Pack detections that have these shapes."""
        if not found:
            return cls(b"", b"")
        rows = np.empty(len(found), DETECTION_DTYPE)
        rows["box"] = found.boxes
        rows["score"] = found.scores
        rows["name"] = found.class_ids
        return cls(rows.tobytes(), shapes.encode(found))


class RunBuilder:
    """Collects a `Run` frame by frame, without keeping a Python object for each."""

    def __init__(
        self, recording: Recording, topic: str | None = None, names: Sequence[str] = (), shapes: ShapeKinds = NO_SHAPES
    ) -> None:
        self._recording = recording
        self._topic = topic
        self._names = list(names)
        self._shapes = shapes
        self._shape_records = Spool()
        self._frames = bytearray()
        self._detections = bytearray()
        self._tracks = bytearray()
        self._tag_indices: dict[str, int] = {}
        self._skip_reasons: dict[int, str] = {}

    def append(
        self,
        found: Detections | PackedDetections | None,
        *,
        tag: str,
        size: tuple[int, int],
        stamp: int = 0,
        time: int = 0,
        ms: float = math.nan,
        skip_reason: str | None = None,
        tracked: Detections | None = None,
    ) -> None:
        """Add the next frame, with its detections if it has any. Most keywords are as in FRAME_DTYPE."""
        index = len(self._frames) // FRAME_DTYPE.itemsize
        _pack_tracks(tracked, index, self._tracks)
        if skip_reason and len(self._skip_reasons) < _MAX_SKIP_REASONS:
            self._skip_reasons[index] = skip_reason
        tag_index = self._tag_indices.setdefault(tag, len(self._tag_indices))
        packed = found if isinstance(found, PackedDetections) else PackedDetections.of(found, self._shapes)
        self._detections += packed.rows
        end = len(self._detections) // DETECTION_DTYPE.itemsize
        if self._shapes:
            self._shape_records.append(packed.shape_record)
        done = skip_reason is None
        self._frames += np.array((stamp, time, tag_index, size, end, ms, done), FRAME_DTYPE).tobytes()

    def build(self) -> Run:
        """Return the run. No frame can be added afterwards."""
        run = Run(
            recording=self._recording,
            topic=self._topic,
            names=self._names,
            frames=np.frombuffer(self._frames, FRAME_DTYPE),
            tags=list(self._tag_indices),
            detections=np.frombuffer(self._detections, DETECTION_DTYPE),
            shapes=self._shapes,
            shape_records=self._shape_records,
            tracks=np.frombuffer(self._tracks, TRACK_DTYPE),
        )
        for index, reason in self._skip_reasons.items():
            run.skip(index, reason)
        return run


def _pack_tracks(found: Detections | None, frame_index: int, packed: bytearray) -> None:
    """Append the detections that have a track id as rows of TRACK_DTYPE."""
    if found and found.track_ids is not None:
        rows = np.empty(len(found), TRACK_DTYPE)
        rows["frame"] = frame_index
        rows["track_id"] = found.track_ids
        rows["box"] = found.boxes
        rows["score"] = found.scores
        rows["name"] = found.class_ids
        packed += rows[found.track_ids != NO_TRACK].tobytes()
