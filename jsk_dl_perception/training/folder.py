"""The folder that a run writes to."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import naming_write_errors
from jsk_dl_perception.training.checkpoints import Checkpoint, read_checkpoint

_MODEL_FILES = (".onnx", ".yaml", ".cfg", ".weights", ".names")


@dataclass(frozen=True)
class RunFolder:
    """Where each file is."""

    path: Path

    @property
    def result(self) -> Path:
        """The JSON of a finished run."""
        return self.path / "result.json"

    def model(self, suffix: str) -> Path:
        """One of the best model's files."""
        return self.path / f"model{suffix}"

    def checkpoint(self, name: str) -> Path:
        """`last`, `best` or that of a step."""
        return self.path / "checkpoints" / f"{name}.safetensors"

    def earlier_run(self, resume: bool) -> Checkpoint | None:
        """The checkpoint to go on from. Raises InputError if starting afresh would overwrite anything of value."""
        last = read_checkpoint(self.checkpoint("last")) if self.checkpoint("last").exists() else None
        if last and resume:
            return last
        if last and (last.journal.step or self.checkpoint("best").exists()):
            raise InputError(f"{self.path} holds a run; go on with --resume, or choose another folder")
        others = [*map(self.model, _MODEL_FILES), self.checkpoint("best"), *self.path.glob("checkpoints/step_*")]
        if taken := list(filter(os.path.lexists, [*others, self.result])):
            lacking = ", and there is no checkpoint to resume from" * resume
            raise InputError(f"{taken[0]} would be overwritten{lacking}; choose another folder")
        return None

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Keep other runs out while any process has the descriptor open. A folder that stays empty is removed."""
        is_new = not os.path.exists(self.path)
        with naming_write_errors(self.path):
            self.path.mkdir(exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another run is training into {self.path}") from None
            # Some network file systems cannot lock a folder, which is no reason not to train.
            except OSError:
                pass
            yield descriptor
        finally:
            os.close(descriptor)
            if is_new:
                with suppress(OSError):
                    self.path.rmdir()
