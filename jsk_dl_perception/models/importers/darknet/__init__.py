"""The importer for Darknet's .cfg and .weights."""

from collections.abc import Sequence
from pathlib import Path

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec, settle
from jsk_dl_perception.models.importers.building_blocks import FeatureMap
from jsk_dl_perception.models.importers.darknet.cfg import Section, read_cfg
from jsk_dl_perception.models.importers.darknet.heads import Grid, Heads
from jsk_dl_perception.models.importers.darknet.layers import Layers
from jsk_dl_perception.models.importers.darknet.weights import Source, Weights
from jsk_dl_perception.models.limits import MAX_INPUT_SIDE
from jsk_dl_perception.models.model import Model, finish_graph, make_canvas, normalise

_ASSUMED = InputSpec(std=(255,) * 3, pad=127)
# Options that only training reads, or only another kind of NMS.
_TRAINING = frozenset(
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
    weights.check_used_up(cfg)
    return model


def build_darknet(descriptor: Descriptor, cfg: Sequence[Section], weights: Source) -> tuple[Model, list[Grid]]:
    """The model of these sections, and its heads in the order of its boxes. No file is read."""
    net, *sections = cfg
    provenance = settle(descriptor, "darknet", _input_of(net), _ASSUMED)
    form = provenance.input
    builder = Builder()
    canvas = make_canvas(form)
    layers = Layers(builder, weights)
    heads = Heads(builder, canvas.size)
    kinds = {**layers.kinds, **heads.kinds}
    output = FeatureMap(normalise(builder, form), (1, form.depth, *canvas.size[::-1]))
    for section in sections:
        if section.kind not in kinds:
            raise section.error(f"[{section.kind}] is not supported; supported are {', '.join(kinds)}")
        output = kinds[section.kind](section, output)
        section.refuse_unread(_TRAINING)
        if flaw := output.flaw():
            raise section.error(flaw)
        layers.outputs.append(output)
    if not heads.boxes:
        raise InputError(f"{net.path.name} has no [yolo] or [region] section, so it is not a detector")
    boxes, scores = (builder.op("Concat", *parts, axis=0) for parts in (heads.boxes, heads.scores))
    graph = finish_graph(builder, canvas, boxes, scores)
    model = Model(graph, canvas, heads.class_count, 0.45, nms_rules=heads.nms_rules, provenance=provenance)
    return model, heads.grids


def _input_of(net: Section) -> InputSpec:
    depth = net.integer("channels", 3)
    if depth not in (1, 3):
        raise net.error("channels must be 1 for grey or 3 for colour", "channels")
    return InputSpec(
        size=(net.integer("width", most=MAX_INPUT_SIDE), net.integer("height", most=MAX_INPUT_SIDE)),
        channels="grey" if depth == 1 else None,
        resize="letterbox" if net.flag("letter_box") else None,
    )
