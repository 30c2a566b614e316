"""Pre-labels in COCO's format: one file for all images, of which all that is there stays."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jsk_dl_perception import oriented_boxes
from jsk_dl_perception.datasets.labels.formats.coco import CORRECTED_KEY, MARK_KEY, check_lists
from jsk_dl_perception.datasets.labels.formats.parsing import naming_faults, parse_list, parse_name, read_json
from jsk_dl_perception.datasets.labels.formats.parts import NOT_LABELLED, VISIBLE
from jsk_dl_perception.datasets.labels.manifest import without_suffix
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.detector import DetectorInfo
from jsk_dl_perception.evaluation.prelabels.base import ClassList, PrelabelWriter
from jsk_dl_perception.images.skeletons import is_seen, limb_indices
from jsk_dl_perception.writing import StagedFile, naming_write_errors, write_all

FILE_NAME = "instances.json"
# The room that an entry takes for its ids, which it gets last.
_BYTES_FOR_IDS = 100


class _NewImage(NamedTuple):
    """An image's entry and its objects, without their ids."""

    entry: dict[str, object]
    labels: list[str]
    annotations: list[dict[str, object]]


class CocoPrelabelWriter(PrelabelWriter):
    """Replaces instances.json when it is closed. Room for that is taken as images are added, in case the disk fills."""

    def __init__(self, folder: Path, detector: DetectorInfo) -> None:
        self._path = folder / FILE_NAME
        self._detected_classes = detector.reported_classes
        self._skeleton: dict[str, object] = {}
        self._new_images: list[_NewImage] = []
        self._staged: StagedFile | None = None
        super().__init__(folder, detector)
        if names := detector.keypoint_names:
            # COCO counts a limb's two keypoints from 1.
            self._skeleton = {"keypoints": names, "skeleton": (limb_indices(names) + 1).tolist()}
        # What cannot be added to is refused before the work.
        self._merged()

    def _read(self) -> dict[str, Any]:
        if not self._path.exists():
            return {"info": {}, "categories": [], "images": [], "annotations": []}
        return check_lists(read_json(self._path), self._path)

    def _read_classes(self) -> list[str]:
        with naming_faults(f"{self._path}: a category"):
            return [parse_name(category["name"]) for category in self._read()["categories"]]

    def labelled_stems(self) -> set[str]:
        """Return the images that have an entry. A tool may have put their folder before their names."""
        with naming_faults(f"{self._path}: an image"):
            return {self._below_image_folder(without_suffix(image["file_name"])) for image in self._read()["images"]}

    def _below_image_folder(self, stem: str) -> str:
        """Return the longest ending of a path whose folders the folder of images has."""
        *folders, name = (part for part in stem.split("/") if part not in ("", ".", ".."))
        while folders and not os.path.isdir(self._folder.joinpath(self.IMAGE_FOLDER, *folders)):
            del folders[0]
        return "/".join([*folders, name])

    def add(self, image_name: str, size: tuple[int, int], found: Detections, origin: Mapping[str, str]) -> None:
        """Label an image."""
        width, height = size
        annotations = [
            {**_coco_shapes(found, index), "iscrowd": 0, "score": round(score, 4)}
            for index, score in enumerate(found.scores.tolist())
        ]
        entry = {"file_name": image_name, "width": width, "height": height, **origin}
        room = len(json.dumps([entry, annotations])) + _BYTES_FOR_IDS * (1 + len(annotations))
        if not self._new_images:
            room += len(json.dumps(self._merged()))
        self._staged = self._staged or StagedFile(self._path)
        with naming_write_errors(self._path):
            # Not zeros, which a file system that compresses would not store.
            write_all(self._staged.file.fileno(), os.urandom(room))
        self._new_images.append(_NewImage(entry, found.labels, annotations))

    def close(self) -> None:
        """Write the file over the room that was taken for it, if there is a new image."""
        if not (self._staged or self._new_images):
            return
        staged = self._staged or StagedFile(self._path)
        self._staged = None
        with closing(staged), naming_write_errors(self._path):
            if self._new_images:
                staged.file.seek(0)
                staged.file.write(json.dumps(self._merged()).encode())
                staged.file.truncate()
                # It holds a person's work, which must also outlast a power loss.
                os.fsync(staged.file.fileno())
                staged.commit()
                self._new_images = []

    def _merged(self) -> dict[str, Any]:
        """Return the file's content with the new images. It is read anew, since a person may have saved it."""
        content = self._read()
        images = content["images"]
        annotations = content["annotations"]
        with naming_faults(str(self._path)):
            self._mark(content)
            category_ids = self._add_categories(content)
            # An image that was deleted may have left its annotations.
            image_id = _last_id([*(each["id"] for each in images), *(each["image_id"] for each in annotations)])
            annotation_id = _last_id(each.get("id") for each in annotations)
        for image in self._new_images:
            image_id += 1
            images.append({"id": image_id, **image.entry})
            for label, annotation in zip(image.labels, image.annotations, strict=True):
                annotation_id += 1
                ids = {"id": annotation_id, "image_id": image_id, "category_id": category_ids[label]}
                annotations.append(ids | annotation)
        return content

    def _mark(self, content: dict[str, Any]) -> None:
        """Mark the file. If it has lost its mark, the images that it has are listed as corrected."""
        info = content["info"] = content.get("info") or {}
        info.setdefault("description", self.description)
        if not info.get(MARK_KEY) and content["images"]:
            info[CORRECTED_KEY] = [image["file_name"] for image in content["images"]]
        info[MARK_KEY] = True

    def _add_categories(self, content: dict[str, Any]) -> dict[str, object]:
        """Add the classes that are new, and return the category id of each of the detector's."""
        categories = content["categories"]
        classes = ClassList([parse_name(category["name"]) for category in categories], self._detected_classes)
        used_ids = [*(each["id"] for each in categories), *(each["category_id"] for each in content["annotations"])]
        for category_id, name in enumerate(classes.added, _last_id(used_ids) + 1):
            categories.append({"id": category_id, "name": name})
        by_label = {label: categories[classes.index(label)] for label in self._detected_classes}
        for category in by_label.values():
            self._add_skeleton(category)
        return {label: category["id"] for label, category in by_label.items()}

    def _add_skeleton(self, category: dict[str, Any]) -> None:
        if not self._skeleton:
            return
        if not category.get("keypoints"):
            category.update(self._skeleton)
        elif parse_list(category["keypoints"]) != self._skeleton["keypoints"]:
            raise InputError(
                f"{self._path} has other keypoints for {category['name']} than the model; "
                "name the model's as the file does, or use a new folder"
            )


def _last_id(ids: Iterable[object]) -> int:
    """Return the highest of the ids that are numbers. Tools also write 7 as 7.0 and as "7"."""
    texts = (str(each).removesuffix(".0") for each in ids)
    return max((int(text) for text in texts if text.isdecimal()), default=0)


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
