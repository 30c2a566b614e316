"""Write a recording's frames as image files, with a model's detections as pre-labels for a person to correct.

Every label file is marked as model-labelled, so that nobody takes agreement with that model for accuracy.
"""

import json
import logging
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol
from xml.etree import ElementTree

from jsk_dl_perception.datasets.labels.annotations import MODEL_LABELLED, format_stamp
from jsk_dl_perception.datasets.playback import Playback, RecordedFrame
from jsk_dl_perception.datasets.recordings import FrameNamer
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.detector import DetectorInfo, FixedBackendDetector
from jsk_dl_perception.progress import with_progress
from jsk_dl_perception.settings import PixelRange
from jsk_dl_perception.signals import CLEANUP_CALLBACKS, defer_stop
from jsk_dl_perception.writing import StagedFile, naming_write_errors, write_all, write_atomically

_LOG = logging.getLogger(__name__)
_IMAGE_SUFFIXES = {"jpeg": ".jpg", "png": ".png"}
_INVALID_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class PrelabelWriter(Protocol):
    """Writes pre-labels in one format."""

    def add(self, image_name: str, size: tuple[int, int], found: Detections, origin: Mapping[str, str]) -> None:
        """Label an image. `origin` says which frame of a bag it is."""

    def close(self) -> None:
        """Write what is left. Any thread may call it, more than once."""


class CocoPrelabelWriter:
    """Writes one file, instances.json, when it is closed. Its room is taken as it grows, in case the disk fills."""

    IMAGE_FOLDER = "images"

    def __init__(self, folder: Path, detector: DetectorInfo) -> None:
        self._path = folder / "instances.json"
        self._category_ids = {name: number for number, name in enumerate(detector.reported_classes, 1)}
        self._images: list[dict[str, object]] = []
        self._annotations: list[dict[str, object]] = []
        self._content = {
            "info": {"description": _describe_labeller(detector), "model_labelled": True},
            "categories": [{"id": number, "name": name} for name, number in self._category_ids.items()],
            "images": self._images,
            "annotations": self._annotations,
        }
        self._lock = threading.Lock()
        self._staged = StagedFile(self._path)

    def add(self, image_name: str, size: tuple[int, int], found: Detections, origin: Mapping[str, str]) -> None:
        """Label an image."""
        image_id = len(self._images) + 1
        width, height = size
        image = {"id": image_id, "file_name": image_name, "width": width, "height": height, **origin}
        annotations: list[dict[str, object]] = []
        for box, score, label in zip(found.boxes.tolist(), found.scores.tolist(), found.labels, strict=True):
            left, top, right, bottom = box
            box_width = round(right - left, 2)
            box_height = round(bottom - top, 2)
            annotations.append(
                {
                    "id": len(self._annotations) + len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": self._category_ids[label],
                    "bbox": [round(left, 2), round(top, 2), box_width, box_height],
                    "area": round(box_width * box_height, 2),
                    "iscrowd": 0,
                    "score": round(score, 4),
                }
            )
        added = [image, annotations] if self._images else [self._content, image, annotations]
        with self._lock, naming_write_errors(self._path):
            write_all(self._staged.file.fileno(), json.dumps(added).encode())
            self._images.append(image)
            self._annotations += annotations

    def close(self) -> None:
        """Write the file over the room that was taken for it, if there is an image."""
        file = self._staged.file
        with self._lock, closing(self._staged), naming_write_errors(self._path):
            if self._images and not file.closed:
                file.seek(0)
                file.write(json.dumps(self._content).encode())
                file.truncate()
                self._staged.commit()


class VocPrelabelWriter:
    """Writes a file in Annotations/ for each image, and class_names.txt with the first."""

    IMAGE_FOLDER = "JPEGImages"

    def __init__(self, folder: Path, detector: DetectorInfo) -> None:
        self._folder = folder
        self._description = _describe_labeller(detector)
        self._class_names = detector.reported_classes
        self._has_written_names = False

    def add(self, image_name: str, size: tuple[int, int], found: Detections, origin: Mapping[str, str]) -> None:
        """Label an image."""
        if not self._has_written_names:
            names = "".join(f"{_xml_text(name)}\n" for name in self._class_names)
            write_atomically(self._folder / "class_names.txt", names.encode())
            self._has_written_names = True
        width, height = size
        root = ElementTree.Element("annotation")
        header = {
            "folder": self.IMAGE_FOLDER,
            "filename": image_name,
            "source": {"annotation": self._description, **origin},
            "size": {"width": width, "height": height, "depth": 3},
        }
        _add_elements(root, header)
        for box, score, label in zip(found.boxes.round().tolist(), found.scores.tolist(), found.labels, strict=True):
            # Whole pixels counted from 1, since many readers take nothing else.
            left, top, right, bottom = map(int, box)
            edges = {"xmin": left + 1, "ymin": top + 1, "xmax": right, "ymax": bottom}
            if edges["xmin"] < edges["xmax"] and edges["ymin"] < edges["ymax"]:
                content = {"name": label, "difficult": 0, "score": round(score, 4), "bndbox": edges}
                _add_elements(root, {"object": content})
        ElementTree.indent(root)
        path = (self._folder / "Annotations" / image_name).with_suffix(".xml")
        write_atomically(path, ElementTree.tostring(root, "unicode").encode() + b"\n")

    def close(self) -> None:
        """Do nothing, since every file has been written."""


def _describe_labeller(detector: DetectorInfo) -> str:
    """Return the sentence that marks a label file as model-labelled."""
    identity = detector.identity
    name = PurePosixPath(detector.model).name
    return f"{MODEL_LABELLED} by {name} (sha256 {identity.sha256}) above score {identity.score_thresh:g}"


def _xml_text(value: object) -> str:
    return _INVALID_IN_XML.sub("?", str(value))


def _add_elements(parent: ElementTree.Element, content: Mapping[str, object]) -> None:
    """Add a child for each key. A value that is a dict gives that child's children."""
    for tag, value in content.items():
        element = ElementTree.SubElement(parent, tag)
        if isinstance(value, dict):
            _add_elements(element, value)
        else:
            element.text = _xml_text(value)


@dataclass
class ExtractionCounts:
    """How many images and boxes were written, and how many frames could not be read."""

    images: int = 0
    boxes: int = 0
    skipped: int = 0


def extract(
    playback: Playback,
    folder: Path,
    detector: FixedBackendDetector | None,
    label_format: str,
    every: int,
    pixel_range: PixelRange,
) -> ExtractionCounts:
    """Write every Nth frame, with `coco` or `voc` pre-labels if there is a detector.

    However it ends, the images that were written have their labels. Raises InputError if two would share a name.
    """
    writer_class = VocPrelabelWriter if label_format == "voc" else CocoPrelabelWriter
    image_folder = folder / writer_class.IMAGE_FOLDER
    if detector is None:
        return _write_frames(playback, image_folder, every, pixel_range)
    writer = writer_class(folder, detector.info)
    CLEANUP_CALLBACKS.add(writer.close)
    try:
        return _write_frames(playback, image_folder, every, pixel_range, detector, writer)
    finally:
        with defer_stop():
            CLEANUP_CALLBACKS.discard(writer.close)
            writer.close()


def _write_frames(
    playback: Playback,
    folder: Path,
    every: int,
    pixel_range: PixelRange,
    detector: FixedBackendDetector | None = None,
    writer: PrelabelWriter | None = None,
) -> ExtractionCounts:
    topic = playback.topic.name if playback.topic else None
    counts = ExtractionCounts()
    stems = set[PurePosixPath]()
    for index, stem, recorded in _named_frames(playback, topic, every):
        try:
            frame = recorded.decode(pixel_range)
        except InputError as error:
            _LOG.warning("frame %d is skipped: %s", index, error)
            counts.skipped += 1
            continue
        if stem in stems:
            raise InputError(f"two images are named {stem}, so their labels could not be told apart; rename one")
        stems.add(stem)
        image_format, data = recorded.as_file(frame)
        image_name = f"{stem}{_IMAGE_SUFFIXES[image_format]}"
        found = detector.detect(frame) if detector else Detections.empty()
        origin = {"topic": topic, "stamp": format_stamp(recorded.stamp), "frame_id": recorded.tag} if topic else {}
        with defer_stop():
            write_atomically(folder / image_name, data)
            try:
                if writer:
                    writer.add(image_name, frame.size, found, origin)
            except InputError:
                # Without its labels, an image would pass for an empty scene.
                (folder / image_name).unlink()
                raise
        counts.images += 1
        counts.boxes += len(found)
    return counts


def _named_frames(
    playback: Playback, topic: str | None, every: int
) -> Iterator[tuple[int, PurePosixPath, RecordedFrame]]:
    """Yield every Nth frame, after its index and its file's name without a suffix."""
    namer = FrameNamer(playback.recording, topic)
    for index, recorded in enumerate(with_progress(playback.frames(), playback.recording.path.name, playback.length)):
        # The namer must see every frame, since it numbers those that share a stamp.
        name = namer.names(index, recorded.stamp, recorded.tag)[0]
        if index % every == 0:
            yield index, PurePosixPath(name).with_suffix(""), recorded
