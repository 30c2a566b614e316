"""The manifest of a folder that `jsk-dl extract` made: which frame each image is, and why it was chosen.

It is JSON Lines, and is only ever appended to. docs/extract.md describes its records.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Any

from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.files import read_text

#: No reader takes a file with this suffix for labels.
MANIFEST_NAME = "extracted.jsonl"
FORMAT_VERSION = 1
_MAX_BYTES = 1 << 30


@dataclass(frozen=True)
class ExtractedImage:
    """An image that the folder has or once had. One that was found there, and not written, has no `source`."""

    #: Its path below the folder of images.
    image: str
    #: The frame's own name, without folders and suffix. The file has another if that was taken.
    name: str
    #: A digest of its pixels. It is empty if only its labels were found.
    pixels: str = ""
    #: The index in `Manifest.class_lists` of the classes that were looked for.
    class_list: int = 0
    #: The recording's path at the time.
    recording: str = ""
    #: The fingerprint of the bag's topic, the video or the image file.
    source: str = ""
    #: Its index in a bag or a video, or its path in a folder of images.
    frame: int | str = ""
    #: Why `--best` chose it.
    reasons: Sequence[str] = ()

    @property
    def stem(self) -> str:
        """Its path below the folder of images, without the suffix."""
        return without_suffix(self.image)


def without_suffix(path: str) -> str:
    """Return a POSIX or Windows path as a POSIX one without the suffix, which an image and its labels share."""
    return os.path.splitext(path.replace("\\", "/"))[0]


@dataclass
class Manifest:
    """What a manifest's records add up to."""

    label_format: str = ""
    #: The classes that each run looked for.
    class_lists: list[list[str]] = field(default_factory=list)
    #: By their stems.
    images: dict[str, ExtractedImage] = field(default_factory=dict)
    #: The fingerprints of the bags and videos that were read, and the paths of the folders of images.
    sources: set[str] = field(default_factory=set)
    #: The stems of the latest images, whose labels may not have been written before a kill.
    unsaved: list[str] = field(default_factory=list)
    #: Whether the last line is not whole, as after a power loss.
    is_cut_off: bool = False

    def apply(self, record: dict[str, Any]) -> None:
        """Take in the next record. Raises KeyError, TypeError or ValueError for a bad one."""
        if "format_version" in record:
            if record["format_version"] != FORMAT_VERSION:
                raise ValueError(f"only format_version {FORMAT_VERSION} is known, not {record['format_version']!r:.20}")
            self.label_format = str(record["format"])
        elif "classes" in record:
            self.class_lists.append(_texts(record["classes"]))
        elif "sources" in record:
            self.sources.update(_texts(record["sources"]))
        elif "image" in record:
            image = self._parse_image(record)
            if image.source and image.stem not in self.images:
                self.unsaved.append(image.stem)
            self.images[image.stem] = image
        elif "saved" in record:
            for stem in _texts(record.get("except", [])):
                self.images.pop(stem, None)
            self.unsaved.clear()

    def _parse_image(self, record: dict[str, Any]) -> ExtractedImage:
        if "name" not in record:
            raise ValueError("the image has no name")
        keys = {each.name for each in fields(ExtractedImage)}
        image = ExtractedImage(**{key: value for key, value in record.items() if key in keys})
        _texts([image.image, image.name, image.pixels, image.recording, image.source])
        if not isinstance(image.frame, int | str):
            raise TypeError("its frame is neither a number nor a path")
        path = PurePosixPath(image.image)
        if path.is_absolute() or ".." in path.parts:
            raise ValueError("its image is outside the folder")
        if not isinstance(image.class_list, int) or not 0 <= image.class_list < len(self.class_lists):
            raise ValueError("there is no such class_list")
        return image

    def find(self, path: str) -> ExtractedImage | None:
        """Return the image that has this path or a label file of this path, whatever folders stand before it."""
        parts = without_suffix(path).split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        return next(filter(None, map(self.images.get, endings)), None)


def _texts(value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise TypeError(f"{value!r:.60} is no list of texts")
    return value


def read_manifest(path: Path) -> Manifest:
    """Read a manifest. Raises InputError, which names the line at fault."""
    manifest = Manifest()
    lines = read_text(path, _MAX_BYTES).split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            manifest.apply(json.loads(line))
        except json.JSONDecodeError as error:
            if number < len(lines):
                raise InputError(f"{path}, line {number} is not valid JSON: {error.msg}") from None
            manifest.is_cut_off = True
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            raise InputError(f"{path}, line {number} cannot be read: {one_line(error)}") from None
    return manifest


def read_manifest_if_whole(path: Path | None, problems: list[str]) -> Manifest | None:
    """Return a manifest, if there is one. Labels can be used without, so a bad one is only added to `problems`."""
    try:
        return read_manifest(path) if path else None
    except InputError as error:
        problems.append(f"{error}; that file is not used")
        return None
