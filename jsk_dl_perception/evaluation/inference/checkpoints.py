"""Finished runs on disk, so that a stopped evaluation goes on where it was."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.evaluation.inference.detector import Description
from jsk_dl_perception.evaluation.inference.run import DETECTION_DTYPE, FRAME_DTYPE, Run
from jsk_dl_perception.files import atomic_file

FORMAT_VERSION = 1
_LOG = logging.getLogger(__name__)
_TEXTS = ("topic", "names", "tags", "skipped", "losses")


class Checkpoints:
    """A file is named by all that decides its content, so a changed bag, model or setting finds none."""

    def __init__(self, folder: Path, description: Description, topic: str | None) -> None:
        self._folder = folder
        self._identity = [description.identity, topic]
        self._paths: dict[Recording, Path] = {}

    def load(self, recording: Recording) -> Run | None:
        """The finished run, if there is one. Call it before the recording is read, which may still be growing."""
        key = json.dumps([self._identity, [_state(file) for file in recording.files]], sort_keys=True)
        path = self._paths[recording] = self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"
        if not os.path.exists(path):
            return None
        try:
            with np.load(path) as stored:
                texts = json.loads(stored["texts"].tobytes())
                if texts["format_version"] != FORMAT_VERSION:
                    raise ValueError(f"it has format version {texts['format_version']}")
                frames = stored["frames"].astype(FRAME_DTYPE)
                rows = stored["detections"].astype(DETECTION_DTYPE, copy=False)
            return Run(recording, frames=frames, detections=rows, **{key: texts[key] for key in _TEXTS})
        # The errors of NumPy and of zipfile have no common base.
        except Exception as error:
            _LOG.warning(
                "the checkpoint %s cannot be used (%s), so %s is run again", path, one_line(error), recording.path
            )
            return None

    def save(self, run: Run) -> None:
        """Keep a run. If that fails, the evaluation is still worth finishing."""
        texts = json.dumps({"format_version": FORMAT_VERSION} | {key: getattr(run, key) for key in _TEXTS})
        try:
            with atomic_file(self._paths[run.recording]) as file:
                np.savez(file, texts=np.frombuffer(texts.encode(), "u1"), frames=run.frames, detections=run.detections)
        except InputError as error:
            _LOG.warning("%s. A stopped run will not resume; give --checkpoints a folder that can be written", error)

    def discard(self) -> None:
        """Delete those of this evaluation."""
        for path in self._paths.values():
            with suppress(OSError):
                path.unlink()


def _state(file: Path) -> list[object]:
    try:
        status = file.stat()
    except OSError:
        return [str(file)]
    return [str(file), status.st_size, status.st_mtime_ns]
