"""Recordings: finding the bags, videos and sets of images that a command line names, and naming their frames."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jsk_dl_perception.datasets.bags.bag import METADATA, bag_files, bag_name, is_bag_file, storage_files
from jsk_dl_perception.datasets.labels.annotations import format_stamp
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path, read_text, walk
from jsk_dl_perception.images.files import IMAGE_SUFFIXES, Source, find_sources, natural_sort_key
from jsk_dl_perception.settings import Setting

_MAX_PREFIX_LENGTH = 80
_FINGERPRINT_BYTES = 1 << 20
_SEQUENCE_INFO = "seqinfo.ini"
_MAX_SEQUENCE_INFO_BYTES = 1 << 20
_STATED_FRAME_RATE = re.compile(r"^[^\S\n]*frameRate[^\S\n]*[=:]([^;#\n]*)", re.IGNORECASE | re.MULTILINE)
FRAME_RATE = Setting(
    "frame_rate",
    "float",
    None,
    f"Frames a second. Unset: a bag's stamps, a video's own, and for images that of {_SEQUENCE_INFO}, or else 30.",
    limits=(0.001, 1000),
)


@dataclass(frozen=True)
class Recording:
    """One bag, one video, or a set of images below one folder."""

    path: Path
    kind: Literal["bag", "video", "images"]
    images: tuple[Source, ...] = ()

    @property
    def name(self) -> str:
        """Its name without a suffix."""
        return self.path.stem if self.kind == "video" else bag_name(self.path)

    @property
    def files(self) -> list[Path]:
        """Every file that is read."""
        return bag_files(self.path) if self.kind == "bag" else [*self.frame_files, *self.sequence_files]

    @property
    def sequence_files(self) -> list[Path]:
        """The files that state the frame rates of its folders of images."""
        folders = dict.fromkeys(image.path.parent for image in self.images)
        return list(dict.fromkeys(filter(None, map(_find_sequence_info, folders))))

    @property
    def frame_files(self) -> list[Path]:
        """The files that hold its frames, without a bag's metadata and logs."""
        return [image.path for image in self.images] or storage_files(self.path)


def fingerprint(files: Sequence[Path], topic: str | None = None) -> str:
    """Return a digest that tells recordings of one name apart, wherever they are moved.

    It is of each file's size, start and end, since a bag may be too large to read twice.
    """
    digest = hashlib.sha256(repr(topic).encode())
    for path in files:
        # Whoever reads the frames reports a file that is missing.
        with suppress(OSError), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(b"%d " % size + file.read(_FINGERPRINT_BYTES))
            file.seek(max(file.tell(), size - _FINGERPRINT_BYTES))
            digest.update(file.read())
    return digest.hexdigest()[:16]


def _find_sequence_info(folder: Path) -> Path | None:
    """Return the file that describes a folder of images. MOTChallenge has it beside the folder."""
    return next(filter(os.path.isfile, (folder / _SEQUENCE_INFO, folder.parent / _SEQUENCE_INFO)), None)


def stated_frame_rate(folder: Path) -> float | None:
    """Return the frame rate that a seqinfo.ini states for a folder of images. Raises InputError for a bad one."""
    path = _find_sequence_info(folder)
    stated = _STATED_FRAME_RATE.search(read_text(path, _MAX_SEQUENCE_INFO_BYTES)) if path else None
    try:
        rate: float | None = FRAME_RATE.parse(stated[1].strip().strip("\"'") if stated else None)
    except InputError as error:
        raise InputError(f"{path}: {error}; correct its frameRate, or give --frame-rate") from None
    return rate


def find_recordings(given: Sequence[str]) -> list[Recording]:
    """Return the recordings at these paths, each once. Raises InputError for a path that has none.

    A folder of bags stands for those bags, and single images make one set together.
    """
    recordings: list[Recording] = []
    single_images: list[Path] = []
    for text in given:
        path = expand_path(text)
        if not os.path.exists(path):
            raise InputError(f"{path}: no such bag, video, image or folder")
        if path.is_dir():
            recordings += _find_in_folder(path)
        elif not path.is_file():
            raise InputError(f"{path} is a camera or a pipe, which cannot be read twice; record it first")
        elif path.name == METADATA:
            recordings.append(Recording(path.parent, "bag"))
        elif _is_image(path):
            single_images.append(path)
        else:
            recordings.append(Recording(path, "bag" if is_bag_file(path) else "video"))
    if single_images:
        folder = Path(os.path.commonpath([path.parent for path in single_images]))
        images = (Source(path, path.relative_to(folder)) for path in dict.fromkeys(single_images))
        recordings.append(Recording(folder, "images", tuple(images)))
    return list(dict.fromkeys(recordings))


def find_recording(given: str) -> Recording:
    """Return the recording at this path. Raises InputError if there is none, or more than one."""
    recordings = find_recordings([given])
    if len(recordings) > 1:
        raise InputError(f"{expand_path(given)} holds {len(recordings)} bags; name one, such as {recordings[0].path}")
    return recordings[0]


def _find_in_folder(folder: Path) -> list[Recording]:
    """Return the bags at any depth of a folder, or its images as one recording."""
    bags: list[Path] = []
    has_images = False
    for current, subfolders, files in walk(folder):
        parts = [file for file in files if is_bag_file(file)]
        if (current / METADATA in files and storage_files(current)) or _are_parts_of_one_bag(parts):
            bags.append(current)
            subfolders.clear()
        else:
            bags += parts
            has_images = has_images or any(map(_is_image, files))
    if bags and has_images:
        raise InputError(f"{folder} holds both images and bags, such as {bags[0]}; name the ones that you mean")
    if bags:
        return [Recording(path, "bag") for path in sorted(bags, key=natural_sort_key)]
    if has_images:
        return [Recording(folder, "images", tuple(find_sources([str(folder)])))]
    raise InputError(f"{folder} holds no bags and no images")


def _is_image(path: Path) -> bool:
    return Source(path, path).is_image


def _are_parts_of_one_bag(files: Sequence[Path]) -> bool:
    """Return whether the files are named as a recorder names the parts of a split bag: x_0, x_1 and so on."""
    names = {bag_name(file) for file in files}
    prefixes = {re.sub(r"_\d+$", "", name) for name in names}
    if len(prefixes) != 1:
        return False
    (prefix,) = prefixes
    return names == {f"{prefix}_{index}" for index in range(len(names))}


class FrameNamer:
    """Gives the names under which frames are saved as images, and by which label files are joined back to them.

    It must be given a recording's frames in order, since it numbers those that share a stamp.
    """

    def __init__(self, recording: Recording, topic: str | None) -> None:
        self._recording = recording
        self._stamp_counts = Counter[int]()
        self._prefix = re.sub(r"\W+", "_", topic or recording.name).strip("_")[-_MAX_PREFIX_LENGTH:] or "frame"

    def names(self, index: int, stamp: int, tag: str) -> list[str]:
        """Return the frame's own name, without a suffix, and then those that other tools give it."""
        if self._recording.kind == "images":
            return [tag]
        if self._recording.kind == "video":
            return [f"{self._prefix}_{index:06d}", f"frame_{index:06d}"]
        own_name = f"{self._prefix}_{format_stamp(stamp).replace('.', '_')}"
        if self._stamp_counts[stamp]:
            own_name += f"_{self._stamp_counts[stamp]}"
        self._stamp_counts[stamp] += 1
        names = [own_name, format_stamp(stamp), str(stamp)]
        # In a bag that `jsk-dl pack` made of images, the frame_id is the image's name.
        if tag.lower().endswith(IMAGE_SUFFIXES):
            names.append(tag)
        return names
