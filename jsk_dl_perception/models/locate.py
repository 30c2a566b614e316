"""Find a model's files: from a `model` setting to a descriptor whose files exist."""

import codecs
import os
import re
from dataclasses import replace
from pathlib import Path

from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.models.catalog import CATALOG, fetch
from jsk_dl_perception.models.descriptor import Descriptor, read_descriptor

#: For the formats whose network is described in a file of its own: that file's suffix, by the suffix of the weights.
CONFIG_SUFFIXES = {".weights": ".cfg", ".caffemodel": ".prototxt"}
WEIGHTS_SUFFIXES = {config: weights for weights, config in CONFIG_SUFFIXES.items()}
# What Darknet and Caffe append to the name of the weights as they train.
_SNAPSHOT_ENDING = re.compile(r"_(best|last|final|ema|(iter_)?\d+)$")
_PYTORCH = "is a PyTorch checkpoint; export it to ONNX with the tool that trained it"
_TENSORRT = "is a TensorRT engine; use the ONNX file that it was built from"
_REFUSED_FORMATS = {".pt": _PYTORCH, ".pth": _PYTORCH, ".engine": _TENSORRT, ".trt": _TENSORRT}
_HEADER_BYTES = 256


def resolve_model(model: str) -> Descriptor:
    """Return the descriptor for a catalog name or a path, and download a catalog model if need be.

    Raises InputError if a file is missing or is plainly no model, and DetectorError if the download fails.
    """
    if model in CATALOG:
        fetch(CATALOG[model])
        return CATALOG[model].describe()
    path = expand_path(model)
    if not os.path.exists(path) and not path.suffix:
        raise InputError(
            f"model {model!r} is neither a file nor in the catalog{did_you_mean(model, CATALOG)}: {', '.join(CATALOG)}"
        )
    descriptor = _descriptor_for(path)
    weights = Path(descriptor.weights)
    check_file(weights)
    if weights.suffix.lower() in CONFIG_SUFFIXES and descriptor.config is None:
        descriptor = replace(descriptor, config=str(_find_config(weights)))
    if descriptor.config:
        check_file(Path(descriptor.config))
    return descriptor


def _descriptor_for(path: Path) -> Descriptor:
    """Return the descriptor for the path of a descriptor, a config or weights."""
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return read_descriptor(path)
    if suffix in WEIGHTS_SUFFIXES:
        return Descriptor(str(path.with_suffix(WEIGHTS_SUFFIXES[suffix])), config=str(path))
    return Descriptor(str(path))


def _find_config(weights: Path) -> Path:
    """Return the config that lies beside the weights, or raise InputError."""
    suffix = CONFIG_SUFFIXES[weights.suffix.lower()]
    stems = [weights.stem, _SNAPSHOT_ENDING.sub("", weights.stem)]
    if suffix == ".prototxt":
        stems.append("deploy")
    for stem in stems:
        config = weights.with_name(stem + suffix)
        if config.is_file():
            return config
    raise InputError(
        f"{weights} needs {weights.stem}{suffix} beside it, or a descriptor whose `config` names that file"
    )


def check_file(path: Path) -> None:
    """Raise InputError for the files that people take for a model, before a worker is started for them."""
    try:
        with open(path, "rb", opener=_open_without_waiting) as file:
            header = file.read(_HEADER_BYTES) or b""
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}; check its path") from None
    if path.suffix.lower() in _REFUSED_FORMATS:
        raise InputError(f"{path} {_REFUSED_FORMATS[path.suffix.lower()]}")
    if not header:
        raise InputError(f"{path} is empty; download it again")
    if header.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if header.removeprefix(codecs.BOM_UTF8).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise InputError(f"{path} is a web page, not the model; download the raw file again")


def _open_without_waiting(path: str, flags: int) -> int:
    # Without the flag, opening a pipe would wait for its writer.
    return os.open(path, flags | os.O_NONBLOCK)
