"""Protocol Buffers' text format, as Caffe's .prototxt files and label maps use it.

The protobuf package can read it only with the whole schema, which differs from one fork of Caffe to the next.
"""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import MAX_NESTING, decode_text, read_text

_TOKEN = re.compile(r"""#.*|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[\w.+-]+|\S""")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")
_CLOSERS = {"{": "}", "<": ">"}
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


@dataclass
class Block:
    """The fields between two braces, each with its values and their lines. It remembers which fields were read."""

    path: Path
    line: int
    fields: dict[str, list[tuple["str | Block", int]]] = field(default_factory=dict)
    _read: set[str] = field(default_factory=set)

    def error(self, message: str, key: str | None = None) -> InputError:
        """An error that points at the key's line, or at the block's."""
        line = self.fields[key][0][1] if key is not None and self.fields.get(key) else self.line
        return InputError(f"{self.path.name} line {line}: {message}")

    def blocks(self, key: str) -> list["Block"]:
        """A repeated field of blocks."""
        self._read.add(key)
        found = [value for value, _ in self.fields.get(key, ()) if isinstance(value, Block)]
        if len(found) < len(self.fields.get(key, ())):
            raise self.error(f"{key} must be a block in braces", key)
        return found

    def block(self, key: str) -> "Block":
        """One block, which is empty if it is left out."""
        self._check_single(key)
        return next(iter(self.blocks(key)), Block(self.path, self.line))

    def texts(self, key: str) -> list[str]:
        """A repeated field of plain values."""
        self._read.add(key)
        found = [value for value, _ in self.fields.get(key, ()) if isinstance(value, str)]
        if len(found) < len(self.fields.get(key, ())):
            raise self.error(f"{key} must be a value, not a block", key)
        return found

    def text(self, key: str, default: str | None = None) -> str:
        """One plain value. Without a default it is required."""
        self._check_single(key)
        value = next(iter(self.texts(key)), default)
        if value is None:
            raise self.error(f"{key} is missing")
        return value

    def numbers(self, key: str, least: float = -1e9, most: float = 1e9) -> list[float]:
        """A repeated field of numbers."""
        values = []
        for text in self.texts(key):
            try:
                values.append(float(text.removesuffix("f")))
            except ValueError:
                values.append(math.nan)
            if not least <= values[-1] <= most:
                raise self.error(f"{key} must be a number from {least:g} to {most:g}, not {text[:60]!r}", key)
        return values

    def number(self, key: str, default: float, least: float = -1e9, most: float = 1e9) -> float:
        """One number."""
        self._check_single(key)
        return next(iter(self.numbers(key, least, most)), default)

    def integers(self, key: str, least: int = 1, most: int = 1 << 28) -> list[int]:
        """A repeated field of whole numbers."""
        values = self.numbers(key, least, most)
        if not all(value.is_integer() for value in values):
            raise self.error(f"{key} must be a whole number", key)
        return list(map(int, values))

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = 1 << 28) -> int:
        """One whole number. Without a default it is required."""
        self.text(key, None if default is None else "")
        return next(iter(self.integers(key, least, most)), default or 0)

    def flag(self, key: str, default: bool) -> bool:
        """One boolean."""
        value = self.text(key, str(default)).lower()
        if value not in _BOOLEANS:
            raise self.error(f"{key} must be true or false", key)
        return _BOOLEANS[value]

    def refuse_unread(self, harmless: Collection[str]) -> None:
        """Refuse the fields, at any depth, that nothing has read, since they may change the result."""
        for key, values in self.fields.items():
            if key not in self._read and key not in harmless:
                raise self.error(f"{key} is not supported here", key)
            for value, _ in values:
                if isinstance(value, Block) and key not in harmless:
                    value.refuse_unread(harmless)

    def _check_single(self, key: str) -> None:
        if len(self.fields.get(key, ())) > 1:
            raise self.error(f"{key} stands twice", key)


def read_prototxt(path: Path) -> Block:
    """The file's outermost fields."""
    lines = enumerate(read_text(path).split("\n"), 1)
    tokens = ((token, number) for number, line in lines for token in _tokens(line))
    return _Parser(path, tokens).block("", 1, 0)


def _tokens(line: str) -> Iterator[str]:
    for match in _TOKEN.finditer(line):
        if match[0][0] != "#" and match[0] not in ",;":
            yield match[0]


class _Parser:
    def __init__(self, path: Path, tokens: Iterator[tuple[str, int]]) -> None:
        self._path = path
        self._tokens = tokens
        self._line = 1

    def block(self, closer: str, line: int, depth: int) -> Block:
        block = Block(self._path, line)
        if depth > MAX_NESTING:
            raise block.error(f"it is nested more than {MAX_NESTING} deep")
        while (key := self._next()) != closer:
            if not key.isidentifier():
                raise self._unexpected(key, f"a field's name{closer and f' or the {closer} of line {line}'}")
            at = self._line
            token = self._next()
            values = block.fields.setdefault(key, [])
            if token == ":":
                token = self._next()
            elif token not in _CLOSERS:
                raise self._unexpected(token, f": or {{ after {key[:60]}")
            for each in iter(self._next, "]") if token == "[" else [token]:
                values.append((self._value(each, at, depth), at))
        return block

    def _value(self, token: str, line: int, depth: int) -> str | Block:
        if token in _CLOSERS:
            return self.block(_CLOSERS[token], line, depth + 1)
        if len(token) > 1 and token[0] in "\"'":
            # Writers escape each byte of a Japanese name in octal.
            data = _ESCAPE.sub(lambda m: bytes([int(m[1], 8)]) if len(m[1]) == 3 else m[1], token[1:-1].encode())
            return decode_text(data, f"{self._path}, line {line}: {token[:60]}")
        if not re.match(r"[\w.+-]", token):
            raise self._unexpected(token, "a value")
        return token

    def _next(self) -> str:
        token, self._line = next(self._tokens, ("", self._line))
        return token

    def _unexpected(self, token: str, expected: str) -> InputError:
        found = repr(token[:60]) if token else "the end; the file may be cut off"
        return Block(self._path, self._line).error(f"expected {expected}, but found {found}")
