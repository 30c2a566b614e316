"""A copy of a model's files in memory, from which any worker can load the model, whatever has become of the files.

The worker makes it at the first load and passes it to each client of that model. All of them share its one set of
pages, which has no name and is freed with its last holder.
"""

import os
import shutil
import weakref
from collections.abc import Iterable, Sequence
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from jsk_dl_perception.processes import open_memory_file
from jsk_dl_perception.worker.shared_buffer import is_sealed, seal


class ModelCopy:
    """Sealed memory files in the order of `Descriptor.files`. They are closed when the last reference goes."""

    def __init__(self, files: Sequence[FileIO]) -> None:
        """Take over the files. Raises OSError or ValueError unless they are sealed."""
        self._files = files
        # While a `__del__` closed the files, another thread could still get this object from a weak reference.
        weakref.finalize(self, _close_all, files).atexit = False
        if not all(is_sealed(file.fileno()) for file in files):
            raise ValueError("the copy of the model is not sealed")

    @classmethod
    def of(cls, sources: Iterable[BinaryIO]) -> "ModelCopy":
        """Copy the content of open files. Raises OSError."""
        files = []
        for source in sources:
            files.append(open_memory_file("jsk_dl_model"))
            # A buffered writer, unlike a plain one, writes all that it is given or raises.
            with open(files[-1].fileno(), "wb", closefd=False) as target:
                shutil.copyfileobj(source, target)
            seal(files[-1].fileno(), read_only=True)
        return cls(files)

    @property
    def descriptors(self) -> list[int]:
        """The file descriptors, to send to another process."""
        return [file.fileno() for file in self._files]

    @property
    def paths(self) -> list[Path]:
        """The paths by which this process can open the files."""
        return [Path(f"/proc/self/fd/{descriptor}") for descriptor in self.descriptors]

    @property
    def inode(self) -> int:
        """A number that tells this copy from another, in every process that holds it."""
        return os.fstat(self.descriptors[0]).st_ino


def _close_all(files: Iterable[FileIO]) -> None:
    for file in files:
        file.close()
