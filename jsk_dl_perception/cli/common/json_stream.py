"""JSON that is written as a command goes along, and is valid however that ends."""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from jsk_dl_perception.cli.common.outputs import STDOUT
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.signals import CLEANUP_CALLBACKS, defer_stop
from jsk_dl_perception.writing import is_stream, naming_write_errors, open_in_place, write_all

_CLOSING_BRACKETS = b"\n]}\n"
_LOCK_WAIT_SECONDS = 0.1


@contextmanager
def json_stream(target: str, header: Mapping[str, object], key: str) -> Iterator[Callable[[object], None]]:
    """Write `header` with a list under `key`, and yield a function that appends an item to that list."""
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
        path = None if target == STDOUT else expand_path(target)
        self._name = path or "standard output"
        self._descriptor = open_in_place(path) if path else os.dup(sys.stdout.fileno())
        self._is_seekable = bool(path and not is_stream(path))
        #: The bytes before the closing brackets.
        self._length = 0
        self._lock = threading.Lock()
        self._is_open = True

    def append(self, text: str) -> None:
        """Add text in front of the closing brackets."""
        data = text.encode()
        with defer_stop(), self._lock, naming_write_errors(self._name):
            if not self._is_seekable:
                write_all(self._descriptor, data)
                return
            try:
                os.lseek(self._descriptor, self._length, os.SEEK_SET)
                write_all(self._descriptor, data + _CLOSING_BRACKETS)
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
                with naming_write_errors(self._name), open(self._descriptor, "wb", buffering=0):
                    if not self._is_seekable:
                        write_all(self._descriptor, _CLOSING_BRACKETS)
        finally:
            self._lock.release()
