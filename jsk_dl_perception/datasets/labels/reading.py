"""From a `--labels` value to labels: which format it is, and where."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jsk_dl_perception.datasets.bags.bag import METADATA, Bag, files_of, is_bag_file
from jsk_dl_perception.datasets.labels.annotations import MAX_FILE_BYTES, Labels, files_below
from jsk_dl_perception.datasets.labels.coco import read_coco
from jsk_dl_perception.datasets.labels.instances import instance_maps, read_instances
from jsk_dl_perception.datasets.labels.mot import read_mot
from jsk_dl_perception.datasets.labels.topic import read_topic
from jsk_dl_perception.datasets.labels.voc import read_voc
from jsk_dl_perception.datasets.labels.yolo import read_yolo
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path, read_text


@dataclass(frozen=True)
class LabelSource:
    """A file or folder, a bag with or without a topic, or without a path a topic in the recording itself."""

    path: Path | None
    topic: str | None = None

    @classmethod
    def parse(cls, given: str) -> "LabelSource":
        """Read `PATH`, `BAG:/TOPIC` or `/TOPIC`."""
        bag, colon, topic = given.rpartition(":/")
        if os.path.exists(expand_path(given)):
            return cls(expand_path(given))
        if colon and bag and os.path.exists(expand_path(bag)):
            return cls(expand_path(bag), f"/{topic}")
        if re.fullmatch(r"(/\w+)+", given):
            return cls(None, given)
        raise InputError(f"{expand_path(bag or given)}: no such file or folder; write a topic as /TOPIC or BAG:/TOPIC")

    @property
    def is_topic(self) -> bool:
        """Whether it is in a bag."""
        path = self.path
        if path is None or self.topic or is_bag_file(path) or (path / METADATA).exists():
            return True
        return path.is_dir() and any(map(is_bag_file, path.iterdir())) and not _label_files(path)

    @property
    def files(self) -> list[Path]:
        """The files that are read."""
        if self.path is None:
            return []
        return files_of(self.path) if self.is_topic else _label_files(self.path) or [self.path]


def read_labels(place: LabelSource, names: Sequence[str] | None = None, bag: Bag | None = None) -> Labels:
    """`names` are for classes that are given by number. `bag` is the recording, if that is one."""
    if place.path is None:
        if bag is None:
            raise InputError(f"{place.topic} is no file or folder, and only a bag has topics")
        return read_topic(bag, place.topic, names)
    if place.is_topic:
        with Bag(place.path) as other:
            labels = read_topic(other, place.topic, names)
    else:
        labels = _read_files(place.path, names)
    if not labels.sheets:
        raise InputError(f"{place.path} labels no frame" + "".join(f"; {text}" for text in labels.problems[:1]))
    return labels


def _label_files(path: Path) -> list[Path]:
    # A VOC folder also has lists of images as text, and a COCO folder notes.
    found = files_below(path, (".xml", ".json", ".txt"))
    sequence = [file for file in found[".txt"] if file.parts[-2:] == ("gt", "gt.txt")]
    coco = [file for file in found[".json"] if file.name != "notes.json"]
    if likely := sequence or found[".xml"] or (coco if len(found[".txt"]) < 3 + len(coco) else []):
        return likely
    maps = instance_maps(path)
    converted = {file.stem for file in maps} & {file.stem for file in found[".txt"]}
    return ([] if converted else maps) or found[".txt"] or coco


def _read_files(path: Path, names: Sequence[str] | None) -> Labels:
    files = _label_files(path) or ([path] if path.suffix.lower() == ".csv" else [])
    if not files:
        raise InputError(f"{path} holds no labels: COCO .json, Pascal VOC .xml, YOLO or MOT .txt, or a bag")
    suffix = files[0].suffix.lower()
    root = path if path.is_dir() else path.parent
    if suffix == ".xml":
        return read_voc(root, files, names)
    if suffix in (".npy", ".png"):
        return read_instances(root, names)
    if suffix != ".json" and files[0].name != "gt.txt" and (path.is_dir() or _is_yolo(path)):
        return read_yolo(root, files, names)
    if len(files) > 1:
        raise InputError(f"{path} holds several label files; name one: {', '.join(map(str, files[:5]))}")
    return read_coco(files[0]) if suffix == ".json" else read_mot(files[0], names)


def _is_yolo(path: Path) -> bool:
    """MOT has at least six columns. So has YOLO with a score, but it parts them with spaces."""
    lines = (line for line in read_text(path, MAX_FILE_BYTES).split("\n") if re.match(r'[\s"]*\d', line))
    return len(re.split(r"[\s,;]+", first := next(lines, "").strip())) < 6 + (not re.search("[,;]", first))
