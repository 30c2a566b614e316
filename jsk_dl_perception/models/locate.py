"""From a `model` setting to a descriptor whose files exist."""

import os
import re
from dataclasses import replace
from pathlib import Path

from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.models.catalog import CATALOG, fetch
from jsk_dl_perception.models.descriptor import Descriptor, read_descriptor

# The formats whose network is described in a file of its own.
CONFIG_SUFFIXES = {".weights": ".cfg", ".caffemodel": ".prototxt"}
# What Darknet and Caffe append to the name of the weights as they train.
_SNAPSHOT = re.compile(r"_(best|last|final|ema|(iter_)?\d+)$")
_PYTORCH = "is a PyTorch checkpoint; export it to ONNX with the tool that trained it"
_TENSORRT = "is a TensorRT engine; use the ONNX file that it was built from"
_REFUSED = {".pt": _PYTORCH, ".pth": _PYTORCH, ".engine": _TENSORRT, ".trt": _TENSORRT}


def resolve_model(model: str) -> Descriptor:
    """Find a model's files, downloading a catalog model if need be."""
    if model in CATALOG:
        fetch(CATALOG[model])
        return CATALOG[model].describe()
    path = expand_path(model)
    if not os.path.exists(path) and not path.suffix:
        raise InputError(
            f"model {model!r} is neither a file nor in the catalog{did_you_mean(model, CATALOG)}: {', '.join(CATALOG)}"
        )
    if path.suffix.lower() in (".yaml", ".yml"):
        descriptor = read_descriptor(path)
    elif suffix := next((weights for weights, its in CONFIG_SUFFIXES.items() if its == path.suffix.lower()), None):
        descriptor = Descriptor(str(path.with_suffix(suffix)), config=str(path))
    else:
        descriptor = Descriptor(str(path))
    weights = Path(descriptor.weights)
    check_file(weights)
    if weights.suffix.lower() in CONFIG_SUFFIXES and descriptor.config is None:
        descriptor = replace(descriptor, config=str(_config_beside(weights)))
    if descriptor.config:
        check_file(Path(descriptor.config))
    return descriptor


def _config_beside(weights: Path) -> Path:
    suffix = CONFIG_SUFFIXES[weights.suffix.lower()]
    stems = [weights.stem, _SNAPSHOT.sub("", weights.stem), *["deploy"] * (suffix == ".prototxt")]
    paths = [weights.with_name(stem + suffix) for stem in stems]
    if found := next(filter(Path.is_file, paths), None):
        return found
    raise InputError(f"{weights} needs {paths[0].name} beside it, or a descriptor whose `config` names that file")


def check_file(weights: Path) -> None:
    """Catch the files that people take for a model, before a worker is started for them."""
    try:
        # Without the flag, opening a pipe would wait for its writer.
        with open(weights, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
            start = file.read(256) or b""
    except OSError as error:
        raise InputError(f"cannot read the model {weights}: {error.strerror}; check its path") from None
    if weights.suffix.lower() in _REFUSED:
        raise InputError(f"{weights} {_REFUSED[weights.suffix.lower()]}")
    if not start:
        raise InputError(f"{weights} is empty; download it again")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{weights} is a Git LFS pointer, not the model; run `git lfs pull`")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise InputError(f"{weights} is a web page, not the model; download the raw file again")


CONFIGS = CONFIG_SUFFIXES  # TEMPORARY
