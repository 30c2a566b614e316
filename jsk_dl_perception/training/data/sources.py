"""Where a data set's images and labels are."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jsk_dl_perception.datasets.labels.annotations import MAX_FILE_BYTES, Labels
from jsk_dl_perception.datasets.labels.instances import CLASSES, INSTANCES, instance_maps, read_instances
from jsk_dl_perception.datasets.labels.reading import LabelSource, read_labels
from jsk_dl_perception.datasets.labels.voc import read_voc
from jsk_dl_perception.datasets.labels.yolo import read_yolo
from jsk_dl_perception.datasets.recordings import find_recordings
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import read_text
from jsk_dl_perception.images.files import IMAGE_SUFFIXES

IMAGES = "JPEGImages"
BOXES = "Annotations"


@dataclass(frozen=True)
class Source:
    """Images with labels. With `partial`, the labels are also those of other images."""

    images: list[Path]
    labels: Labels
    partial: bool = False


def open_source(path: Path, labels: str | None, names: Sequence[str] | None, kind: str | None) -> Source:
    """A folder, or a list of images. `kind` is `instance`, `bbox`, or None for whatever is there."""
    if not path.exists():
        raise InputError(f"{path}: no such folder or file")
    listed = path.suffix.lower() == ".txt" and not path.is_dir()
    if not listed:
        images = _in_folder(path)
        root = path.parent if path.name == IMAGES else path
    elif path.parent.parent.name == "ImageSets":
        images = _by_id(path, path.parents[2] / IMAGES)
        root = path.parents[2]
    else:
        images = [_find_image(path, line) for line in _lines(path)]
        root = None
    images = list(dict.fromkeys(images))
    if labels:
        if not os.path.exists(labels):
            raise InputError(f"{labels}: no such file or folder")
        return Source(images, read_labels(LabelSource(Path(labels)), names), partial=True)
    if root is None:
        return Source(images, _beside(path, images, names))
    return Source(images, _in_layout(root, images if listed else None, names, kind), partial=listed)


def _in_folder(path: Path) -> list[Path]:
    if path.suffix.lower() in (".json", ".xml", ".yaml", ".yml") and path.is_file():
        raise InputError(f"{path} is no folder of images; give that folder, and a COCO file as its --labels")
    recordings = find_recordings([str(path / IMAGES if (path / IMAGES).is_dir() else path)])
    if recordings[0].kind != "images":
        raise InputError(f"{path} is no folder or list of images; `jsk-dl extract` makes one of a bag or a video")
    return [image.path for image in recordings[0].images]


def _lines(path: Path) -> list[str]:
    lines = (line.strip().strip('"').replace("\\", "/") for line in read_text(path, MAX_FILE_BYTES).split("\n"))
    if not (found := [line for line in lines if line and not line.startswith("#")]):
        raise InputError(f"{path} lists no images")
    return found


def _by_id(path: Path, folder: Path) -> list[Path]:
    known = {str(image.relative_to(folder).with_suffix("")): image for image in _in_folder(folder)}
    ids = _lines(path)
    if missing := [each for each in ids if each not in known]:
        raise InputError(f"{path} lists {missing[0][:200]!r}, but {folder} has no such image ({len(missing)} in all)")
    return [known[each] for each in ids]


def _find_image(path: Path, line: str) -> Path:
    # As in obj.data, a path starts wherever Darknet was run, and may be one of another machine.
    parts = [part for part in line.split("/") if part]
    tails = [line, *("/".join(parts[start:]) for start in range(len(parts)))]
    places = (folder / tail for tail in tails for folder in (path.parents if tail == line else path.parents[:2]))
    if not line.lower().endswith(IMAGE_SUFFIXES) or not (found := next(filter(os.path.isfile, places), None)):
        raise InputError(f"{path} lists {line[:200]!r}, which is no image file; give each image's path from that file")
    return Path(os.path.normpath(found))


def _for_labels(path: Path) -> Path:
    """The place of YOLO's labels that are kept apart from their images."""
    parts = list(path.parts)
    if found := [index for index, part in enumerate(parts) if part in ("images", IMAGES)]:
        parts[found[-1]] = "labels"
    return Path(*parts)


def _beside(path: Path, images: Sequence[Path], names: Sequence[str] | None) -> Labels:
    choices = ((image.with_suffix(".txt"), _for_labels(image).with_suffix(".txt")) for image in images)
    files = [file for pair in choices if (file := next(filter(os.path.isfile, pair), None))]
    if not files:
        raise InputError(f"no image of {path} has a .txt beside it, or in a folder `labels`; give --labels")
    return read_yolo(path.parent, files, names)


def _in_layout(root: Path, only: Sequence[Path] | None, names: Sequence[str] | None, kind: str | None) -> Labels:
    if kind == "instance":
        if not instance_maps(root):
            raise InputError(f"{root} has no {INSTANCES}/ and {CLASSES}/; for boxes, give --dataset-type bbox")
        return read_instances(root, names)
    files = LabelSource(root / BOXES).files if (root / BOXES).is_dir() else []
    if files and files[0].suffix.lower() == ".xml":
        # Another split's files stay unread, so that they decide nothing, not even the classes.
        stems = {image.stem for image in only or files}
        return read_voc(root / BOXES, [file for file in files if file.stem in stems], names)
    place = LabelSource(_for_labels(root) if _for_labels(root).is_dir() else root)
    if place.files == [root]:
        raise InputError(f"{root} holds no labels; name them with --labels, --val-labels or --test-labels")
    labels = read_labels(place, names)
    if kind == "bbox" and labels.format == "instances":
        raise InputError(f"{root} has no {BOXES}/; for its instance maps, give --dataset-type instance")
    return labels
