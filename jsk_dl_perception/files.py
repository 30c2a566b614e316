"""Files: expanding users' paths, walking folders, and reading text and YAML within limits."""

import hashlib
import json
import os
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from jsk_dl_perception.errors import InputError

MAX_TEXT_BYTES = 1 << 20
MAX_NESTING = 32
_MAX_PIPED_BYTES = 64 << 20
_MAX_YAML_VALUES = 200_000
# In the indentation, after a list's dash, or after a key's colon.
_OTHER_SPACE_AS_SYNTAX = re.compile(
    r"^ *(?:-|(?:- +)?[\w.]+:)?(?P<space>[\u00a0\u2000-\u200a\u202f\u3000])", re.MULTILINE
)


def expand_path(given: str | os.PathLike[str], base: Path | None = None) -> Path:
    """Return an absolute path from one that may be relative to `base`, or start with `~` or `package://`."""
    text = os.fspath(given)
    if "\0" in text:
        raise InputError(f"{text!r} is not a path")
    if not text.startswith("package://"):
        return _without_parent_steps(((base or Path()) / os.path.expanduser(text)).absolute())
    package, _, rest = text.removeprefix("package://").partition("/")
    # The ament index is read directly, since only the nodes may import ROS.
    for prefix in filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)):
        if Path(prefix, "share/ament_index/resource_index/packages", package).is_file():
            return _without_parent_steps(Path(prefix, "share", package, rest))
    raise InputError(f"{text}: no ROS package {package!r} is on AMENT_PREFIX_PATH; source its workspace")


def _without_parent_steps(path: Path) -> Path:
    """Remove each `..` as the operating system follows it: after a link, it leads to the parent of the target."""
    result = Path()
    for part in path.parts:
        if part != "..":
            result /= part
        elif os.path.islink(result):
            result = Path(os.path.realpath(result)).parent
        else:
            result = result.parent
    return result


def walk(top: Path) -> Iterator[tuple[Path, list[str], list[Path]]]:
    """Yield each folder, its subfolders' names and its files, as `os.walk` does.

    It follows links, visits each folder once and leaves out what is hidden. Raises InputError for an unreadable folder.
    """

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    # Links wait until the real folders are done, so that a folder keeps its own name where a link leads to it too.
    waiting = deque([top])
    visited = set()
    while waiting:
        for name, subfolders, file_names in os.walk(waiting.popleft(), onerror=refuse):
            folder = Path(name)
            real_path = os.path.realpath(folder)
            if real_path in visited:
                subfolders.clear()
                continue
            visited.add(real_path)
            subfolders[:] = sorted(each for each in subfolders if not each.startswith("."))
            yield folder, subfolders, [folder / each for each in file_names if not each.startswith(".")]
            waiting += [folder / each for each in subfolders if os.path.islink(folder / each)]


def files_below(folder: Path) -> list[Path]:
    """Return the files that `walk` finds at any depth of a folder, in no particular order."""
    return [file for _, _, files in walk(folder) for file in files]


def decode_text(data: bytes, origin: object) -> str:
    """Decode UTF-8, or the UTF-16 that Windows tools save. Raises InputError, which names `origin`, for a bad byte."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{origin} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Return a text file's content, without a byte order mark and with LF line endings. Raises InputError."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if path.is_file():
                data = file.read() if size <= limit else b""
            else:
                # A pipe or a device states no size, and `read` takes all the memory that it is asked for.
                limit = min(limit, _MAX_PIPED_BYTES)
                data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if max(size, len(data)) > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 20} MiB for a text file")
    text = decode_text(data, path)
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _TextLoader(yaml.BaseLoader):
    """A YAML loader with size limits. Every scalar stays a string, so a class named `no` or `007` keeps its name."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._values = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        # An alias counts as all that it stands for, since a few lines of them can stand for billions of values.
        before = self._values
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise yaml.YAMLError(f"it is nested more than {MAX_NESTING} deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._values += self._sizes.get(id(node), 1) if is_alias else 1
        self._sizes.setdefault(id(node), self._values - before)
        if self._values > _MAX_YAML_VALUES:
            raise yaml.YAMLError(f"it holds more than {_MAX_YAML_VALUES} values")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            ((duplicate, _),) = Counter(key.value for key, _ in node.value).most_common(1)
            raise yaml.YAMLError(f"the key {duplicate!r} stands twice")
        return mapping


def read_yaml(path: Path) -> Any:
    """Return a YAML file's content as dicts, lists and strings. Raises InputError."""
    text = read_text(path)
    _refuse_other_spaces(text, path)
    try:
        return yaml.load(text, _TextLoader)
    # An escape such as \UFFFFFFFF gets past the scanner's own checks.
    except (OverflowError, RecursionError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _refuse_other_spaces(text: str, path: Path) -> None:
    """Raise InputError for a space that YAML takes for a letter, where it is meant as syntax.

    Text that is copied from a web page has them. Such a file is often valid YAML with another meaning.
    """
    if match := _OTHER_SPACE_AS_SYNTAX.search(text):
        line = text.count("\n", 0, match.end()) + 1
        name = unicodedata.name(match["space"]).lower()
        raise InputError(f"{path}, line {line}: the {name} (U+{ord(match['space']):04X}) must be a plain space in YAML")


def checksum(*paths: Path) -> str:
    """Return the sha256 of these files, one after another."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(1 << 18):
                digest.update(chunk)
    return digest.hexdigest()
