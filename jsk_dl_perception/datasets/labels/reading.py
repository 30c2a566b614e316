"""Reading the labels that a `--labels` value names: finding their files or topic, and choosing the format's reader."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jsk_dl_perception.datasets.bags.bag import METADATA, Bag, bag_files, is_bag_file
from jsk_dl_perception.datasets.labels.annotations import MAX_FILE_BYTES, Labels, files_by_suffix
from jsk_dl_perception.datasets.labels.coco import read_coco
from jsk_dl_perception.datasets.labels.text_rows import read_mot, read_yolo
from jsk_dl_perception.datasets.labels.topic import read_topic
from jsk_dl_perception.datasets.labels.voc import MAP_SUFFIXES, instance_maps, read_instances, read_voc
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path, read_text

# A COCO folder may hold notes as text: one for each JSON file, and this many more.
_MAX_SPARE_NOTES = 2
_MAX_FILES_QUOTED = 5
_MIN_MOT_COLUMNS = 6


@dataclass(frozen=True)
class LabelSource:
    """Where labels are: a file or folder, a bag with or without a topic, or with no path a topic of the recording."""

    path: Path | None
    topic: str | None = None

    @classmethod
    def parse(cls, given: str) -> "LabelSource":
        """Parse `PATH`, `BAG:/TOPIC` or `/TOPIC`. Raises InputError if it is none of these."""
        if os.path.exists(expand_path(given)):
            return cls(expand_path(given))
        bag, _, topic = given.rpartition(":/")
        if bag and os.path.exists(expand_path(bag)):
            return cls(expand_path(bag), f"/{topic}")
        if re.fullmatch(r"(/\w+)+", given):
            return cls(None, given)
        raise InputError(f"{expand_path(bag or given)}: no such file or folder; write a topic as /TOPIC or BAG:/TOPIC")

    @property
    def is_topic(self) -> bool:
        """Whether the labels are in a bag."""
        path = self.path
        if path is None or self.topic or is_bag_file(path) or (path / METADATA).exists():
            return True
        return path.is_dir() and any(map(is_bag_file, path.iterdir())) and not _find_label_files(path)

    @property
    def files(self) -> list[Path]:
        """The files that are read."""
        if self.path is None:
            return []
        if self.is_topic:
            return bag_files(self.path)
        return _find_label_files(self.path) or [self.path]


def read_labels(source: LabelSource, names: Sequence[str] | None = None, bag: Bag | None = None) -> Labels:
    """Read labels of any format. Raises InputError if they cannot be read, or label no frame.

    `names` are for classes that are given by number. `bag` is the recording, for a source that is a topic of it.
    """
    if source.path is None:
        if bag is None:
            raise InputError(f"{source.topic} is no file or folder, and only a bag has topics")
        return read_topic(bag, source.topic, names)
    if source.is_topic:
        with Bag(source.path) as label_bag:
            labels = read_topic(label_bag, source.topic, names)
    else:
        labels = _read_files(source.path, names)
    if not labels.frames:
        reason = f"; {labels.problems[0]}" if labels.problems else ""
        raise InputError(f"{source.path} labels no frame{reason}")
    return labels


def _find_label_files(path: Path) -> list[Path]:
    """Return the label files of the one format that a file or folder most likely holds."""
    found = files_by_suffix(path, (".xml", ".json", ".txt"))
    text_files = found[".txt"]
    mot_files = [file for file in text_files if file.parts[-2:] == ("gt", "gt.txt")]
    if mot_files:
        return mot_files
    # A VOC folder also has lists of images as text.
    if found[".xml"]:
        return found[".xml"]
    coco_files = [file for file in found[".json"] if file.name != "notes.json"]
    if coco_files and len(text_files) <= len(coco_files) + _MAX_SPARE_NOTES:
        return coco_files
    maps = instance_maps(path)
    converted_to_yolo = {file.stem for file in maps} & {file.stem for file in text_files}
    if maps and not converted_to_yolo:
        return maps
    return text_files


def _read_files(path: Path, names: Sequence[str] | None) -> Labels:
    files = _find_label_files(path)
    if not files and path.suffix.lower() == ".csv":
        files = [path]
    if not files:
        raise InputError(f"{path} holds no labels: COCO .json, Pascal VOC .xml, YOLO or MOT .txt, or a bag")
    suffix = files[0].suffix.lower()
    root = path if path.is_dir() else path.parent
    if suffix == ".xml":
        return read_voc(root, files, names)
    if suffix in MAP_SUFFIXES:
        return read_instances(root, names)
    if suffix != ".json" and files[0].name != "gt.txt" and (path.is_dir() or _is_yolo(path)):
        return read_yolo(root, files, names)
    if len(files) > 1:
        quoted = ", ".join(map(str, files[:_MAX_FILES_QUOTED]))
        raise InputError(f"{path} holds several label files; name one: {quoted}")
    return read_coco(files[0]) if suffix == ".json" else read_mot(files[0], names)


def _is_yolo(path: Path) -> bool:
    """Return whether a text file's first row of numbers is YOLO's and not MOT's."""
    rows = (line for line in read_text(path, MAX_FILE_BYTES).split("\n") if re.match(r'[\s"]*\d', line))
    first_row = next(rows, "").strip()
    columns = len(re.split(r"[\s,;]+", first_row))
    # YOLO with a score has as many columns as MOT, but separates them with spaces.
    if columns == _MIN_MOT_COLUMNS:
        return not re.search("[,;]", first_row)
    return columns < _MIN_MOT_COLUMNS
