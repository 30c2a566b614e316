"""The reader of CVAT's own XML: "CVAT for images", which lists frames, and "CVAT for video", which lists tracks."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

from jsk_dl_perception.datasets.labels.annotations import Annotations, Labels, annotation_table
from jsk_dl_perception.datasets.labels.formats.cvat_shapes import WITHOUT_AREA, Shape, parse_objects
from jsk_dl_perception.datasets.labels.formats.parsing import (
    child_text,
    image_path,
    naming_faults,
    parse_size,
    read_xml,
)
from jsk_dl_perception.datasets.labels.formats.parts import order_keypoints
from jsk_dl_perception.errors import InputError

# Over nine hours at 30 Hz. The file only states the number, so its size does not limit the memory.
_MAX_VIDEO_FRAMES = 1_000_000


def read_cvat(path: Path) -> Labels:
    """Read an annotations.xml. Every frame of the task is labelled, also one without shapes. Raises InputError."""
    document = read_xml(path)
    labels = Labels(str(path), "cvat")
    # Where boxes are labelled, a skeleton's object may have one already, and would be counted twice.
    tags = {shape.tag for shape in (*document.iterfind("image/*"), *document.iterfind("track/*"))}
    skeletons_are_objects = "skeleton" in tags and tags <= {"tag", "track", *WITHOUT_AREA}
    keypoint_names = []
    for label in document.iterfind("meta/*/labels/label"):
        label_type = child_text(label, "type")
        # A skeleton's points are labels too, with the skeleton as their parent.
        if child_text(label, "parent"):
            keypoint_names.append(child_text(label, "name"))
        elif label_type not in ("tag", *WITHOUT_AREA) or (label_type == "skeleton" and skeletons_are_objects):
            labels.declare_classes([child_text(label, "name")])
    read_frames = _read_images if document.find("track") is None else _read_tracks
    labels.frames = read_frames(document, path, labels, skeletons_are_objects)
    order_keypoints(labels, keypoint_names)
    return labels


def _read_images(document: Element, path: Path, labels: Labels, skeletons_are_objects: bool) -> list[Annotations]:
    frames = []
    for number, image in enumerate(document.iterfind("image"), 1):
        with naming_faults(f"{path}: image {number}"):
            shapes = [Shape(element, element) for element in image if element.tag != "tag"]
            objects = parse_objects(shapes, labels, skeletons_are_objects)
            size = parse_size(image.get("width"), image.get("height"))
            # A project's images are in a folder for each subset.
            name = str(Path(image.get("subset", ""), image.attrib["name"]))
            frames.append(Annotations(annotation_table(objects), image_path(name, path), size=size))
    return frames


def _read_tracks(document: Element, path: Path, labels: Labels, skeletons_are_objects: bool) -> list[Annotations]:
    """Read tracks, which CVAT has interpolated: each has a shape for every frame in which it is seen."""
    if len(document.findall("meta/project/tasks/task")) > 1:
        raise InputError(f"{path} has the tracks of several videos; export each task of the project by itself")
    with naming_faults(f"{path}: meta"):
        shown = _frames_of_task(document)
        width = child_text(document, "meta//original_size/width")
        size = parse_size(width, child_text(document, "meta//original_size/height"))
    shapes: dict[int, list[Shape]] = {index: [] for index in shown}
    gaps = []
    for number, track in enumerate(document.iterfind("track"), 1):
        with naming_faults(f"{path}: track {number}"):
            by_frame = _shapes_by_frame(track)
        visible = {index for index, shape in by_frame.items() if shape.get("outside") != "1"}
        for index in visible:
            shapes.setdefault(index, []).append(Shape(by_frame[index], track, track_id=number))
        gaps += [(index, following) for index, following in pairwise(sorted(by_frame)) if index in visible]
    indices = _outside_of_gaps(sorted(shapes), gaps)
    if left_out := len(shapes) - len(indices):
        labels.problems.append(f"{path}: a track passes over {left_out} frames, as over deleted ones; not labelled")
    frames = []
    for index in indices:
        with naming_faults(f"{path}: frame {index}"):
            objects = parse_objects(shapes[index], labels, skeletons_are_objects)
        frames.append(Annotations(annotation_table(objects), index=index, size=size))
    return frames


def _shapes_by_frame(track: Element) -> dict[int, Element]:
    by_frame = {int(shape.attrib["frame"]): shape for shape in track if shape.tag != "track"}
    if min(by_frame, default=0) < 0:
        raise ValueError(f"there is no frame {min(by_frame)}")
    # In older releases a skeleton's points are not inside it, but are tracks inside its own.
    for point_track in track.iterfind("track"):
        for point in point_track.iterfind("points"):
            if (index := int(point.attrib["frame"])) in by_frame:
                by_frame[index].append(Element(point.tag, point.attrib | {"label": point_track.attrib["label"]}))
    return by_frame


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
