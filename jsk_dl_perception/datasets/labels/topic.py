"""A topic of detections: ground truth, or what some node detected."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jsk_dl_perception.datasets.bags.bag import Bag
from jsk_dl_perception.datasets.bags.messages import (
    DARKNET_BOXES,
    DETECTION_TYPES,
    DETECTIONS,
    LABEL_INFO,
    deserialize,
    frame_of,
    header,
    make,
)
from jsk_dl_perception.datasets.bags.storage import Topic
from jsk_dl_perception.datasets.labels.annotations import (
    CROWD,
    DIFFICULT,
    MODEL_LABELLED,
    NORMAL,
    Annotations,
    Labels,
    Table,
    table,
)
from jsk_dl_perception.datasets.playback import choose
from jsk_dl_perception.errors import InputError, one_line

# The message has no fields for these, so ground truth keeps them as words in a detection's id.
_KINDS = {"difficult": DIFFICULT, "crowd": CROWD}
_AREA = re.compile(r"\barea=(\d+\.?\d*(e[-+]?\d+)?)")


def info_topic(name: str) -> str:
    """Where the class names of a topic of detections are, as the detector node has them."""
    return name.rpartition("/")[0] + "/label_info"


def read_topic(bag: Bag, name: str | None, names: Sequence[str] | None) -> Labels:
    """Each message is a sheet. Classes that are numbers are looked up in `names`, or else in the bag's LabelInfo."""
    topic = choose(bag, bag.topics(DETECTION_TYPES), name, "Detection2DArray", "BAG:/TOPIC")
    labels = Labels(f"{bag.path}:{topic.name}", "topic")
    by_id = {str(index): each for index, each in enumerate(names)} if names else _class_map(bag, topic)
    labels.list_classes(by_id.values())
    # A class may be named by a number that is not its id.
    by_id = by_id if names else by_id | {each: each for each in by_id.values()}
    for _, data in bag.records(topic):
        try:
            message = deserialize(topic, data)
            stamp, frame_id = frame_of(message)
            rows = _darknet_objects(message) if topic.type == DARKNET_BOXES else map(_object, message.detections)
            objects = table([(box, labels.index(by_id.get(name, name)), *rest) for box, name, *rest in rows])
        except (AttributeError, TypeError, ValueError) as error:
            labels.problems.append(f"{one_line(error)}; left out")
        else:
            labels.sheets.append(Annotations(objects, stamp=stamp, frame_id=frame_id))
            ids = (str(getattr(each, "id", "")) for each in getattr(message, "detections", ()))
            labels.model_labelled += any(MODEL_LABELLED in words for words in ids)
    labels.losses = list(bag.losses)
    if not labels.sheets:
        reason = labels.problems[0].removesuffix("; left out") if labels.problems else "; ".join(bag.losses)
        raise InputError(f"no message of {labels.origin} can be read: {reason}")
    return labels


def _class_map(bag: Bag, topic: Topic) -> dict[str, str]:
    for info in bag.topics([LABEL_INFO]):
        for _, data in bag.records(info) if info.name == info_topic(topic.name) else ():
            with suppress(AttributeError, InputError):
                return {str(entry.class_id): entry.class_name for entry in deserialize(info, data).class_map}
    return {}


def _object(detection: Any) -> tuple[Any, ...]:
    box = detection.bbox
    if hasattr(detection, "class_name"):
        name = detection.class_name
        score = detection.score
        width = box.size.x
        height = box.size.y
    else:
        # Before vision_msgs 3 a result was its own hypothesis, and before 4 the centre had no `position`.
        guesses = [getattr(result, "hypothesis", result) for result in detection.results]
        best = max(guesses, key=lambda guess: guess.score, default=None)
        name = str(getattr(best, "class_id", getattr(best, "id", "(no class)")))
        score = best.score if best else 1
        width = box.size_x
        height = box.size_y
    centre = getattr(box.center, "position", box.center)
    # A turned box counts as the upright one round it.
    cos = abs(math.cos(box.center.theta))
    sin = abs(math.sin(box.center.theta))
    across = (cos * width + sin * height) / 2
    down = (sin * width + cos * height) / 2
    words = str(getattr(detection, "id", ""))
    kind = next((kind for word, kind in _KINDS.items() if word in words.split()), NORMAL)
    area = _AREA.search(words)
    corners = centre.x - across, centre.y - down, centre.x + across, centre.y + down
    return corners, name, kind, float(area[1]) if area else math.nan, score


def _darknet_objects(message: Any) -> Iterator[tuple[Any, ...]]:
    for box in message.bounding_boxes:
        # ROS 2 allows no capital in a field's name.
        name = box.Class if hasattr(box, "Class") else box.class_id
        yield (box.xmin, box.ymin, box.xmax, box.ymax), name, NORMAL, math.nan, box.probability


def detections_message(objects: Table, names: Sequence[str], stamp: int, frame_id: str, marked: bool = False) -> Any:
    """A Detection2DArray of detections or of ground truth, which may be `marked` as model-labelled."""
    head = header(stamp, frame_id)
    detections = []
    origin = make("geometry_msgs/Point", 0.0, 0.0, 0.0), make("geometry_msgs/Quaternion", 0.0, 0.0, 0.0, 1.0)
    pose = make("geometry_msgs/PoseWithCovariance", make("geometry_msgs/Pose", *origin), np.zeros(36))
    for row in objects:
        left, top, right, bottom = row["box"].tolist()
        words = [MODEL_LABELLED] * marked
        if "kind" in (objects.dtype.names or ()):
            words += [word for word, kind in _KINDS.items() if kind == row["kind"]]
            words += [f"area={float(row['area'])!r}"] * (not math.isnan(row["area"]))
        centre = make("vision_msgs/Pose2D", make("vision_msgs/Point2D", (left + right) / 2, (top + bottom) / 2), 0.0)
        box = make("vision_msgs/BoundingBox2D", centre, right - left, bottom - top)
        guess = make("vision_msgs/ObjectHypothesis", names[row["name"]], float(row["score"]))
        results = [make("vision_msgs/ObjectHypothesisWithPose", guess, pose)]
        detections.append(make("vision_msgs/Detection2D", head, results, box, " ".join(words)))
    return make(DETECTIONS, head, detections)


def info_message(names: Sequence[str], stamp: int, threshold: float = 0.0) -> Any:
    """A LabelInfo with each class's id."""
    classes = [make("vision_msgs/VisionClass", index, name) for index, name in enumerate(names)]
    return make(LABEL_INFO, header(stamp, ""), classes, threshold)
