"""The package's own ONNX export: a `Model`'s graph, with all else about it as JSON in the metadata.

It is a stored format, which `jsk-dl inspect --export-onnx`, `quantize` and `train` write. Its keys must not change.
Those that only some models need are left out of the others' files.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, get_args

import onnx
from onnx import helper

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.preprocess import Scaling
from jsk_dl_perception.models.built_in_nms import BuiltInNms
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec, parse_input, resolve_input
from jsk_dl_perception.models.extras import KEYPOINTS, MASK_WEIGHTS, ORIENTED_BOX, check_extras
from jsk_dl_perception.models.heads.export import ImageInput, find_image_input, read_class_names, run_on_noise
from jsk_dl_perception.models.model import (
    BOXES,
    PIXELS,
    PROTOTYPES,
    SCORES,
    Licence,
    Model,
    NmsRules,
    extra_output,
    make_canvas,
)

FORMAT_VERSION = 1
_METADATA_KEY = "jsk_dl"
# As Ultralytics spells it.
_LICENCE_KEY = "license"
_MAX_LICENCE_LENGTH = 500
_HEAD_NAME = "jsk_dl"
# For a trial run of a graph that takes any size.
_TRIAL_SIZE = (256, 256)
_INT32_LIMIT = 1 << 31


@dataclass(frozen=True)
class _Metadata:
    """What an export says about its graph. `Model` describes the fields."""

    input: InputSpec
    nms_thresh: float
    box_limit: int | None
    nms_rules: NmsRules
    extras: Mapping[str, tuple[int, ...]]
    keypoint_names: list[str] | None
    scaling: Scaling | None
    is_licence_assumed: bool


def check_portable(model: Model) -> None:
    """Raise InputError for a model that is more than one graph from pixels to boxes."""
    if model.text_encoder:
        raise InputError("OWL-ViT cannot be exported or quantised; for a faster model, train one on its pre-labels")
    if model.mask_head or len(model.graph.graph.input) > 1:
        raise InputError("a Mask R-CNN or one of Chainer's R-CNNs cannot be exported or quantised; use its own file")


def as_portable(model: Model, names: Sequence[str] | None) -> onnx.ModelProto:
    """Return the model as an export, with these class names. Raises InputError as `check_portable` does."""
    check_portable(model)
    canvas = model.canvas
    metadata = {
        "format_version": FORMAT_VERSION,
        "input": {"size": canvas.size, "channels": canvas.channels, "resize": canvas.resize, "pad": canvas.pad},
        "nms_thresh": model.nms_thresh,
        "box_limit": model.box_limit,
        "distance_power": model.nms_rules.distance_power,
        "class_limit": model.nms_rules.class_limit,
    }
    optional = {
        "extras": dict(model.extras),
        "keypoint_names": model.keypoint_names,
        "box_per_class": model.nms_rules.box_per_class,
        "scaling": canvas.scaling,
        "built_in_nms": model.nms_rules.built_in and asdict(model.nms_rules.built_in),
        "licence_assumed": model.licence and model.licence.is_assumed,
    }
    metadata.update({key: value for key, value in optional.items() if value})
    if model.nms_rules.max_iou < 1:
        metadata["max_iou"] = model.nms_rules.max_iou
    properties = {_METADATA_KEY: json.dumps(metadata)}
    if names:
        # As Ultralytics writes them.
        properties["names"] = str(dict(enumerate(names)))
    if model.licence:
        properties[_LICENCE_KEY] = model.licence.name
    proto = onnx.ModelProto()
    proto.CopyFrom(model.graph)
    helper.set_model_props(proto, properties)
    return proto


def is_portable(proto: onnx.ModelProto) -> bool:
    """Return whether `as_portable` made the file."""
    return any(entry.key == _METADATA_KEY for entry in proto.metadata_props)


def import_portable(descriptor: Descriptor, proto: onnx.ModelProto) -> Model:
    """Return the model of an export. Raises InputError if the metadata is damaged or does not fit the graph."""
    metadata = _read_metadata(proto)
    image = find_image_input(proto)
    in_file = metadata.input.with_defaults(InputSpec(mean=(0, 0, 0), std=(1, 1, 1)))
    provenance = resolve_input(descriptor, _HEAD_NAME, in_file, InputSpec(), any_size=not image.size)
    if provenance.input.normalises or image.size not in (None, provenance.input.size):
        raise InputError("it normalises its own pixels and fixes their size, so a descriptor cannot change those")
    class_count = _check_outputs(proto, image, metadata)
    canvas = make_canvas(provenance.input, float_resize=image.elem_type == onnx.TensorProto.FLOAT)
    return Model(
        graph=proto,
        canvas=replace(canvas, scaling=metadata.scaling) if canvas.resize == "short_side" else canvas,
        class_count=class_count,
        nms_thresh=metadata.nms_thresh,
        names=read_class_names(proto),
        box_limit=metadata.box_limit,
        nms_rules=metadata.nms_rules,
        provenance=provenance.with_nms_from_file(),
        extras=metadata.extras,
        keypoint_names=metadata.keypoint_names,
        licence=read_licence(proto, metadata.is_licence_assumed),
    )


def read_licence(proto: onnx.ModelProto, is_assumed: bool = False) -> Licence | None:
    """Return the licence in an ONNX file's metadata, or None."""
    text = next((entry.value for entry in proto.metadata_props if entry.key == _LICENCE_KEY), "")
    name = " ".join(text[:_MAX_LICENCE_LENGTH].split()) if isinstance(text, str) else ""
    return Licence(name, is_assumed) if name else None


def _check_outputs(proto: onnx.ModelProto, image: ImageInput, metadata: _Metadata) -> int:
    """Check the graph's ends against the metadata by running it, and return its number of classes."""
    outputs = [value.name for value in proto.graph.output]
    if image.name != PIXELS or outputs[:2] != [BOXES, SCORES]:
        raise InputError(f"it must go from {PIXELS} to {BOXES} and {SCORES}; export it again")
    extras = metadata.extras
    maps = [PROTOTYPES] if MASK_WEIGHTS in extras else []
    if outputs[2:] != [*map(extra_output, extras), *maps]:
        raise _damaged("`extras` does not list the graph's other outputs")
    values_of = dict(zip(outputs, run_on_noise(proto, image, image.size or _TRIAL_SIZE, outputs), strict=True))
    scores = values_of[SCORES]
    # The engines size their buffers by the metadata.
    if len(values_of[BOXES]) != (scores.size if metadata.nms_rules.box_per_class else len(scores)):
        raise _damaged("`box_per_class` does not fit the graph's boxes")
    if maps and values_of[PROTOTYPES].shape[:-2] != (1, *extras[MASK_WEIGHTS]):
        raise _damaged("the mask weights do not fit the graph's prototypes")
    for name, box_shape in extras.items():
        values = values_of[extra_output(name)]
        expected = (len(scores), *box_shape)
        if values.shape != expected or values.dtype != "float32":
            found = f"{values.dtype} {list(values.shape)}"
            raise _damaged(f"the extra output {name[:60]!r} is {found}, not float32 {list(expected[:9])}")
    return int(scores.shape[-1])


def _read_metadata(proto: onnx.ModelProto) -> _Metadata:
    text = next(entry.value for entry in proto.metadata_props if entry.key == _METADATA_KEY)
    try:
        content = json.loads(text)
        if content["format_version"] != FORMAT_VERSION:
            raise InputError(f"it has format version {content['format_version']}; a newer release wrote it, so upgrade")
        extras = _parse_extras(content.get("extras", {}))
        metadata = _Metadata(
            input=parse_input(content["input"] or {}),
            nms_thresh=float(content["nms_thresh"]),
            box_limit=int(content["box_limit"] or 0) or None,
            nms_rules=NmsRules(
                distance_power=float(content["distance_power"]),
                class_limit=int(content["class_limit"]),
                box_per_class=bool(content.get("box_per_class")),
                max_iou=float(content.get("max_iou", 1)),
                built_in=_parse_built_in_nms(content, extras) if content.get("built_in_nms") else None,
            ),
            extras=extras,
            keypoint_names=_parse_keypoint_names(content.get("keypoint_names"), extras),
            scaling=content.get("scaling"),
            is_licence_assumed=bool(content.get("licence_assumed")),
        )
    except InputError:
        raise
    except (LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise _damaged(error) from None
    rules = metadata.nms_rules
    in_range = all(
        0 <= value < _INT32_LIMIT for value in (metadata.box_limit or 0, rules.distance_power, rules.class_limit)
    )
    is_scaling_known = metadata.scaling in (None, *get_args(Scaling))
    are_ious = all(0 <= value <= 1 for value in (metadata.nms_thresh, rules.max_iou))
    if not (in_range and is_scaling_known and metadata.input.size and are_ious):
        raise _damaged("a value is out of range")
    return metadata


def _parse_built_in_nms(content: Mapping[str, Any], extras: Mapping[str, tuple[int, ...]]) -> BuiltInNms:
    fields = content["built_in_nms"]
    nms = BuiltInNms(
        score_thresh=float(fields["score_thresh"]),
        iou_thresh=float(fields["iou_thresh"]),
        box_limit=int(fields["box_limit"]),
        agnostic=bool(fields["agnostic"]),
        multi_label=bool(fields["multi_label"]),
        candidate_limit=int(fields["candidate_limit"]),
        gaussian_scale=float(fields["gaussian_scale"]),
        clip_to=(int(fields["clip_to"][0]), int(fields["clip_to"][1])) if fields["clip_to"] else None,
    )
    are_fractions = all(0 <= value <= 1 for value in (nms.score_thresh, nms.iou_thresh))
    sizes = (nms.box_limit, nms.candidate_limit or 1, nms.gaussian_scale or 1, *(nms.clip_to or ()))
    in_range = all(0 < value < _INT32_LIMIT for value in sizes)
    fits_the_boxes = not content.get("box_per_class") and (ORIENTED_BOX in extras or not nms.gaussian_scale)
    if not (are_fractions and in_range and fits_the_boxes):
        raise _damaged("`built_in_nms` is out of range, or does not fit the boxes")
    return nms


def _parse_extras(content: object) -> dict[str, tuple[int, ...]]:
    if not isinstance(content, dict) or not all(map(_is_shape, content.values())):
        raise _damaged("`extras` must map each name to a list of whole numbers")
    try:
        check_extras(content)
    except InputError as error:
        raise _damaged(error) from None
    return {name: tuple(shape) for name, shape in content.items()}


def _parse_keypoint_names(content: object, extras: Mapping[str, tuple[int, ...]]) -> list[str] | None:
    if KEYPOINTS not in extras:
        return None
    if not isinstance(content, list) or len(content) != extras[KEYPOINTS][0]:
        raise _damaged("`keypoint_names` must list one name for each keypoint")
    return [str(name) for name in content]


def _is_shape(value: object) -> bool:
    return isinstance(value, list) and all(type(length) is int for length in value)


def _damaged(cause: object) -> InputError:
    return InputError(f"its metadata `{_METADATA_KEY}` is damaged ({cause}); export it again")
