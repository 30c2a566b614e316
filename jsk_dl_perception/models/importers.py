"""The choice of importer for a model's file."""

from pathlib import Path

from ..errors import InputError
from .darknet import import_darknet
from .descriptor import Descriptor
from .detr import import_detr
from .model import Model
from .onnx_file import import_onnx

_IMPORTERS = {".onnx": import_onnx, ".weights": import_darknet, ".safetensors": import_detr}


def import_model(descriptor: Descriptor) -> Model:
    """Read a model. An error names its file."""
    path = Path(descriptor.weights)
    # Darknet also writes its weights as .backup, and people rename them; the cfg settles it.
    suffix = ".weights" if (descriptor.config or "").lower().endswith(".cfg") else path.suffix.lower()
    try:
        if suffix not in _IMPORTERS:
            raise InputError(
                f"its format is not supported; supported are {', '.join(_IMPORTERS)} and .yaml descriptors"
            )
        return _IMPORTERS[suffix](descriptor)
    except (InputError, OSError) as error:
        raise InputError(f"{path}: {error}") from None
