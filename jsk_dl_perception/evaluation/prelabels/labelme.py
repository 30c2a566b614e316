"""Pre-labels in labelme's format: a JSON file beside each image, and the list of classes for its `--labels`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from jsk_dl_perception import oriented_boxes
from jsk_dl_perception.boxes import Array
from jsk_dl_perception.datasets.labels.annotations import MODEL_LABELLED
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.evaluation.inference.detector import DetectorInfo
from jsk_dl_perception.evaluation.prelabels.base import FilePerImageWriter, append_names
from jsk_dl_perception.evaluation.prelabels.polygons import mask_polygons
from jsk_dl_perception.images.skeletons import is_seen
from jsk_dl_perception.models.names import read_names

_NAMES_FILE = "labels.txt"
# Only what this release of labelme knows is used, and later ones read it.
_LABELME_VERSION = "5.0.1"


class LabelmePrelabelWriter(FilePerImageWriter):
    """The mark is an image's flag, which labelme shows as a check box."""

    LABEL_FOLDER = FilePerImageWriter.IMAGE_FOLDER
    LABEL_SUFFIX = ".json"

    def __init__(self, folder: Path, detector: DetectorInfo) -> None:
        super().__init__(folder, detector)
        self._keypoint_names = detector.keypoint_names or []

    def _read_classes(self) -> list[str]:
        path = self._folder / _NAMES_FILE
        return read_names(str(path)) if path.exists() else []

    def _write_classes(self) -> None:
        append_names(self._folder / _NAMES_FILE, self.classes.added)

    def _format(self, image_name: str, size: tuple[int, int], found: Detections, origin: Mapping[str, str]) -> str:
        width, height = size
        content = {
            "version": _LABELME_VERSION,
            "flags": {MODEL_LABELLED: True},
            "shapes": [shape for index in range(len(found)) for shape in self._shapes(found, index)],
            "imagePath": PurePosixPath(image_name).name,
            "imageData": None,
            "imageHeight": height,
            "imageWidth": width,
            "source": {"annotation": self.description, **origin},
        }
        # In ASCII, since some releases of labelme read a file in the system's encoding.
        return json.dumps(content, indent=2) + "\n"

    def _shapes(self, found: Detections, index: int) -> Iterator[dict[str, object]]:
        """Yield an object's shapes. Several share a `group_id`."""
        name = self.classes.spellings[found.labels[index]]
        parts: list[tuple[str, str, Array]]
        if found.packed_masks is not None:
            parts = [(name, "polygon", polygon) for polygon in mask_polygons(found, index)]
        elif found.oriented_boxes is not None:
            parts = [(name, "polygon", oriented_boxes.corners(found.oriented_boxes[index]))]
        else:
            parts = [(name, "rectangle", found.boxes[index])]
        if found.keypoints is not None:
            keypoints = found.keypoints[index]
            parts += [(self._keypoint_names[k], "point", keypoints[k, :2]) for k in np.flatnonzero(is_seen(keypoints))]
        for label, shape_type, points in parts:
            yield {
                "label": label,
                "points": points.astype(np.float64).reshape(-1, 2).round(2).tolist(),
                "group_id": index + 1 if len(parts) > 1 else None,
                "description": "",
                "shape_type": shape_type,
                "flags": {},
                "score": round(float(found.scores[index]), 4),
            }
