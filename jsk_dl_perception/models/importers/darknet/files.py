"""Read and write Darknet's two files.

A .cfg has sections in brackets, each with lines of `key=value`. A .weights has a header, and then float32 numbers in
the order of the cfg's layers.
"""

import math
import re
import struct
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import read_text
from jsk_dl_perception.models.limits import MAX_LAYERS

# Options that change nothing while they are 0.
_HARMLESS_WHEN_ZERO = frozenset(
    {
        *("antialiasing", "binary", "cbn", "classfix", "coordconv", "dontload", "dontloadscales", "flipped", "log"),
        *("maxpool_depth", "reverse", "scale_wh", "xnor"),
    }
)
_MAX_NUMBER = 1e30
_MAX_INTEGER = 1 << 20

#: Returns the array of a name and a shape. It is called in the file's order.
WeightSource = Callable[[str, tuple[int, ...]], NDArray[np.float32]]
# The major and minor version, the revision, and the count of images seen, which grew to 8 bytes in version 0.2.
_HEADER = struct.Struct("<3iq")
_OLD_HEADER = struct.Struct("<4i")
_VERSION = struct.Struct("<2i")
_DTYPE = np.dtype("<f4")


@dataclass
class Section:
    """One `[kind]` and its options. It remembers which of them were read.

    The methods that read an option raise InputError, which gives the line, for a value of the wrong kind or range.
    """

    path: Path
    kind: str
    line: int
    #: Each option's text and line.
    options: dict[str, tuple[str, int]] = field(default_factory=dict)
    _read: set[str] = field(default_factory=set)

    def error(self, message: str, key: str | None = None) -> InputError:
        """Return an error that points at the key's line, or at the section's."""
        line = self.options[key][1] if key in self.options else self.line
        return InputError(f"{self.path.name} line {line}: {message}")

    def text(self, key: str, default: str | None = None) -> str:
        """Read an option as it is written. Without a default it is required."""
        self._read.add(key)
        if key in self.options:
            return self.options[key][0]
        if default is None:
            raise self.error(f"[{self.kind}] needs {key}")
        return default

    def numbers(self, key: str, default: str | None = None) -> list[float]:
        """Read an option that lists numbers. The default is written as in a cfg; without one it is required."""
        text = self.text(key, default)
        try:
            values = [float(part) for part in text.rstrip(",").split(",")]
        except ValueError:
            values = [math.nan]
        if not all(abs(value) < _MAX_NUMBER for value in values):
            raise self.error(f"{key} must be numbers, not {text!r}", key)
        return values

    def number(self, key: str, default: float, least: float, most: float) -> float:
        """Read an option that is one number."""
        value, *others = self.numbers(key, str(default))
        if others or not least <= value <= most:
            raise self.error(f"{key} must be a number from {least} to {most}, not {self.text(key, '')!r}", key)
        return value

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = _MAX_INTEGER) -> int:
        """Read an option that is one whole number. Without a default it is required."""
        value, *others = self.numbers(key, None if default is None else str(default))
        if others or not value.is_integer() or not least <= value <= most:
            raise self.error(f"{key} must be a whole number from {least} to {most}, not {self.text(key, '')!r}", key)
        return int(value)

    def flag(self, key: str) -> bool:
        """Read an option that is 0 or 1, and 0 if it is left out."""
        return bool(self.integer(key, 0, least=0))

    def refuse_unread(self, harmless: Collection[str]) -> None:
        """Raise InputError for an option that nothing has read, since it may change the result."""
        for key, (value, _) in self.options.items():
            is_harmless = key in harmless or (key in _HARMLESS_WHEN_ZERO and value == "0")
            if key not in self._read and not is_harmless:
                raise self.error(f"{key}={value} in [{self.kind}] is not supported", key)


def read_cfg(path: Path) -> list[Section]:
    """Return the file's sections, of which the first is `[net]`. Raises InputError for bad syntax."""
    return parse_cfg(read_text(path), path)


def parse_cfg(text: str, path: Path) -> list[Section]:
    """Return the sections of a cfg's text, as `read_cfg` does. The path is for messages."""
    sections: list[Section] = []
    for number, written in enumerate(text.split("\n"), 1):
        without_comment = re.split("[#;]", written)[0]
        line = "".join(without_comment.split())
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(path, line[1:-1], number))
        elif equals and sections:
            # Of two equal keys, Darknet takes the first.
            sections[-1].options.setdefault(key, (value, number))
        elif line:
            raise InputError(
                f"{path.name} line {number}: expected [section] or key=value, not {written.strip()[:60]!r}"
            )
    if not sections or sections[0].kind not in ("net", "network"):
        raise InputError(f"{path.name} is no Darknet cfg: it does not start with [net]")
    if len(sections) > MAX_LAYERS:
        raise sections[MAX_LAYERS].error(f"it has more than the limit of {MAX_LAYERS} layers")
    return sections


def as_cfg(sections: Iterable[Section]) -> str:
    """Return the text of a cfg in the plainest form, which every reader of cfgs takes."""
    lines = []
    for section in sections:
        lines.append(f"[{section.kind}]")
        lines += [f"{key}={value}" for key, (value, _) in section.options.items()]
        lines.append("")
    return "\n".join(lines)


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
