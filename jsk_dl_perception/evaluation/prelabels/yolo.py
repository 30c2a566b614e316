"""Pre-labels in YOLO's format as Ultralytics reads it: a text file in labels/ for each image, and data.yaml."""

import logging
import math
import os
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from jsk_dl_perception import oriented_boxes
from jsk_dl_perception.datasets.labels.formats.data_yaml import DataYaml
from jsk_dl_perception.datasets.labels.formats.parts import VISIBLE
from jsk_dl_perception.datasets.labels.formats.yolo import MARK_FILE, mark_line
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.evaluation.inference.detector import DetectorInfo
from jsk_dl_perception.evaluation.prelabels.base import FilePerImageWriter, append_names
from jsk_dl_perception.evaluation.prelabels.polygons import join_polygons, mask_polygons
from jsk_dl_perception.files import read_text
from jsk_dl_perception.images.skeletons import is_seen
from jsk_dl_perception.models.names import read_names
from jsk_dl_perception.writing import append_line, write_atomically

_LOG = logging.getLogger(__name__)
_DATA_YAML = "data.yaml"
# labelImg keeps the classes in a file of this name.
_CLASSES_FILE = "classes.txt"
_TASK_SHAPES = {"detect": "boxes", "segment": "masks", "pose": "keypoints", "obb": "oriented boxes"}
_HEADER = "# `jsk-dl train` holds out a validation set by itself. For another tool, point `val` at other images.\n"


class YoloPrelabelWriter(FilePerImageWriter):
    """A row can hold no mark, so a list beside data.yaml names the images that are model-labelled."""

    LABEL_FOLDER = "labels"
    LABEL_SUFFIX = ".txt"

    def __init__(self, folder: Path, detector: DetectorInfo) -> None:
        self._path = folder / _DATA_YAML
        self._class_files = list(filter(os.path.isfile, (folder / _CLASSES_FILE, folder / "labels" / _CLASSES_FILE)))
        super().__init__(folder, detector)
        self._keypoint_names = detector.keypoint_names or []
        shapes = detector.identity.shapes
        offered = {"segment": shapes.masks, "pose": self._keypoint_names, "obb": shapes.oriented, "detect": True}
        self._task = next(task for task, is_offered in offered.items() if is_offered)
        if self._path.exists():
            self._keep_task([task for task, is_offered in offered.items() if is_offered])
        elif self.labelled_stems() and not self.classes.earlier:
            raise InputError(f"{self._path} is missing, so the class ids of the labels are not known; put it back")

    def _keep_task(self, offered: list[str]) -> None:
        """Take the folder's kind of rows, as Ultralytics reads no mixture. Raises InputError if the model lacks it."""
        described = DataYaml(self._path)
        task = described.task
        wanted = _TASK_SHAPES[task]
        fits = task in offered
        if described.keypoint_shape:
            wanted = f"keypoints with kpt_shape {list(described.keypoint_shape)}"
            fits = described.keypoint_shape == (len(self._keypoint_names), 3)
        if not fits:
            raise InputError(
                f"{self._folder} holds {wanted}, which the model does not give, and YOLO's rows cannot be mixed; "
                "use a model that does, or a new folder"
            )
        if task != self._task:
            _LOG.warning("%s holds %s, so the model's %s are left out", self._folder, wanted, _TASK_SHAPES[self._task])
        self._task = task

    def _read_classes(self) -> list[str]:
        lists = {file: read_names(str(file)) for file in self._class_files}
        if self._path.exists():
            lists[self._path] = DataYaml(self._path).names or []
        # A labelling tool may have added a class to one file only.
        longest = max(lists.values(), key=len, default=[])
        if any(names != longest[: len(names)] for names in lists.values()):
            raise InputError(f"{' and '.join(map(str, lists))} number the classes differently; correct or remove one")
        return longest

    def _is_label_file(self, file: Path) -> bool:
        return file.name != _CLASSES_FILE

    def _write_classes(self) -> None:
        names = self.classes.names
        for file in self._class_files:
            append_names(file, names[len(read_names(str(file))) :])
        if not self._path.exists():
            write_atomically(self._path, (_HEADER + _to_yaml(self._describe())).encode())
        elif (listed := DataYaml(self._path).names or []) != names:
            write_atomically(self._path, self._with_names(len(listed)).encode())

    def _describe(self) -> dict[str, object]:
        """Return the content of a new data.yaml. Without a `path`, Ultralytics starts from the file's folder."""
        content: dict[str, object] = {"train": self.IMAGE_FOLDER, "val": self.IMAGE_FOLDER, "task": self._task}
        if self._task == "pose":
            names = self._keypoint_names
            content["kpt_shape"] = [len(names), 3]
            content["kpt_names"] = {class_id: list(names) for class_id in range(len(self.classes.names))}
            mirrored = [names.index(other) if (other := _mirror(name)) in names else k for k, name in enumerate(names)]
            # Without `flip_idx` Ultralytics flips no image, which is right where the names tell no sides.
            if mirrored != list(range(len(names))):
                content["flip_idx"] = mirrored
        return content | {"names": dict(enumerate(self.classes.names))}

    def _with_names(self, listed_count: int) -> str:
        """Return data.yaml with all the classes. Its other keys stay, and its comments too if `names` is last."""
        text = read_text(self._path)
        names = dict(enumerate(self.classes.names))
        try:
            content = yaml.safe_load(text) | {"names": names}
        except (TypeError, ValueError, yaml.YAMLError) as error:
            raise InputError(f"cannot add classes to {self._path}: {one_line(error)}") from None
        if "nc" in content:
            content["nc"] = len(names)
        added = _to_yaml({class_id: name for class_id, name in names.items() if class_id >= listed_count})
        appended = f"{text.rstrip()}\n{textwrap.indent(added, '  ')}"
        with suppress(yaml.YAMLError):
            if yaml.safe_load(appended) == content:
                return appended
        return _to_yaml(content)

    def _format(self, image_name: str, size: tuple[int, int], found: Detections, origin: Mapping[str, str]) -> str:
        # Before the labels, so that a kill leaves none without the mark.
        append_line(self._folder / MARK_FILE, mark_line(f"{self.IMAGE_FOLDER}/{image_name}"))
        rows = []
        for index, label in enumerate(found.labels):
            values = " ".join(f"{value:.6f}".rstrip("0").rstrip(".") for value in self._values(found, index, size))
            rows.append(f"{self.classes.index(label)} {values}\n")
        return "".join(rows)

    def _values(self, found: Detections, index: int, size: tuple[int, int]) -> list[float]:
        """Return what follows the class in a row. Ultralytics drops an image with any point outside it."""
        if self._task == "segment":
            points = join_polygons(mask_polygons(found, index))
        elif self._task == "obb" and found.oriented_boxes is not None:
            points = oriented_boxes.corners(found.oriented_boxes[index])
        else:
            top_left, bottom_right = found.boxes[index].reshape(2, 2).clip(0, size)
            points = np.array([(top_left + bottom_right) / 2, bottom_right - top_left])
        values: list[float] = (points / size).clip(0, 1).ravel().tolist()
        if self._task == "pose" and found.keypoints is not None:
            keypoints = found.keypoints[index]
            for point, seen in zip(keypoints[:, :2] / size, is_seen(keypoints), strict=True):
                values += [*point.clip(0, 1).tolist(), VISIBLE] if seen else [0, 0, 0]
        return values


def _mirror(keypoint_name: str) -> str:
    """Return the name of the keypoint on the other side of the body."""
    side, other = ("left", "right") if "left" in keypoint_name else ("right", "left")
    return keypoint_name.replace(side, other)


def _to_yaml(content: Mapping[Any, object]) -> str:
    return yaml.safe_dump(content, allow_unicode=True, sort_keys=False, width=math.inf)
