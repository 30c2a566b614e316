"""A recording's frames as image files, with pre-labels."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Protocol
from xml.etree import ElementTree

from jsk_dl_perception.datasets.labels.annotations import MODEL_LABELLED, format_stamp
from jsk_dl_perception.datasets.naming import FrameNamer
from jsk_dl_perception.datasets.playback import Playback
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.detector import Description, SteadyDetector
from jsk_dl_perception.files import write_atomically
from jsk_dl_perception.progress import with_progress
from jsk_dl_perception.signals import CLEANUP_CALLBACKS, defer_stop

# A model's detections as label files for a person to correct. Each is marked as model-labelled.

_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class Prelabels(Protocol):
    """`images` is the folder for the images, below the output's."""

    images: str

    def add(self, image: str, size: tuple[int, int], found: Detections, origin: dict[str, Any]) -> None:
        """Label an image. `origin` says which frame it is."""

    def close(self) -> None:
        """Write what is left. It may be called more than once."""


def _mark(detector: Description) -> str:
    identity = detector.identity
    name = PurePosixPath(detector.model).name
    return f"{MODEL_LABELLED} by {name} (sha256 {identity['sha256']}) above score {identity['score_thresh']:g}"


class CocoPrelabels:
    """One file, instances.json."""

    images = "images"

    def __init__(self, folder: Path, detector: Description) -> None:
        self._path = folder / "instances.json"
        self._ids = {name: number for number, name in enumerate(dict.fromkeys(detector.wanted), 1)}
        self._content: dict[str, Any] = {
            "info": {"description": _mark(detector), "model_labelled": True},
            "categories": [{"id": number, "name": name} for name, number in self._ids.items()],
            "images": [],
            "annotations": [],
        }

    def add(self, image: str, size: tuple[int, int], found: Detections, origin: dict[str, Any]) -> None:
        """Label an image."""
        images = self._content["images"]
        annotations = self._content["annotations"]
        images.append({"id": len(images) + 1, "file_name": image, "width": size[0], "height": size[1], **origin})
        for (x, y, right, bottom), score, label in zip(
            found.boxes.tolist(), found.scores.tolist(), found.labels, strict=True
        ):
            box = [round(value, 2) for value in (x, y, right - x, bottom - y)]
            ids = {"id": len(annotations) + 1, "image_id": len(images), "category_id": self._ids[label]}
            annotations.append(
                ids | {"bbox": box, "area": round(box[2] * box[3], 2), "iscrowd": 0, "score": round(score, 4)}
            )

    def close(self) -> None:
        """Write the file, if there is an image."""
        if self._content["images"]:
            write_atomically(self._path, json.dumps(self._content).encode())


class VocPrelabels:
    """A file in Annotations/ for each image, and class_names.txt."""

    images = "JPEGImages"

    def __init__(self, folder: Path, detector: Description) -> None:
        self._folder = folder
        self._mark = _mark(detector)
        self._names: Sequence[str] = list(dict.fromkeys(detector.wanted))

    def add(self, image: str, size: tuple[int, int], found: Detections, origin: dict[str, Any]) -> None:
        """Label an image."""
        if self._names:
            write_atomically(
                self._folder / "class_names.txt", "".join(f"{_clean(name)}\n" for name in self._names).encode()
            )
            self._names = ()
        top = ElementTree.Element("annotation")
        _fill(top, {"folder": self.images, "filename": image, "source": {"annotation": self._mark, **origin}})
        _fill(top, {"size": {"width": size[0], "height": size[1], "depth": 3}})
        for box, score, label in zip(found.boxes.round().tolist(), found.scores.tolist(), found.labels, strict=True):
            # Whole pixels counted from 1, since many readers take nothing else.
            edges = {"xmin": int(box[0]) + 1, "ymin": int(box[1]) + 1, "xmax": int(box[2]), "ymax": int(box[3])}
            if edges["xmin"] < edges["xmax"] and edges["ymin"] < edges["ymax"]:
                _fill(top, {"object": {"name": label, "difficult": 0, "score": round(score, 4), "bndbox": edges}})
        ElementTree.indent(top)
        path = (self._folder / "Annotations" / image).with_suffix(".xml")
        write_atomically(path, ElementTree.tostring(top, "unicode").encode() + b"\n")

    def close(self) -> None:
        """Nothing is left."""


def _clean(value: object) -> str:
    return _NOT_IN_XML.sub("?", str(value))


def _fill(parent: ElementTree.Element, content: dict[str, Any]) -> None:
    for tag, value in content.items():
        element = ElementTree.SubElement(parent, tag)
        if isinstance(value, dict):
            _fill(element, value)
        else:
            element.text = _clean(value)


_LOG = logging.getLogger(__name__)
_SUFFIXES = {"jpeg": ".jpg", "png": ".png"}


@dataclass
class Extracted:
    """How many images and boxes were written, and how many frames could not be read."""

    images: int = 0
    boxes: int = 0
    skipped: int = 0


def extract(playback: Playback, folder: Path, detector: SteadyDetector | None, form: str, every: int) -> Extracted:
    """Write every so many frames. However it ends, the images that were written have their labels."""
    kind = VocPrelabels if form == "voc" else CocoPrelabels
    labels: Prelabels | None = kind(folder, detector.description) if detector else None
    close = labels.close if labels else lambda: None
    CLEANUP_CALLBACKS.add(close)
    try:
        return _extract(playback, folder / kind.images, detector, labels, every)
    finally:
        with defer_stop():
            CLEANUP_CALLBACKS.discard(close)
            close()


def _extract(
    playback: Playback, folder: Path, detector: SteadyDetector | None, labels: Prelabels | None, every: int
) -> Extracted:
    topic = playback.topic.name if playback.topic else None
    counts = Extracted()
    namer = FrameNamer(playback.recording, topic)
    stems = set[PurePosixPath]()
    for index, shot in enumerate(with_progress(playback.shots(), playback.recording.path.name, playback.length)):
        name = namer.names(index, shot.stamp, shot.tag)[0]
        if index % every:
            continue
        try:
            frame = shot.frame()
        except InputError as error:
            _LOG.warning("frame %d is skipped: %s", index, error)
            counts.skipped += 1
            continue
        form, data = shot.as_file(frame)
        found = detector.detect(frame.pixels, frame.layout) if detector else None
        if (stem := PurePosixPath(name).with_suffix("")) in stems:
            raise InputError(f"two images are named {stem}, so their labels could not be told apart; rename one")
        stems.add(stem)
        name = f"{stem}{_SUFFIXES[form]}"
        with defer_stop():
            write_atomically(folder / name, data)
            if labels and found is not None:
                origin = {"topic": topic, "stamp": format_stamp(shot.stamp), "frame_id": shot.tag} if topic else {}
                labels.add(name, frame.size, found, origin)
                counts.boxes += len(found)
        counts.images += 1
    return counts
