"""Tell one version of a model's files from another, without reading them."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.descriptor import Descriptor
from jsk_dl_perception.models.model_files import external_data_of
from jsk_dl_perception.worker.protocol import ModelChangedError

# Longer than a tick of the clock that file systems use, and than the pause between two writes of a copy.
_SETTLE_SECONDS = 0.2


class FileStamp:
    """The state of some files, and of the links that lead to them, at the time when it was made."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        statuses = [status for path in paths for status in _statuses(path)]
        # `cp -p` and package builders set the time of modification, but nothing can set the time of change.
        states = [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
        self.text = hashlib.sha256(repr(states).encode()).hexdigest()
        self._changed_at = max((status.st_ctime for status in statuses), default=0.0)

    @classmethod
    def of_network(cls, descriptor: Descriptor) -> "FileStamp":
        """Return the stamp of the files that an importer reads. Raises InputError if they cannot be read."""
        try:
            # Reading a pipe would hold up every other client's loading.
            if not all(stat.S_ISREG(path.stat().st_mode) for path in descriptor.files):
                raise InputError(f"{descriptor.weights} and its config must be ordinary files")
            return cls([*descriptor.files, *external_data_of(descriptor)])
        except OSError as error:
            raise InputError(f"cannot read {error.filename or descriptor.weights}: {error.strerror}") from None

    def is_current(self) -> bool:
        """Return whether the files are still the same."""
        return FileStamp(self.paths).text == self.text

    def check_current(self) -> None:
        """Raise ModelChangedError unless the files are still the same."""
        if not self.is_current():
            raise ModelChangedError(f"{self.paths[0]} or a file that goes with it has changed while it was read")

    def wait_until_settled(self) -> None:
        """If a file has only just changed, wait a moment, so that a write which is under way shows as a change."""
        age = time.time() - self._changed_at
        # A robot's clock may be years behind its files.
        if abs(age) < _SETTLE_SECONDS:
            time.sleep(_SETTLE_SECONDS - max(age, 0))


def _statuses(path: Path) -> Iterator[os.stat_result]:
    """Yield the status of an ordinary file and of its links. A pipe, which changes as it is read, gives none."""
    with suppress(OSError):
        status = path.stat()
        if stat.S_ISREG(status.st_mode):
            yield status
            yield from _link_statuses(path)


def _link_statuses(path: Path) -> Iterator[os.stat_result]:
    """Yield the status of each link on a path. It shows a link that was pointed elsewhere and then back."""
    for part in (path, *path.parents):
        # The links to a process's own descriptors are made anew as they are looked at.
        if part.is_symlink() and not part.parent.resolve().is_relative_to("/proc"):
            yield part.lstat()
            yield from _link_statuses(part.parent.resolve() / part.readlink())
