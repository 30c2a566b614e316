"""Float arrays from an .npz file. Each header is checked before its data is read, and nothing is ever unpickled."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ..errors import InputError, one_line


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    # zipfile, zlib and NumPy's header reader raise a dozen kinds of error for a damaged archive.
    except Exception as error:
        raise InputError(f"it is cut off or no .npz file ({one_line(error)}); copy it again") from None


class Npz:
    """An open archive."""

    def __init__(self, file: IO[bytes]) -> None:
        with _naming_damage():
            self._archive = zipfile.ZipFile(file)
        self.names = {name.removesuffix(".npy") for name in self._archive.namelist() if name.endswith(".npy")}

    def shape(self, name: str) -> tuple[int, ...]:
        """An array's shape."""
        with self._open(name) as (_, shape, _, _):
            return shape

    def read(self, name: str, *expected: int) -> NDArray[np.float32]:
        """An array that must have this shape."""
        with self._open(name) as (member, shape, by_columns, dtype):
            if shape != expected:
                raise InputError(f"its array {name} has the shape {list(shape)}, not {list(expected)}")
            values = np.frombuffer(member.read(math.prod(shape) * dtype.itemsize), dtype)
            return values.reshape(shape, order="F" if by_columns else "C").astype(np.float32, copy=False)

    @contextmanager
    def _open(self, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[Any]]]:
        if name not in self.names:
            raise InputError(f"it has no array {name}")
        with _naming_damage(), self._archive.open(f"{name}.npy") as member:
            if npy.read_magic(member) != (1, 0):
                raise ValueError(f"{name} is not in version 1 of the format")
            shape, by_columns, dtype = npy.read_array_header_1_0(member)
            if dtype.kind != "f":
                raise InputError(f"its array {name} holds {dtype}, not floats; pickled objects are never loaded")
            yield member, shape, by_columns, dtype
