"""Load a model: choose the importer for its file, and crop it to a frame's aspect ratio for `match_aspect`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx.shape_inference import InferenceError

from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.graph.cropping import FixedSizeError, crop_graph
from jsk_dl_perception.graph.folding import fold_constants
from jsk_dl_perception.graph.ir import Graph
from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.catalog import WEIGHTS_SUFFIXES
from jsk_dl_perception.models.descriptor import Descriptor, RcnnSpec
from jsk_dl_perception.models.importers.caffe import import_caffe
from jsk_dl_perception.models.importers.chainercv import import_chainercv
from jsk_dl_perception.models.importers.darknet import import_darknet
from jsk_dl_perception.models.importers.detr import import_detr
from jsk_dl_perception.models.importers.onnx_file import import_onnx
from jsk_dl_perception.models.importers.owlvit import import_owlvit
from jsk_dl_perception.models.importers.pytorch import import_pytorch
from jsk_dl_perception.models.limits import MAX_WEIGHT_BYTES
from jsk_dl_perception.models.model import PIXELS, PROTOTYPES, Model
from jsk_dl_perception.models.names import CHAINER_RCNN_HEADS, check_keypoint_names
from jsk_dl_perception.models.owlvit_files import is_open_vocabulary

#: The importer of each format, by the suffix of its weights.
IMPORTERS: dict[str, Callable[[Descriptor], Model]] = {
    ".onnx": import_onnx,
    ".pt": import_pytorch,
    ".pth": import_pytorch,
    ".weights": import_darknet,
    ".caffemodel": import_caffe,
    ".npz": import_chainercv,
    ".safetensors": import_detr,
}
# These come through their libraries' readers, which check the container but not what it holds.
_UNCHECKED_FORMATS = (".onnx", ".safetensors", ".bin")

# The strides of the coarsest feature map that detectors have.
_STRIDES = (32, 64, 128)


def import_model(descriptor: Descriptor, copies: Sequence[Path] = ()) -> Model:
    """Read a model. Raises InputError, which names its file. Any `copies` are read in place of `descriptor.files`."""
    path = Path(descriptor.weights)
    # Darknet also writes its weights as .backup, and people rename them, so the config decides where there is one.
    suffix = WEIGHTS_SUFFIXES.get(Path(descriptor.config or "").suffix.lower(), path.suffix.lower())
    if copies:
        descriptor = replace(descriptor, weights=str(copies[0]), config=descriptor.config and str(copies[-1]))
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
    importer = import_owlvit if is_open_vocabulary(descriptor) else IMPORTERS.get(suffix)
    if importer is None:
        raise InputError(
            f"its format is not supported; supported are {', '.join(IMPORTERS)} and .yaml descriptors, "
            "and OWL-ViT's .bin if its config.json lies beside it"
        )
    if Path(descriptor.weights).stat().st_size > MAX_WEIGHT_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_WEIGHT_BYTES >> 20} MiB")
    # Weights that overflow are reported by the first frame.
    with np.errstate(all="ignore"):
        model = importer(descriptor)
    if descriptor.class_count not in (None, model.class_count):
        raise InputError(f"it has {model.class_count} classes, but class_count is {descriptor.class_count}")
    if descriptor.rcnn != RcnnSpec() and not (model.provenance and model.provenance.head in CHAINER_RCNN_HEADS):
        raise InputError("the keys under `rcnn` are only for the snapshots of Chainer's R-CNNs")
    keypoint_names = check_keypoint_names(descriptor.keypoint_names, model.keypoint_names, model.names)
    return replace(model, keypoint_names=keypoint_names)


def aspect_matching_canvas(model: Model) -> Canvas:
    """Return a canvas that shrinks round each frame. Raises InputError if the model cannot run on a smaller one."""
    if model.canvas.resize == "short_side":
        return model.canvas
    graph = _folded_graph(model)
    width, height = model.canvas.size
    cause = "its input is too small"
    for stride in _STRIDES:
        if stride >= min(width, height):
            break
        try:
            crop_graph(graph, PIXELS, (width - stride, height - stride), maps=[PROTOTYPES])
            return replace(model.canvas, step=stride)
        except FixedSizeError as error:
            cause = str(error)
    raise InputError(f"match_aspect needs a fully convolutional model, but {cause}; leave it off for this model")


def crop_model(model: Model, size: tuple[int, int]) -> Model:
    """Return the model for one of the sizes that `aspect_matching_canvas` leads to. Raises InputError for another."""
    if model.canvas.scaling:
        return replace(model, canvas=replace(model.canvas, planned_size=size))
    try:
        graph = crop_graph(_folded_graph(model), PIXELS, size, maps=[PROTOTYPES])
    except FixedSizeError as error:
        raise InputError(f"match_aspect cannot run the model at {size[0]}x{size[1]}: {error}") from None
    proto = graph.extract(graph.nodes, graph.inputs, graph.outputs)
    return replace(model, graph=proto, canvas=replace(model.canvas, size=size))


def _folded_graph(model: Model) -> Graph:
    # A quantised model's weights must stay integers.
    return fold_constants(Graph.of(model.graph), keep=["DequantizeLinear"])
