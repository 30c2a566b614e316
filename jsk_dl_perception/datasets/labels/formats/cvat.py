"""The reader of CVAT's own XML: "CVAT for images", which lists frames, and "CVAT for video", which lists tracks."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

from jsk_dl_perception.datasets.labels.annotations import Annotation, Annotations, Labels, annotation_table
from jsk_dl_perception.datasets.labels.formats.outlines import (
    Box,
    ellipse_box,
    enclosing_box,
    parse_points,
    rotated_corners,
    union_box,
)
from jsk_dl_perception.datasets.labels.formats.parsing import (
    child_text,
    image_path,
    naming_faults,
    parse_size,
    read_xml,
)
from jsk_dl_perception.errors import InputError

_WITHOUT_AREA = ("points", "polyline", "skeleton")
# Over nine hours at 30 Hz. The file only states the number, so its size does not limit the memory.
_MAX_VIDEO_FRAMES = 1_000_000

#: A shape, and the element that has its label and group: the shape itself, or its track.
_Shape = tuple[Element, Element]


def read_cvat(path: Path) -> Labels:
    """Read an annotations.xml. Every frame of the task is labelled, also one without shapes. Raises InputError."""
    document = read_xml(path)
    labels = Labels(str(path), "cvat")
    for label in document.iterfind("meta/*/labels/label"):
        # A skeleton's points are labels too, with the skeleton as their parent.
        if child_text(label, "type") not in ("tag", *_WITHOUT_AREA) and not child_text(label, "parent"):
            labels.declare_classes([child_text(label, "name")])
    if document.find("track") is None:
        labels.frames = _read_images(document, path, labels)
    else:
        labels.frames = _read_tracks(document, path, labels)
    return labels


def _read_images(document: Element, path: Path, labels: Labels) -> list[Annotations]:
    frames = []
    for number, image in enumerate(document.iterfind("image"), 1):
        with naming_faults(f"{path}: image {number}"):
            objects = _parse_objects([(shape, shape) for shape in image if shape.tag != "tag"], labels)
            size = parse_size(image.get("width"), image.get("height"))
            # A project's images are in a folder for each subset.
            name = str(Path(image.get("subset", ""), image.attrib["name"]))
            frames.append(Annotations(annotation_table(objects), image_path(name, path), size=size))
    return frames


def _read_tracks(document: Element, path: Path, labels: Labels) -> list[Annotations]:
    """Read tracks, which CVAT has interpolated: each has a shape for every frame in which it is seen."""
    if len(document.findall("meta/project/tasks/task")) > 1:
        raise InputError(f"{path} has the tracks of several videos; export each task of the project by itself")
    with naming_faults(f"{path}: meta"):
        shown = _frames_of_task(document)
        width = child_text(document, "meta//original_size/width")
        size = parse_size(width, child_text(document, "meta//original_size/height"))
    shapes: dict[int, list[_Shape]] = {index: [] for index in shown}
    gaps = []
    for number, track in enumerate(document.iterfind("track"), 1):
        with naming_faults(f"{path}: track {number}"):
            # A skeleton's points are tracks inside its own.
            by_frame = {int(shape.attrib["frame"]): shape for shape in track if shape.tag != "track"}
            if min(by_frame, default=0) < 0:
                raise ValueError(f"there is no frame {min(by_frame)}")
        visible = {index for index, shape in by_frame.items() if shape.get("outside") != "1"}
        for index in visible:
            shapes.setdefault(index, []).append((by_frame[index], track))
        gaps += [(index, following) for index, following in pairwise(sorted(by_frame)) if index in visible]
    indices = _outside_of_gaps(sorted(shapes), gaps)
    if left_out := len(shapes) - len(indices):
        labels.problems.append(f"{path}: a track passes over {left_out} frames, as over deleted ones; not labelled")
    frames = []
    for index in indices:
        with naming_faults(f"{path}: frame {index}"):
            frames.append(Annotations(annotation_table(_parse_objects(shapes[index], labels)), index=index, size=size))
    return frames


def _outside_of_gaps(indices: Sequence[int], gaps: Sequence[tuple[int, int]]) -> list[int]:
    """Return the frames that do not lie between the two ends of any gap."""
    starts = sorted(start for start, _ in gaps)
    ends = sorted(end for _, end in gaps)
    return [index for index in indices if bisect_left(starts, index) == bisect_right(ends, index)]


def _frames_of_task(document: Element) -> range:
    """Return the numbers of the video's frames that were shown for labelling, as far as the file states them."""
    start = int(child_text(document, "meta//start_frame") or 0)
    stop = int(child_text(document, "meta//stop_frame") or -1)
    step = re.search(r"step\s*=\s*(\d+)", child_text(document, "meta//frame_filter"))
    frames = range(start, stop + 1, int(step[1]) if step else 1)
    if start < 0 or len(frames) > _MAX_VIDEO_FRAMES:
        raise ValueError(f"frames {start} to {stop} are not within the limit of {_MAX_VIDEO_FRAMES}")
    return frames


def _parse_objects(shapes: Iterable[_Shape], labels: Labels) -> list[Annotation]:
    """Return a frame's objects. The outlines of a group are one object, unless the group has a box for them."""
    objects = []
    outlines = defaultdict[tuple[int, str], list[Box]](list)
    groups_with_box = set()
    for shape, owner in shapes:
        if shape.tag in _WITHOUT_AREA:
            labels.shapes_without_area[shape.tag] += 1
            continue
        if not owner.attrib["label"].strip():
            labels.problems.append(f"{labels.origin} has a {shape.tag} without a label; left out")
            continue
        class_id = labels.add_class(owner.attrib["label"])
        group = owner.get("group_id", "0")
        if shape.tag == "box" or group == "0":
            objects.append(Annotation(_parse_box(shape), class_id))
            groups_with_box.add((class_id, group))
        else:
            outlines[class_id, group].append(_parse_box(shape))
    for (class_id, group), boxes in outlines.items():
        if (class_id, group) not in groups_with_box:
            objects.append(Annotation(union_box(boxes), class_id))
    return objects


def _parse_box(shape: Element) -> Box:
    def numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    angle = float(shape.get("rotation", 0))
    if shape.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        return enclosing_box(rotated_corners((left, top, right, bottom), angle))
    if shape.tag == "polygon":
        return enclosing_box(parse_points(pair.split(",") for pair in shape.attrib["points"].split(";")))
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        return ellipse_box((x, y), radius_x, radius_y, angle)
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    if shape.tag == "cuboid":
        corners = [f"{corner}{face}" for corner in ("tl", "bl", "tr", "br") for face in (1, 2)]
        return enclosing_box(parse_points(numbers(f"x{corner}", f"y{corner}") for corner in corners))
    raise ValueError(f"the shape <{shape.tag[:40]}> is unknown")
