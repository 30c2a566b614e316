"""ROS messages without ROS: the known types, building and deserializing messages, and writing them to a bag."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from jsk_dl_perception.datasets.bags.storage import Topic, ros2_type_name
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.signals import defer_stop
from jsk_dl_perception.writing import (
    TEMPORARY_PREFIX,
    descriptor_path,
    move_to_new_name,
    naming_write_errors,
    refuse_existing,
)

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
IMAGE_TYPES = (IMAGE, COMPRESSED_IMAGE)
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
_TF = "tf2_msgs/msg/TFMessage"
#: The second is that of ROS 1's first tf, and has the same fields.
TF_TYPES = (_TF, "tf/msg/tfMessage")
DETECTIONS = "vision_msgs/msg/Detection2DArray"
LABEL_INFO = "vision_msgs/msg/LabelInfo"
DARKNET_BOXES = "darknet_ros_msgs/msg/BoundingBoxes"
#: The types that are read as detections: vision_msgs', yolo_ros' under its two names, and darknet_ros'.
DETECTION_TYPES = (DETECTIONS, "yolo_msgs/msg/DetectionArray", "yolov8_msgs/msg/DetectionArray", DARKNET_BOXES)

_TIME = "builtin_interfaces/msg/Time"
_NS_PER_SECOND = 10**9
# librealsense marks the images that end with a float32 by the frame_id "1", here with its length in front.
_REALSENSE_FRAME_ID = b"\x01\0\0\x001"
_ROS1_FRAME_ID_OFFSET = 12
_DEPTH_UNIT_BYTES = 4
# The fields of vision_msgs 4, which Humble and Jazzy have. rosbags does not know it, and Humble's bags do not say.
_VISION_MSGS = {
    "Point2D": "float64 x; float64 y",
    "Pose2D": "Point2D position; float64 theta",
    "BoundingBox2D": "Pose2D center; float64 size_x; float64 size_y",
    "ObjectHypothesis": "string class_id; float64 score",
    "ObjectHypothesisWithPose": "ObjectHypothesis hypothesis; geometry_msgs/PoseWithCovariance pose",
    "Detection2D": "std_msgs/Header header; ObjectHypothesisWithPose[] results; BoundingBox2D bbox; string id",
    "Detection2DArray": "std_msgs/Header header; Detection2D[] detections",
    "BoundingBox3D": "geometry_msgs/Pose center; geometry_msgs/Vector3 size",
    "Detection3D": "std_msgs/Header header; ObjectHypothesisWithPose[] results; BoundingBox3D bbox; string id",
    "Detection3DArray": "std_msgs/Header header; Detection3D[] detections",
    "VisionClass": "uint16 class_id; string class_name",
    "LabelInfo": "std_msgs/Header header; VisionClass[] class_map; float32 threshold",
}

#: Writes one message, given its topic, its type, the time of recording in nanoseconds and the message as CDR.
Write = Callable[[str, str, int, bytes], None]
# The oldest that rosbags writes. Version 9 spells QoS in a way that Humble cannot read.
_METADATA_VERSION: Final = 8
# In characters, of up to 4 bytes each.
_MAX_NAME_LENGTH = 60


@cache
def typestore(ros1: bool = False) -> Any:
    """Return a rosbags type store with the standard types and vision_msgs."""
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    types = {}
    for name, fields in _VISION_MSGS.items():
        types.update(get_types_from_msg(fields.replace("; ", "\n"), f"vision_msgs/msg/{name}"))
    if _TF not in store.fielddefs:
        types.update(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", _TF))
    store.register(types)
    return store


@cache
def _typestore_for(message_type: str, definition: str, ros1: bool) -> Any:
    """Return the type store with which to read a topic."""
    # vision_msgs has changed between distributions, so a bag's own definition wins if it can be used.
    if definition and message_type in (*DETECTION_TYPES, LABEL_INFO):
        with suppress(Exception):
            store = get_typestore(Stores.EMPTY)
            store.register({_TIME: typestore().fielddefs[_TIME], **get_types_from_msg(definition, message_type)})
            # This raises if the definition lacks a type that it uses.
            store.get_msgdef(message_type)
            return store
    return typestore(ros1)


def deserialize(topic: Topic, data: bytes) -> Any:
    """Return the message in a record of the topic. Raises InputError if its type is unknown or the data is bad."""
    store = _typestore_for(topic.type, topic.definition, topic.ros1)
    if topic.type not in store.fielddefs:
        raise InputError(f"the bag does not say what a {topic.type} is; record it as MCAP, which keeps the definitions")
    read = store.deserialize_ros1 if topic.ros1 else store.deserialize_cdr
    with _naming_bad_message(topic):
        return read(_without_depth_unit(topic, data), topic.type)


def deserialize_as_ros2(topic: Topic, data: bytes) -> Any:
    """Return a message of a standard type with ROS 2's fields, also from ROS 1. Raises InputError if it is bad."""
    message_type = _TF if topic.type in TF_TYPES else topic.type
    store = typestore()
    with _naming_bad_message(topic):
        cdr = store.ros1_to_cdr(_without_depth_unit(topic, data), message_type) if topic.ros1 else memoryview(data)
        return store.deserialize_cdr(cdr, message_type)


def _without_depth_unit(topic: Topic, data: bytes) -> memoryview:
    """Return a record without the number that librealsense has added to the end of ROS 1's Image."""
    record = memoryview(data)
    if topic.ros1 and topic.type == IMAGE and data.startswith(_REALSENSE_FRAME_ID, _ROS1_FRAME_ID_OFFSET):
        # Any other camera may have this frame_id too.
        with suppress(Exception):
            typestore(ros1=True).deserialize_ros1(record[:-_DEPTH_UNIT_BYTES], IMAGE)
            return record[:-_DEPTH_UNIT_BYTES]
    return record


@contextmanager
def _naming_bad_message(topic: Topic) -> Iterator[None]:
    try:
        yield
    # rosbags' generated code raises whatever it meets.
    except Exception as error:
        raise InputError(f"a message on {topic.name} is no {topic.type} ({one_line(error)})") from None


def serialize(message: Any) -> bytes:
    """Serialize a ROS 2 message as CDR."""
    return bytes(typestore().serialize_cdr(message, message.__msgtype__))


def make_message(message_type: str, *fields: object) -> Any:
    """Build a ROS 2 message of a type such as `std_msgs/Header` from its fields, in their order."""
    full_name = message_type if "/msg/" in message_type else ros2_type_name(message_type)
    return typestore().types[full_name](*fields)


def make_header(stamp: int, frame_id: str) -> Any:
    """Build a header from a stamp in nanoseconds."""
    # The frame_id may be a file's name, which need not be valid UTF-8.
    valid_frame_id = frame_id.encode(errors="replace").decode()
    return make_message("std_msgs/Header", make_message(_TIME, *divmod(stamp, _NS_PER_SECOND)), valid_frame_id)


def stamp_and_frame_id(message: Any) -> tuple[int, str]:
    """Return the stamp, in nanoseconds, and the frame_id of an image, or of the image that detections belong to."""
    header = getattr(message, "image_header", message.header)
    is_stamped = header.stamp.sec or header.stamp.nanosec
    # Some nodes stamp only each detection.
    if not is_stamped and getattr(message, "detections", None):
        header = getattr(message.detections[0], "header", header)
    return int(header.stamp.sec * _NS_PER_SECOND + header.stamp.nanosec), header.frame_id


@contextmanager
def bag_writer(path: Path) -> Iterator[Write]:
    """Yield a function that writes messages to a new bag, which appears only if the block ends without an error.

    `.mcap` and `.db3` are single ROS 2 files, `.bag` is ROS 1, and any other name is a rosbag2 folder of MCAP.
    Raises InputError if the path exists or cannot be written.
    """
    refuse_existing(path)
    suffix = path.suffix.lower()
    ros1 = suffix == ".bag"
    connections: dict[str, Any] = {}

    def write(topic: str, message_type: str, time: int, data: bytes) -> None:
        with _naming_writer_errors(path):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message_type, typestore=typestore(ros1))
            if ros1:
                data = typestore().cdr_to_ros1(data, message_type)
            writer.write(connections[topic], max(time, 1), data)

    with ExitStack() as stack:
        with _naming_writer_errors(path):
            # A rosbag2 folder names its file after itself, and rosbags puts that name into a URI and into YAML.
            plain_name = re.sub(r"[^\w.-]", "_", path.name)[:_MAX_NAME_LENGTH]
            written = stack.enter_context(_scratch_folder(path.parent)) / plain_name
            writer = _make_writer(written, suffix)
            open_writer = stack.enter_context(ExitStack())
            open_writer.enter_context(writer)
        yield write
        with defer_stop(), _naming_writer_errors(path):
            open_writer.close()
            # rosbag2 always writes a folder, from which a single file is taken out.
            if suffix in (".db3", ".mcap"):
                written = next(written.glob(f"*{suffix}"))
            move_to_new_name(written, path)


@contextmanager
def _naming_writer_errors(path: Path) -> Iterator[None]:
    try:
        with naming_write_errors(path):
            yield
    except InputError:
        raise
    # SQLite's errors, for a full disk among others, are of a package that rosbags chooses.
    except Exception as error:
        raise InputError(f"cannot write {path}: {one_line(error)}") from None


@contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new hidden folder in `parent`, by a path that has none of the characters that mean something in a URI."""
    parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=parent) as folder:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield descriptor_path(descriptor)
        finally:
            os.close(descriptor)


def _make_writer(path: Path, suffix: str) -> Any:
    if suffix == ".bag":
        return rosbag1.Writer(path)
    plugin = rosbag2.StoragePlugin.SQLITE3 if suffix == ".db3" else rosbag2.StoragePlugin.MCAP
    writer = rosbag2.Writer(path, version=_METADATA_VERSION, storage_plugin=plugin)
    if suffix == ".mcap":
        # Detections are mostly the zeros of an unused pose. A folder's metadata would name a mode that ROS lacks.
        writer.set_compression(rosbag2.CompressionMode.STORAGE, rosbag2.CompressionFormat.ZSTD)
    return writer
