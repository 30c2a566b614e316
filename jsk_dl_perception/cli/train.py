"""`jsk-dl train`: SSD or YOLO for your own classes."""

import argparse
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jsk_dl_perception.cli.common.flags import add_flags
from jsk_dl_perception.cli.common.outputs import add_json_flag, check_writable, put_out
from jsk_dl_perception.errors import InputError, require_extra
from jsk_dl_perception.files import expand_path, write_atomically
from jsk_dl_perception.training.config import GROUPS, SETTINGS, make_config
from jsk_dl_perception.training.fallback import train
from jsk_dl_perception.training.folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    parser.add_argument("data", nargs="?", metavar="DATA", help=SETTINGS["data"].help)
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER", help="For the model and the checkpoints.")
    parser.add_argument("--resume", action="store_true", help="Go on from that folder's checkpoint, if it has one.")
    add_json_flag(parser)
    for title, settings in GROUPS.items():
        add_flags(parser.add_argument_group(title), settings.values())
    parser.set_defaults(defaults={})


def run(options: argparse.Namespace) -> int:
    """Train, and say what came of it."""
    require_extra("train", "torch", "matplotlib", "pycocotools", "rosbags", "mcap", "jinja2")
    folder = RunFolder(expand_path(options.output))
    with folder.locked() as lock:
        earlier = folder.earlier_run(options.resume)
        recipe = make_config(vars(options), earlier.recipe if earlier else None, options.defaults)
        inputs = (recipe.data, recipe.labels, recipe.val_labels, recipe.test_labels, recipe.model, recipe.weights)
        check_writable([options.json], [expand_path(each) for each in inputs if each])
        _refuse_inside(folder.path, (recipe.data, recipe.labels, recipe.val, recipe.test))
        result = train(recipe, folder, earlier is not None, lock)
        write_atomically(folder.result, json.dumps(result, indent=1).encode() + b"\n")
    put_out(options, result, _lines(result))
    return 0


def _refuse_inside(output: Path, sets: Iterable[str | None]) -> None:
    for folder in (Path(each).resolve() for each in sets if each):
        # VOC's layout says which of its folders are read. Any other is read whole.
        if output.resolve().is_relative_to(folder) and not (folder / "JPEGImages").is_dir():
            raise InputError(f"{output} is in {folder}, where its files would pass for images and labels; move it")


def _lines(result: dict[str, Any]) -> Iterator[str]:
    yield f"The best model is that of epoch {int(result['best']['epoch'])}: {result['model']}"
    for title, figures in (("validation", result["best"]), ("test", result["test"])):
        if figures:
            yield f"{title}: AP {figures['AP']:.3f}, AP50 {figures['AP50']:.3f}"
            for each in (each for each in figures["per_class"] if each["AP"] is not None):
                yield f"  {each['name']}: AP {each['AP']:.3f}, AP50 {each['AP50']:.3f}, {each['objects']} objects"
