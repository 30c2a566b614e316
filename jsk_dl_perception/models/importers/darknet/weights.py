"""Darknet's .weights: a header, then float32 numbers in the order of the cfg's layers."""

import math
import struct
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError

#: Gives the array of a name and a shape. It is asked in the file's order.
Source = Callable[[str, tuple[int, ...]], NDArray[np.float32]]


class Weights:
    """Hands the numbers out in order."""

    def __init__(self, path: Path) -> None:
        data = path.read_bytes()
        major, minor = struct.unpack_from("<2i", data.ljust(8, b"\0"))
        # The count of images seen grew from 4 bytes to 8 in version 0.2.
        self._offset = 20 if major * 10 + minor >= 2 else 16
        self._data = data

    @property
    def remaining(self) -> float:
        """How many numbers have not been taken."""
        return (len(self._data) - self._offset) / 4

    @property
    def left(self) -> float:
        """TEMPORARY."""
        return self.remaining

    def take(self, _: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """The next numbers."""
        count = math.prod(shape)
        start = self._offset
        self._offset += 4 * count
        if self._offset > len(self._data):
            # Reading goes on, so that the error can give the size that the whole cfg needs.
            return np.zeros((1,) * len(shape), np.float32)
        return np.frombuffer(self._data, "<f4", count, start).reshape(shape)

    def check_used_up(self, cfg: Path) -> None:
        """Raise unless exactly all have been taken."""
        if self._offset != len(self._data):
            raise InputError(
                f"it has {len(self._data)} bytes, but {cfg.name} needs {self._offset}; "
                "the file is cut off or belongs to another cfg"
            )


def as_weights(arrays: Iterable[NDArray[np.float32]]) -> bytes:
    """A file of version 0.2 that has seen no image, so that Darknet starts its own schedule from it."""
    return b"".join([struct.pack("<3iq", 0, 2, 0, 0), *(array.astype("<f4").tobytes() for array in arrays)])
