"""The reader of COCO's JSON."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import (
    CROWD,
    DIFFICULT,
    NORMAL,
    Annotation,
    Annotations,
    Labels,
    annotation_table,
    parse_track_id,
)
from jsk_dl_perception.datasets.labels.formats.outlines import Box, Point, enclosing_box, pair_up, rotated_corners
from jsk_dl_perception.datasets.labels.formats.parsing import (
    EXPORT_ADVICE,
    image_path,
    parse_list,
    parse_name,
    parse_sigmas,
    parse_size,
    read_json,
)
from jsk_dl_perception.errors import InputError, one_line

#: In `info`: whether a model made the labels, and the file names of the images for which that no longer holds.
MARK_KEY = "model_labelled"
CORRECTED_KEY = "corrected_images"
_ANNOTATION_KEYS = ("image_id", "category_id", "bbox")


class _CompactAnnotation(NamedTuple):
    """What is kept of an entry of `annotations`. The values of type Any have not been checked."""

    image_id: str
    category_id: str
    bbox: Any
    kind: int
    area: Any
    #: In degrees. CVAT saves a rotated box as it was before the rotation.
    rotation: Any
    segmentation: Any
    keypoints: Any
    #: Whether it is a crowd only because CVAT flags every mask so.
    is_cvat_mask: bool
    track_id: int


def read_coco(path: Path) -> Labels:
    """Read a COCO file. Every entry of `images` is a labelled frame, also one without annotations.

    Raises InputError, which names the entry at fault.
    """
    parser = _Parser(path, check_lists(read_json(path, _compact), path))
    try:
        return parser.parse()
    except KeyError as error:
        raise InputError(f"{path}: {parser.position} has no {error}") from None
    except (AttributeError, OverflowError, StopIteration, TypeError, ValueError) as error:
        raise InputError(f"{path}: {parser.position} cannot be read: {one_line(error)}") from None


def check_lists(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return a file's content. Raises InputError unless it has COCO's three lists."""
    for key in ("images", "annotations", "categories"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise InputError(f"{path} is not a COCO label file: it has no list {key!r}; {EXPORT_ADVICE}")
    return content


def _compact(entry: dict[str, Any]) -> dict[str, Any] | _CompactAnnotation:
    """Pack an annotation's shapes as soon as it is parsed. They are most of a file, and far larger as lists."""
    for key in ("id", "image_id", "category_id"):
        value = entry.get(key)
        # A table of floats writes its ids as 7.0.
        if isinstance(value, float) and value.is_integer():
            entry[key] = int(value)
    if not entry.keys() >= set(_ANNOTATION_KEYS):
        return entry
    if _is_set(entry, "iscrowd"):
        kind = CROWD
    elif _is_set(entry, "ignore") or _is_set(entry, "difficult"):
        kind = DIFFICULT
    else:
        kind = NORMAL
    # Some tools write an area of 0 for every box.
    area = entry.get("area") or math.nan
    attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}
    segmentation = entry.get("segmentation")
    return _CompactAnnotation(
        image_id=str(entry["image_id"]),
        category_id=str(entry["category_id"]),
        bbox=entry["bbox"],
        kind=kind,
        area=area,
        # Where there is an outline, the box is already the one round it.
        rotation=None if segmentation else attributes.get("rotation"),
        segmentation=_pack_segmentation(segmentation),
        keypoints=_pack_numbers(entry.get("keypoints") or None),
        is_cvat_mask=kind == CROWD and "occluded" in attributes and "is_crowd" not in attributes,
        track_id=parse_track_id(entry.get("track_id", attributes.get("track_id"))),
    )


def _pack_segmentation(written: Any) -> Any:
    if isinstance(written, dict) and written:
        return {"size": written.get("size"), "counts": _pack_numbers(written.get("counts"))}
    if not isinstance(written, list):
        return written or None
    # Some tools leave out the list round a single polygon, and some write [[]] for none.
    is_bare = written and isinstance(written[0], int | float)
    return [_pack_numbers(part) for part in ([written] if is_bare else written) if part != []] or None


def _pack_numbers(written: Any) -> Any:
    """Return a list of numbers as an array. Anything else stays, for `check_annotations` to report."""
    try:
        return np.array(written, np.float64) if isinstance(written, list) else written
    except (OverflowError, TypeError, ValueError):
        return written


def _parse_object(entry: _CompactAnnotation, class_id: int) -> Annotation:
    box, corners = _parse_box(entry)
    return Annotation(
        box,
        class_id,
        entry.kind,
        float(entry.area),
        segmentation=entry.segmentation,
        keypoints=entry.keypoints,
        corners=corners,
        track_id=entry.track_id,
    )


def _parse_box(entry: _CompactAnnotation) -> tuple[Box, list[Point] | None]:
    """Return the upright box, and the corners of a rotated one."""
    if not entry.bbox and isinstance(entry.segmentation, list):
        polygons = [np.asarray(polygon, np.float64).ravel().tolist() for polygon in entry.segmentation]
        return enclosing_box([point for polygon in polygons for point in pair_up(polygon)]), None
    # Tools that label whole images or keypoints leave the box empty.
    x, y, width, height = map(float, parse_list(entry.bbox or [0, 0, 0, 0]))
    box = x, y, x + width, y + height
    angle = float(entry.rotation or 0)
    corners = rotated_corners(box, angle)
    return (enclosing_box(corners), corners) if angle else (box, None)


def _is_only_a_parent(category: dict[str, Any], parents: Counter[str], used_ids: set[str]) -> bool:
    """Return whether a category is no class, as Roboflow's first: it has no objects, and is the others' parent.

    `parents` counts the categories by their supercategory.
    """
    name = str(category["name"])
    # COCO's person is its own supercategory.
    if str(category["id"]) in used_ids or category.get("supercategory") == name:
        return False
    is_parent_of_all = parents[name] == parents.total() - 1
    return parents[name] > 0 and (str(category["id"]) == "0" or is_parent_of_all)


def _is_set(entry: dict[str, Any], flag: str) -> bool:
    return entry.get(flag) not in (None, 0, "0")


class _Parser:
    """Turns a file's content into `Labels`. Ids are compared as text, so that 7 and "7" are the same."""

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        #: The entry that is being read, such as `images[3]`.
        self.position = ""
        self._path = path
        self._content = content
        self._labels = Labels(str(path), "coco", lists_classes=True)
        self._class_ids: dict[str, int] = {}
        self._frames: dict[str, Annotations] = {}

    def parse(self) -> Labels:
        self._read_categories()
        self._read_images()
        for image_id, objects in self._read_annotations().items():
            self._frames[image_id].objects = annotation_table(objects)
        self._labels.frames = list(self._frames.values())
        self._read_marks()
        return self._labels

    def _read_marks(self) -> None:
        info = self._content.get("info")
        if isinstance(info, dict) and info.get(MARK_KEY):
            self.position = f"info.{CORRECTED_KEY}"
            corrected = {image_path(name, self._path) for name in parse_list(info.get(CORRECTED_KEY) or [])}
            for frame in self._labels.frames:
                frame.is_model_labelled = frame.path not in corrected

    def _take_entries(self, key: str) -> Iterator[Any]:
        """Yield a list's entries, and free each, so that a large file is not held twice."""
        entries = self._content[key]
        for index, entry in enumerate(entries):
            self.position = f"{key}[{index}]"
            entries[index] = None
            yield entry

    def _read_categories(self) -> None:
        categories = self._content["categories"]
        parents = Counter(str(each.get("supercategory")) for each in categories if isinstance(each, dict))
        used_ids = {each.category_id for each in self._content["annotations"] if isinstance(each, _CompactAnnotation)}
        for category in self._take_entries("categories"):
            category_id = category["id"]
            name = parse_name(category["name"])
            if _is_only_a_parent(category, parents, used_ids):
                continue
            class_id = self._labels.add_class(name)
            _add_unique(self._class_ids, category_id, class_id)
            self._labels.category_ids.setdefault(self._labels.names[class_id], category_id)
            self._read_skeleton(category)

    def _read_skeleton(self, category: dict[str, Any]) -> None:
        """Keep the names and sigmas of the category that has the most keypoints."""
        names = category.get("keypoints")
        if isinstance(names, list) and len(names) > len(self._labels.keypoint_names or ()):
            self._labels.keypoint_names = [str(name) for name in names]
            where = f"{self._path}: `sigmas` of {self.position}"
            self._labels.keypoint_sigmas = parse_sigmas(
                category.get("sigmas"), len(names), where, self._labels.problems
            )

    def _read_images(self) -> None:
        for image in self._take_entries("images"):
            annotations = Annotations(
                annotation_table([]),
                path=image_path(image["file_name"], self._path),
                size=parse_size(image.get("width"), image.get("height")),
                image_id=image["id"],
            )
            _add_unique(self._frames, image["id"], annotations)

    def _read_annotations(self) -> dict[str, list[Annotation]]:
        """Return the objects by image id."""
        objects = defaultdict[str, list[Annotation]](list)
        cvat_masks = 0
        for entry in self._take_entries("annotations"):
            if not isinstance(entry, _CompactAnnotation):
                raise KeyError(next(key for key in _ANNOTATION_KEYS if key not in entry))
            if entry.image_id not in self._frames:
                self._labels.problems.append(f"{self.position}: there is no image {entry.image_id}; left out")
            elif entry.category_id not in self._class_ids:
                self._labels.problems.append(f"{self.position}: there is no category {entry.category_id}; left out")
            else:
                objects[entry.image_id].append(_parse_object(entry, self._class_ids[entry.category_id]))
                cvat_masks += entry.is_cvat_mask
        if cvat_masks:
            self._labels.problems.append(
                f"{self._path}: {cvat_masks} objects are crowds, which are ignored. CVAT flags every mask so; "
                "to use them, choose its export `CVAT for images`"
            )
        return objects


def _add_unique(by_id: dict[str, Any], entry_id: object, value: object) -> None:
    if isinstance(entry_id, bool) or not isinstance(entry_id, int | str):
        raise TypeError(f"the id {entry_id!r} is neither a whole number nor text")
    if str(entry_id) in by_id:
        raise ValueError(f"the id {entry_id!r} stands twice")
    by_id[str(entry_id)] = value
