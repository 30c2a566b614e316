"""`match_aspect`: a fully convolutional model on a canvas that is cropped to each frame's aspect ratio."""

from dataclasses import replace

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.cropping import FixedSizeError, crop_graph
from jsk_dl_perception.graph.folding import fold_constants
from jsk_dl_perception.graph.ir import Graph
from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.model import PIXELS, Model

# The strides of the coarsest feature map that detectors have.
_STRIDES = (32, 64, 128)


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
            crop_graph(graph, PIXELS, (width - stride, height - stride))
            return replace(model.canvas, step=stride)
        except FixedSizeError as error:
            cause = str(error)
    raise InputError(f"match_aspect needs a fully convolutional model, but {cause}; leave it off for this model")


def crop_model(model: Model, size: tuple[int, int]) -> Model:
    """Return the model for one of the sizes that `aspect_matching_canvas` leads to. Raises InputError for another."""
    try:
        graph = crop_graph(_folded_graph(model), PIXELS, size)
    except FixedSizeError as error:
        raise InputError(f"match_aspect cannot run the model at {size[0]}x{size[1]}: {error}") from None
    proto = graph.extract(graph.nodes, graph.inputs, graph.outputs)
    return replace(model, graph=proto, canvas=replace(model.canvas, size=size))


def _folded_graph(model: Model) -> Graph:
    # A quantised model's weights must stay integers.
    return fold_constants(Graph.of(model.graph), keep=["DequantizeLinear"])
