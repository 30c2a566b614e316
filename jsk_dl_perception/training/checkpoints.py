"""Checkpoints: safetensors files, with all else as JSON in their metadata. Nothing is unpickled."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from ..errors import InputError, one_line
from ..paths import whole_file
from .journal import Journal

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
    journal: Journal


def write_checkpoint(path: Path, checkpoint: Checkpoint, arrays: Mapping[str, Any]) -> None:
    """The old file stays until the new one is on the disk, so that not even a power loss leaves neither."""
    data = save(dict(arrays), {_KEY: json.dumps({"format_version": FORMAT_VERSION, **asdict(checkpoint)})})
    with whole_file(path) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def read_checkpoint(path: Path) -> Checkpoint:
    """Without reading its arrays."""
    with _reading(path), safe_open(path, "numpy") as file:
        facts = json.loads((file.metadata() or {})[_KEY])
        if (version := facts.pop("format_version")) != FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}; a newer release wrote it, so upgrade")
        return Checkpoint(**facts | {"journal": Journal(**facts["journal"])})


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
