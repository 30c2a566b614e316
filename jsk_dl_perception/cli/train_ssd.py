"""`train_ssd.py`: `jsk-dl train` with the flags and the defaults of jsk_perception's script."""

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path

from jsk_dl_perception.cli import train
from jsk_dl_perception.cli.common.flags import add_flags
from jsk_dl_perception.cli.common.outputs import add_json_flag
from jsk_dl_perception.cli.main import run_command
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.training.config import GROUPS, SSD_SIDES

_DEFAULTS = {"model": "ssd512", "batch_size": 8}
# These go by jsk_perception's names here.
_RENAMED = ("model", "val", "dataset_type", "device", "batch_size", "max_epoch")


def main(arguments: Sequence[str] | None = None) -> int:
    """0: done; 1: it failed; 2: bad input."""
    return run_command(_parser, arguments)


def _parser(_: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="train_ssd.py", description="Train SSD on your labels.", allow_abbrev=False)
    add = parser.add_argument
    add("--train-dataset-dir", dest="data", metavar="FOLDER", help="With class_names.txt, JPEGImages/ and the labels.")
    add("--val-dataset-dir", dest="val", metavar="FOLDER", help="Unset: a fifth of the training set.")
    add("--dataset-type", choices=("instance", "bbox"), help="Unset: instance, if the folder has such maps.")
    add("--model-name", dest="model", choices=SSD_SIDES, help=f"Default: {_DEFAULTS['model']}.")
    add("--gpu", type=int, metavar="N", help="-1 is the CPU. Default: 0.")
    add("--batch-size", metavar="N", help=f"Default: {_DEFAULTS['batch_size']}.")
    add("--max-epoch", metavar="N", help=GROUPS["schedule"]["max_epoch"].help)
    add("--out-dir", dest="output", metavar="FOLDER", help="Unset: a new folder in $ROS_HOME/learning_logs.")
    group = parser.add_argument_group("as for jsk-dl train")
    group.add_argument("--resume", action="store_true", help="Go on from the checkpoint in --out-dir.")
    add_json_flag(group)
    add_flags(group, (each for settings in GROUPS.values() for each in settings.values() if each.name not in _RENAMED))
    parser.set_defaults(run=_run)
    return parser


def _run(options: argparse.Namespace) -> int:
    if not (options.output if options.resume else options.data):
        raise InputError("--resume needs the run's --out-dir" if options.resume else "give --train-dataset-dir")
    logs = Path(os.environ.get("ROS_HOME") or "~/.ros", "learning_logs")
    options.output = options.output or str(logs / time.strftime("%Y%m%d-%H%M%S"))
    options.device = None if options.gpu is None else "cpu" if options.gpu < 0 else f"cuda:{options.gpu}"
    has_maps = options.data and not options.labels and (expand_path(options.data) / "SegmentationObject").is_dir()
    options.defaults = _DEFAULTS | ({"dataset_type": "instance"} if has_maps else {})
    return train.run(options)
