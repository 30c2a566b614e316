"""A model in the package's own form as an ONNX file, which `jsk-dl inspect --export-onnx` writes."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec, parse_descriptor, settle
from jsk_dl_perception.models.heads.export import ImageInput, names_in, probe
from jsk_dl_perception.models.model import BOXES, PIXELS, SCORES, Model, NmsRules, extra_output, make_canvas

FORMAT_VERSION = 1
_KEY = _HEAD = "jsk_dl"


def as_portable(model: Model, names: Sequence[str] | None) -> onnx.ModelProto:
    """The model's graph, with all else about it in the metadata."""
    facts = {
        "format_version": FORMAT_VERSION,
        "input": {key: value for key, value in asdict(model.canvas).items() if key not in ("float_resize", "step")},
        "nms_thresh": model.nms_thresh,
        "box_limit": model.box_limit,
        **asdict(model.nms_rules),
    }
    if model.extras:
        facts["extras"] = model.extras
    proto = onnx.ModelProto()
    proto.CopyFrom(model.graph)
    helper.set_model_props(
        proto, {_KEY: json.dumps(facts), **({"names": str(dict(enumerate(names)))} if names else {})}
    )
    return proto


def is_portable(proto: onnx.ModelProto) -> bool:
    """Whether `as_portable` made it."""
    return any(entry.key == _KEY for entry in proto.metadata_props)


def import_portable(descriptor: Descriptor, proto: onnx.ModelProto) -> Model:
    """Undo `as_portable`."""
    in_file, settings = _read_facts(next(entry.value for entry in proto.metadata_props if entry.key == _KEY))
    image = ImageInput.of(proto)
    provenance = settle(
        descriptor, _HEAD, in_file.over(InputSpec(mean=(0,) * 3, std=(1,) * 3)), InputSpec(), flexible=not image.size
    )
    form = provenance.input
    if any(form.mean or ()) or set(form.std or ()) != {1} or image.size not in (None, form.size):
        raise InputError("it normalises its own pixels and fixes their size, so a descriptor cannot change those")
    if (image.name, [value.name for value in proto.graph.output]) != (
        PIXELS,
        [BOXES, SCORES, *map(extra_output, settings["extras"])],
    ):
        raise InputError(f"it must go from {PIXELS} to {BOXES} and {SCORES}; export it again")
    (scores,) = probe(proto, image, image.size or (256, 256), [SCORES])
    provenance = provenance.with_from_file(["nms_thresh"])
    canvas = make_canvas(form, float_resize=image.elem_type == onnx.TensorProto.FLOAT)
    return Model(proto, canvas, scores.shape[-1], names=names_in(proto), provenance=provenance, **settings)


def _read_facts(text: str) -> tuple[InputSpec, dict[str, Any]]:
    try:
        facts = json.loads(text)
        if facts["format_version"] != FORMAT_VERSION:
            raise InputError(f"it has format version {facts['format_version']}; a newer release wrote it, so upgrade")
        form = parse_descriptor({"weights": _KEY, "input": facts["input"]}, Path()).input
        threshold = float(facts["nms_thresh"])
        limit = int(facts["box_limit"] or 0)
        suppression = NmsRules(float(facts["distance_power"]), int(facts["class_limit"]))
        extras = {name: tuple(map(int, shape)) for name, shape in dict(facts.get("extras", {})).items()}
        if not (
            form.size and 0 <= threshold <= 1 and all(0 <= v < 1 << 31 for v in (limit, *vars(suppression).values()))
        ):
            raise ValueError("a value is out of range")
    except InputError:
        raise
    except (LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"its metadata `{_KEY}` is damaged ({error}); export it again") from None
    return form, {"nms_thresh": threshold, "box_limit": limit or None, "nms_rules": suppression, "extras": extras}
