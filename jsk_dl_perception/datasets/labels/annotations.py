"""The common form of all label formats, and the check of objects against their frame.

`Labels` are what one source holds: an `Annotations` for each labelled frame, which has a table of objects.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.datasets.labels.manifest import Manifest
from jsk_dl_perception.datasets.labels.segmentations import check_segmentation, in_pixels
from jsk_dl_perception.detections import NO_TRACK, Detections
from jsk_dl_perception.errors import InputError, one_line

#: The kinds of object. A difficult one need not be found. Any number of detections may lie inside a crowd.
NORMAL, DIFFICULT, CROWD = range(3)
#: The word with which `jsk-dl extract` flags the labels that a model made.
MODEL_LABELLED = "model-labelled"
# How many pixels a box may reach outside its frame. Tools round, and differ in whether they count from 0 or 1.
_EDGE_TOLERANCE = 1.0
# Above it, a float cannot tell neighbouring numbers apart.
_MAX_TRACK_ID = 2**53

#: A NumPy structured array.
Table = NDArray[Any]
LabelFormat = Literal[
    "coco", "voc", "yolo", "dota", "mot", "instances", "labelme", "cvat", "label_studio", "csv", "createml", "topic"
]


class Annotation(NamedTuple):
    """One labelled object: a row of a table of ANNOTATION_DTYPE."""

    #: x1, y1, x2, y2.
    box: tuple[float, float, float, float]
    #: An index into the labels' names.
    class_id: int
    kind: int = NORMAL
    #: COCO's area, which may be a mask's. NaN stands for the box's.
    area: float = math.nan
    #: Only a topic of detections has other scores than 1.
    score: float = 1.0
    # Each of the three shapes is None if the object has none. Only `check_annotations` makes sure of their form.
    #: A `Segmentation`. Before the check, a list has an object's parts, of any form.
    segmentation: object = None
    #: [K, 3]: x, y and COCO's visibility, which is 0 for a keypoint that is not labelled.
    keypoints: object = None
    #: [4, 2]: those of an oriented box or of DOTA's quadrilateral, in order round it. An upright box has none.
    corners: object = None
    #: The same for one object of a class in all frames of a sequence.
    track_id: int = NO_TRACK
    #: A difficult object that tracks are not scored on at all, so that a box on it is false. MOT's flag 0 means that.
    is_dropped: bool = False


SHAPE_COLUMNS = ("segmentation", "keypoints", "corners")
ANNOTATION_DTYPE = np.dtype(
    [("box", "f8", 4), ("class_id", "u4"), ("kind", "u1"), ("area", "f8"), ("score", "f4")]
    + [(column, "O") for column in SHAPE_COLUMNS]
    + [("track_id", "i8"), ("is_dropped", "?")]
)


def parse_track_id(value: Any) -> int:
    """Return a track's id as a number. What is no whole number from 0 up, such as MOT's -1, gives NO_TRACK."""
    try:
        number = float(value)
    except (OverflowError, TypeError, ValueError):
        return NO_TRACK
    return int(number) if number.is_integer() and 0 <= number <= _MAX_TRACK_ID else NO_TRACK


def annotation_table(rows: Sequence[Annotation]) -> Table:
    """Return the objects as a table of ANNOTATION_DTYPE."""
    with np.errstate(over="ignore"):
        return np.array(rows, ANNOTATION_DTYPE)


@dataclass(slots=True)
class Annotations:
    """The objects of one frame. The frame is known by an image's `path`, by its `index`, or by its `stamp`."""

    objects: Table
    path: str | None = None
    index: int | None = None
    stamp: int | None = None
    frame_id: str = ""
    #: The frame's width and height, if the labels state them.
    size: tuple[int, int] | None = None
    #: COCO's image id.
    image_id: int | str | None = None
    #: Whether it is from a VOC file that counts pixels from 0, against that format's rule.
    is_voc_from_zero: bool = False
    #: Whether it is still flagged as MODEL_LABELLED.
    is_model_labelled: bool = False

    @property
    def title(self) -> str:
        """What to call the frame in a message."""
        if self.stamp is not None:
            return f"stamp {format_stamp(self.stamp)}"
        return self.path or f"frame number {(self.index or 0) + 1}"

    def to_detections(self, names: Sequence[str]) -> Detections:
        """Return the objects as detections, best first. A value that is too large for float32 becomes infinite."""
        objects = self.objects[np.argsort(-self.objects["score"], kind="stable")]
        with np.errstate(over="ignore"):
            boxes = objects["box"].astype(np.float32)
        class_ids = objects["class_id"].astype(np.int32)
        labels = [names[class_id] for class_id in class_ids.tolist()]
        return Detections(boxes, objects["score"], class_ids, labels, track_ids=objects["track_id"])


@dataclass
class Labels:
    """All that one label file, folder or topic holds."""

    #: Where they were read from, for messages.
    origin: str
    format: LabelFormat
    frames: list[Annotations] = field(default_factory=list)
    #: The classes that were labelled.
    names: list[str] = field(default_factory=list)
    #: What was left out or changed, and why.
    problems: list[str] = field(default_factory=list)
    #: What is missing from the bag that they were read from.
    losses: list[str] = field(default_factory=list)
    #: COCO's category id for each name.
    category_ids: dict[str, int | str] = field(default_factory=dict)
    #: Whether the source lists its classes. If not, `names` holds only those that occur.
    lists_classes: bool = False
    #: Whether coordinates are fractions of the frame's size.
    relative: bool = False
    #: That of the folder, if `jsk-dl extract` made it.
    manifest: Manifest | None = None
    #: How many shapes of each type were left out because they have no box and belong to none, such as lines.
    shapes_without_area: Counter[str] = field(default_factory=Counter)
    #: One for each keypoint, if the source names them.
    keypoint_names: list[str] | None = None
    #: OKS's sigma for each keypoint, if the source gives them.
    keypoint_sigmas: list[float] | None = None
    _class_ids: dict[str, int] = field(default_factory=dict, repr=False, compare=False)

    @property
    def model_labelled(self) -> int:
        """How many frames are still flagged as MODEL_LABELLED."""
        return sum(frame.is_model_labelled for frame in self.frames)

    def add_class(self, name: str) -> int:
        """Add a class to `names` unless it is there, and return its id."""
        # macOS may save an accent as a character of its own.
        name = unicodedata.normalize("NFC", " ".join(name.split()))
        # JSON can hold half of a surrogate pair, which could not be printed.
        name = name.encode(errors="replace").decode()
        if name not in self._class_ids:
            self._class_ids[name] = len(self.names)
            self.names.append(name)
        return self._class_ids[name]

    def declare_classes(self, names: Iterable[str]) -> None:
        """Add the classes that the source lists. They count as labelled even if they have no object."""
        for name in filter(None, names):
            self.add_class(name)
            self.lists_classes = True

    def remove_class(self, name: str) -> int:
        """Remove one of `names` with its objects, and return how many those were."""
        class_id = self.names.index(name)
        del self.names[class_id]
        self._class_ids = {each: index for index, each in enumerate(self.names)}
        self.category_ids.pop(name, None)
        removed = 0
        for frame in self.frames:
            kept = frame.objects[frame.objects["class_id"] != class_id]
            kept["class_id"][kept["class_id"] > class_id] -= 1
            removed += len(frame.objects) - len(kept)
            frame.objects = kept
        return removed

    def remove_shapes(self, keep_masks: bool = False) -> None:
        """Keep nothing of the objects' shapes but their boxes, and their masks if asked."""
        for frame in self.frames:
            for column in SHAPE_COLUMNS:
                if not (keep_masks and column == "segmentation"):
                    frame.objects[column] = None


def agreement_note(model_labelled: int, total: int) -> str | None:
    """Return what must stand beside every score on these frames, or None if no frame is model-labelled."""
    if not model_labelled:
        return None
    return f"agreement with a model's labels, not accuracy: {model_labelled} of {total} frames are {MODEL_LABELLED}"


def format_stamp(stamp: int) -> str:
    """Return a stamp in nanoseconds as ROS prints it."""
    seconds, nanoseconds = divmod(stamp, 10**9)
    return f"{seconds}.{nanoseconds:09d}"


def check_track_ids(labels: Labels, advice: str) -> None:
    """Raise InputError if there are objects and none has a track id, or two in a frame share their class and id."""
    has_objects = False
    has_ids = False
    for frame in labels.frames:
        objects = frame.objects[frame.objects["kind"] == NORMAL]
        tracked = objects[objects["track_id"] != NO_TRACK]
        has_objects = has_objects or len(objects) > 0
        has_ids = has_ids or len(tracked) > 0
        for (class_id, _), count in Counter(tracked[["class_id", "track_id"]].tolist()).items():
            if count > 1:
                raise InputError(
                    f"{labels.origin}, {frame.title}: {count} objects of class {labels.names[class_id]} share a "
                    "track id, so --track cannot tell them apart; give each object an id of its own"
                )
    if has_objects and not has_ids:
        raise InputError(f"--track needs track ids, and {labels.origin} has none that can be read; {advice}")


def check_annotations(
    annotations: Annotations, labels: Labels, size: tuple[int, int], problems: list[str], clip: bool = True
) -> Table:
    """Return a frame's objects in its pixels. Bad boxes are clipped or left out, and added to `problems`.

    An object with a bad mask, bad keypoints or bad corners keeps its box. A `size` of 0 x 0 is unknown, and leaves no
    masks. Raises InputError if the annotations cannot be used for a frame of this size.
    """
    _check_size(annotations, labels, size)
    objects = annotations.objects.copy()
    boxes = objects["box"]
    limits = np.array([*size, *size]) if all(size) else np.full(4, np.inf)
    with np.errstate(invalid="ignore", over="ignore"):
        if labels.relative:
            boxes *= limits
        clipped = boxes.clip(0, limits)
        has_area = np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        is_kept = has_area & (clipped[:, 2:] > clipped[:, :2]).all(axis=1)
        needs_clipping = is_kept & (np.abs(boxes - clipped) > _EDGE_TOLERANCE).any(axis=1)

    def report(row: int, fault: str) -> None:
        edges = ", ".join(f"{edge:g}" for edge in boxes[row])
        problems.append(f"{annotations.title}: {labels.names[objects['class_id'][row]]} at {edges} {fault}")

    for row in np.flatnonzero(~is_kept | needs_clipping).tolist():
        if needs_clipping[row]:
            fault = "reaches outside; clipped"
        elif has_area[row]:
            fault = "lies outside the frame; left out"
        else:
            fault = "has no area; left out"
        report(row, fault)
    for row in np.flatnonzero(is_kept).tolist():
        for fault in _check_shapes(objects[row], size, scale=size if labels.relative else (1, 1)):
            report(row, f"{fault}; that shape is left out")
    if clip:
        boxes[needs_clipping] = clipped[needs_clipping]
    return np.asarray(objects[is_kept])


def _check_shapes(row: Any, size: tuple[int, int], scale: tuple[int, int]) -> list[str]:
    """Replace an object's shapes by checked ones in pixels, and return what is wrong with those that are left out."""
    faults: list[str] = []
    if row["segmentation"] is not None:
        row["segmentation"] = check_segmentation(row["segmentation"], size, scale, faults) if all(size) else None
    for column, check in (("keypoints", _check_keypoints), ("corners", _check_corners)):
        if row[column] is not None:
            try:
                row[column] = check(row[column], scale)
            except (OverflowError, TypeError, ValueError) as error:
                row[column] = None
                faults.append(f"has bad {column}: {one_line(error)}")
    return faults


def _check_keypoints(written: Any, scale: tuple[int, int]) -> NDArray[np.float64]:
    values = np.array(written, np.float64)
    if not values.size or values.size % 3:
        raise ValueError(f"there are {values.size} values, and each keypoint needs x, y and a visibility")
    keypoints = values.reshape(-1, 3)
    # Tools give a keypoint that is not labelled any position, and some a negative visibility.
    keypoints[keypoints[:, 2] <= 0] = 0
    if not np.isfinite(keypoints[:, 2]).all():
        raise ValueError("a visibility is not a number")
    keypoints[:, :2] = in_pixels(keypoints[:, :2], scale)
    return keypoints


def _check_corners(written: Any, scale: tuple[int, int]) -> NDArray[np.float64]:
    return in_pixels(np.array(written, np.float64).reshape(4, 2), scale)


def _check_size(annotations: Annotations, labels: Labels, size: tuple[int, int]) -> None:
    if not all(size):
        if labels.relative:
            raise InputError(f"{annotations.title}: its boxes are fractions of the frame, but the bag has no images")
    elif annotations.size and annotations.size != size:
        hint = " (was it labelled without its EXIF rotation?)" if annotations.size == size[::-1] else ""
        width, height = annotations.size
        raise InputError(
            f"{annotations.title}: labelled as {width}x{height}, but the frame is {size[0]}x{size[1]}{hint}"
        )
