"""Reading and writing a bag's topic of detections, which holds ground truth or what some node detected."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception import oriented_boxes
from jsk_dl_perception.datasets.bags.bag import Bag
from jsk_dl_perception.datasets.bags.messages import (
    DARKNET_BOXES,
    DETECTION_TYPES,
    DETECTIONS,
    LABEL_INFO,
    deserialize,
    make_header,
    make_message,
    stamp_and_frame_id,
)
from jsk_dl_perception.datasets.bags.storage import Topic
from jsk_dl_perception.datasets.labels.annotations import (
    CROWD,
    DIFFICULT,
    MODEL_LABELLED,
    NORMAL,
    Annotation,
    Annotations,
    Labels,
    Table,
    annotation_table,
)
from jsk_dl_perception.detections import NO_TRACK, Detections
from jsk_dl_perception.errors import InputError, one_line

# The message has no fields for a kind, an area or a quadrilateral, so ground truth has them as words in the id.
# What is left of the id is the track's.
_KIND_WORDS = {DIFFICULT: "difficult", CROWD: "crowd"}
_DROPPED_WORD = "dropped"
_FLAG_WORDS = (*_KIND_WORDS.values(), _DROPPED_WORD, MODEL_LABELLED)
_AREA_WORD = re.compile(r"\barea=(\d+\.?\d*(e[-+]?\d+)?)")
_CORNERS_WORD = re.compile(r"\bcorners=(\S+)")
# In pixels: how far corners may be from a rectangle's to be written as that.
_RECTANGLE_TOLERANCE = 0.01

#: Returns the class id for what a message calls a class.
_ClassIdOf = Callable[[str], int]


class _TrackIds:
    """Gives numbers to a topic's track ids, which are text of any form."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def find(self, words: str) -> int:
        """Return the number of the track that a detection's id names, or NO_TRACK."""
        name = " ".join(
            word for word in words.split() if word not in _FLAG_WORDS and not word.startswith(("area=", "corners="))
        )
        return NO_TRACK if name in ("", "-1") else self._numbers.setdefault(name, len(self._numbers) + 1)


def label_info_topic(detections_topic: str) -> str:
    """Return the topic on which the detector node publishes the class names for a topic of detections."""
    return detections_topic.rpartition("/")[0] + "/label_info"


def read_topic(bag: Bag, topic_name: str | None, names: Sequence[str] | None) -> Labels:
    """Read each message as one frame's annotations. Raises InputError if there is no such topic or none can be read.

    Classes that are given by number are looked up in `names`, or else in the bag's LabelInfo.
    """
    topic = bag.choose_topic(bag.topics(DETECTION_TYPES), topic_name, kind="Detection2DArray", option="BAG:/TOPIC")
    labels = Labels(f"{bag.path}:{topic.name}", "topic")
    known_names = {str(index): name for index, name in enumerate(names)} if names else _read_label_info(bag, topic)
    labels.declare_classes(known_names.values())
    if not names:
        # A class may be named by a number that is not its id.
        known_names |= {name: name for name in known_names.values()}

    def class_id_of(name_or_number: str) -> int:
        return labels.add_class(known_names.get(name_or_number, name_or_number))

    track_ids = _TrackIds()
    errors = []
    for _, data in bag.records(topic):
        try:
            message = deserialize(topic, data)
            stamp, frame_id = stamp_and_frame_id(message)
            objects = annotation_table(_parse_objects(topic, message, class_id_of, track_ids))
        except (AttributeError, TypeError, ValueError) as error:
            errors.append(one_line(error))
            continue
        is_marked = any(MODEL_LABELLED in _id_of(detection) for detection in getattr(message, "detections", ()))
        labels.frames.append(Annotations(objects, stamp=stamp, frame_id=frame_id, is_model_labelled=is_marked))
    if not labels.frames:
        reason = errors[0] if errors else "; ".join(bag.losses)
        raise InputError(f"no message of {labels.origin} can be read: {reason}")
    labels.problems = [f"{error}; left out" for error in errors]
    labels.losses = list(bag.losses)
    return labels


def _read_label_info(bag: Bag, detections_topic: Topic) -> dict[str, str]:
    """Return the class names by id, from the first readable LabelInfo beside the topic."""
    for topic in bag.topics([LABEL_INFO]):
        if topic.name != label_info_topic(detections_topic.name):
            continue
        for _, data in bag.records(topic):
            with suppress(AttributeError, InputError):
                return {str(entry.class_id): entry.class_name for entry in deserialize(topic, data).class_map}
    return {}


def _parse_objects(topic: Topic, message: Any, class_id_of: _ClassIdOf, track_ids: _TrackIds) -> list[Annotation]:
    if topic.type == DARKNET_BOXES:
        return [_parse_darknet_box(box, class_id_of) for box in message.bounding_boxes]
    return [_parse_detection(detection, class_id_of, track_ids) for detection in message.detections]


def _parse_darknet_box(box: Any, class_id_of: _ClassIdOf) -> Annotation:
    # ROS 2 allows no capital in a field's name.
    name = box.Class if hasattr(box, "Class") else box.class_id
    corners = box.xmin, box.ymin, box.xmax, box.ymax
    score = box.probability
    return Annotation(corners, class_id_of(name), score=score)


def _parse_detection(detection: Any, class_id_of: _ClassIdOf, track_ids: _TrackIds) -> Annotation:
    """Parse a detection of yolo_ros, or of any version of vision_msgs."""
    box = detection.bbox
    if hasattr(detection, "class_name"):
        name = detection.class_name
        score = detection.score
        # yolo_ros passes on Ultralytics' angle, which runs clockwise.
        oriented = (*_position(box.center), box.size.x, box.size.y, box.center.theta)
    else:
        # Before vision_msgs 3 a result was its own hypothesis.
        hypotheses = [getattr(result, "hypothesis", result) for result in detection.results]
        best = max(hypotheses, key=lambda hypothesis: hypothesis.score, default=None)
        name = str(getattr(best, "class_id", getattr(best, "id", "(no class)")))
        score = best.score if best else 1
        oriented = (*_position(box.center), box.size_x, box.size_y, -box.center.theta)
    words = _id_of(detection)
    kind = next((kind for kind, word in _KIND_WORDS.items() if word in words.split()), NORMAL)
    area = _AREA_WORD.search(words)
    return Annotation(
        _enclosing_box(*oriented),
        class_id_of(name),
        kind,
        area=float(area[1]) if area else math.nan,
        score=score,
        corners=_parse_corners(oriented, words),
        track_id=track_ids.find(words),
        is_dropped=kind == DIFFICULT and _DROPPED_WORD in words.split(),
    )


def _position(pose: Any) -> tuple[float, float]:
    # Before vision_msgs 4 a pose had no `position`.
    centre = getattr(pose, "position", pose)
    return centre.x, centre.y


def _enclosing_box(x: float, y: float, width: float, height: float, angle: float) -> tuple[float, float, float, float]:
    """Return the upright box round one that may be rotated."""
    cos = abs(math.cos(angle))
    sin = abs(math.sin(angle))
    half_width = (cos * width + sin * height) / 2
    half_height = (sin * width + cos * height) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height


def _parse_corners(oriented: tuple[float, ...], words: str) -> NDArray[np.float64] | None:
    if written := _CORNERS_WORD.search(words):
        with suppress(ValueError):
            return np.array(written[1].split(","), np.float64).reshape(4, 2)
    with np.errstate(invalid="ignore", over="ignore"):
        return oriented_boxes.corners(np.array(oriented)) if oriented[-1] else None


def _id_of(detection: Any) -> str:
    # Older releases of vision_msgs call it `tracking_id`.
    return str(getattr(detection, "id", getattr(detection, "tracking_id", "")))


def message_from_detections(found: Detections, stamp: int, frame_id: str) -> Any:
    """Build a Detection2DArray of a frame's detections."""
    boxes = oriented_boxes.from_upright(found.boxes) if found.oriented_boxes is None else found.oriented_boxes
    rows = zip(boxes.tolist(), found.labels, found.scores.tolist(), [""] * len(found), strict=True)
    return _make_detection_array(rows, stamp, frame_id)


def message_from_ground_truth(
    objects: Table, names: Sequence[str], stamp: int, frame_id: str, model_labelled: bool = False
) -> Any:
    """Build a Detection2DArray of a frame's labelled objects, from which `read_topic` reads the same boxes again."""
    rows = []
    for row in objects:
        words = [] if row["track_id"] == NO_TRACK else [str(row["track_id"])]
        if model_labelled:
            words.append(MODEL_LABELLED)
        if row["kind"] != NORMAL:
            words.append(_KIND_WORDS[int(row["kind"])])
        if row["is_dropped"]:
            words.append(_DROPPED_WORD)
        if not math.isnan(row["area"]):
            words.append(f"area={float(row['area'])!r}")
        box = oriented_boxes.from_upright(row["box"]).tolist()
        if row["corners"] is not None:
            if rectangle := _as_rotated_rectangle(row["corners"]):
                box = rectangle
            else:
                words.append(f"corners={','.join(map(repr, np.ravel(row['corners']).tolist()))}")
        rows.append((box, names[row["class_id"]], float(row["score"]), " ".join(words)))
    return _make_detection_array(rows, stamp, frame_id)


def _as_rotated_rectangle(corners: NDArray[np.float64]) -> list[float] | None:
    """Return the oriented box that has these corners in this order, if there is one and it has an angle."""
    points = np.reshape(corners, (4, 2))
    x, y = (points[1] - points[0]).tolist()
    box = [*points.mean(axis=0).tolist(), math.hypot(x, y), math.dist(points[1], points[2]), math.atan2(y, x)]
    is_same = np.abs(oriented_boxes.corners(np.array(box)) - points).max() < _RECTANGLE_TOLERANCE
    return box if is_same and y else None


def _make_detection_array(rows: Iterable[tuple[list[float], str, float, str]], stamp: int, frame_id: str) -> Any:
    """Build a Detection2DArray from rows of oriented box, class name, score and id."""
    header = make_header(stamp, frame_id)
    origin = make_message("geometry_msgs/Point", 0.0, 0.0, 0.0)
    no_rotation = make_message("geometry_msgs/Quaternion", 0.0, 0.0, 0.0, 1.0)
    identity = make_message("geometry_msgs/Pose", origin, no_rotation)
    unused_pose = make_message("geometry_msgs/PoseWithCovariance", identity, np.zeros(6 * 6))
    detections = []
    for (x, y, width, height, angle), name, score, detection_id in rows:
        position = make_message("vision_msgs/Point2D", x, y)
        # theta runs counter-clockwise.
        centre = make_message("vision_msgs/Pose2D", position, -angle or 0.0)
        box = make_message("vision_msgs/BoundingBox2D", centre, width, height)
        hypothesis = make_message("vision_msgs/ObjectHypothesis", name, score)
        results = [make_message("vision_msgs/ObjectHypothesisWithPose", hypothesis, unused_pose)]
        detections.append(make_message("vision_msgs/Detection2D", header, results, box, detection_id))
    return make_message(DETECTIONS, header, detections)


def label_info_message(names: Sequence[str], stamp: int, threshold: float = 0.0) -> Any:
    """Build a LabelInfo that gives each class its index as its id."""
    classes = [make_message("vision_msgs/VisionClass", index, name) for index, name in enumerate(names)]
    return make_message(LABEL_INFO, make_header(stamp, ""), classes, threshold)
