"""Pre-labels in Pascal VOC's format: a file in Annotations/ for each image, and class_names.txt."""

import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from jsk_dl_perception.datasets.labels.formats.instance_maps import NAMES_FILE
from jsk_dl_perception.datasets.labels.formats.voc import read_voc_names
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.evaluation.inference.detector import DetectorInfo
from jsk_dl_perception.evaluation.prelabels.base import FilePerImageWriter, append_names

_LOG = logging.getLogger(__name__)
_INVALID_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class VocPrelabelWriter(FilePerImageWriter):
    """The mark is each file's `source/annotation`."""

    IMAGE_FOLDER = "JPEGImages"
    LABEL_FOLDER = "Annotations"
    LABEL_SUFFIX = ".xml"

    def __init__(self, folder: Path, detector: DetectorInfo) -> None:
        super().__init__(folder, detector)
        if detector.identity.shapes.masks or detector.keypoint_names:
            _LOG.warning("VOC's XML cannot hold masks or keypoints, so only boxes are written; --format coco has them")

    def _read_classes(self) -> list[str]:
        return read_voc_names(self._folder)

    def _write_classes(self) -> None:
        path = self._folder / NAMES_FILE
        names = self.classes.added if path.exists() else self.classes.names
        append_names(path, [_xml_text(name) for name in names])

    def _format(self, image_name: str, size: tuple[int, int], found: Detections, origin: Mapping[str, str]) -> str:
        width, height = size
        root = ElementTree.Element("annotation")
        header = {
            "folder": self.IMAGE_FOLDER,
            "filename": image_name,
            "source": {"annotation": self.description, **origin},
            "size": {"width": width, "height": height, "depth": 3},
        }
        _add_elements(root, header)
        for index, (label, score) in enumerate(zip(found.labels, found.scores.tolist(), strict=True)):
            if box := _voc_box(found, index):
                name = self.classes.spellings[label]
                _add_elements(root, {"object": {"name": name, "difficult": 0, "score": round(score, 4), **box}})
        ElementTree.indent(root)
        return ElementTree.tostring(root, "unicode") + "\n"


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
