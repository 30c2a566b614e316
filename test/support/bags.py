"""Messages for tests, and bags of them as other tools write them: rosbags, `mcap`, and plain SQL for Humble's recorder.

The writers take records of (topic, time of recording, message), and return the bag's path.
"""

import sqlite3
from typing import NamedTuple

import cv2
import mcap.writer
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from jsk_dl_perception.datasets.bags.messages import make_header, make_message, serialize, typestore
from jsk_dl_perception.datasets.labels.annotations import Annotation, annotation_table
from jsk_dl_perception.datasets.labels.topic import message_from_ground_truth
from support.spotter import scene

CAMERA = "/camera/image"
GROUND_TRUTH = "/truth"
DETECTIONS = "/node/detections"
START = 1_700_000_000 * 10**9
PERIOD = 10**8
# Recording lags behind the header's stamp by more than a frame, as it does over a slow link.
LAG = 350_000_000
#: Each bag also has a topic of this type, which the reader cannot know.
UNKNOWN_TYPE = "fleet_msgs/msg/Battery"
_UNKNOWN_AS_ROS1 = b"\0\0\0\0"
_UNKNOWN_AS_CDR = b"\0\1\0\0\0\0\0\0"
# Small chunks give even a short bag several.
_CHUNK_BYTES = 4000


class Serialized(NamedTuple):
    """A message as CDR, which `humble` takes in place of a message."""

    type: str
    data: bytes


def stamp(number):
    """Return the stamp of frame `number`."""
    return START + number * PERIOD


def square(number):
    """Return the box of the red square in frame `number`."""
    x = number % 8 * 40
    y = number // 8 % 8 * 40
    return [x, y, x + 40, y + 40]


def picture(number):
    """Return the pixels of frame `number`."""
    return scene(("red", *square(number)[:2]))


def image(pixels, at, frame_id="camera", encoding="bgr8"):
    """Return an Image with the stamp `at`."""
    height, width = pixels.shape[:2]
    data = np.frombuffer(pixels.tobytes(), np.uint8)
    step = len(data) // height
    return make_message("sensor_msgs/Image", make_header(at, frame_id), height, width, encoding, 0, step, data)


def compressed(data, at, frame_id="camera", form="png"):
    """Return a CompressedImage of pixels, which are encoded, or of bytes as they are."""
    if isinstance(data, np.ndarray):
        _, data = cv2.imencode(f".{form}", data)
    return make_message("sensor_msgs/CompressedImage", make_header(at, frame_id), form, np.frombuffer(data, np.uint8))


def boxes(at, *entries, frame_id="camera"):
    """Return a Detection2DArray of entries (name, box) or (name, box, score)."""
    names = []
    objects = []
    for name, box, *score in entries:
        objects.append(Annotation(box, class_id=len(names), score=score[0] if score else 1))
        names.append(name)
    return message_from_ground_truth(annotation_table(objects), names, at, frame_id)


def frames(numbers, raw=False):
    """Return the records of a camera that sees a red square move on with each frame."""
    to_message = image if raw else compressed
    return [(CAMERA, stamp(number) + LAG, to_message(picture(number), stamp(number))) for number in numbers]


def ground_truth(numbers, topic=GROUND_TRUTH):
    """Return the records that label the red square in those frames."""
    return [(topic, stamp(number) + 3 * LAG, boxes(stamp(number), ("red", square(number)))) for number in numbers]


def ros2(path, records, storage="MCAP", compression=None):
    """Write a rosbag2 folder with rosbags."""
    writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
    if compression:
        writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    _write_with_rosbags(writer, records, ros1=False)
    return path


def ros1(path, records, compression=None):
    """Write a ROS 1 bag with rosbags."""
    path = _new_file(path, ".bag")
    writer = rosbag1.Writer(path)
    writer.chunk_threshold = _CHUNK_BYTES
    if compression:
        writer.set_compression(writer.CompressionFormat[compression])
    _write_with_rosbags(writer, records, ros1=True)
    return path


def mcap_file(path, records, compression="ZSTD", **options):
    """Write one MCAP file with the `mcap` package, in the order given."""
    path = _new_file(path, ".mcap")
    channels = {}
    with path.open("wb") as file:
        writer = mcap.writer.Writer(file, _CHUNK_BYTES, mcap.writer.CompressionType[compression], **options)
        writer.start("ros2")
        log = writer.register_channel("/log", "json", writer.register_schema("Log", "jsonschema", b"{}"))
        writer.add_message(log, 1, b"{}", 1)
        for topic, time, message in records:
            if topic not in channels:
                definition, _ = typestore().generate_msgdef(message.__msgtype__, ros_version=2)
                schema = writer.register_schema(message.__msgtype__, "ros2msg", definition.encode())
                channels[topic] = writer.register_channel(topic, "cdr", schema)
            writer.add_message(channels[topic], time, serialize(message), time)
        writer.finish()
    return path


def humble(path, records, keep_open=False):
    """Write one .db3 file without message definitions, in the order given.

    With `keep_open`, the records stay in the write-ahead log, and the open connection is returned too.
    """
    path = _new_file(path, ".db3")
    database = sqlite3.connect(path)
    database.executescript(f"""
        PRAGMA journal_mode = {"WAL" if keep_open else "MEMORY"};
        CREATE TABLE topics(id INTEGER PRIMARY KEY, name TEXT, type TEXT, serialization_format TEXT,
                            offered_qos_profiles TEXT);
        CREATE TABLE messages(id INTEGER PRIMARY KEY, topic_id INTEGER, timestamp INTEGER, data BLOB);
        CREATE INDEX timestamp_idx ON messages (timestamp ASC);
    """)
    rows = [("/battery", UNKNOWN_TYPE, 1, _UNKNOWN_AS_CDR)]
    for topic, time, message in records:
        if not isinstance(message, Serialized):
            message = Serialized(message.__msgtype__, serialize(message))
        rows.append((topic, message.type, time, message.data))
    topic_ids = {}
    for topic, message_type, time, data in rows:
        if (topic, message_type) not in topic_ids:
            cursor = database.execute("INSERT INTO topics VALUES (NULL, ?, ?, 'cdr', '')", (topic, message_type))
            topic_ids[topic, message_type] = cursor.lastrowid
        database.execute("INSERT INTO messages VALUES (NULL, ?, ?, ?)", (topic_ids[topic, message_type], time, data))
    database.commit()
    if keep_open:
        return path, database
    database.close()
    return path


def split(path, records, write=humble, parts=12):
    """Write a folder of parts without metadata.yaml. With more than ten, `10` sorts before `2` unless care is taken."""
    records = _by_time(records)
    for part in range(parts):
        start = part * len(records) // parts
        end = (part + 1) * len(records) // parts
        write(path / f"{path.name}_{part}", records[start:end])
    return path


def _new_file(path, suffix):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_suffix(suffix)


def _by_time(records):
    return sorted(records, key=lambda record: record[1])


def _write_with_rosbags(writer, records, ros1):
    unknown_types = get_typestore(Stores.EMPTY)
    unknown_types.register(get_types_from_msg("float32 charge", UNKNOWN_TYPE))
    connections = {}
    with writer:
        battery = writer.add_connection("/battery", UNKNOWN_TYPE, typestore=unknown_types)
        writer.write(battery, 1, _UNKNOWN_AS_ROS1 if ros1 else _UNKNOWN_AS_CDR)
        for topic, time, message in _by_time(records):
            message_type = message.__msgtype__
            data = serialize(message)
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message_type, typestore=typestore(ros1))
            writer.write(connections[topic], time, typestore().cdr_to_ros1(data, message_type) if ros1 else data)
