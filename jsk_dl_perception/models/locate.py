"""From a `model` setting to a descriptor whose files exist."""

from dataclasses import replace
from pathlib import Path

from ..errors import InputError, nearest
from ..paths import expand
from .catalog import CATALOG
from .descriptor import Descriptor, read_descriptor
from .download import fetch

_PYTORCH = "is a PyTorch checkpoint; export it to ONNX with the tool that trained it"
_TENSORRT = "is a TensorRT engine; use the ONNX file that it was built from"
_REFUSED = {".pt": _PYTORCH, ".pth": _PYTORCH, ".engine": _TENSORRT, ".trt": _TENSORRT}


def locate(model: str) -> Descriptor:
    """Find a model's files, downloading a catalog model if need be."""
    if model in CATALOG:
        fetch(CATALOG[model])
        return CATALOG[model].describe()
    path = expand(model)
    if not path.exists() and not path.suffix:
        raise InputError(
            f"model {model!r} is neither a file nor in the catalog{nearest(model, CATALOG)}: {', '.join(CATALOG)}"
        )
    if path.suffix.lower() in (".yaml", ".yml"):
        descriptor = read_descriptor(path)
    elif path.suffix.lower() == ".cfg":
        descriptor = Descriptor(str(path.with_suffix(".weights")), config=str(path))
    else:
        descriptor = Descriptor(str(path))
    weights = Path(descriptor.weights)
    _check(weights)
    if weights.suffix.lower() == ".weights" and descriptor.config is None:
        config = weights.with_suffix(".cfg")
        if not config.is_file():
            raise InputError(f"{weights} needs {config.name} beside it, or a descriptor whose `config` names the cfg")
        descriptor = replace(descriptor, config=str(config))
    return descriptor


def _check(weights: Path) -> None:
    """Catch the files that people take for a model, before a worker is started for them."""
    try:
        with weights.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"cannot read the model {weights}: {error.strerror}") from None
    if weights.suffix.lower() in _REFUSED:
        raise InputError(f"{weights} {_REFUSED[weights.suffix.lower()]}")
    if not start:
        raise InputError(f"{weights} is empty; download it again")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{weights} is a Git LFS pointer, not the model; run `git lfs pull`")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise InputError(f"{weights} is a web page, not the model; download the raw file again")
