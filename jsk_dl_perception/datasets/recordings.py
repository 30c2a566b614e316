"""From the sources on a command line to bags, videos and sets of images."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jsk_dl_perception.datasets.bags.bag import METADATA, files_of, is_bag_file, stem
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.images.files import Source, find_sources, natural_sort_key


@dataclass(frozen=True)
class Recording:
    """One bag, one video, or the `images` below a folder."""

    path: Path
    kind: Literal["bag", "video", "images"]
    images: tuple[Source, ...] = ()

    @property
    def name(self) -> str:
        """Its name without a suffix."""
        return self.path.stem if self.kind == "video" else stem(self.path)

    @property
    def files(self) -> list[Path]:
        """The files that hold its frames."""
        return [image.path for image in self.images] or files_of(self.path)


def find_recordings(given: Sequence[str]) -> list[Recording]:
    """Each recording once. A folder of bags stands for those bags, and single images make one set together."""
    found = list[Recording]()
    loose = list[Path]()
    for text in given:
        path = expand_path(text)
        if not os.path.exists(path):
            raise InputError(f"{path}: no such bag, video, image or folder")
        if path.is_dir():
            found += _in_folder(path)
        elif not path.is_file():
            raise InputError(f"{path} is a camera or a pipe, which cannot be read twice; record it first")
        elif path.name == METADATA:
            found.append(Recording(path.parent, "bag"))
        elif Source(path, path).is_image:
            loose.append(path)
        else:
            found.append(Recording(path, "bag" if is_bag_file(path) else "video"))
    if loose:
        folder = Path(os.path.commonpath([path.parent for path in loose]))
        images = (Source(path, path.relative_to(folder)) for path in dict.fromkeys(loose))
        found.append(Recording(folder, "images", tuple(images)))
    return list(dict.fromkeys(found))


def find_recording(given: str) -> Recording:
    """For a command that takes only one."""
    found = find_recordings([given])
    if len(found) > 1:
        raise InputError(f"{expand_path(given)} holds {len(found)} bags; name one, such as {found[0].path}")
    return found[0]


def _in_folder(folder: Path) -> list[Recording]:
    bags = list[Path]()
    images = 0
    seen = set[str]()
    for name, folders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        # A link may lead to a folder that has been visited, or back up.
        if (real := os.path.realpath(name)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(each for each in folders if not each.startswith("."))
        files = [Path(name, each) for each in names if not each.startswith(".")]
        parts = list(filter(is_bag_file, files))
        if (METADATA in names and files_of(Path(name))) or _is_split(parts):
            bags.append(Path(name))
            folders.clear()
        else:
            bags += parts
            images += sum(Source(file, file).is_image for file in files)
    if bags and images:
        raise InputError(f"{folder} holds both images and bags, such as {bags[0]}; name the ones that you mean")
    if not bags and not images:
        raise InputError(f"{folder} holds no bags and no images")
    if bags:
        return [Recording(path, "bag") for path in sorted(bags, key=natural_sort_key)]
    return [Recording(folder, "images", tuple(find_sources([str(folder)])))]


def _unreadable(error: OSError) -> None:
    raise InputError(f"cannot read {error.filename}: {error.strerror}")


def _is_split(files: Sequence[Path]) -> bool:
    """Whether they are named as a recorder names the parts of one bag: x_0, x_1 and so on."""
    names = {stem(file) for file in files}
    starts = {re.sub(r"_\d+$", "", name) for name in names}
    return len(starts) == 1 and names == {f"{start}_{index}" for start in starts for index in range(len(names))}
