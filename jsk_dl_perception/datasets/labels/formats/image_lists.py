"""Text files that list images, as Darknet and Ultralytics use them, and where YOLO keeps an image's labels."""

import os
from collections.abc import Iterator
from pathlib import Path

from jsk_dl_perception.datasets.labels.formats.parsing import MAX_FILE_BYTES, can_be_path
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path, read_text
from jsk_dl_perception.images.files import IMAGE_SUFFIXES

_MAX_QUOTED_LENGTH = 200
_MAX_FOLDER_DEPTH = 32


def read_list(path: Path) -> list[str]:
    """Return a list's lines without comments, quotes and empty cells, and with Windows's backslashes as slashes."""
    lines = [line.strip().strip('",;\t').replace("\\", "/") for line in read_text(path, MAX_FILE_BYTES).split("\n")]
    return [line for line in lines if line and not line.startswith("#")]


def find_listed_image(list_path: Path, line: str) -> Path:
    """Return the image that a line of a list names. Raises InputError if there is none."""
    if line.lower().endswith(IMAGE_SUFFIXES) and can_be_path(line):
        for candidate in _candidate_paths(list_path, line):
            if os.path.isfile(candidate):
                return expand_path(candidate)
    quoted = line[:_MAX_QUOTED_LENGTH]
    raise InputError(f"{list_path} lists {quoted!r}, which is no image file; give each image's path from that file")


def find_listed_labels(list_path: Path, line: str) -> Path | None:
    """Return the YOLO file for a line of a list, if there is one. The image itself need not be there."""
    if line.lower().endswith(IMAGE_SUFFIXES) and can_be_path(line):
        for candidate in _candidate_paths(list_path, line):
            file = find_yolo_file(expand_path(candidate) if ".." in candidate.parts else candidate)
            if file or os.path.isfile(candidate):
                return file
    return None


def _candidate_paths(list_path: Path, line: str) -> Iterator[Path]:
    """Yield the files that a line of a list may mean, the likeliest first."""
    # As in obj.data, a path starts wherever Darknet was run.
    for folder in list_path.parents:
        yield folder / line
    for ending in path_endings(line):
        for folder in list_path.parents[:2]:
            yield folder / ending


def path_endings(written: str) -> list[Path]:
    """Return the endings of a path, longest first. Of a path from another machine, only one of those holds here."""
    parts = [part for part in written.lstrip("./").split("/") if part]
    # Where `..` leads depends on the folder before it, so what follows it says nothing by itself.
    if ".." in parts:
        return []
    parts = parts[-_MAX_FOLDER_DEPTH:]
    return [Path(*parts[start:]) for start in range(len(parts))]


def yolo_labels_path(path: Path) -> Path:
    """Return the place of YOLO's labels that are kept apart: `labels` stands for the last folder of images."""
    parts = list(path.parts)
    if indices := [index for index, part in enumerate(parts) if part in ("images", "JPEGImages")]:
        parts[indices[-1]] = "labels"
    return Path(*parts)


def find_yolo_file(image: Path) -> Path | None:
    """Return an image's YOLO text file, which is beside it or in a folder `labels`, if there is one."""
    beside = image.with_suffix(".txt")
    return next(filter(os.path.isfile, (beside, yolo_labels_path(beside))), None)
