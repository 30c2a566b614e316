"""Checkpoints: safetensors files, with all else as JSON in their metadata. Nothing is unpickled."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.files import atomic_file

# How far a run has come, and what it has measured.

_LOSS_POINTS = 200
_VALIDATIONS = 20


@dataclass
class History:
    """It counts images, so that a run can go on with another batch size."""

    #: In the training set.
    images: int
    seen: int = 0
    step: int = 0
    #: Each has `step`, `epoch` and the mean `loss` since the one before.
    losses: list[dict[str, Any]] = field(default_factory=list)
    #: Each has `step`, `epoch` and the figures.
    validations: list[dict[str, Any]] = field(default_factory=list)
    validated_at: int = 0
    loss_sum: float = 0
    loss_count: int = 0

    @property
    def position(self) -> dict[str, Any]:
        """The step and the epoch."""
        return {"step": self.step, "epoch": round(self.seen / self.images, 3)}

    def is_done(self, epochs: int) -> bool:
        """Whether so many have passed."""
        return self.seen >= epochs * self.images

    def add_step(self, loss: float, images: int, epochs: int) -> None:
        """Count a step."""
        before = self.seen
        span = -(-epochs * self.images // _LOSS_POINTS)
        self.seen = before + images
        self.step = self.step + 1
        self.loss_sum = self.loss_sum + loss
        self.loss_count = self.loss_count + 1
        if self.seen // span > before // span or self.is_done(epochs):
            self.losses.append(self.position | {"loss": self.loss_sum / self.loss_count})
            self.loss_sum = 0
            self.loss_count = 0

    def wants_validation(self, epochs: int) -> bool:
        """Every few epochs, and at the end."""
        if self.is_done(epochs):
            return not self.validations or self.validated_at != self.seen
        span = -(-epochs // _VALIDATIONS) * self.images
        return self.seen // span > self.validated_at // span

    def add_validation(self, figures: dict[str, Any]) -> None:
        """Note the figures of the weights as they are now."""
        self.validations.append(self.position | figures)
        self.validated_at = self.seen


FORMAT_VERSION = 1
#: Before the names of the arrays that are not the network's.
OPTIMISER = "optimiser/"
_KEY = "jsk_dl_checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    """All but the arrays. `recipe` has the settings by name, and `fingerprint` is the data set's."""

    recipe: dict[str, Any]
    names: list[str]
    cfg: str
    fingerprint: str
    journal: History


def write_checkpoint(path: Path, checkpoint: Checkpoint, arrays: Mapping[str, Any]) -> None:
    """The old file stays until the new one is on the disk, so that not even a power loss leaves neither."""
    with atomic_file(path) as file:
        _write(file, {_KEY: json.dumps({"format_version": FORMAT_VERSION, **asdict(checkpoint)})}, arrays)
        file.flush()
        os.fsync(file.fileno())


def _write(file: BinaryIO, metadata: Mapping[str, str], arrays: Mapping[str, Any]) -> None:
    # The library's `save` holds two more copies of all arrays, and its `save_file` ignores the umask.
    header = dict[str, Any](__metadata__=metadata)
    start = 0
    # The widest come first, so that each is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    for name in names:
        array = arrays[name]
        kind = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        end = start + array.nbytes
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(np.ascontiguousarray(arrays[name]).data)


def read_checkpoint(path: Path) -> Checkpoint:
    """Without reading its arrays."""
    with _reading(path), safe_open(path, "numpy") as file:
        facts = json.loads((file.metadata() or {})[_KEY])
        if (version := facts.pop("format_version")) != FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}; a newer release wrote it, so upgrade")
        return Checkpoint(**facts | {"journal": History(**facts["journal"])})


def read_arrays(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The network's, and the optimiser's if it has them."""
    with _reading(path):
        arrays = load_file(path)
    theirs = {name: arrays.pop(name) for name in list(arrays) if name.startswith(OPTIMISER)}
    return arrays, {name.removeprefix(OPTIMISER): array for name, array in theirs.items()}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (AttributeError, KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged or no checkpoint ({one_line(error)}); give another as --weights of a new run"
        ) from None
