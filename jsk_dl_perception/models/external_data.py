"""Find the files in which an ONNX file keeps its tensors, without loading ONNX or reading the weights.

Protocol Buffers state each field's length, so all but the few fields that lead to a tensor's location are skipped.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from jsk_dl_perception.files import MAX_NESTING

# From onnx.proto: for each kind of message, the numbers and kinds of the fields that can hold a tensor.
_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {13: "external_data"},
}
_KEY_FIELD = 1
_VALUE_FIELD = 2
# The wire types: a number of any length, bytes with their length, and the sizes of the other two.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_PATH_BYTES = 4096
# A detector has under a tenth as many.
_MAX_FIELDS = 2_000_000
# A subgraph lies in an attribute of a node of a graph.
_MAX_DEPTH = 3 * MAX_NESTING


def external_data_files(path: Path) -> list[Path]:
    """Return an ONNX file's external data, sorted. Of a damaged file, return what comes before the damage.

    Raises OSError if it cannot be read.
    """
    locations = set()
    with path.open("rb") as file, suppress(ValueError):
        for location in _Scanner(file).locations("model", os.fstat(file.fileno()).st_size, depth=0):
            locations.add(location)
    return sorted({path.parent / location for location in locations if location and "\0" not in location})


class _Scanner:
    """Walks through a file's messages. Raises ValueError where they make no sense."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        # Asking the file would be a system call for each field.
        self._position = 0
        self._field_count = 0

    def locations(self, kind: str, end: int, depth: int) -> Iterator[str]:
        """Yield the locations in the message that lies between the file's position and `end`."""
        if depth > _MAX_DEPTH:
            raise ValueError("it is nested too deep")
        for number, length in self._fields(end):
            inner_kind = _FIELDS[kind].get(number)
            if inner_kind == "external_data":
                entry = self._read_entry(self._position + length)
                if entry.get(_KEY_FIELD) == b"location":
                    yield os.fsdecode(entry.get(_VALUE_FIELD, b""))
            elif inner_kind:
                yield from self.locations(inner_kind, self._position + length, depth + 1)

    def _read_entry(self, end: int) -> dict[int, bytes]:
        return {number: self._file.read(min(length, _MAX_PATH_BYTES)) for number, length in self._fields(end)}

    def _fields(self, end: int) -> Iterator[tuple[int, int]]:
        """Yield the number and the length of each field that states one, with the file's position at its content."""
        while self._position < end:
            self._field_count += 1
            number, wire_type = divmod(self._read_varint(), 8)
            if not number or self._field_count > _MAX_FIELDS:
                raise ValueError("it is no ONNX file")
            if wire_type == _VARINT:
                self._read_varint()
                continue
            length = self._read_varint() if wire_type == _LENGTH_DELIMITED else _FIXED_SIZES.get(wire_type)
            if length is None or self._position + length > end:
                raise ValueError("a field is damaged")
            field_end = self._position + length
            if wire_type == _LENGTH_DELIMITED:
                yield number, length
            self._position = self._file.seek(field_end)

    def _read_varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            # At the end of the file there is nothing to unpack, which is a ValueError.
            (byte,) = self._file.read(1)
            self._position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number is too long")
