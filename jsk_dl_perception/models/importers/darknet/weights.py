"""Read and write Darknet's .weights: a header, then float32 numbers in the order of the cfg's layers."""

import math
import struct
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError

#: Returns the array of a name and a shape. It is called in the file's order.
WeightSource = Callable[[str, tuple[int, ...]], NDArray[np.float32]]
# The major and minor version, the revision, and the count of images seen, which grew to 8 bytes in version 0.2.
_HEADER = struct.Struct("<3iq")
_OLD_HEADER = struct.Struct("<4i")
_VERSION = struct.Struct("<2i")
_DTYPE = np.dtype("<f4")


class Weights:
    """A .weights file, which hands its numbers out in order."""

    def __init__(self, path: Path) -> None:
        self._data = path.read_bytes()
        major, minor = _VERSION.unpack_from(self._data.ljust(_VERSION.size, b"\0"))
        self._offset = _HEADER.size if major * 10 + minor >= 2 else _OLD_HEADER.size

    @property
    def remaining(self) -> float:
        """How many numbers have not been taken. It has a fraction if the file ends inside one."""
        return (len(self._data) - self._offset) / _DTYPE.itemsize

    def take(self, _name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Return the next numbers, or a placeholder past the file's end. It is a `WeightSource`."""
        count = math.prod(shape)
        start = self._offset
        self._offset += count * _DTYPE.itemsize
        if self._offset > len(self._data):
            # Reading goes on, so that the error can give the size that the whole cfg needs.
            return np.zeros((1,) * len(shape), np.float32)
        return np.frombuffer(self._data, _DTYPE, count, start).reshape(shape)

    def check_all_taken(self, cfg: Path) -> None:
        """Raise InputError unless exactly the file's numbers have been taken."""
        if self._offset != len(self._data):
            raise InputError(
                f"it has {len(self._data)} bytes, but {cfg.name} needs {self._offset}; "
                "the file is cut off or belongs to another cfg"
            )


def as_weights(arrays: Iterable[NDArray[np.float32]]) -> bytes:
    """Return a file of version 0.2 that has seen no image, so that Darknet starts its own schedule from it."""
    return b"".join([_HEADER.pack(0, 2, 0, 0), *(array.astype(_DTYPE).tobytes() for array in arrays)])
