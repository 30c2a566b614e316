"""Message types, and between them and bytes."""

from contextlib import suppress
from functools import cache
from typing import Any

from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from jsk_dl_perception.datasets.bags.storage import Topic
from jsk_dl_perception.errors import InputError, one_line

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
DETECTIONS = "vision_msgs/msg/Detection2DArray"
LABEL_INFO = "vision_msgs/msg/LabelInfo"
DARKNET_BOXES = "darknet_ros_msgs/msg/BoundingBoxes"
#: The types that are read as detections: vision_msgs', yolo_ros' under its two names, and darknet_ros'.
DETECTION_TYPES = (DETECTIONS, "yolo_msgs/msg/DetectionArray", "yolov8_msgs/msg/DetectionArray", DARKNET_BOXES)
# The fields of vision_msgs 4, which Humble and Jazzy have. rosbags does not know it, and Humble's bags do not say.
_VISION_MSGS = {
    "Point2D": "float64 x; float64 y",
    "Pose2D": "Point2D position; float64 theta",
    "BoundingBox2D": "Pose2D center; float64 size_x; float64 size_y",
    "ObjectHypothesis": "string class_id; float64 score",
    "ObjectHypothesisWithPose": "ObjectHypothesis hypothesis; geometry_msgs/PoseWithCovariance pose",
    "Detection2D": "std_msgs/Header header; ObjectHypothesisWithPose[] results; BoundingBox2D bbox; string id",
    "Detection2DArray": "std_msgs/Header header; Detection2D[] detections",
    "VisionClass": "uint16 class_id; string class_name",
    "LabelInfo": "std_msgs/Header header; VisionClass[] class_map; float32 threshold",
}


@cache
def typestore(ros1: bool = False) -> Any:
    """The standard types, with vision_msgs."""
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    types = {}
    for name, fields in _VISION_MSGS.items():
        types.update(get_types_from_msg(fields.replace("; ", "\n"), f"vision_msgs/msg/{name}"))
    store.register(types)
    return store


@cache
def _own_typestore(kind: str, definition: str, ros1: bool) -> Any:
    """vision_msgs has changed between distributions, so a bag's own definition wins if it can be used."""
    if definition and kind in (*DETECTION_TYPES, LABEL_INFO):
        with suppress(Exception):
            store = get_typestore(Stores.EMPTY)
            time = "builtin_interfaces/msg/Time"
            store.register({time: typestore().fielddefs[time], **get_types_from_msg(definition, kind)})
            store.get_msgdef(kind)
            return store
    return typestore(ros1)


def deserialize(topic: Topic, data: bytes) -> Any:
    """The message in a topic's record."""
    store = _own_typestore(topic.type, topic.definition, topic.ros1)
    if topic.type not in store.fielddefs:
        raise InputError(f"the bag does not say what a {topic.type} is; record it as MCAP, which keeps the definitions")
    try:
        return (store.deserialize_ros1 if topic.ros1 else store.deserialize_cdr)(memoryview(data), topic.type)
    # Its generated code raises whatever it meets.
    except Exception as error:
        raise InputError(f"a message on {topic.name} is no {topic.type} ({one_line(error)})") from None


def make(kind: str, *fields: object) -> Any:
    """A ROS 2 message of a type such as `std_msgs/Header`."""
    return typestore().types[kind if "/msg/" in kind else kind.replace("/", "/msg/")](*fields)


def serialize(message: Any) -> bytes:
    """A ROS 2 message as CDR."""
    return bytes(typestore().serialize_cdr(message, message.__msgtype__))


def header(stamp: int, frame_id: str) -> Any:
    """A header whose stamp is given in nanoseconds."""
    # A file's name need not be valid UTF-8.
    text = frame_id.encode(errors="replace").decode()
    return make("std_msgs/Header", make("builtin_interfaces/Time", *divmod(stamp, 10**9)), text)


def frame_of(message: Any) -> tuple[int, str]:
    """The stamp, in nanoseconds, and the frame_id of an image, or of the image that detections belong to."""
    head = getattr(message, "image_header", message.header)
    # Some nodes stamp only each detection.
    if not (head.stamp.sec or head.stamp.nanosec) and (detections := getattr(message, "detections", None)):
        head = getattr(detections[0], "header", head)
    return int(head.stamp.sec * 10**9 + head.stamp.nanosec), head.frame_id
