"""What a command writes: checks of its output paths, and the `--json` flag.

`jsk-dl doctor` imports this module, so it must load neither NumPy nor OpenCV.
"""

import argparse
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path, naming_write_errors, write_atomically
from jsk_dl_perception.settings import DetectorSettings
from jsk_dl_perception.signals import CLEANUP_CALLBACKS, defer_stop

#: In place of a file's name: standard output.
STDOUT = "-"
_CLOSING_BRACKETS = b"\n]}\n"
_LOCK_WAIT_SECONDS = 0.1


def model_files(settings: DetectorSettings) -> list[Path]:
    """Return the files that the settings may name: the model, and the class names."""
    return [expand_path(given) for given in (settings.model, settings.label_names) if isinstance(given, str)]


def refuse_overwriting(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Raise InputError if an output is one of the inputs."""
    real_inputs = set(map(os.path.realpath, inputs))
    for path in outputs:
        if os.path.realpath(path) in real_inputs:
            raise InputError(f"{path} is an input and would be overwritten; write the output elsewhere")


def check_writable(targets: Iterable[str | None], inputs: Iterable[Path]) -> None:
    """Raise InputError if a target is an input, is given twice or cannot be written.

    Call it before the work, so that a bad path is not found after an hour's run.
    """
    paths = [expand_path(target) for target in targets if target and target != STDOUT]
    refuse_overwriting(inputs, paths)
    for path in paths:
        if paths.count(path) > 1:
            raise InputError(f"{path} is given for two outputs")
        if os.path.isdir(path):
            raise InputError(f"cannot write {path}: it is a folder")
        folder = next(parent for parent in path.parents if os.path.exists(parent))
        can_create = folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)
        if not os.path.exists(path) and not can_create:
            raise InputError(f"cannot write {path}: {folder} is no folder that you can write to")


def new_model_path(given: str, *suffixes: str) -> Path:
    """Return the path of a model file that is to be made. Raises InputError if it exists or has another suffix."""
    path = expand_path(given)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in {suffixes[0]}, or it could not be given as a model")
    if os.path.lexists(path):
        raise InputError(f"{path} exists; remove it, or choose another name")
    return path


def add_json_flag(parser: argparse._ActionsContainer, what: str = "result") -> None:
    """Add `--json` to a parser or to one of its groups."""
    parser.add_argument("--json", metavar="FILE", help=f"Write the {what} as JSON; - is standard output.")


def print_result(json_target: str | None, result: Mapping[str, object], lines: Iterable[str]) -> None:
    """Write the result as JSON if there is a target, and print the lines unless the JSON goes to standard output."""
    if json_target:
        text = json.dumps(result, indent=1, allow_nan=False)
        if json_target == STDOUT:
            print(text, flush=True)
            return
        write_atomically(expand_path(json_target), f"{text}\n".encode())
    print("\n".join(lines), flush=True)


@contextmanager
def json_stream(target: str, header: Mapping[str, object], key: str) -> Iterator[Callable[[object], None]]:
    """Write `header` with a list under `key`, and yield a function that appends an item to that list.

    The JSON is valid however the command ends.
    """
    with defer_stop():
        document = _GrowingDocument(target)
        CLEANUP_CALLBACKS.add(document.close)
        document.append(json.dumps({**header, key: []}).removesuffix("]}"))
    separator = "\n"

    def add(item: object) -> None:
        nonlocal separator
        text = separator + json.dumps(item)
        separator = ",\n"
        document.append(text)

    try:
        yield add
    finally:
        with defer_stop():
            document.close()
            CLEANUP_CALLBACKS.discard(document.close)


class _GrowingDocument:
    """JSON text whose last list is still growing.

    A file ends in the closing brackets after every write, so that it outlasts even a kill. A pipe gets them last.
    """

    def __init__(self, target: str) -> None:
        self._path = None if target == STDOUT else expand_path(target)
        with self._naming_errors():
            if self._path:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            else:
                self._descriptor = os.dup(sys.stdout.fileno())
        self._is_seekable = bool(self._path and self._path.is_file())
        #: The bytes before the closing brackets.
        self._length = 0
        self._lock = threading.Lock()
        self._is_open = True

    def append(self, text: str) -> None:
        """Add text in front of the closing brackets."""
        data = text.encode()
        with defer_stop(), self._lock, self._naming_errors():
            if not self._is_seekable:
                self._write(data)
                return
            try:
                os.lseek(self._descriptor, self._length, os.SEEK_SET)
                self._write(data + _CLOSING_BRACKETS)
            except OSError:
                # The disk is full. The brackets still fit where they stood.
                with suppress(OSError):
                    written = os.pwrite(self._descriptor, _CLOSING_BRACKETS, self._length)
                    os.ftruncate(self._descriptor, self._length + written)
                raise
            self._length += len(data)

    def close(self) -> None:
        """Finish the document. Any thread may call it, more than once."""
        # If the lock is held, a write is waiting for a reader, and so would this one.
        if not self._lock.acquire(timeout=_LOCK_WAIT_SECONDS):
            return
        try:
            if self._is_open:
                self._is_open = False
                with self._naming_errors(), open(self._descriptor, "wb", buffering=0):
                    if not self._is_seekable:
                        self._write(_CLOSING_BRACKETS)
        finally:
            self._lock.release()

    def _write(self, data: bytes) -> None:
        while data:
            written = os.write(self._descriptor, data)
            data = data[written:]

    def _naming_errors(self) -> AbstractContextManager[None]:
        return naming_write_errors(self._path) if self._path else nullcontext()
