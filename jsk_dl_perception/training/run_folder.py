"""The folder that a run writes to: where each file is, what result.json holds, and who may write there."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.training.checkpoints import (
    BestValidation,
    Checkpoint,
    LossPoint,
    Scores,
    Validation,
    read_checkpoint,
)
from jsk_dl_perception.writing import locked_folder, remove_leftovers

RESULT_FORMAT_VERSION = 1
_MODEL_SUFFIXES = (".onnx", ".yaml", ".cfg", ".weights", ".names")
# A run that has been killed keeps its lock until the kernel has released its GPU.
_KILLED_RUN_SECONDS = 3.0


class TrainingResult(TypedDict):
    """The content of result.json."""

    format_version: int
    #: The path of the best model's descriptor.
    model: str
    names: list[str]
    #: How many images `train`, `val` and `test` have.
    images: dict[str, int]
    problems: list[str]
    #: For `val` and `test`, that the scores are no accuracy, if any of the images is model-labelled.
    metrics_notes: dict[str, str | None]
    #: The back end on which the run ended.
    rung: str
    steps: int
    best: BestValidation
    test: Scores | None
    losses: list[LossPoint]
    validations: list[Validation]


@dataclass(frozen=True)
class RunFolder:
    """The paths of a run's files."""

    path: Path

    @property
    def result(self) -> Path:
        """The JSON of a finished run."""
        return self.path / "result.json"

    @property
    def last_checkpoint(self) -> Path:
        """The checkpoint that a run resumes from. Only this one has the optimiser's state."""
        return self.path / "checkpoints/last.safetensors"

    @property
    def best_checkpoint(self) -> Path:
        """The checkpoint with the highest AP on the validation set."""
        return self.path / "checkpoints/best.safetensors"

    @property
    def model_files(self) -> list[Path]:
        """The files that hold what the run has learnt, except the checkpoints of single steps."""
        return [*map(self.model, _MODEL_SUFFIXES), self.best_checkpoint, self.last_checkpoint]

    def step_checkpoint(self, step: int) -> Path:
        """Return the path of the checkpoint that is kept after this step."""
        return self.path / f"checkpoints/step_{step:06d}.safetensors"

    def prune_step_checkpoints(self, keep: int, step: int) -> None:
        """Remove the checkpoints of the steps up to this one, but for the newest `keep`. Raises InputError."""
        matches = (re.fullmatch(r"step_(\d+)\.safetensors", path.name) for path in self.path.glob("checkpoints/*"))
        steps = sorted(int(match[1]) for match in matches if match and int(match[1]) <= step)
        for path in map(self.step_checkpoint, steps[: max(len(steps) - keep, 0)]):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise InputError(f"cannot remove {path}: {error.strerror}") from None

    def model(self, suffix: str) -> Path:
        """Return the path of one of the best model's files."""
        return self.path / f"model{suffix}"

    def checkpoint_to_resume(self, resume: bool) -> Checkpoint | None:
        """Return the checkpoint to go on from, or None to start afresh.

        Raises InputError if starting afresh would overwrite anything of value.
        """
        if self.last_checkpoint.exists():
            last = read_checkpoint(self.last_checkpoint)
            if resume:
                return last
            if last.history.step or self.best_checkpoint.exists():
                raise InputError(f"{self.path} holds a run; go on with --resume, or choose another folder")
        models = map(self.model, _MODEL_SUFFIXES)
        for path in (*models, self.best_checkpoint, *self.path.glob("checkpoints/step_*"), self.result):
            if os.path.lexists(path):
                reason = ", and there is no checkpoint to resume from" if resume else ""
                raise InputError(f"{path} would be overwritten{reason}; choose another folder")
        return None

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Create the folder, and yield a file descriptor that keeps other runs out while any process has it open.

        Raises InputError if another run has the folder. A new folder that stays empty is removed.
        """
        with locked_folder(self.path, f"another run is training into {self.path}", _KILLED_RUN_SECONDS) as descriptor:
            remove_leftovers(self.path)
            yield descriptor
