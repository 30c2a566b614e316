"""What the readers of label files share: JSON and XML within limits, errors that name the place, and class names."""

import io
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.files import expand_path, files_below, read_text
from jsk_dl_perception.images.encodings import check_size
from jsk_dl_perception.images.files import natural_sort_key

MAX_FILE_BYTES = 2 << 30
_MAX_PATH_LENGTH = 4096
#: Ends the refusal of a format that is not read.
EXPORT_ADVICE = "from a labelling tool, choose the export COCO, Pascal VOC or YOLO"


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Return a JSON file's content. Raises InputError."""
    text = read_text(path, MAX_FILE_BYTES)
    try:
        return json.loads(text, object_hook=object_hook)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid JSON: {one_line(error)}") from None


def read_xml(path: Path) -> ElementTree.Element:
    """Return an XML file's root element. Raises InputError."""
    # As text, because Expat refuses the encodings that editors declare, and a blank line before them.
    text = read_text(path, MAX_FILE_BYTES).lstrip()
    # A few lines of entities can stand for gigabytes, and not every Expat stops that.
    if "<!ENTITY" in text:
        raise InputError(f"{path} declares XML entities, which no label format has")
    try:
        return ElementTree.fromstring(text)
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{path} is not valid XML: {one_line(error)}") from None


def decode_png(data: bytes) -> NDArray[Any]:
    """Return a PNG's values as they are stored, so a palette's indices and not its colours. Raises ValueError."""
    try:
        # From memory, since Pillow asks a file for as many bytes as a damaged chunk states.
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            check_size(*image.size)
            return np.asarray(image)
    except UnidentifiedImageError:
        raise ValueError("it is no PNG") from None
    # The errors of Pillow's reader have no common base.
    except Exception as error:
        raise ValueError(one_line(error)) from None


def child_text(element: ElementTree.Element, path: str) -> str:
    """Return the text of an element below this one, which is empty if there is none."""
    return (element.findtext(path) or "").strip()


@contextmanager
def naming_faults(where: str) -> Iterator[None]:
    """Turn what a missing value, or one of the wrong kind, raises in the block into an InputError about `where`."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{where} has no {error}") from None
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{where} cannot be read: {one_line(error)}") from None


def parse_list(value: object) -> list[Any]:
    """Return a value that must be a list. Raises TypeError, since text or a map would be iterated without complaint."""
    if not isinstance(value, list):
        raise TypeError(f"{value!r:.60} is no list")
    return value


def parse_name(value: object) -> str:
    """Return a class name, which a file may give as a number. Raises ValueError for anything else."""
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"{value!r:.60} is no name")
    return str(value)


def parse_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return the frame size that a file states, or None if it leaves that empty or 0."""
    size = int(float(width or 0)), int(float(height or 0))
    return size if all(size) else None


def parse_sigmas(written: object, keypoint_count: int, where: str, problems: list[str]) -> list[float] | None:
    """Return OKS's sigmas, or None if there are none. Bad ones only go to `problems`: boxes do not need them."""
    if not written:
        return None
    with suppress(OverflowError, TypeError, ValueError):
        sigmas = [float(sigma) for sigma in parse_list(written)]
        if len(sigmas) == keypoint_count and all(0 < sigma < math.inf for sigma in sigmas):
            return sigmas
    problems.append(f"{where} must be {keypoint_count} positive numbers, one for each keypoint; not used")
    return None


def can_be_path(text: str) -> bool:
    """Return whether the operating system would take a text as a path."""
    return 0 < len(text) < _MAX_PATH_LENGTH and "\0" not in text


def image_path(written: str, label_file: Path) -> str:
    """Return the path by which a label file names an image. Any `..` is followed, if that leads to a file."""
    written = written.strip()
    if ".." in written:
        path = label_file.parent / written.replace("\\", "/")
        if os.path.isfile(path):
            return str(expand_path(path))
    return written


def class_name(number: int, names: Sequence[str] | None, where: str, first: int = 0) -> str:
    """Return the name of a class that a file gives by number, or the number as text if there are no names.

    The file counts classes from `first`. Raises InputError, which starts with `where`, for a number without a name.
    """
    if names is None:
        return str(number)
    if not 0 <= number - first < len(names):
        raise InputError(f"{where}: class {number} has no name; there are {len(names)}, numbered from {first}")
    return names[number - first] or str(number)


def first_file(folders: Iterable[Path], file_names: Sequence[str]) -> Path | None:
    """Return the first of these files that one of the folders holds, if there is one."""
    candidates = (folder / file_name for folder in folders for file_name in file_names)
    return next(filter(os.path.isfile, candidates), None)


def files_by_suffix(path: Path, suffixes: Sequence[str]) -> dict[str, list[Path]]:
    """Return, for each suffix, the sorted files at any depth of a folder that are not hidden, or the file itself."""
    files = files_below(path) if path.is_dir() else [path]
    return {
        suffix: sorted((file for file in files if file.suffix.lower() == suffix), key=natural_sort_key)
        for suffix in suffixes
    }
