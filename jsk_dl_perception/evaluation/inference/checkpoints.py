"""Checkpoints: the finished runs of an evaluation as files, from which it resumes."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from jsk_dl_perception.datasets.playback import open_playback
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.evaluation.inference.detector import DetectorIdentity
from jsk_dl_perception.evaluation.inference.run import DETECTION_DTYPE, FRAME_DTYPE, TRACK_DTYPE, Run
from jsk_dl_perception.evaluation.inference.spool import Spool
from jsk_dl_perception.writing import atomic_file

FORMAT_VERSION = 1
_LOG = logging.getLogger(__name__)
_NAME_LENGTH = 32
# The frames' records of shapes, one after the other, as an array of bytes. It is never whole in memory.
_SHAPES_MEMBER = "shapes.npy"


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
                runs[recording] = _read(path, recording, self._identity)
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
        files = recording.frame_files + (recording.sequence_files if self._identity.tracking else [])
        fingerprints = [_fingerprint(file) for file in files]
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
        "follows_pixel_range": True,
    }
    arrays = {
        "texts": np.frombuffer(json.dumps(texts).encode(), np.uint8),
        "frames": run.frames,
        "detections": run.detections,
        "tracks": run.tracks,
    }
    if run.shapes:
        arrays["shape_sizes"] = np.array(run.shape_records.sizes, np.int64)
    with atomic_file(path) as file, ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
        if run.shapes:
            _write_shapes(archive, run.shape_records)


def _write_shapes(archive: ZipFile, records: Spool) -> None:
    with archive.open(_SHAPES_MEMBER, "w", force_zip64=True) as member:
        npy.write_array_header_1_0(member, {"descr": "|u1", "fortran_order": False, "shape": (sum(records.sizes),)})
        for record in records:
            member.write(record)


def _read(path: Path, recording: Recording, identity: DetectorIdentity) -> Run:
    with np.load(path) as stored:
        texts = json.loads(stored["texts"].tobytes())
        if texts["format_version"] != FORMAT_VERSION:
            raise ValueError(f"it has format version {texts['format_version']}")
        # Before there was a `pixel_range`, a checkpoint had the name that it has now for `auto`.
        may_be_unscaled = identity.pixel_range == "auto" and not texts.get("follows_pixel_range")
        if may_be_unscaled and _has_16_bits(recording, texts["topic"]):
            raise ValueError("it may be from before 16-bit frames were scaled by pixel_range")
        return Run(
            recording,
            topic=texts["topic"],
            names=texts["names"],
            frames=stored["frames"].astype(FRAME_DTYPE),
            tags=texts["tags"],
            detections=stored["detections"].astype(DETECTION_DTYPE, copy=False),
            skipped=texts["skipped"],
            losses=texts["losses"],
            shapes=identity.shapes,
            shape_records=_read_shapes(stored.zip, stored["shape_sizes"].tolist()) if identity.shapes else Spool(),
            tracks=stored["tracks"].astype(TRACK_DTYPE) if identity.tracking else np.zeros(0, TRACK_DTYPE),
        )


def _read_shapes(archive: ZipFile, sizes: Sequence[int]) -> Spool:
    with archive.open(_SHAPES_MEMBER) as member:
        npy.read_magic(member)
        shape, _, _ = npy.read_array_header_1_0(member)
        if shape != (sum(sizes),):
            raise ValueError("its shapes do not fit its frames")
        return Spool(member.read(size) for size in sizes)


def _has_16_bits(recording: Recording, topic: str | None) -> bool:
    """Return whether `pixel_range` changes the first frame that can be read and is not black."""
    with suppress(InputError), open_playback(recording, topic) as playback:
        for recorded in playback.frames():
            with suppress(InputError):
                brightened = recorded.decode((0, 255)).pixels
                if brightened.any():
                    return not np.array_equal(brightened, recorded.decode("full").pixels)
    return False
