"""Bags as other tools write them: rosbags, the `mcap` package, and plain SQL for Humble's recorder."""

import sqlite3
from contextlib import closing

import cv2
import mcap.writer
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from jsk_dl_perception.datasets.bags.messages import header, make, serialize, typestore
from jsk_dl_perception.datasets.labels.annotations import NORMAL, table
from jsk_dl_perception.datasets.labels.topic import detections_message
from support.spotter import scene

CAMERA = "/camera/image"
TRUTH = "/truth"
FOUND = "/node/detections"
# Recording lags behind the header's stamp by more than a frame, as it does over a slow link.
START = 1_700_000_000 * 10**9
PERIOD = 10**8
LAG = 350_000_000
STRANGER = "fleet_msgs/msg/Battery"


def stamp(number):
    return START + number * PERIOD


def square(number):
    """Where frame `number` has its red square."""
    x = number % 8 * 40
    y = number // 8 % 8 * 40
    return [x, y, x + 40, y + 40]


def picture(number):
    return scene(("red", *square(number)[:2]))


def image(pixels, at, frame_id="camera", encoding="bgr8"):
    height, width = pixels.shape[:2]
    data = np.frombuffer(pixels.tobytes(), np.uint8)
    return make("sensor_msgs/Image", header(at, frame_id), height, width, encoding, 0, len(data) // height, data)


def compressed(data, at, frame_id="camera", form="png"):
    data = cv2.imencode(f".{form}", data)[1] if isinstance(data, np.ndarray) else data
    return make("sensor_msgs/CompressedImage", header(at, frame_id), form, np.frombuffer(data, np.uint8))


def boxes(at, *entries, frame_id="camera"):
    """A Detection2DArray of (name, box) or (name, box, score)."""
    rows = [(box, index, NORMAL, np.nan, *(score or [1])) for index, (_, box, *score) in enumerate(entries)]
    return detections_message(table(rows), [entry[0] for entry in entries], at, frame_id)


def frames(numbers, raw=False):
    """Records (topic, time, message) of a red square that moves on with each frame."""
    return [(CAMERA, stamp(n) + LAG, (image if raw else compressed)(picture(n), stamp(n))) for n in numbers]


def truth(numbers, topic=TRUTH):
    return [(topic, stamp(n) + 3 * LAG, boxes(stamp(n), ("red", square(n)))) for n in numbers]


def _in_order(records):
    return sorted(records, key=lambda record: record[1])


def _stranger(ros1):
    store = get_typestore(Stores.EMPTY)
    store.register(get_types_from_msg("float32 charge", STRANGER))
    return store, b"\0\0\0\0" if ros1 else b"\0\1\0\0\0\0\0\0"


def _through(writer, records, ros1):
    """Each bag also has a topic of a type that the reader cannot know."""
    connections = {}
    store, data = _stranger(ros1)
    with writer:
        writer.write(writer.add_connection("/battery", STRANGER, typestore=store), 1, data)
        for topic, time, message in _in_order(records):
            kind = message.__msgtype__
            data = serialize(message)
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=typestore(ros1))
            writer.write(connections[topic], time, typestore().cdr_to_ros1(data, kind) if ros1 else data)


def ros2(path, records, storage="MCAP", compression=None):
    writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
    if compression:
        writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    _through(writer, records, ros1=False)
    return path


def ros1(path, records, compression=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = rosbag1.Writer(path := path.with_suffix(".bag"))
    writer.chunk_threshold = 4000
    if compression:
        writer.set_compression(writer.CompressionFormat[compression])
    _through(writer, records, ros1=True)
    return path


def mcap_file(path, records, compression="ZSTD", **options):
    """The records are written in the order given."""
    path = path.with_suffix(".mcap")
    channels = {}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = mcap.writer.Writer(file, 4000, mcap.writer.CompressionType[compression], **options)
        writer.start("ros2")
        log = writer.register_channel("/log", "json", writer.register_schema("Log", "jsonschema", b"{}"))
        writer.add_message(log, 1, b"{}", 1)
        for topic, time, message in records:
            if topic not in channels:
                text = typestore().generate_msgdef(message.__msgtype__, ros_version=2)[0].encode()
                schema = writer.register_schema(message.__msgtype__, "ros2msg", text)
                channels[topic] = writer.register_channel(topic, "cdr", schema)
            writer.add_message(channels[topic], time, serialize(message), time)
        writer.finish()
    return path


def humble(path, records, keep_open=False):
    """One .db3 file with no message definitions. With `keep_open`, also the connection that has it in its log."""
    path = path.with_suffix(".db3")
    path.parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(path)
    database.executescript(f"""
        PRAGMA journal_mode = {"WAL" if keep_open else "MEMORY"};
        CREATE TABLE topics(id INTEGER PRIMARY KEY, name TEXT, type TEXT, serialization_format TEXT,
                            offered_qos_profiles TEXT);
        CREATE TABLE messages(id INTEGER PRIMARY KEY, topic_id INTEGER, timestamp INTEGER, data BLOB);
        CREATE INDEX timestamp_idx ON messages (timestamp ASC);
    """)
    rows = [("/battery", STRANGER, 1, _stranger(False)[1])]
    rows += [(topic, message.__msgtype__, time, serialize(message)) for topic, time, message in records]
    ids = {key: number for number, key in enumerate(dict.fromkeys(row[:2] for row in rows), 1)}
    database.executemany("INSERT INTO topics VALUES (?, ?, ?, 'cdr', '')", [(n, *key) for key, n in ids.items()])
    database.executemany("INSERT INTO messages VALUES (NULL, ?, ?, ?)", [(ids[row[:2]], *row[2:]) for row in rows])
    database.commit()
    if keep_open:
        return path, database
    with closing(database):
        return path


def split(path, records, write=humble, parts=12):
    """A folder with no metadata.yaml. With more than ten parts, `10` sorts before `2` unless care is taken."""
    records = _in_order(records)
    for part in range(parts):
        write(path / f"{path.name}_{part}", records[part * len(records) // parts : (part + 1) * len(records) // parts])
    return path
