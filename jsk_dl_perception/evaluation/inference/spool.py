"""`Spool`: a list of byte strings in a temporary file, so that a long run's masks do not fill the memory."""

import os
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.writing import write_all

# The spools of a process share one file, since a fleet has more recordings than a process may have open files.
_shared_file = weakref.WeakSet["_TemporaryFile"]()
_lock = threading.Lock()


class Spool:
    """Byte strings, which any thread may read. A pickle of it holds the strings themselves.

    Raises InputError if the temporary folder has no room for them.
    """

    def __init__(self, records: Iterable[bytes] = ()) -> None:
        self._file: _TemporaryFile | None = None
        self._starts = array("q")
        #: The length of each string.
        self.sizes = array("q")
        for record in records:
            self.append(record)

    def append(self, record: bytes) -> None:
        """Add a string at the end."""
        try:
            with _lock:
                self._file = self._file or next(iter(_shared_file), None) or _TemporaryFile()
                _shared_file.add(self._file)
                self._starts.append(self._file.append(record))
        except OSError as error:
            raise InputError(
                f"cannot keep the detections' shapes in a temporary file: {error.strerror}; "
                "set TMPDIR to a folder that has room"
            ) from None
        self.sizes.append(len(record))

    def __getitem__(self, index: int) -> bytes:
        size = self.sizes[index]
        assert self._file
        return os.pread(self._file.descriptor, size, self._starts[index])

    def __iter__(self) -> Iterator[bytes]:
        return (self[index] for index in range(len(self.sizes)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (list(self),)


class _TemporaryFile:
    """A file without a name, whose room is freed when its last spool goes, or the process is killed."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)

    def append(self, data: bytes) -> int:
        """Write at the end, and return where that was."""
        start = os.lseek(self.descriptor, 0, os.SEEK_END)
        write_all(self.descriptor, data)
        return start
