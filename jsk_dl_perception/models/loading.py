"""The choice of importer for a model's file."""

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
from jsk_dl_perception.models.locate import CONFIG_SUFFIXES
from jsk_dl_perception.models.model import Model

_IMPORTERS = {
    ".onnx": import_onnx,
    ".weights": import_darknet,
    ".caffemodel": import_caffe,
    ".npz": import_chainercv,
    ".safetensors": import_detr,
}


def import_model(descriptor: Descriptor) -> Model:
    """Read a model. An error names its file."""
    path = Path(descriptor.weights)
    config = Path(descriptor.config or "").suffix.lower()
    # Darknet also writes its weights as .backup, and people rename them; the config settles it.
    suffix = next((weights for weights, its in CONFIG_SUFFIXES.items() if its == config), path.suffix.lower())
    try:
        if suffix not in _IMPORTERS:
            raise InputError(
                f"its format is not supported; supported are {', '.join(_IMPORTERS)} and .yaml descriptors"
            )
        if path.stat().st_size > MAX_WEIGHT_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_WEIGHT_BYTES >> 20} MiB")
        # Weights that overflow are reported by the first frame.
        with np.errstate(all="ignore"):
            model = _IMPORTERS[suffix](descriptor)
        if descriptor.class_count not in (None, model.class_count):
            raise InputError(f"it has {model.class_count} classes, but class_count is {descriptor.class_count}")
    except (InputError, OSError) as error:
        raise InputError(f"{path}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError, InferenceError) as error:
        # These two come through their libraries' readers, which check the container but not what it holds.
        if suffix not in (".onnx", ".safetensors"):
            raise
        raise InputError(
            f"{path}: its content makes no sense ({one_line(error)}); download or export it again"
        ) from None
    return model
