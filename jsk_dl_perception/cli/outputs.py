"""The files that a command writes: checked before its work, and written whole."""

import argparse
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..paths import expand, write_whole
from .flags import refuse_overwriting


def new_file(given: str, *suffixes: str) -> Path:
    """The path of a model's file that is to be made."""
    path = expand(given)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in {suffixes[0]}, or it could not be given as a model")
    if os.path.lexists(path):
        raise InputError(f"{path} exists; remove it, or choose another name")
    return path


def check_writable(targets: Iterable[str | None], inputs: Iterable[Path], *settings: Mapping[str, Any]) -> None:
    """Find a bad output now, and not after an hour's run. The files that `settings` name are inputs too."""
    paths = [expand(target) for target in targets if target and target != "-"]
    named = (each[key] for each in settings for key in ("model", "label_names"))
    refuse_overwriting([*inputs, *(expand(given) for given in named if isinstance(given, str))], paths)
    for path in paths:
        if paths.count(path) > 1:
            raise InputError(f"{path} is given for two outputs")
        if os.path.isdir(path):
            raise InputError(f"cannot write {path}: it is a folder")
        folder = next(parent for parent in path.parents if os.path.exists(parent))
        if not os.path.exists(path) and not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
            raise InputError(f"cannot write {path}: {folder} is no folder that you can write to")


def put_out(options: argparse.Namespace, summary: Mapping[str, Any], lines: Iterable[str]) -> None:
    """Write the JSON, and print the lines unless that is where it goes."""
    text = json.dumps(summary, indent=1, allow_nan=False) if options.json else ""
    if options.json and options.json != "-":
        write_whole(expand(options.json), f"{text}\n".encode())
    print(text if options.json == "-" else "\n".join(lines), flush=True)
