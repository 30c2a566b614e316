"""`Run`, the frames and detections of one pass over one recording, and its checkpoint, from which eval resumes.

A run is two compact tables. Checkpoints store them as they are, so their dtypes and field names must not change.
"""

import hashlib
import json
import logging
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.datasets.labels.annotations import Table, format_stamp
from jsk_dl_perception.datasets.playback import NO_STAMP
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.evaluation.inference.detector import DetectorIdentity
from jsk_dl_perception.writing import atomic_file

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
_MAX_SKIP_REASONS = 100

FORMAT_VERSION = 1
_LOG = logging.getLogger(__name__)
_NAME_LENGTH = 32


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

    def detections_in(self, index: int) -> Detections:
        """Return one frame's detections. Their boxes and scores are views of the table."""
        ends = self.frames["end"]
        start = ends[index - 1] if index else 0
        rows = self.detections[start : ends[index]]
        class_ids = rows["name"].astype(np.int32)
        labels = [self.names[class_id] for class_id in class_ids.tolist()]
        return Detections(rows["box"], rows["score"], class_ids, labels)

    def detection_counts(self) -> NDArray[np.int64]:
        """Return each frame's number of detections."""
        return np.diff(self.frames["end"], prepend=0)

    def set_detections(self, by_frame: Iterable[Detections | None]) -> None:
        """Replace all detections. `by_frame` has one item for each frame."""
        packed = bytearray()
        for index, found in enumerate(by_frame):
            self.frames["end"][index] = _pack(found, packed)
        self.detections = np.frombuffer(packed, DETECTION_DTYPE)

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


class RunBuilder:
    """Collects a `Run` frame by frame, without keeping a Python object for each."""

    def __init__(self, recording: Recording, topic: str | None = None, names: Sequence[str] = ()) -> None:
        self._recording = recording
        self._topic = topic
        self._names = list(names)
        self._frames = bytearray()
        self._detections = bytearray()
        self._tag_indices: dict[str, int] = {}
        self._skip_reasons: dict[int, str] = {}

    def append(
        self,
        found: Detections | None,
        *,
        tag: str,
        size: tuple[int, int],
        stamp: int = 0,
        time: int = 0,
        ms: float = math.nan,
        skip_reason: str | None = None,
    ) -> None:
        """Add the next frame, with its detections if it has any. The keywords are as in FRAME_DTYPE."""
        if skip_reason and len(self._skip_reasons) < _MAX_SKIP_REASONS:
            index = len(self._frames) // FRAME_DTYPE.itemsize
            self._skip_reasons[index] = skip_reason
        tag_index = self._tag_indices.setdefault(tag, len(self._tag_indices))
        end = _pack(found, self._detections)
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
        )
        for index, reason in self._skip_reasons.items():
            run.skip(index, reason)
        return run


def _pack(found: Detections | None, packed: bytearray) -> int:
    """Append the detections as rows of DETECTION_DTYPE, and return how many rows there then are."""
    if found:
        rows = np.empty(len(found), DETECTION_DTYPE)
        rows["box"] = found.boxes
        rows["score"] = found.scores
        rows["name"] = found.class_ids
        packed += rows.tobytes()
    return len(packed) // DETECTION_DTYPE.itemsize


class Checkpoints:
    """A folder with one NumPy `.npz` file for each finished run.

    A file is named by a hash of all that decides its content, so a changed bag, model or setting finds none.
    """

    def __init__(self, folder: Path, identity: DetectorIdentity, topic: str | None) -> None:
        self._folder = folder
        self._identity = identity
        self._topic = topic
        self._paths: dict[Recording, Path] = {}

    def load(self, recordings: Sequence[Recording]) -> dict[Recording, Run]:
        """Return the runs of those recordings that were finished before. A damaged checkpoint counts as none.

        It also fixes the names under which `save` writes. Call it before reading the recordings, which may still grow.
        """
        runs = {}
        for recording in recordings:
            path = self._path_for(recording)
            self._paths[recording] = path
            if not os.path.exists(path):
                continue
            try:
                runs[recording] = _read(path, recording)
            # The errors of NumPy and of zipfile have no common base.
            except Exception as error:
                _LOG.warning(
                    "the checkpoint %s cannot be used (%s), so %s is run again", path, one_line(error), recording.path
                )
        if runs:
            _LOG.info("%d of %d recordings were finished before; %s has them", len(runs), len(recordings), self._folder)
        return runs

    def save(self, run: Run) -> None:
        """Write a run. A failure is only logged, since the evaluation is still worth finishing."""
        try:
            _write(self._paths[run.recording], run)
        except InputError as error:
            _LOG.warning("%s. A stopped run will not resume; give --checkpoints a folder that can be written", error)

    def discard(self) -> None:
        """Delete the checkpoints of this evaluation."""
        for path in self._paths.values():
            with suppress(OSError):
                path.unlink()

    def _path_for(self, recording: Recording) -> Path:
        fingerprints = [_fingerprint(file) for file in recording.frame_files]
        key = json.dumps([[self._identity.to_json(), self._topic], fingerprints], sort_keys=True)
        name = hashlib.sha256(key.encode()).hexdigest()[:_NAME_LENGTH]
        return self._folder / f"{name}.npz"


def _fingerprint(file: Path) -> list[str | int]:
    """Return a file's path, size and time of change, or only its path if it cannot be reached."""
    try:
        status = file.stat()
    except OSError:
        return [str(file)]
    return [str(file), status.st_size, status.st_mtime_ns]


def _write(path: Path, run: Run) -> None:
    texts = {
        "format_version": FORMAT_VERSION,
        "topic": run.topic,
        "names": run.names,
        "tags": run.tags,
        "skipped": run.skipped,
        "losses": run.losses,
    }
    encoded = np.frombuffer(json.dumps(texts).encode(), np.uint8)
    with atomic_file(path) as file:
        np.savez(file, texts=encoded, frames=run.frames, detections=run.detections)


def _read(path: Path, recording: Recording) -> Run:
    with np.load(path) as stored:
        texts = json.loads(stored["texts"].tobytes())
        if texts["format_version"] != FORMAT_VERSION:
            raise ValueError(f"it has format version {texts['format_version']}")
        return Run(
            recording,
            topic=texts["topic"],
            names=texts["names"],
            frames=stored["frames"].astype(FRAME_DTYPE),
            tags=texts["tags"],
            detections=stored["detections"].astype(DETECTION_DTYPE, copy=False),
            skipped=texts["skipped"],
            losses=texts["losses"],
        )
