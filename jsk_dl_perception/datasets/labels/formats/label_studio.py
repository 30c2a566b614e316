"""The reader of Label Studio's own exports, JSON and JSON-MIN. Their coordinates are percentages of the image."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from jsk_dl_perception.datasets.labels.annotations import Annotation, Annotations, Labels, annotation_table
from jsk_dl_perception.datasets.labels.formats.brush import decode_brush
from jsk_dl_perception.datasets.labels.formats.outlines import Point, parse_points
from jsk_dl_perception.datasets.labels.formats.parsing import (
    naming_faults,
    parse_list,
    parse_name,
    parse_size,
    read_json,
)
from jsk_dl_perception.datasets.labels.formats.parts import (
    VISIBLE,
    Part,
    add_keypoints,
    ellipse_part,
    find_owner,
    join_parts,
    order_keypoints,
    polygon_part,
    rectangle_part,
)
from jsk_dl_perception.images.files import IMAGE_SUFFIXES
from jsk_dl_perception.masks import PackedMasks

_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "keypointlabels", "labels")
_GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "points", "rle")
#: The regions that cannot be read, by a key that only they have.
_REFUSED_REGIONS = {
    "imageDataURL": "bitmasks are not read; draw rectangles or polygons",
    "vertices": "vectors are not read; draw rectangles or polygons",
    "sequence": "a video's tracks are not read; label the frames of `jsk-dl extract` as images",
}


class _Submission(NamedTuple):
    """What one person has submitted for an image. Label Studio calls it an annotation."""

    #: Of an image's submissions, the one with the highest counts: that marked as ground truth, else the latest.
    rank: tuple[bool, str]
    regions: list[dict[str, Any]]


def read_label_studio(path: Path) -> Labels:
    """Read a list of tasks. One that was skipped or only has predictions is not labelled. Raises InputError."""
    labels = Labels(str(path), "label_studio")
    by_image = defaultdict[str, list[_Submission]](list)
    with naming_faults(str(path)):
        tasks = parse_list(read_json(path))
    for number, task in enumerate(tasks, 1):
        with naming_faults(f"{path}: task {number}"):
            if isinstance(task.get("data"), dict):
                by_image[_find_image(task["data"])] += _full_submissions(task)
            else:
                by_image[_find_image(task)] += _minimal_submissions(task)
    for image, submissions in by_image.items():
        if not submissions:
            labels.problems.append(f"{path}: {image} has no submitted annotation, so it is not labelled")
            continue
        if len(submissions) > 1:
            labels.problems.append(f"{path}: {image} has several annotations; the ground truth or the latest is used")
        chosen = max(reversed(submissions), key=lambda submission: submission.rank)
        with naming_faults(f"{path}: a region of {image}"):
            labels.frames.append(_parse_frame(image, chosen.regions, labels))
    order_keypoints(labels)
    return labels


def _find_image(data: dict[str, Any]) -> str:
    """Return the URL of a task's image. Its key is the project's choice, and usually `image`."""
    texts = [value for value in data.values() if isinstance(value, str)]
    images = [text for text in texts if any(suffix in text.lower() for suffix in IMAGE_SUFFIXES)]
    if isinstance(data.get("image"), str):
        return str(data["image"])
    if len(images) != 1:
        raise ValueError(f"it names {len(images)} images, and must name one")
    return images[0]


def _full_submissions(task: dict[str, Any]) -> list[_Submission]:
    submissions = []
    for entry in parse_list(task["completions"] if "completions" in task else task["annotations"]):
        if not entry.get("was_cancelled") and not entry.get("skipped"):
            # Relations between regions have no value.
            regions = [result | result["value"] for result in parse_list(entry["result"]) if "value" in result]
            submissions.append(_Submission(_rank(entry), regions))
    return submissions


def _minimal_submissions(row: dict[str, Any]) -> list[_Submission]:
    """Return the submission in a row of JSON-MIN, which has a list of regions under each tool's name."""
    lists = [value for value in row.values() if isinstance(value, list)]
    regions = [region for each in lists for region in each if isinstance(region, dict)]
    return [_Submission(_rank(row), regions)] if regions or row.get("annotation_id") else []


def _rank(entry: dict[str, Any]) -> tuple[bool, str]:
    return bool(entry.get("ground_truth")), str(entry.get("updated_at") or entry.get("created_at") or "")


def _parse_frame(image: str, regions: list[dict[str, Any]], labels: Labels) -> Annotations:
    objects: list[Annotation] = []
    size = None
    indices_by_id = {}
    # A shape is repeated for each tool that says something about it, and only one of them gives its class.
    has_class: dict[str, bool] = {}
    points = defaultdict[str, dict[str, Any]](dict)
    for region in regions:
        for key, reason in _REFUSED_REGIONS.items():
            if key in region:
                raise ValueError(reason)
        geometry = repr([region.get(key) for key in _GEOMETRY_KEYS])
        if not region.keys() & {"height", "radiusX", "points", "rle"}:
            if "x" in region:
                points[f"{geometry} {region.get('id') or region.get('keypointlabels')}"].update(region)
            continue
        names = _names_of(region)
        has_class[geometry] = has_class.get(geometry, False) or bool(names)
        if names:
            size = _frame_size(region)
            indices_by_id[repr(region.get("id"))] = len(objects)
            objects.append(join_parts([_parse_part(region, size)], labels.add_class(parse_name(names[0]))))
    if not all(has_class.values()):
        labels.problems.append(f"{labels.origin}: {image} has a region without a label; left out")
    for region in points.values():
        parent = indices_by_id.get(repr(region["parentID"])) if region.get("parentID") else None
        if not _add_point(region, objects, [] if parent is None else [parent]):
            labels.shapes_without_area["keypoint"] += 1
    return Annotations(annotation_table(objects), image, size=size)


def _names_of(region: dict[str, Any]) -> list[Any]:
    return next((parse_list(region[key]) for key in _LABEL_KEYS if region.get(key)), [])


def _frame_size(region: dict[str, Any]) -> tuple[int, int]:
    size = parse_size(region["original_width"], region["original_height"])
    if not size:
        raise ValueError("its original_width or original_height is empty")
    return size


def _in_pixels(x: Any, y: Any, size: tuple[int, int]) -> Point:
    width, height = size
    return float(x) * width / 100, float(y) * height / 100


def _add_point(region: dict[str, Any], objects: list[Annotation], parents: list[int]) -> bool:
    """Make a point a keypoint of the object that it belongs to. Return whether that could be done."""
    try:
        x, y = _in_pixels(region["x"], region["y"], _frame_size(region))
        name = parse_name(_names_of(region)[0]).strip()
    except (LookupError, OverflowError, TypeError, ValueError):
        return False
    return add_keypoints(objects, find_owner(objects, parents, (x, y, x, y)), {name: (x, y, VISIBLE)})


def _parse_part(region: dict[str, Any], size: tuple[int, int]) -> Part:
    if "rle" in region:
        return _parse_brush(region["rle"], size)
    if "points" in region:
        return polygon_part([_in_pixels(*point, size) for point in parse_points(parse_list(region["points"]))])
    x, y = _in_pixels(region["x"], region["y"], size)
    angle = float(region.get("rotation") or 0)
    if "radiusX" in region:
        return ellipse_part((x, y), *_in_pixels(region["radiusX"], region["radiusY"], size), angle)
    width, height = _in_pixels(region["width"], region["height"], size)
    # Unlike CVAT's, a rectangle turns about its first corner.
    return rectangle_part((x, y, x + width, y + height), angle, pivot=(x, y))


def _parse_brush(written: object, size: tuple[int, int]) -> Part:
    try:
        packed = PackedMasks.from_full(decode_brush(bytes(parse_list(written)), size)[None])
    except ValueError as error:
        raise ValueError(f"a brush mask is bad: {error}; try the export `Brush labels to COCO`") from None
    left, top, right, bottom = packed.windows[0].tolist()
    return Part((left, top, right, bottom), packed.rle(0))
