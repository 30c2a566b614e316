"""Standard output that reports a failure to write as any other output does."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.writing import naming_write_errors


class CheckedStdout:
    """Stands in for `sys.stdout`, and raises InputError if that cannot be written."""

    def __init__(self, stdout: TextIO) -> None:
        self._stdout = stdout

    def write(self, text: str) -> int:
        """Write text, which may stay in a buffer."""
        with self._naming_errors():
            return self._stdout.write(text)

    def flush(self) -> None:
        """Write what is in the buffer."""
        with self._naming_errors():
            self._stdout.flush()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stdout, name)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            with naming_write_errors("standard output"):
                yield
        except (InputError, BrokenPipeError):
            # Python would try the same text again when it exits, and fail with a traceback.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stdout.fileno())
            raise
