"""`jsk-dl inspect`: show what a model is taken to be and why; write its descriptor, or export it as ONNX."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar

import yaml

from jsk_dl_perception.cli.common.outputs import (
    STDOUT,
    add_json_flag,
    check_writable,
    new_model_path,
    write_json,
)
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.plan import CpuSubgraph
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.catalog import resolve_model
from jsk_dl_perception.models.descriptor import ASSUMPTION, DESCRIPTOR, FILE, Descriptor, InputSpec, Origin, RcnnSpec
from jsk_dl_perception.models.extras import KEYPOINTS, ORIENTED_BOX
from jsk_dl_perception.models.importers.portable import as_portable, check_portable
from jsk_dl_perception.models.loading import import_model
from jsk_dl_perception.models.model import Model
from jsk_dl_perception.models.model_files import model_files
from jsk_dl_perception.models.names import COCO_KEYPOINT_NAMES, check_keypoint_names, check_names, read_names
from jsk_dl_perception.models.prompts import read_phrases
from jsk_dl_perception.settings import DETECTOR, Names
from jsk_dl_perception.writing import write_atomically

FORMAT_VERSION = 1
_MAX_ITEMS_SHOWN = 6
_MIN_KEY_WIDTH = 15
# A width at which PyYAML wraps no line.
_UNWRAPPED = 1 << 20
_Value = TypeVar("_Value", covariant=True)


@dataclass(frozen=True)
class _Fact(Generic[_Value]):
    """A value, and where it comes from."""

    value: _Value
    origin: Origin | Literal["flag"]


@dataclass(frozen=True)
class _Inspection:
    """Everything that the command reports about a model."""

    descriptor: Descriptor
    head: _Fact[str]
    #: By the keys of a descriptor's `input`.
    input: dict[str, _Fact[object]]
    #: By the keys of a descriptor's `rcnn`. It is empty for other models than Chainer's R-CNNs.
    rcnn: dict[str, _Fact[object]]
    #: The fields of `Detections` that the model fills, beside scores and classes.
    outputs: list[str]
    #: None for an open-vocabulary model, which has as many classes as it is given names.
    class_count: _Fact[int] | None
    label_names: _Fact[list[str]]
    keypoint_names: _Fact[list[str]] | None
    score_thresh: _Fact[float]
    nms_thresh: _Fact[float]
    #: Of the weights, where it is known.
    licence: _Fact[str] | None
    #: What the CUDA engine would leave to the CPU.
    cpu_subgraph: CpuSubgraph | None
    caution: str

    def facts(self) -> dict[str, _Fact[object]]:
        """Return the facts by their key in a descriptor, or else by their name as a setting or in the JSON."""
        return {
            "head": self.head,
            **{f"input.{key}": fact for key, fact in self.input.items()},
            **{f"rcnn.{key}": fact for key, fact in self.rcnn.items()},
            **({"class_count": self.class_count} if self.class_count else {}),
            "label_names": self.label_names,
            **({"keypoint_names": self.keypoint_names} if self.keypoint_names else {}),
            "score_thresh": self.score_thresh,
            "nms_thresh": self.nms_thresh,
            **({"licence": self.licence} if self.licence else {}),
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("path", nargs="?", metavar="MODEL", help="The same as --model.")
    parser.add_argument("--model", help=DETECTOR["model"].help)
    parser.add_argument("--label-names", metavar="NAMES", help=DETECTOR["label_names"].help)
    add_json_flag(parser)
    parser.add_argument("--write-descriptor", metavar="FILE", help="Write a new descriptor with all that is shown.")
    parser.add_argument("--export-onnx", metavar="FILE", help="Write the model as a new ONNX file, pixels to boxes.")


def run(options: argparse.Namespace) -> int:
    """Read the model as a detector would, and write what the flags ask for."""
    if options.path and options.model:
        raise InputError("give the model once, with --model or without")
    descriptor_path = new_model_path(options.write_descriptor, ".yaml", ".yml") if options.write_descriptor else None
    onnx_path = new_model_path(options.export_onnx, ".onnx") if options.export_onnx else None
    given_model = DETECTOR["model"].parse(options.path or options.model)
    label_names = DETECTOR["label_names"].parse(options.label_names)
    check_writable([descriptor_path, onnx_path, options.json], model_files(given_model, label_names))
    descriptor = resolve_model(given_model)
    model = import_model(descriptor)
    if onnx_path:
        check_portable(model)
    # What ONNX Runtime cannot load, no detector can run.
    open_session(model.graph, optimise=False)
    inspection = _inspect(descriptor, model, label_names)

    if descriptor_path:
        write_atomically(descriptor_path, _descriptor_text(inspection, descriptor_path.parent).encode(), replace=False)
    if onnx_path:
        # Assumed names are only the classes' numbers.
        names = None if inspection.label_names.origin == ASSUMPTION else inspection.label_names.value
        write_atomically(onnx_path, as_portable(model, names).SerializeToString(), replace=False)
    if options.json != STDOUT:
        _print(inspection)
    write_json(options.json, _as_json(inspection))
    return 0


def _inspect(descriptor: Descriptor, model: Model, names_flag: Names | None) -> _Inspection:
    provenance = model.provenance
    assert provenance
    origins = provenance.origins
    given_names = _given_names(names_flag, descriptor, model)
    if model.text_encoder:
        class_count = None
        names = tuple(given_names.value or ())
    else:
        class_count = _Fact(model.class_count, DESCRIPTOR if descriptor.class_count else FILE)
        names = check_names(given_names.value, model.class_count, provenance.head)
    return _Inspection(
        descriptor,
        head=_Fact(provenance.head, origins["head"]),
        input=_section_facts(provenance.input, origins),
        rcnn=_section_facts(provenance.rcnn, origins, prefix="rcnn."),
        outputs=_outputs(model),
        class_count=class_count,
        label_names=_Fact(list(names), given_names.origin),
        keypoint_names=_keypoint_names(descriptor, model, names),
        score_thresh=_Fact(model.thresholds.score, ASSUMPTION),
        nms_thresh=_Fact(model.nms_thresh, origins["nms_thresh"]),
        licence=_licence(model),
        cpu_subgraph=compile_model(model, "fp32").cpu_subgraph,
        caution=provenance.caution,
    )


def _section_facts(
    section: InputSpec | RcnnSpec, origins: dict[str, Origin], prefix: str = ""
) -> dict[str, _Fact[object]]:
    """Return the facts for those keys of a descriptor's section that are set. `origins` has `prefix` before them."""
    return {
        key: _Fact(list(value) if isinstance(value, tuple) else value, origins[prefix + key])
        for key, value in asdict(section).items()
        if value is not None
    }


def _outputs(model: Model) -> list[str]:
    is_given = {
        "boxes": True,
        "masks": model.has_masks,
        "keypoints": KEYPOINTS in model.extras,
        "oriented_boxes": ORIENTED_BOX in model.extras,
    }
    return [name for name in is_given if is_given[name]]


def _keypoint_names(descriptor: Descriptor, model: Model, class_names: Sequence[str]) -> _Fact[list[str]] | None:
    """Return the names that a detector gives the keypoints, or None if the model has none."""
    names = check_keypoint_names(descriptor.keypoint_names, model.keypoint_names, class_names)
    if not names:
        return None
    if descriptor.keypoint_names:
        return _Fact(names, DESCRIPTOR)
    is_default = names == COCO_KEYPOINT_NAMES or all(name.isdecimal() for name in names)
    return _Fact(names, ASSUMPTION if is_default else FILE)


def _licence(model: Model) -> _Fact[str] | None:
    if not model.licence:
        return None
    return _Fact(model.licence.name, ASSUMPTION if model.licence.is_assumed else FILE)


def _given_names(names_flag: Names | None, descriptor: Descriptor, model: Model) -> _Fact[list[str] | None]:
    """Return the class names from the flag, or else the descriptor, or else the model's file."""
    read = read_phrases if model.text_encoder else read_names
    if names_flag:
        return _Fact(list(read(names_flag)), "flag")
    if descriptor.label_names:
        return _Fact(list(read(descriptor.label_names)), DESCRIPTOR)
    return _Fact(model.names, FILE if model.names else ASSUMPTION)


def _print(inspection: _Inspection) -> None:
    for file in inspection.descriptor.files:
        print(file)
    print()
    facts = inspection.facts()
    key_width = max(_MIN_KEY_WIDTH, *map(len, facts))
    for key, fact in facts.items():
        print(f"{key:<{key_width}} {fact.origin:<11} {_format_value(fact.value)}")
    cpu_part = inspection.cpu_subgraph.summary if inspection.cpu_subgraph else "nothing"
    print(f"\nIt gives: {', '.join(inspection.outputs)}.")
    print(f"Left to the CPU on a GPU: {cpu_part}.")
    if inspection.caution:
        print(f"Beware: {inspection.caution}.")


def _format_value(value: object) -> str:
    items = value if isinstance(value, list) else [value]
    shown = [f"{item:g}" if isinstance(item, float) else str(item) for item in items[:_MAX_ITEMS_SHOWN]]
    if len(items) > _MAX_ITEMS_SHOWN:
        shown.append("...")
    return ", ".join(shown) or "none"


def _as_json(inspection: _Inspection) -> dict[str, object]:
    subgraph = inspection.cpu_subgraph
    cpu_part = {"first_node": subgraph.first_op_type, "convolutions": subgraph.convolution_count} if subgraph else None
    return {
        "format_version": FORMAT_VERSION,
        "weights": inspection.descriptor.weights,
        "config": inspection.descriptor.config,
        "head": inspection.head.value,
        "class_count": inspection.class_count.value if inspection.class_count else None,
        "score_thresh": inspection.score_thresh.value,
        "nms_thresh": inspection.nms_thresh.value,
        "input": {key: fact.value for key, fact in inspection.input.items()},
        "origins": {key: fact.origin for key, fact in inspection.facts().items()},
        "cpu_part": cpu_part,
        "label_names": inspection.label_names.value,
        "outputs": inspection.outputs,
        "licence": inspection.licence.value if inspection.licence else None,
        "keypoint_names": inspection.keypoint_names.value if inspection.keypoint_names else None,
        **({"rcnn": {key: fact.value for key, fact in inspection.rcnn.items()}} if inspection.rcnn else {}),
    }


def _descriptor_text(inspection: _Inspection, folder: Path) -> str:
    """Return the YAML of a descriptor that is to lie in `folder`.

    It is written line by line, since PyYAML cannot write the comments that mark assumptions.
    """
    descriptor = inspection.descriptor
    lines = []
    for key, file in (("weights", descriptor.weights), ("config", descriptor.config)):
        if file:
            lines.append(_yaml_line(key, _Fact(_relative_if_below(Path(file), folder), FILE)))
    lines.append(_yaml_line("head", inspection.head))
    for section, facts in (("input", inspection.input), ("rcnn", inspection.rcnn)):
        if facts:
            lines.append(f"{section}:")
            lines += [f"  {_yaml_line(key, fact)}" for key, fact in facts.items()]
    if inspection.class_count:
        lines.append(_yaml_line("class_count", inspection.class_count))
    if inspection.keypoint_names:
        lines.append(_yaml_line("keypoint_names", inspection.keypoint_names))
    lines.append(yaml.safe_dump({"label_names": inspection.label_names.value}, allow_unicode=True))
    return "\n".join(lines)


def _yaml_line(key: str, fact: _Fact[object]) -> str:
    # Inside a list, since PyYAML ends a bare scalar with a document marker.
    listed = yaml.safe_dump([fact.value], default_flow_style=True, allow_unicode=True, width=_UNWRAPPED)
    value = listed.strip().removeprefix("[").removesuffix("]")
    comment = "  # assumed" if fact.origin == ASSUMPTION else ""
    return f"{key}: {value}{comment}"


def _relative_if_below(file: Path, folder: Path) -> str:
    # The dot keeps a name that starts with ~ from being read as a home folder.
    return f"./{file.relative_to(folder)}" if file.is_relative_to(folder) else str(file)
