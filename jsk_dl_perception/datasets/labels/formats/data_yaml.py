"""Ultralytics' data.yaml, which names a YOLO data set's classes, its kind of rows, and the images of its splits."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsk_dl_perception.datasets.labels.formats.image_lists import (
    find_listed_labels,
    find_yolo_file,
    path_endings,
    read_list,
    yolo_labels_path,
)
from jsk_dl_perception.datasets.labels.formats.parsing import can_be_path, files_by_suffix, parse_sigmas
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path, read_yaml
from jsk_dl_perception.images.files import IMAGE_SUFFIXES
from jsk_dl_perception.models.limits import MAX_CLASSES
from jsk_dl_perception.models.names import parse_name_list

YAML_SUFFIXES = (".yaml", ".yml")
#: The keys of each split. CVAT writes its subsets' names, such as `Train`, `Validation` and `default`.
_SPLIT_KEYS = {"train": ("train", "default"), "val": ("val", "valid", "validation"), "test": ("test",)}
_NULL = ("", "null", "~", "None")
_MAX_KEYPOINTS = 10_000
_MAX_QUOTED_LENGTH = 200


def is_data_yaml(path: Path) -> bool:
    """Return whether a path is that of a YAML file."""
    return path.suffix.lower() in YAML_SUFFIXES and not path.is_dir()


class DataYaml:
    """The content of a data.yaml. Each part raises InputError when it is asked for and is wrong.

    Its `download` script is never run.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        content = read_yaml(path)
        # A file of nothing but names may be a list.
        keys = content if isinstance(content, dict) else {"names": content}
        self._content: dict[str, Any] = {key.lower(): value for key, value in keys.items() if value not in _NULL}

    @property
    def class_count(self) -> int | None:
        """`nc`, if it is there."""
        return self._count("nc", self._content["nc"], MAX_CLASSES) if "nc" in self._content else None

    @property
    def names(self) -> list[str] | None:
        """The classes' names, or None if the file only counts them."""
        is_plain_map = "0" in self._content
        written = self._content if is_plain_map else self._content.get("names")
        if written is None:
            return None
        names = parse_name_list(written, f"{self.path}: `names`")
        if isinstance(written, dict) and written and 0 not in map(int, written):
            raise InputError(f"{self.path}: `names` starts at 1, but YOLO numbers its classes from 0")
        if self.class_count not in (None, len(names)):
            raise InputError(f"{self.path} says nc: {self.class_count}, but has {len(names)} names")
        return names or None

    @property
    def keypoint_shape(self) -> tuple[int, int] | None:
        """For a pose data set, how many keypoints follow each box, and how many values each of them has."""
        shape = self._content.get("kpt_shape")
        if shape is None:
            return None
        if not isinstance(shape, list) or len(shape) != 2 or shape[1] not in ("2", "3"):
            raise InputError(f"{self.path}: kpt_shape must be [KEYPOINTS, 2] or [KEYPOINTS, 3]")
        return self._count("kpt_shape", shape[0], _MAX_KEYPOINTS), int(shape[1])

    @property
    def keypoint_names(self) -> list[str] | None:
        """`kpt_names`, which has a list for each class: the first that fits `kpt_shape`."""
        count, _ = self.keypoint_shape or (0, 0)
        written = self._content.get("kpt_names")
        for names in written.values() if isinstance(written, dict) else [written]:
            if isinstance(names, list) and len(names) == count and all(isinstance(name, str) for name in names):
                return names
        return None

    def keypoint_sigmas(self, problems: list[str]) -> list[float] | None:
        """Return `kpt_oks_sigmas`, if they are there. Bad ones are added to `problems`."""
        count, _ = self.keypoint_shape or (0, 0)
        return parse_sigmas(self._content.get("kpt_oks_sigmas"), count, f"{self.path}: kpt_oks_sigmas", problems)

    @property
    def task(self) -> str:
        """Ultralytics' name for the kind of rows that the file states: `detect`, `segment`, `obb` or `pose`."""
        if self.keypoint_shape:
            return "pose"
        return str(self._content["task"]) if self.states_polygons else "detect"

    @property
    def states_polygons(self) -> bool:
        """Whether the file says that its long rows are outlines."""
        return self._content.get("task") in ("segment", "obb")

    def split(self, name: str) -> list[Path]:
        """Return the folders, lists and single images of `train`, `val` or `test`. Empty if the file names none."""
        paths = []
        for entry in self._entries(name):
            path = self._find(entry)
            if path is None or not os.path.exists(path):
                raise InputError(
                    f"{self.path} has `{name}: {entry[:_MAX_QUOTED_LENGTH]}`, which is not there; "
                    "give it from that file's folder, or from its `path`"
                )
            paths.append(path)
        return paths

    def label_files(self) -> tuple[list[Path], list[Path]]:
        """Return the text files of all the splits that are there, and the lists of images that lead to them.

        The images need not be there, since an export may leave them out.
        """
        files: list[Path | None] = []
        lists = []
        entries = dict.fromkeys(entry for name in _SPLIT_KEYS for entry in self._entries(name))
        for path in dict.fromkeys(filter(None, map(self._find, entries))):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                files.append(find_yolo_file(path))
            elif os.path.isfile(path):
                lists.append(path)
                files += [find_listed_labels(path, line) for line in read_list(path)]
            else:
                apart = yolo_labels_path(path)
                files += files_by_suffix(apart if os.path.isdir(apart) else path, [".txt"])[".txt"]
        if not entries:
            files += files_by_suffix(self.path.parent, [".txt"])[".txt"]
        return list(dict.fromkeys(filter(None, files))), lists

    def _entries(self, split: str) -> list[str]:
        written: object = next((self._content[key] for key in _SPLIT_KEYS[split] if key in self._content), [])
        return [self._path_text(split, entry) for entry in (written if isinstance(written, list) else [written])]

    def _find(self, entry: str) -> Path | None:
        """Return what an entry names, if that or its folder of labels exists."""
        candidates = list(map(expand_path, self._candidate_paths(entry)))
        with_labels = (path for path in candidates if os.path.isdir(yolo_labels_path(path)))
        return next(filter(os.path.exists, candidates), None) or next(with_labels, None)

    def _candidate_paths(self, entry: str) -> Iterator[Path]:
        """Yield what an entry may mean, the likeliest first."""
        folder = self.path.parent
        # Roboflow writes ../train/images for the folder train beside the file.
        if "roboflow" in self._content:
            yield folder / entry.removeprefix("../")
        roots = [folder]
        if "path" in self._content:
            # A relative `path` starts where Ultralytics was run or keeps its data sets, which is usually above.
            root = self._path_text("path", self._content["path"])
            starts = self.path.parents if root.strip("./") else [folder]
            roots = [*(start / root for start in starts), folder]
        for each in roots:
            yield each / entry
            yield each / entry.removeprefix("../")
        # Every split may end in `images`, so that alone does not tell which is meant.
        yield from (folder / ending for ending in path_endings(entry) if ending != Path("images"))

    def _path_text(self, key: str, value: object) -> str:
        if not isinstance(value, str) or not can_be_path(value):
            raise InputError(f"{self.path}: `{key}` has {value!r:.60}, which is no path")
        return os.path.expanduser(value.replace("\\", "/"))

    def _count(self, key: str, value: object, most: int) -> int:
        text = str(value).removesuffix(".0")
        if not text.isdecimal() or len(text) > len(str(most)) or not 1 <= int(text) <= most:
            raise InputError(f"{self.path}: {key} has {value!r:.60}, which is no whole number from 1 to {most}")
        return int(text)
