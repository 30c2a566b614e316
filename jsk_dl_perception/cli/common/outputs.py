"""The files that a command writes: checked before its work, and written whole."""

import argparse
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from jsk_dl_perception.cli.common.flags import refuse_overwriting
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path, naming_write_errors, write_atomically
from jsk_dl_perception.signals import CLEANUP_CALLBACKS, defer_stop

# `--json FILE`: written as results come, and valid however the command ends.

_END = b"\n]}\n"


class _Document:
    """A file always ends in the closing brackets, so that it outlasts even a kill. A pipe gets them last."""

    def __init__(self, target: str) -> None:
        self._path = None if target == "-" else expand_path(target)
        with self._naming_errors():
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            self._file = os.open(self._path, flags, 0o666) if self._path else os.dup(sys.stdout.fileno())
        self._is_file = bool(self._path and self._path.is_file())
        self._length = 0
        self._lock = threading.Lock()
        self._open = True

    def append(self, text: str) -> None:
        data = text.encode()
        with defer_stop(), self._lock, self._naming_errors():
            if not self._is_file:
                self._write(data)
                return
            try:
                os.lseek(self._file, self._length, os.SEEK_SET)
                self._write(data + _END)
            except OSError:
                # The disk is full. The brackets still fit where they stood.
                with suppress(OSError):
                    os.ftruncate(self._file, self._length + os.pwrite(self._file, _END, self._length))
                raise
            self._length += len(data)

    def close(self) -> None:
        # If the lock is held, a write is waiting for a reader, and so would this one.
        if not self._lock.acquire(timeout=0.1):
            return
        try:
            if self._open:
                self._open = False
                with self._naming_errors(), open(self._file, "wb", buffering=0):
                    self._write(b"" if self._is_file else _END)
        finally:
            self._lock.release()

    def _write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._file, data) :]

    def _naming_errors(self) -> AbstractContextManager[None]:
        return naming_write_errors(self._path) if self._path else nullcontext()


@contextmanager
def json_stream(target: str, head: dict[str, Any], key: str) -> Iterator[Callable[[Any], None]]:
    """Write `head` with a list under `key`, whose items are given one by one. The target `-` is standard output."""
    with defer_stop():
        document = _Document(target)
        CLEANUP_CALLBACKS.add(document.close)
        document.append(json.dumps({**head, key: []}).removesuffix("]}"))
    separator = "\n"

    def add(item: Any) -> None:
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


def add_json_flag(parser: Any, what: str = "result") -> None:
    """The flag that says where the JSON goes."""
    parser.add_argument("--json", metavar="FILE", help=f"Write the {what} as JSON; - is standard output.")


def new_file(given: str, *suffixes: str) -> Path:
    """The path of a model's file that is to be made."""
    path = expand_path(given)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in {suffixes[0]}, or it could not be given as a model")
    if os.path.lexists(path):
        raise InputError(f"{path} exists; remove it, or choose another name")
    return path


def check_writable(targets: Iterable[str | None], inputs: Iterable[Path], *settings: Mapping[str, Any]) -> None:
    """Find a bad output now, and not after an hour's run. The files that `settings` name are inputs too."""
    paths = [expand_path(target) for target in targets if target and target != "-"]
    named = (each[key] for each in settings for key in ("model", "label_names"))
    refuse_overwriting([*inputs, *(expand_path(given) for given in named if isinstance(given, str))], paths)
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
        write_atomically(expand_path(options.json), f"{text}\n".encode())
    print(text if options.json == "-" else "\n".join(lines), flush=True)
