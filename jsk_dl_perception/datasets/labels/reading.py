"""Reading the labels that a `--labels` value names: finding their files or topic, and choosing the format's reader."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jsk_dl_perception.datasets.bags.bag import METADATA, Bag, bag_files, is_bag_file
from jsk_dl_perception.datasets.labels.annotations import Annotations, LabelFormat, Labels
from jsk_dl_perception.datasets.labels.classes import normalise_name
from jsk_dl_perception.datasets.labels.formats.box_lists import read_createml, read_csv
from jsk_dl_perception.datasets.labels.formats.coco import read_coco
from jsk_dl_perception.datasets.labels.formats.cvat import read_cvat
from jsk_dl_perception.datasets.labels.formats.dota import read_dota
from jsk_dl_perception.datasets.labels.formats.instance_maps import add_masks_to_boxes, read_instances
from jsk_dl_perception.datasets.labels.formats.label_studio import read_label_studio
from jsk_dl_perception.datasets.labels.formats.labelme import read_labelme
from jsk_dl_perception.datasets.labels.formats.outlines import as_quadrilateral
from jsk_dl_perception.datasets.labels.formats.parsing import EXPORT_ADVICE
from jsk_dl_perception.datasets.labels.formats.text_rows import read_mot
from jsk_dl_perception.datasets.labels.formats.voc import read_voc
from jsk_dl_perception.datasets.labels.formats.yolo import read_yolo
from jsk_dl_perception.datasets.labels.layout import LabelFiles, find_label_files
from jsk_dl_perception.datasets.labels.manifest import Manifest, read_manifest_if_whole
from jsk_dl_perception.datasets.labels.topic import read_topic
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path

#: The formats that have all frames in one file, and name their classes there.
_READERS_OF_ONE_FILE: dict[LabelFormat, Callable[[Path], Labels]] = {
    "coco": read_coco,
    "cvat": read_cvat,
    "label_studio": read_label_studio,
    "csv": read_csv,
    "createml": read_createml,
}
# What labelme and other tools list among the classes, for the pixels that belong to none.
_NO_CLASSES = ("_background_", "__background__", "__ignore__")
_MAX_FILES_QUOTED = 5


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

    def by_sequence(self) -> dict[str, "LabelSource"]:
        """For a folder of several MOT sequences, return the labels of each by the name of its folder."""
        found = find_label_files(self.path) if self.path and self.path.is_dir() and not self.is_topic else None
        if not found or found.format != "mot":
            return {}
        sources = {file.parent.parent.name: LabelSource(file) for file in found.annotations}
        return sources if len(sources) == len(found.annotations) > 1 else {}

    @property
    def is_topic(self) -> bool:
        """Whether the labels are in a bag."""
        path = self.path
        if path is None or self.topic or is_bag_file(path) or (path / METADATA).exists():
            return True
        if not path.is_dir() or not any(map(is_bag_file, path.iterdir())):
            return False
        found = find_label_files(path)
        return not (found and found.is_recognised)

    @property
    def files(self) -> list[Path]:
        """The files that are read, with those that name the classes. Unrelated files in a folder are not among them."""
        if self.path is None:
            return []
        if self.is_topic:
            return bag_files(self.path)
        found = find_label_files(self.path)
        return found.files if found else [self.path]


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
            return read_topic(label_bag, source.topic, names)
    found = find_label_files(source.path)
    if not found:
        raise InputError(f"{source.path} holds no labels in a format that can be read; {EXPORT_ADVICE}")
    return read_label_files(found, names)


def read_label_files(found: LabelFiles, names: Sequence[str] | None) -> Labels:
    """Read the files of one set of labels. Raises InputError if they cannot be read, or label no frame."""
    labels = _read_format(found, names)
    labels.problems += found.problems
    if not labels.frames:
        reason = labels.problems[0] if labels.problems else "it is empty, or names files that are not there"
        raise InputError(f"{labels.origin} labels no frame: {reason}; {EXPORT_ADVICE}")
    for name in _NO_CLASSES:
        if name in labels.names and (count := labels.remove_class(name)):
            labels.problems.append(f"{labels.origin}: {name} is no class; its {count} shapes are left out")
    if labels.shapes_without_area:
        counts = ", ".join(f"{count} of type {kind}" for kind, count in labels.shapes_without_area.items())
        if not any(len(frame.objects) for frame in labels.frames):
            raise InputError(f"{labels.origin} has only shapes without a box ({counts}); label boxes or polygons")
        labels.problems.append(
            f"{labels.origin} has shapes that neither are a box nor belong to one ({counts}); left out"
        )
    _take_quadrilaterals_as_corners(labels)
    labels.manifest = read_manifest_if_whole(found.manifest_file, labels.problems)
    if labels.manifest:
        labels.problems += _classes_not_looked_for(labels, labels.manifest)
    return labels


def _classes_not_looked_for(labels: Labels, manifest: Manifest) -> Iterator[str]:
    """Yield a problem for the images of each run of `extract` whose model lacked a class that other images have.

    Once one of those images has such an object, a person has gone through them for it.
    """
    by_class_list = defaultdict[int, list[Annotations]](list)
    for frame in labels.frames:
        if image := manifest.find(frame.path or ""):
            by_class_list[image.class_list].append(frame)

    def classes_in(frames: Sequence[Annotations]) -> set[str]:
        class_ids = {class_id for frame in frames for class_id in frame.objects["class_id"].tolist()}
        return {normalise_name(labels.names[class_id]) for class_id in class_ids}

    prelabelled = classes_in(labels.frames) & {normalise_name(name) for each in manifest.class_lists for name in each}
    for index, frames in by_class_list.items():
        looked_for = set(map(normalise_name, manifest.class_lists[index]))
        missing = prelabelled - looked_for - classes_in(frames)
        if looked_for and missing:
            names = ", ".join(name for name in labels.names if normalise_name(name) in missing)
            yield (
                f"{len(frames)} images, such as {frames[0].title}, were pre-labelled without looking for {names}; "
                "any that they show count as background until you label them"
            )


def _take_quadrilaterals_as_corners(labels: Labels) -> None:
    """Give polygons their corners if all have four, which is how a format without an angle holds oriented boxes."""
    masked = []
    for frame in labels.frames:
        for row in frame.objects:
            if row["segmentation"] is not None:
                if as_quadrilateral(row["segmentation"]) is None:
                    return
                masked.append(row)
    for row in masked:
        if row["corners"] is None:
            row["corners"] = as_quadrilateral(row["segmentation"])


def _read_format(found: LabelFiles, names: Sequence[str] | None) -> Labels:
    files = found.annotations
    if found.format == "yolo":
        return read_yolo(found.root, files, found.name_files, names)
    if found.format == "voc":
        labels = read_voc(found.root, files, names)
        add_masks_to_boxes(found.root, labels)
        return labels
    if found.format == "dota":
        return read_dota(found.root, files, names)
    if found.format == "instances":
        return read_instances(found.root, names)
    if found.format == "labelme":
        return read_labelme(found.root, files)
    if len(files) > 1:
        quoted = ", ".join(map(str, files[:_MAX_FILES_QUOTED]))
        raise InputError(f"{found.root} holds several label files; name one: {quoted}")
    return read_mot(files[0], names) if found.format == "mot" else _READERS_OF_ONE_FILE[found.format](files[0])
