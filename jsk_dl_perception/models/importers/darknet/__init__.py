"""The importer for Darknet's .cfg and .weights."""

from collections.abc import Sequence
from pathlib import Path

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec, resolve_input
from jsk_dl_perception.models.importers.building_blocks import input_feature_map
from jsk_dl_perception.models.importers.darknet.files import Section, Weights, WeightSource, read_cfg
from jsk_dl_perception.models.importers.darknet.layers import Grid, Heads, Layers
from jsk_dl_perception.models.limits import MAX_INPUT_SIDE
from jsk_dl_perception.models.model import Model, build_model, make_canvas

_ASSUMED_INPUT = InputSpec(std=(255, 255, 255), pad=127)
# Options that only training reads, or only another kind of NMS.
_HARMLESS_OPTIONS = frozenset(
    {
        *("absolute", "assisted_excitation", "bias_match", "burnin_update", "class_scale", "cls_normalizer"),
        *("coord_scale", "counters_per_class", "delta_normalizer", "dont_update", "dropblock", "dropblock_size"),
        *("dropblock_size_abs", "dropblock_size_rel", "focal_loss", "grad_centr", "ignore_thresh", "iou_loss"),
        *("iou_normalizer", "iou_thresh", "iou_thresh_kind", "jitter", "label_smooth_eps", "learning_rate", "max"),
        *("max_delta", "noobject_scale", "obj_normalizer", "object_scale", "objectness_smooth", "onlyforward"),
        *("probability", "random", "rescore", "resize", "show_details", "stopbackward", "thresh", "train_only_bn"),
        *("beta_nms", "truth_thresh"),
    }
)


def import_darknet(descriptor: Descriptor) -> Model:
    """Build the graph that a cfg describes, with the weights in it."""
    cfg = Path(descriptor.config or "")
    weights = Weights(Path(descriptor.weights))
    model, _ = build_darknet(descriptor, read_cfg(cfg), weights.take)
    weights.check_all_taken(cfg)
    return model


def build_darknet(descriptor: Descriptor, cfg: Sequence[Section], weights: WeightSource) -> tuple[Model, list[Grid]]:
    """Return the model of a cfg's sections, and its heads in the order of its boxes. No file is read."""
    net, *sections = cfg
    provenance = resolve_input(descriptor, "darknet", _input_in_file(net), _ASSUMED_INPUT)
    canvas = make_canvas(provenance.input)
    builder = Builder()
    layers = Layers(builder, weights)
    heads = Heads(builder, canvas.size)
    converters = {**layers.converters, **heads.converters}
    output = input_feature_map(builder, provenance.input)
    for section in sections:
        if section.kind not in converters:
            raise section.error(f"[{section.kind}] is not supported; supported are {', '.join(converters)}")
        output = converters[section.kind](section, output)
        section.refuse_unread(_HARMLESS_OPTIONS)
        if problem := output.shape_problem():
            raise section.error(problem)
        layers.outputs.append(output)
    if not heads.grids:
        raise InputError(f"{net.path.name} has no [yolo] or [region] section, so it is not a detector")
    return build_model(builder, canvas, heads.concatenate(), provenance), heads.grids


def _input_in_file(net: Section) -> InputSpec:
    channel_count = net.integer("channels", 3)
    if channel_count not in (1, 3):
        raise net.error("channels must be 1 for grey or 3 for colour", "channels")
    return InputSpec(
        size=(net.integer("width", most=MAX_INPUT_SIDE), net.integer("height", most=MAX_INPUT_SIDE)),
        channels="grey" if channel_count == 1 else None,
        resize="letterbox" if net.flag("letter_box") else None,
    )
