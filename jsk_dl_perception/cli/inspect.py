"""`jsk-dl inspect`: what a model is taken to be, and on whose word."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from jsk_dl_perception.cli.common.outputs import add_json_flag, json_stream, new_model_path
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.plan import CpuSubgraph
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import write_atomically
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.descriptor import Descriptor
from jsk_dl_perception.models.importers.portable import as_portable
from jsk_dl_perception.models.loading import import_model
from jsk_dl_perception.models.locate import resolve_model
from jsk_dl_perception.models.model import ASSUMPTION, DESCRIPTOR, FILE, Model
from jsk_dl_perception.models.names import check_names, read_names
from jsk_dl_perception.settings import DETECTOR

FORMAT_VERSION = 1
_SHOWN_NAMES = 6
# By a descriptor's key, or else by a setting's: the value and its origin.
Facts = dict[str, tuple[Any, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    parser.add_argument("path", nargs="?", metavar="MODEL", help="The same as --model.")
    parser.add_argument("--model", help=DETECTOR["model"].help)
    parser.add_argument("--label-names", metavar="NAMES", help=DETECTOR["label_names"].help)
    add_json_flag(parser)
    parser.add_argument("--write-descriptor", metavar="FILE", help="Write a new descriptor with all that is shown.")
    parser.add_argument("--export-onnx", metavar="FILE", help="Write the model as a new ONNX file, pixels to boxes.")


def run(options: argparse.Namespace) -> int:
    """Read the model as a detector would, and report."""
    if options.path and options.model:
        raise InputError("give the model once, with --model or without")
    new_descriptor = new_model_path(options.write_descriptor, ".yaml", ".yml") if options.write_descriptor else None
    new_onnx = new_model_path(options.export_onnx, ".onnx") if options.export_onnx else None
    descriptor = resolve_model(DETECTOR["model"].parse(options.path or options.model))
    model = import_model(descriptor)
    # What ONNX Runtime cannot load, no detector can run.
    open_session(model.graph, optimise=False)
    given, origin = _names(DETECTOR["label_names"].parse(options.label_names), descriptor, model)
    assert model.provenance
    names = check_names(given, model.class_count, model.provenance.head)
    facts = _facts(descriptor, model, names, origin)
    tail = compile_model(model, "fp32").tail
    if new_descriptor:
        write_atomically(new_descriptor, _descriptor_text(new_descriptor, descriptor, facts).encode())
    if new_onnx:
        write_atomically(new_onnx, as_portable(model, names if given else None).SerializeToString())
    if options.json != "-":
        _print(descriptor, model, facts, tail.summary if tail else "nothing")
    if options.json:
        _write_json(options.json, descriptor, facts, tail)
    return 0


def _names(flag: str | list[str] | None, descriptor: Descriptor, model: Model) -> tuple[list[str] | None, str]:
    if source := flag or descriptor.label_names:
        return read_names(source), "flag" if flag else DESCRIPTOR
    return model.names, FILE if model.names else ASSUMPTION


def _facts(descriptor: Descriptor, model: Model, names: Sequence[str], origin: str) -> Facts:
    assert model.provenance
    origins = model.provenance.origins
    form = {key: list(v) if isinstance(v, tuple) else v for key, v in asdict(model.provenance.input).items()}
    return {
        "head": (model.provenance.head, origins["head"]),
        **{f"input.{key}": (value, origins[key]) for key, value in form.items()},
        "class_count": (model.class_count, DESCRIPTOR if descriptor.class_count else FILE),
        "label_names": (list(names), origin),
        "nms_thresh": (model.nms_thresh, origins["nms_thresh"]),
    }


def _print(descriptor: Descriptor, model: Model, facts: Facts, cpu_part: str) -> None:
    print(*filter(None, (descriptor.weights, descriptor.config)), "", sep="\n")
    for key, (value, origin) in facts.items():
        items = value if isinstance(value, list) else [value]
        shown = [f"{item:g}" if isinstance(item, float) else str(item) for item in items[:_SHOWN_NAMES]]
        print(f"{key:<15} {origin:<11} {', '.join(shown + ['...'] * (len(items) > _SHOWN_NAMES))}")
    print(f"\nLeft to the CPU on a GPU: {cpu_part}.")
    if model.provenance and model.provenance.caution:
        print(f"Beware: {model.provenance.caution}.")


def _write_json(target: str, descriptor: Descriptor, facts: Facts, tail: CpuSubgraph | None) -> None:
    head = {
        "format_version": FORMAT_VERSION,
        "weights": descriptor.weights,
        "config": descriptor.config,
        **{key: facts[key][0] for key in ("head", "class_count", "nms_thresh")},
        "input": {key.removeprefix("input."): value for key, (value, _) in facts.items() if key.startswith("input.")},
        "origins": {key: origin for key, (_, origin) in facts.items()},
        "cpu_part": tail and {"first_node": tail.cause, "convolutions": tail.convolutions},
    }
    with json_stream(target, head, "label_names") as add:
        for name in facts["label_names"][0]:
            add(name)


def _descriptor_text(path: Path, descriptor: Descriptor, facts: Facts) -> str:
    def line(key: str, value: Any, origin: str = FILE) -> str:
        text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=1 << 20).strip()[1:-1]
        return f"{key}: {text}{'  # assumed' * (origin == ASSUMPTION)}\n"

    def nearby(file: str) -> str:
        # The dot keeps a name that starts with ~ from being read as a home folder.
        return f"./{Path(file).relative_to(path.parent)}" if Path(file).is_relative_to(path.parent) else file

    text = "".join(line(key, nearby(file)) for key in ("weights", "config") if (file := getattr(descriptor, key)))
    text += line("head", *facts["head"]) + "input:\n"
    text += "".join(line(f"  {key.removeprefix('input.')}", *facts[key]) for key in facts if key.startswith("input."))
    names = yaml.safe_dump({"label_names": facts["label_names"][0]}, allow_unicode=True)
    return text + line("class_count", *facts["class_count"]) + names
