"""The importer for Caffe's SSD models."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.descriptor import ASSUMPTION, Descriptor, InputSpec, Provenance, settle
from jsk_dl_perception.models.importers.building_blocks import FeatureMap, Priors
from jsk_dl_perception.models.importers.caffe.caffemodel import Caffemodel
from jsk_dl_perception.models.importers.caffe.detection import Detection, detect, prior_boxes
from jsk_dl_perception.models.importers.caffe.layers import Layers
from jsk_dl_perception.models.limits import MAX_BOXES, MAX_INPUT_SIDE, MAX_LAYERS
from jsk_dl_perception.models.model import Model, finish_graph, make_canvas, normalise
from jsk_dl_perception.models.prototxt import Block, read_prototxt

_VGG = InputSpec(channels="bgr", mean=(104, 117, 123))
_MOBILENET = InputSpec(channels="bgr", mean=(127.5,) * 3, std=(127.5,) * 3)
# Fields that only training or Caffe's own display reads, and the one that `score_thresh` stands in for.
_HARMLESS = frozenset(
    {
        *("bias_filler", "confidence_threshold", "dropout_param", "engine", "exclude", "filler", "force_nd_im2col"),
        *("include", "loss_weight", "moving_average_fraction", "name", "param", "phase", "propagate_down"),
        *("save_file", "save_output_param", "scale_filler", "stable_prod_grad", "transform_param", "visualize"),
        *("visualize_threshold", "weight_filler"),
    }
)


def import_caffe(descriptor: Descriptor) -> Model:
    """Build the graph that a prototxt describes, with the weights in it."""
    net = read_prototxt(Path(descriptor.config or ""))
    if "layers" in net.fields:
        raise net.error("`layers` is the syntax of 2014; convert it with Caffe's upgrade_net_proto_text", "layers")
    layers = [layer for layer in net.blocks("layer") if _is_used_in_tests(layer)]
    if len(layers) > MAX_LAYERS:
        raise layers[MAX_LAYERS].error(f"it has more than the limit of {MAX_LAYERS} layers")
    name, in_file = _input_of(net, layers)
    provenance = _with_caution(settle(descriptor, "caffe_ssd", in_file, _MOBILENET if _is_mobile(layers) else _VGG))
    builder = Builder()
    canvas = make_canvas(provenance.input)
    network = _Network(builder, Caffemodel(Path(descriptor.weights)), canvas.size)
    network.blobs[name] = FeatureMap(normalise(builder, provenance.input), (1, in_file.depth, *canvas.size[::-1]))
    for layer in layers:
        if layer.text("type") != "Input":
            network.add(layer)
    if len(network.detections) != 1:
        raise InputError(f"{net.path.name} must have one DetectionOutput layer, as an SSD does")
    (found,) = network.detections
    return Model(
        graph=finish_graph(builder, canvas, found.boxes, found.scores),
        canvas=canvas,
        class_count=found.class_count,
        nms_thresh=found.nms_thresh,
        box_limit=found.box_limit,
        nms_rules=found.nms_rules,
        provenance=provenance.with_from_file(["nms_thresh"]),
    )


def _is_used_in_tests(layer: Block) -> bool:
    included, excluded = ([rule.text("phase", "TEST") for rule in layer.blocks(key)] for key in ("include", "exclude"))
    return "TEST" in (included or ["TEST"]) and "TEST" not in excluded


def _input_of(net: Block, layers: list[Block]) -> tuple[str, InputSpec]:
    """The input's name and form, in any of the three ways that Caffe takes them."""
    inputs = [layer for layer in layers if layer.text("type") == "Input"]
    names = net.texts("input") + [name for layer in inputs for name in layer.texts("top")]
    shapes = net.blocks("input_shape") + [s for layer in inputs for s in layer.block("input_param").blocks("shape")]
    dims = net.integers("input_dim") + [side for shape in shapes for side in shape.integers("dim")]
    if not names:
        raise InputError(f"{net.path.name} has no input; use the deploy prototxt, not the one for training")
    if len(names) > 1 or len(dims) != 4 or dims[1] not in (1, 3) or max(dims[2:]) > MAX_INPUT_SIDE:
        raise InputError(
            f"{net.path.name} must have one input of 1 or 3 channels and up to {MAX_INPUT_SIDE} a side, not {dims[:9]}"
        )
    return names[0], InputSpec(size=(dims[3], dims[2]), channels="grey" if dims[1] == 1 else None)


def _is_mobile(layers: list[Block]) -> bool:
    return any(
        "Depthwise" in each.text("type") or each.block("convolution_param").integer("group", 1) > 2 for each in layers
    )


def _with_caution(provenance: Provenance) -> Provenance:
    if provenance.origins["mean"] != ASSUMPTION:
        return provenance
    form = provenance.input
    mean, std = (", ".join(f"{value:g}" for value in values or ()) for values in (form.mean, form.std))
    caution = (
        f"a prototxt does not say how pixels were scaled in training, so {form.channels} with mean [{mean}] and "
        f"std [{std}] is assumed; set input.mean and input.std in a descriptor"
    )
    return replace(provenance, caution=caution)


class _Network:
    """Follows the blobs from layer to layer. Priors do not depend on the frame, so they stay tables."""

    def __init__(self, builder: Builder, weights: Caffemodel, size: tuple[int, int]) -> None:
        self.blobs: dict[str, FeatureMap | Priors] = {}
        self.detections: list[Detection] = []
        self._builder = builder
        self._layers = Layers(builder, weights)
        self._size = size
        # For the priors, and as many again for their Concat.
        self._room = 2 * MAX_BOXES

    def add(self, layer: Block) -> None:
        kind = layer.text("type")
        names = layer.texts("bottom")
        known = [*self._layers.kinds, *self._layers.joins, "PriorBox", "DetectionOutput"]
        if kind not in known:
            raise layer.error(f"the layer type {kind} is not supported; supported are {', '.join(known)}", "type")
        if missing := [name for name in names if name not in self.blobs]:
            raise layer.error(f"no earlier layer has the top {missing[0]!r}", "bottom")
        self.blobs.update(dict.fromkeys(layer.texts("top"), self._apply(layer, [self.blobs[name] for name in names])))
        layer.refuse_unread(_HARMLESS)

    def _apply(self, layer: Block, bottoms: list[FeatureMap | Priors]) -> FeatureMap | Priors:
        kind = layer.text("type")
        maps = [bottom for bottom in bottoms if isinstance(bottom, FeatureMap)]
        tables = [bottom for bottom in bottoms if not isinstance(bottom, FeatureMap)]
        if kind == "DetectionOutput" and len(maps) >= 2 and len(tables) == 1:
            self.detections.append(detect(self._builder, layer, maps[0], maps[1], tables[0], self._size))
            return tables[0]
        if kind == "PriorBox" and (len(maps), len(tables)) == (2, 0):
            priors = prior_boxes(layer, maps[0], maps[1], self._room - MAX_BOXES)
        elif kind == "Concat" and tables and not maps and sum(map(len, tables)) <= min(self._room, MAX_BOXES):
            layer.block("concat_param").integer("axis", least=2, most=2)
            priors = np.vstack(tables)
        elif not tables and (len(maps) == 1 if kind in self._layers.kinds else maps and kind in self._layers.joins):
            one = self._layers.kinds.get(kind)
            output = one(layer, maps[0]) if one else self._layers.joins[kind](layer, maps)
            if flaw := output.flaw():
                raise layer.error(flaw)
            return output
        else:
            raise layer.error(f"a {kind} layer cannot take these bottoms", "bottom")
        self._room -= len(priors)
        return priors
