"""`import_model`: choose the importer for a model's file, and run it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from onnx.shape_inference import InferenceError

from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.models.descriptor import Descriptor
from jsk_dl_perception.models.importers.caffe import import_caffe
from jsk_dl_perception.models.importers.chainercv import import_chainercv
from jsk_dl_perception.models.importers.darknet import import_darknet
from jsk_dl_perception.models.importers.detr import import_detr
from jsk_dl_perception.models.importers.onnx_file import import_onnx
from jsk_dl_perception.models.limits import MAX_WEIGHT_BYTES
from jsk_dl_perception.models.locate import WEIGHTS_SUFFIXES
from jsk_dl_perception.models.model import Model

#: The importer of each format, by the suffix of its weights.
IMPORTERS: dict[str, Callable[[Descriptor], Model]] = {
    ".onnx": import_onnx,
    ".weights": import_darknet,
    ".caffemodel": import_caffe,
    ".npz": import_chainercv,
    ".safetensors": import_detr,
}
# These come through their libraries' readers, which check the container but not what it holds.
_UNCHECKED_FORMATS = (".onnx", ".safetensors")


def import_model(descriptor: Descriptor) -> Model:
    """Read a model. Raises InputError, which names its file."""
    path = Path(descriptor.weights)
    # Darknet also writes its weights as .backup, and people rename them, so the config decides where there is one.
    suffix = WEIGHTS_SUFFIXES.get(Path(descriptor.config or "").suffix.lower(), path.suffix.lower())
    try:
        return _run_importer(descriptor, suffix)
    except (InputError, OSError) as error:
        raise InputError(f"{path}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError, InferenceError) as error:
        if suffix not in _UNCHECKED_FORMATS:
            raise
        raise InputError(
            f"{path}: its content makes no sense ({one_line(error)}); download or export it again"
        ) from None


def _run_importer(descriptor: Descriptor, suffix: str) -> Model:
    if suffix not in IMPORTERS:
        raise InputError(f"its format is not supported; supported are {', '.join(IMPORTERS)} and .yaml descriptors")
    if Path(descriptor.weights).stat().st_size > MAX_WEIGHT_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_WEIGHT_BYTES >> 20} MiB")
    # Weights that overflow are reported by the first frame.
    with np.errstate(all="ignore"):
        model = IMPORTERS[suffix](descriptor)
    if descriptor.class_count not in (None, model.class_count):
        raise InputError(f"it has {model.class_count} classes, but class_count is {descriptor.class_count}")
    return model
