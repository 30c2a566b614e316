"""The files that a model is loaded from. Neither ONNX nor its runtime is imported, and no weights are read."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.models.catalog import CATALOG, resolve_model
from jsk_dl_perception.models.descriptor import Descriptor, read_descriptor
from jsk_dl_perception.models.external_data import external_data_files
from jsk_dl_perception.models.names import names_files
from jsk_dl_perception.models.owlvit_files import tokenizer_files


def model_files(model: str, label_names: str | Sequence[str] | None = None) -> list[Path]:
    """Return every file that loading a model with these settings reads, each once. Nothing is downloaded.

    The files need not exist. What is wrong with them is left for the load to report.
    """
    files = [] if model in CATALOG else [expand_path(model)]
    if descriptor := _describe(model):
        files += descriptor.files
        with suppress(OSError):
            files += external_data_of(descriptor)
        if descriptor.config and descriptor.config.endswith(".json"):
            files += tokenizer_files(Path(descriptor.config))
        files += names_files(descriptor.label_names)
    files += names_files(label_names)
    return list(dict.fromkeys(files))


def external_data_of(descriptor: Descriptor) -> list[Path]:
    """Return the files that an importer reads beside `descriptor.files`. Raises OSError for unreadable weights."""
    weights = Path(descriptor.weights)
    is_onnx = weights.suffix.lower() == ".onnx" and os.path.isfile(weights)
    return external_data_files(weights) if is_onnx else []


def _describe(model: str) -> Descriptor | None:
    if model in CATALOG:
        return CATALOG[model].describe()
    path = expand_path(model)
    # A pipe can be read only once.
    if not (os.path.isfile(path) or os.path.isdir(path)):
        return None
    with suppress(InputError):
        return resolve_model(model)
    # One of a descriptor's files may be missing, and the others are still the user's.
    with suppress(InputError):
        return read_descriptor(path) if path.suffix.lower() in (".yaml", ".yml") else None
    return None
