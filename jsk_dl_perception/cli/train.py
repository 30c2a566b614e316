"""`jsk-dl train`: SSD or YOLO for your own classes."""

import argparse
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from jsk_dl_perception.cli.common.flags import add_flags
from jsk_dl_perception.cli.common.outputs import add_json_flag, check_writable, print_result
from jsk_dl_perception.errors import InputError, require_extra
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.models.model_files import model_files
from jsk_dl_perception.training.checkpoints import MaskScores, Scores
from jsk_dl_perception.training.config import GROUPS, SETTINGS, make_config
from jsk_dl_perception.training.fallback import train
from jsk_dl_perception.training.run_folder import RunFolder, TrainingResult
from jsk_dl_perception.writing import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to its parser."""
    parser.add_argument("data", nargs="?", metavar="DATA", help=SETTINGS["data"].help)
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER", help="For the model and the checkpoints.")
    parser.add_argument("--resume", action="store_true", help="Go on from that folder's checkpoint, if it has one.")
    add_json_flag(parser)
    for title, settings in GROUPS.items():
        add_flags(parser.add_argument_group(title), settings.values())


def run(options: argparse.Namespace, defaults: Mapping[str, object] | None = None) -> int:
    """Train, and print the best model's scores. `defaults` take the place of the settings' own in a new run."""
    require_extra("train", "torch", "matplotlib", "pycocotools", "rosbags", "mcap", "jinja2")
    # It needs the readers of the extra.
    from jsk_dl_perception.training.data.splits import find_splits

    folder = RunFolder(expand_path(options.output))
    with folder.locked() as lock:
        checkpoint = folder.checkpoint_to_resume(options.resume)
        config = make_config(vars(options), checkpoint.config if checkpoint else None, defaults or {})
        _check_outside_data(folder.path, map(Path, filter(None, (config.data, config.labels, config.val, config.test))))
        splits = find_splits(config)
        _check_outside_data(folder.path, splits.places)
        weights = [expand_path(config.weights)] if config.weights else []
        check_writable([options.json, *folder.model_files], [*splits.files, *model_files(config.model), *weights])
        result = train(config, folder, resume=checkpoint is not None, lock=lock)
        write_atomically(folder.result, json.dumps(result, indent=1).encode() + b"\n")
    print_result(options.json, result, _summary(result))
    return 0


def _check_outside_data(output: Path, places: Iterable[Path]) -> None:
    for place in places:
        folder = place.resolve()
        # VOC's layout says which of its folders are read. Any other is read whole.
        if output.resolve().is_relative_to(folder) and not (folder / "JPEGImages").is_dir():
            raise InputError(f"{output} is in {folder}, where its files would pass for images and labels; move it")


def _summary(result: TrainingResult) -> Iterator[str]:
    yield f"The best model is that of epoch {int(result['best']['epoch'])}: {result['model']}"
    notes = result["metrics_notes"]
    for title, scores, note in (("validation", result["best"], notes["val"]), ("test", result["test"], notes["test"])):
        if scores:
            yield from _score_lines(title, scores, note)
            if masks := scores.get("masks"):
                yield from _score_lines(f"{title}, masks", masks, note)


def _score_lines(title: str, scores: Scores | MaskScores, note: str | None) -> Iterator[str]:
    yield f"{title}: AP {scores['AP']:.3f}, AP50 {scores['AP50']:.3f}" + (f" ({note})" if note else "")
    for row in scores["per_class"]:
        if row["AP"] is not None:
            yield f"  {row['name']}: AP {row['AP']:.3f}, AP50 {row['AP50']:.3f}, {row['objects']} objects"
