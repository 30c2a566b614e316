"""Writing a model's detections as pre-labels in COCO's or Pascal VOC's format.

Every label file is marked as model-labelled, so that nobody takes agreement with that model for accuracy.
"""

import json
import logging
import math
import re
import threading
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Protocol
from xml.etree import ElementTree

import numpy as np

from jsk_dl_perception import oriented_boxes
from jsk_dl_perception.datasets.labels.annotations import MODEL_LABELLED
from jsk_dl_perception.datasets.labels.formats.parts import NOT_LABELLED, VISIBLE
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.evaluation.inference.detector import DetectorInfo
from jsk_dl_perception.images.skeletons import is_seen, limb_indices
from jsk_dl_perception.writing import StagedFile, naming_write_errors, write_all, write_atomically

_LOG = logging.getLogger(__name__)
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
        skeleton = {}
        if names := detector.keypoint_names:
            # COCO counts a limb's two keypoints from 1.
            skeleton = {"keypoints": names, "skeleton": (limb_indices(names) + 1).tolist()}
        self._content = {
            "info": {"description": _describe_labeller(detector), "model_labelled": True},
            "categories": [{"id": number, "name": name, **skeleton} for name, number in self._category_ids.items()],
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
        for index, label in enumerate(found.labels):
            annotations.append(
                {
                    "id": len(self._annotations) + index + 1,
                    "image_id": image_id,
                    "category_id": self._category_ids[label],
                    **_coco_shapes(found, index),
                    "iscrowd": 0,
                    "score": round(float(found.scores[index]), 4),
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


def _coco_shapes(found: Detections, index: int) -> dict[str, object]:
    """Return the keys of an annotation that say where its object is."""
    left, top, right, bottom = found.boxes[index].tolist()
    width = round(right - left, 2)
    height = round(bottom - top, 2)
    area = width * height
    # CVAT refuses an annotation without this key.
    segmentation: object = []
    if found.packed_masks is not None:
        # Polygons could hold neither holes nor the exact pixels.
        segmentation = found.packed_masks.rle(index)
        area = int(np.count_nonzero(found.packed_masks.crop(index)))
    elif found.oriented_boxes is not None:
        # CVAT's own `rotation` would make `bbox` wrong for every other reader.
        corners = oriented_boxes.corners(found.oriented_boxes[index])
        segmentation = [corners.round(2).ravel().tolist()]
        area = float(oriented_boxes.polygon_area(corners))
    bbox = [round(left, 2), round(top, 2), width, height]
    shapes = {"bbox": bbox, "area": round(area, 2), "segmentation": segmentation}
    if found.keypoints is not None:
        keypoints = found.keypoints[index]
        seen = is_seen(keypoints)
        # A keypoint that is not seen keeps the model's guess, where a labelling tool puts it when it is switched on.
        points = np.nan_to_num(keypoints[:, :2], posinf=0, neginf=0).tolist()
        values = []
        for (x, y), visibility in zip(points, np.where(seen, VISIBLE, NOT_LABELLED).tolist(), strict=True):
            values += [round(x, 2), round(y, 2), visibility]
        shapes |= {"keypoints": values, "num_keypoints": int(seen.sum())}
    return shapes


class VocPrelabelWriter:
    """Writes a file in Annotations/ for each image, and class_names.txt with the first."""

    IMAGE_FOLDER = "JPEGImages"

    def __init__(self, folder: Path, detector: DetectorInfo) -> None:
        self._folder = folder
        self._description = _describe_labeller(detector)
        self._class_names = detector.reported_classes
        self._has_written_names = False
        if detector.identity.shapes.masks or detector.keypoint_names:
            _LOG.warning("VOC's XML cannot hold masks or keypoints, so only boxes are written; --format coco has them")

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
        for index, (label, score) in enumerate(zip(found.labels, found.scores.tolist(), strict=True)):
            if box := _voc_box(found, index):
                _add_elements(root, {"object": {"name": label, "difficult": 0, "score": round(score, 4), **box}})
        ElementTree.indent(root)
        path = (self._folder / "Annotations" / image_name).with_suffix(".xml")
        write_atomically(path, ElementTree.tostring(root, "unicode").encode() + b"\n")

    def close(self) -> None:
        """Do nothing, since every file has been written."""


def _voc_box(found: Detections, index: int) -> dict[str, object] | None:
    """Return the elements of an object that say where it is, or None if it is too small for whole pixels."""
    if found.oriented_boxes is not None:
        # CVAT's form: the box before its rotation, in pixels from 0, and degrees clockwise from 0 to 360.
        x, y, width, height, angle = found.oriented_boxes[index].tolist()
        edges = {"xmin": x - width / 2, "ymin": y - height / 2, "xmax": x + width / 2, "ymax": y + height / 2}
        rotation = {"name": "rotation", "value": round(math.degrees(angle) % 360, 3) % 360}
        return {"bndbox": {tag: round(edge, 2) for tag, edge in edges.items()}, "attributes": {"attribute": rotation}}
    # Whole pixels counted from 1, since many readers take nothing else.
    left, top, right, bottom = map(int, found.boxes[index].round())
    if left + 1 >= right or top + 1 >= bottom:
        return None
    return {"bndbox": {"xmin": left + 1, "ymin": top + 1, "xmax": right, "ymax": bottom}}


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
