"""Paths as users write them, and the text files behind them."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from .errors import InputError


def expand(given: str | os.PathLike[str], base: Path | None = None) -> Path:
    """An absolute path from one that may be relative to `base`, or start with `~` or `package://`."""
    text = os.fspath(given)
    if "\0" in text:
        raise InputError(f"{text!r} is not a path")
    if not text.startswith("package://"):
        return Path(os.path.abspath((base or Path()) / os.path.expanduser(text)))
    package, _, rest = text.removeprefix("package://").partition("/")
    # The ament index is read directly, since only the nodes may import ROS.
    for prefix in filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)):
        if Path(prefix, "share/ament_index/resource_index/packages", package).is_file():
            return Path(prefix, "share", package, rest)
    raise InputError(f"{text}: no ROS package {package!r} is on AMENT_PREFIX_PATH; source its workspace")


def read_text(path: Path) -> str:
    """A text file's content, with any byte order mark removed and every line ending in LF."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar a string, so that a class named `no` or `007` keeps its name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = [key.value for key, _ in node.value]
        if len(mapping) < len(keys):
            raise yaml.YAMLError(f"the key {max(keys, key=keys.count)!r} stands twice")
        return mapping


def read_yaml(path: Path) -> Any:
    """A YAML file's content as dicts, lists and strings."""
    try:
        return yaml.load(read_text(path), _TextLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Create a file's folder, and name the file in any error from writing it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
