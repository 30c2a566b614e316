"""`--json FILE`: written as results come, and valid however the command ends."""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from ..paths import expand, writing
from ..stopping import CLOSERS, uninterrupted

_END = b"\n]}\n"


class _Document:
    """A file always ends in the closing brackets, so that it outlasts even a kill. A pipe gets them last."""

    def __init__(self, target: str) -> None:
        self._path = None if target == "-" else expand(target)
        with self._naming_errors():
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            self._file = os.open(self._path, flags, 0o666) if self._path else os.dup(sys.stdout.fileno())
        self._is_file, self._length = bool(self._path and self._path.is_file()), 0
        self._lock, self._open = threading.Lock(), True

    def append(self, text: str) -> None:
        data = text.encode()
        with uninterrupted(), self._lock, self._naming_errors():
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
        return writing(self._path) if self._path else nullcontext()


@contextmanager
def json_stream(target: str, head: dict[str, Any], key: str) -> Iterator[Callable[[Any], None]]:
    """Write `head` with a list under `key`, whose items are given one by one. The target `-` is standard output."""
    with uninterrupted():
        document = _Document(target)
        CLOSERS.add(document.close)
        document.append(json.dumps({**head, key: []}).removesuffix("]}"))
    separator = "\n"

    def add(item: Any) -> None:
        nonlocal separator
        text, separator = separator + json.dumps(item), ",\n"
        document.append(text)

    try:
        yield add
    finally:
        with uninterrupted():
            document.close()
            CLOSERS.discard(document.close)


def add_json_flag(parser: Any, what: str = "result") -> None:
    """The flag that says where the JSON goes."""
    parser.add_argument("--json", metavar="FILE", help=f"Write the {what} as JSON; - is standard output.")
