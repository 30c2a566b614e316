"""The importer for Caffe's .prototxt and .caffemodel, with the layers that SSD added."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.descriptor import ASSUMPTION, Descriptor, InputSpec, Provenance, resolve_input
from jsk_dl_perception.models.importers.building_blocks import FeatureMap, Priors, input_feature_map
from jsk_dl_perception.models.importers.caffe.caffemodel import Caffemodel
from jsk_dl_perception.models.importers.caffe.detection import convert_detection_output, convert_prior_box
from jsk_dl_perception.models.importers.caffe.layers import Layers
from jsk_dl_perception.models.limits import MAX_BOXES, MAX_INPUT_SIDE, MAX_LAYERS
from jsk_dl_perception.models.model import Decoded, Model, build_model, make_canvas
from jsk_dl_perception.models.prototxt import Block, read_prototxt

_VGG_INPUT = InputSpec(channels="bgr", mean=(104, 117, 123))
_MOBILENET_INPUT = InputSpec(channels="bgr", mean=(127.5, 127.5, 127.5), std=(127.5, 127.5, 127.5))
# Fields that only training or Caffe's own display reads, and the one that `score_thresh` stands in for.
_HARMLESS_FIELDS = frozenset(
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
    layers = _inference_layers(net)
    input_name, in_file = _read_input(net, layers)
    assumed = _MOBILENET_INPUT if any(map(_is_depthwise, layers)) else _VGG_INPUT
    provenance = _with_caution(resolve_input(descriptor, "caffe_ssd", in_file, assumed))
    canvas = make_canvas(provenance.input)
    builder = Builder()
    network = _Network(builder, Caffemodel(Path(descriptor.weights)), canvas.size)
    network.blobs[input_name] = input_feature_map(builder, provenance.input)
    for layer in layers:
        if layer.text("type") != "Input":
            network.add_layer(layer)
    if len(network.detection_outputs) != 1:
        raise InputError(f"{net.path.name} must have one DetectionOutput layer, as an SSD does")
    return build_model(builder, canvas, network.detection_outputs[0], provenance)


def _inference_layers(net: Block) -> list[Block]:
    """Return the layers that run in Caffe's TEST phase."""
    if "layers" in net.fields:
        raise net.error("`layers` is the syntax of 2014; convert it with Caffe's upgrade_net_proto_text", "layers")
    layers = []
    for layer in net.blocks("layer"):
        included = [rule.text("phase", "TEST") for rule in layer.blocks("include")]
        excluded = [rule.text("phase", "TEST") for rule in layer.blocks("exclude")]
        if (not included or "TEST" in included) and "TEST" not in excluded:
            layers.append(layer)
    if len(layers) > MAX_LAYERS:
        raise layers[MAX_LAYERS].error(f"it has more than the limit of {MAX_LAYERS} layers")
    return layers


def _read_input(net: Block, layers: list[Block]) -> tuple[str, InputSpec]:
    """Return the input's name and what the file says of it: by `input_dim`, by `input_shape` or by an Input layer."""
    names = net.texts("input")
    shapes = net.blocks("input_shape")
    for layer in layers:
        if layer.text("type") == "Input":
            names += layer.texts("top")
            shapes += layer.block("input_param").blocks("shape")
    dims = net.integers("input_dim")
    for shape in shapes:
        dims += shape.integers("dim")
    if not names:
        raise InputError(f"{net.path.name} has no input; use the deploy prototxt, not the one for training")
    if len(names) > 1 or len(dims) != 4 or dims[1] not in (1, 3) or max(dims[2:]) > MAX_INPUT_SIDE:
        raise InputError(
            f"{net.path.name} must have one input of 1 or 3 channels and up to {MAX_INPUT_SIDE} a side, not {dims[:9]}"
        )
    _, channel_count, height, width = dims
    return names[0], InputSpec(size=(width, height), channels="grey" if channel_count == 1 else None)


def _is_depthwise(layer: Block) -> bool:
    """Return whether a layer is a depthwise convolution, which marks a MobileNet."""
    return "Depthwise" in layer.text("type") or layer.block("convolution_param").integer("group", 1) > 2


def _with_caution(provenance: Provenance) -> Provenance:
    """Add a warning if the pixels' mean is only assumed."""
    if provenance.origins["mean"] != ASSUMPTION:
        return provenance
    spec = provenance.input
    mean = ", ".join(f"{value:g}" for value in spec.mean or ())
    std = ", ".join(f"{value:g}" for value in spec.std or ())
    caution = (
        f"a prototxt does not say how pixels were scaled in training, so {spec.channels} with mean [{mean}] and "
        f"std [{std}] is assumed; set input.mean and input.std in a descriptor"
    )
    return replace(provenance, caution=caution)


class _Network:
    """Follows the blobs from layer to layer. Priors do not depend on the frame, so they stay arrays."""

    def __init__(self, builder: Builder, weights: Caffemodel, input_size: tuple[int, int]) -> None:
        self.blobs: dict[str, FeatureMap | Priors] = {}
        self.detection_outputs: list[Decoded] = []
        self._builder = builder
        self._layers = Layers(builder, weights)
        self._input_size = input_size
        # The rows of all arrays of priors so far. There may be MAX_BOXES, and as many again for their Concat.
        self._prior_count = 0

    def add_layer(self, layer: Block) -> None:
        """Convert a layer, and record its tops."""
        layer_type = layer.text("type")
        bottoms = layer.texts("bottom")
        supported = [*self._layers.single_input, *self._layers.multi_input, "PriorBox", "DetectionOutput"]
        if layer_type not in supported:
            message = f"the layer type {layer_type} is not supported; supported are {', '.join(supported)}"
            raise layer.error(message, "type")
        for name in bottoms:
            if name not in self.blobs:
                raise layer.error(f"no earlier layer has the top {name!r}", "bottom")
        tops = layer.texts("top")
        output = self._convert(layer, layer_type, [self.blobs[name] for name in bottoms])
        if isinstance(output, FeatureMap) and (problem := output.shape_problem()):
            raise layer.error(problem)
        self.blobs.update(dict.fromkeys(tops, output))
        layer.refuse_unread(_HARMLESS_FIELDS)

    def _convert(self, layer: Block, layer_type: str, bottoms: list[FeatureMap | Priors]) -> FeatureMap | Priors:
        maps = [bottom for bottom in bottoms if isinstance(bottom, FeatureMap)]
        priors = [bottom for bottom in bottoms if not isinstance(bottom, FeatureMap)]
        if not priors:
            if layer_type in self._layers.single_input and len(maps) == 1:
                return self._layers.single_input[layer_type](layer, maps[0])
            if layer_type in self._layers.multi_input and maps:
                return self._layers.multi_input[layer_type](layer, maps)
            if layer_type == "PriorBox" and len(maps) == 2:
                features, image = maps
                return self._count(convert_prior_box(layer, features, image, limit=MAX_BOXES - self._prior_count))
        elif layer_type == "Concat" and not maps and self._can_concatenate(priors):
            layer.block("concat_param").integer("axis", least=2, most=2)
            return self._count(np.vstack(priors))
        elif layer_type == "DetectionOutput" and len(maps) >= 2 and len(priors) == 1:
            offsets, scores = maps[:2]
            self.detection_outputs.append(
                convert_detection_output(self._builder, layer, offsets, scores, priors[0], input_size=self._input_size)
            )
            return priors[0]
        raise layer.error(f"a {layer_type} layer cannot take these bottoms", "bottom")

    def _can_concatenate(self, priors: list[Priors]) -> bool:
        count = sum(map(len, priors))
        return count <= MAX_BOXES and self._prior_count + count <= 2 * MAX_BOXES

    def _count(self, priors: Priors) -> Priors:
        self._prior_count += len(priors)
        return priors
