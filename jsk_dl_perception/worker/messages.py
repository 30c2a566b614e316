"""What a client asks the worker to load, and what it learns of the loaded model."""

import json
import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jsk_dl_perception.engines.base import BackendInfo, EngineOptions, result_dtype
from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.descriptor import Descriptor, parse_descriptor
from jsk_dl_perception.settings import DETECTOR


@dataclass(frozen=True)
class LoadRequest:
    """Equal orders share one model. `stamp` tells one version of the model's files from another."""

    descriptor: Descriptor
    options: EngineOptions
    stamp: str
    match_aspect: bool = False
    # The smaller canvas that the model is cut to. Only the worker orders that.
    crop: tuple[int, int] | None = None

    @classmethod
    def of(cls, descriptor: Descriptor, options: EngineOptions, match_aspect: bool = False) -> "LoadRequest":
        """An order for the files as they are now. Names are each client's own, so they are no part of it."""
        return cls(replace(descriptor, label_names=None), options, stamp_of(descriptor), match_aspect)

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> "LoadRequest":
        """The order that `asdict` turned into JSON."""
        descriptor = parse_descriptor(fields["descriptor"], Path("/"))
        if not isinstance(fields["stamp"], str):
            raise TypeError("the stamp is not text")
        options = EngineOptions(
            **{name: DETECTOR[name].parse(fields["options"][name]) for name in vars(EngineOptions())}
        )
        return cls(descriptor, options, fields["stamp"], bool(fields["match_aspect"]))

    def at_size(self, canvas: Canvas, size: tuple[int, int]) -> "LoadRequest":
        """The order for the same model with its canvas, which follows the frame, fixed at one size."""
        if canvas.step:
            return replace(self, crop=size)
        form = replace(self.descriptor.input, size=size, resize="stretch")
        return replace(self, descriptor=replace(self.descriptor, input=form), match_aspect=False)

    def check_unchanged(self) -> None:
        """Raise DetectorError unless the files are still those that were ordered."""
        if stamp_of(self.descriptor) != self.stamp:
            weights = self.descriptor.weights
            raise DetectorError(f"{weights} has changed since the detector opened it; start the detector again")


def stamp_of(descriptor: Descriptor) -> str:
    """A text that changes when the model's files do."""
    try:
        files = [os.stat(path) for path in descriptor.files]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    # Reading a pipe would hold up every other client's loading.
    if not all(stat.S_ISREG(file.st_mode) for file in files):
        raise InputError(f"{descriptor.weights} and its config must be ordinary files")
    return " ".join(f"{file.st_ino}:{file.st_size}:{file.st_mtime_ns}" for file in files)


@dataclass(frozen=True)
class ModelInfo:
    """A model that is ready, as its clients see it. The fields are those of `Model` and its provenance."""

    backend: BackendInfo
    canvas: Canvas
    class_count: int
    nms_thresh: float
    names: list[str] | None
    box_limit: int | None
    head: str
    caution: str
    extras: Mapping[str, Sequence[int]]

    @cached_property
    def result_dtype(self) -> np.dtype[np.void]:
        """The fields of one detection of this model."""
        return result_dtype(self.extras)

    def encode(self) -> bytes:
        """As JSON."""
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> "ModelInfo":
        """Undo `encode`."""
        fields = json.loads(data)
        canvas = Canvas(**{**fields["canvas"], "size": tuple(fields["canvas"]["size"])})
        return cls(**{**fields, "backend": BackendInfo(**fields["backend"]), "canvas": canvas})
