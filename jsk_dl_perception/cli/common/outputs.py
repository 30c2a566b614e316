"""What a command writes: checks of its output paths, and the `--json` flag.

`jsk-dl doctor` imports this module, so it must load neither NumPy nor OpenCV.
"""

import argparse
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.writing import (
    file_identity,
    is_stream,
    naming_write_errors,
    protect_inputs,
    refuse_existing,
    refuse_input,
    write_atomically,
)

#: In place of a file's name: standard output.
STDOUT = "-"


def check_writable(targets: Iterable[str | Path | None], inputs: Iterable[Path]) -> None:
    """Protect a command's inputs, and raise InputError if a target is one, is given twice or cannot be written.

    Every command that writes calls it before the work, so that a bad path is not found after an hour's run.
    """
    paths = [expand_path(target) for target in targets if target and target != STDOUT]
    # Listing the inputs may take a pass over a data set.
    protect_inputs(inputs if paths else ())
    seen = set()
    for path in paths:
        refuse_input(path)
        if file_identity(path) in seen and not is_stream(path):
            raise InputError(f"{path} is given for two outputs")
        seen.add(file_identity(path))
        _check_path(path)


def _check_path(path: Path) -> None:
    with naming_write_errors(path), suppress(FileNotFoundError, NotADirectoryError):
        # It fails for a name that is too long, or a loop of links.
        path.stat()
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    folder = next(parent for parent in path.parents if parent.exists())
    if not path.exists() and not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InputError(f"cannot write {path}: {folder} is no folder that you can write to")


def new_model_path(given: str, *suffixes: str) -> Path:
    """Return the path of a model file that is to be made. Raises InputError if it exists or has another suffix."""
    path = expand_path(given)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in {suffixes[0]}, or it could not be given as a model")
    refuse_existing(path)
    return path


def add_json_flag(parser: argparse._ActionsContainer, what: str = "result") -> None:
    """Add `--json` to a parser or to one of its groups."""
    parser.add_argument("--json", metavar="FILE", help=f"Write the {what} as JSON; - is standard output.")


def write_json(target: str | None, result: Mapping[str, object]) -> None:
    """Write the result to the target of `--json`, if there is one."""
    if not target:
        return
    text = json.dumps(result, indent=1, allow_nan=False)
    if target == STDOUT:
        print(text, flush=True)
    else:
        write_atomically(expand_path(target), f"{text}\n".encode())


def print_result(json_target: str | None, result: Mapping[str, object], lines: Iterable[str]) -> None:
    """Write the result as JSON if there is a target, and print the lines unless the JSON goes to standard output."""
    try:
        write_json(json_target, result)
    finally:
        if json_target != STDOUT:
            print("\n".join(lines), flush=True)


def write_each(writers: Iterable[Callable[[], None]]) -> None:
    """Call every writer, since one output that fails must not cost the others. Then raise the first failure."""
    failures: list[InputError | BrokenPipeError] = []
    for write in writers:
        try:
            write()
        except (InputError, BrokenPipeError) as error:
            failures.append(error)
    for failure in failures[1:]:
        logging.error("error: %s", failure)
    if failures:
        raise failures[0]
