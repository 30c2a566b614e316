"""The syntax of Darknet's .cfg files."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import read_text
from jsk_dl_perception.models.limits import MAX_LAYERS

# Options that change nothing while they are 0.
_SWITCHES = frozenset(
    {
        *("antialiasing", "binary", "cbn", "classfix", "coordconv", "dontload", "dontloadscales", "flipped", "log"),
        *("maxpool_depth", "reverse", "scale_wh", "xnor"),
    }
)


@dataclass
class Section:
    """One `[kind]` and its options, each with its line. It remembers which options were read."""

    path: Path
    kind: str
    line: int
    options: dict[str, tuple[str, int]] = field(default_factory=dict)
    _read: set[str] = field(default_factory=set)

    def error(self, message: str, key: str | None = None) -> InputError:
        """An error that points at the key's line, or at the section's."""
        line = self.options[key][1] if key in self.options else self.line
        return InputError(f"{self.path.name} line {line}: {message}")

    def text(self, key: str, default: str | None = None) -> str:
        """An option as it is written. Without a default it is required."""
        self._read.add(key)
        if key in self.options:
            return self.options[key][0]
        if default is None:
            raise self.error(f"[{self.kind}] needs {key}")
        return default

    def numbers(self, key: str, default: str | None = None) -> list[float]:
        """An option that lists numbers."""
        text = self.text(key, default)
        try:
            values = [float(part) for part in text.rstrip(",").split(",")]
        except ValueError:
            values = [math.nan]
        if not all(abs(value) < 1e30 for value in values):
            raise self.error(f"{key} must be numbers, not {text!r}", key)
        return values

    def number(self, key: str, default: float, least: float, most: float) -> float:
        """An option that is one number."""
        value, *others = self.numbers(key, str(default))
        if others or not least <= value <= most:
            raise self.error(f"{key} must be a number from {least} to {most}, not {self.text(key, '')!r}", key)
        return value

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = 1 << 20) -> int:
        """An option that is one whole number."""
        value, *others = self.numbers(key, None if default is None else str(default))
        if others or not value.is_integer() or not least <= value <= most:
            raise self.error(f"{key} must be a whole number from {least} to {most}, not {self.text(key, '')!r}", key)
        return int(value)

    whole = integer  # TEMPORARY

    def flag(self, key: str) -> bool:
        """An option that is 0 or 1, and 0 if it is left out."""
        return bool(self.integer(key, 0, least=0))

    def refuse_unread(self, harmless: Collection[str]) -> None:
        """Refuse the options that nothing has read, since they may change the result."""
        for key, (value, _) in self.options.items():
            if key not in self._read and key not in harmless and not (key in _SWITCHES and value == "0"):
                raise self.error(f"{key}={value} in [{self.kind}] is not supported", key)


def read_cfg(path: Path) -> list[Section]:
    """The file's sections, of which the first is `[net]`."""
    return parse_cfg(read_text(path), path)


def as_cfg(sections: Iterable[Section]) -> str:
    """The sections in the plainest form, which every reader of cfgs takes."""
    return "\n".join(
        f"[{section.kind}]\n" + "".join(f"{key}={value}\n" for key, (value, _) in section.options.items())
        for section in sections
    )


def parse_cfg(text: str, path: Path) -> list[Section]:
    """As `read_cfg`. The path is for messages."""
    sections: list[Section] = []
    for number, raw in enumerate(text.split("\n"), 1):
        line = "".join(re.split("[#;]", raw)[0].split())
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(path, line[1:-1], number))
        elif equals and sections:
            # Of two equal keys, Darknet takes the first.
            sections[-1].options.setdefault(key, (value, number))
        elif line:
            raise InputError(f"{path.name} line {number}: expected [section] or key=value, not {raw.strip()[:60]!r}")
    if not sections or sections[0].kind not in ("net", "network"):
        raise InputError(f"{path.name} is no Darknet cfg: it does not start with [net]")
    if len(sections) > MAX_LAYERS:
        raise sections[MAX_LAYERS].error(f"it has more than the limit of {MAX_LAYERS} layers")
    return sections
