"""A parser of Protocol Buffers' text format, as Caffe's .prototxt files and label maps use it.

The protobuf package can read it only with the whole schema, which differs from one fork of Caffe to the next.
"""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import MAX_NESTING, decode_text, read_text

# A comment, a string in either kind of quotes, a word or a number, or any other character.
_TOKEN = re.compile(r"""#.*|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[\w.+-]+|\S""")
_ESCAPE = re.compile(rb"\\(?:(?P<octal>[0-3][0-7]{2})|(?P<character>.))")
_CLOSERS = {"{": "}", "<": ">"}
_END = ""
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_MAX_NUMBER = 1e9
_MAX_INTEGER = 1 << 28


class _Entry(NamedTuple):
    #: A plain value is decoded only when it is read, so that a stray byte in an unused one does no harm.
    value: "bytes | Block"
    line: int


@dataclass
class Block:
    """The fields between two braces. It remembers which of them were read.

    The methods that read a field raise InputError, which gives the line, for a value of the wrong kind or range.
    """

    path: Path
    line: int
    #: Any field may be repeated.
    fields: dict[str, list[_Entry]] = field(default_factory=dict)
    _read: set[str] = field(default_factory=set)

    def error(self, message: str, key: str | None = None) -> InputError:
        """Return an error that points at the key's line, or at the block's."""
        line = self.fields[key][0].line if key is not None and self.fields.get(key) else self.line
        return InputError(f"{self.path.name} line {line}: {message}")

    def blocks(self, key: str) -> list["Block"]:
        """Read a repeated field of blocks."""
        blocks = []
        for value, _ in self._read_entries(key):
            if not isinstance(value, Block):
                raise self.error(f"{key} must be a block in braces", key)
            blocks.append(value)
        return blocks

    def block(self, key: str) -> "Block":
        """Read one block, which is empty if it is left out."""
        self._check_single(key)
        blocks = self.blocks(key)
        return blocks[0] if blocks else Block(self.path, self.line)

    def texts(self, key: str) -> list[str]:
        """Read a repeated field of plain values."""
        texts = []
        for value, line in self._read_entries(key):
            if isinstance(value, Block):
                raise self.error(f"{key} must be a value, not a block", key)
            texts.append(decode_text(value, f"{self.path} line {line}: {key}"))
        return texts

    def text(self, key: str, default: str | None = None) -> str:
        """Read one plain value. Without a default it is required."""
        self._check_single(key)
        texts = self.texts(key)
        if texts:
            return texts[0]
        if default is None:
            raise self.error(f"{key} is missing")
        return default

    def numbers(self, key: str, least: float = -_MAX_NUMBER, most: float = _MAX_NUMBER) -> list[float]:
        """Read a repeated field of numbers."""
        numbers = []
        for text in self.texts(key):
            try:
                number = float(text.removesuffix("f"))
            except ValueError:
                number = math.nan
            if not least <= number <= most:
                raise self.error(f"{key} must be a number from {least:g} to {most:g}, not {text[:60]!r}", key)
            numbers.append(number)
        return numbers

    def number(self, key: str, default: float, least: float = -_MAX_NUMBER, most: float = _MAX_NUMBER) -> float:
        """Read one number."""
        self._check_single(key)
        numbers = self.numbers(key, least, most)
        return numbers[0] if numbers else default

    def integers(self, key: str, least: int = 1, most: int = _MAX_INTEGER) -> list[int]:
        """Read a repeated field of whole numbers."""
        numbers = self.numbers(key, least, most)
        if not all(number.is_integer() for number in numbers):
            raise self.error(f"{key} must be a whole number", key)
        return list(map(int, numbers))

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = _MAX_INTEGER) -> int:
        """Read one whole number. Without a default it is required."""
        self._check_single(key)
        integers = self.integers(key, least, most)
        if integers:
            return integers[0]
        if default is None:
            raise self.error(f"{key} is missing")
        return default

    def flag(self, key: str, default: bool) -> bool:
        """Read one boolean."""
        text = self.text(key, str(default)).lower()
        if text not in _BOOLEANS:
            raise self.error(f"{key} must be true or false", key)
        return _BOOLEANS[text]

    def refuse_unread(self, harmless: Collection[str]) -> None:
        """Raise InputError for a field, at any depth, that nothing has read, since it may change the result."""
        for key, entries in self.fields.items():
            if key in harmless:
                continue
            if key not in self._read:
                raise self.error(f"{key} is not supported here", key)
            for entry in entries:
                if isinstance(entry.value, Block):
                    entry.value.refuse_unread(harmless)

    def _read_entries(self, key: str) -> list[_Entry]:
        self._read.add(key)
        return self.fields.get(key, [])

    def _check_single(self, key: str) -> None:
        if len(self.fields.get(key, ())) > 1:
            raise self.error(f"{key} stands twice", key)


def read_prototxt(path: Path) -> Block:
    """Return the file's outermost fields. Raises InputError, which gives the line, for bad syntax."""
    return _Parser(path).parse_block(closer=_END, line=1, depth=0)


def _tokenize(text: str) -> Iterator[tuple[str, int]]:
    """Yield each token with its line's number, without comments and separators."""
    for number, line in enumerate(text.split("\n"), 1):
        for match in _TOKEN.finditer(line):
            token = match[0]
            if not token.startswith("#") and token not in (",", ";"):
                yield token, number


def _unescape(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape["octal"], 8)]) if escape["octal"] else escape["character"]


class _Parser:
    """A recursive descent parser over one file's tokens."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tokens = _tokenize(read_text(path))
        self._line = 1

    def parse_block(self, closer: str, line: int, depth: int) -> Block:
        """Parse the fields of a block that was opened on `line`, up to the token `closer`."""
        block = Block(self._path, line)
        if depth > MAX_NESTING:
            raise block.error(f"it is nested more than {MAX_NESTING} deep")
        while (key := self._next_token()) != closer:
            if not key.isidentifier():
                or_closer = "" if closer == _END else f" or the {closer} of line {line}"
                raise self._unexpected(key, f"a field's name{or_closer}")
            block.fields.setdefault(key, []).extend(self._parse_field(key, depth))
        return block

    def _parse_field(self, key: str, depth: int) -> list[_Entry]:
        """Parse what follows a field's name: one value, or a list of them in brackets."""
        line = self._line
        token = self._next_token()
        if token == ":":
            token = self._next_token()
        elif token not in _CLOSERS:
            raise self._unexpected(token, f": or {{ after {key[:60]}")
        first_tokens = iter(self._next_token, "]") if token == "[" else [token]
        return [_Entry(self._parse_value(first, line, depth), line) for first in first_tokens]

    def _parse_value(self, token: str, line: int, depth: int) -> bytes | Block:
        if token in _CLOSERS:
            return self.parse_block(_CLOSERS[token], line, depth + 1)
        if len(token) > 1 and token[0] in "\"'":
            # Writers escape each byte of a Japanese name in octal.
            return _ESCAPE.sub(_unescape, token[1:-1].encode())
        if not re.match(r"[\w.+-]", token):
            raise self._unexpected(token, "a value")
        return token.encode()

    def _next_token(self) -> str:
        token, self._line = next(self._tokens, (_END, self._line))
        return token

    def _unexpected(self, token: str, expected: str) -> InputError:
        found = "the end; the file may be cut off" if token == _END else repr(token[:60])
        return Block(self._path, self._line).error(f"expected {expected}, but found {found}")
