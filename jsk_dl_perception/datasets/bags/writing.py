"""Writing a bag, of the kind that its name asks for."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

from rosbags import rosbag1, rosbag2

from jsk_dl_perception.datasets.bags.messages import typestore
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.files import naming_write_errors
from jsk_dl_perception.signals import defer_stop

#: Takes a topic, its type, the time of recording in nanoseconds and the message as CDR.
Write = Callable[[str, str, int, bytes], None]
# The oldest that rosbags writes. Version 9 spells QoS in a way that Humble cannot read.
_METADATA_VERSION: Final = 8


def refuse_existing(path: Path) -> None:
    """A recording cannot be made again, so none is ever replaced."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and a bag is never replaced; remove it or give another name")


@contextmanager
def bag_writer(path: Path) -> Iterator[Write]:
    """`.mcap` and `.db3` are single ROS 2 files, `.bag` is ROS 1, and any other name is a rosbag2 folder of MCAP.

    The bag appears only if the block ends without an error.
    """
    refuse_existing(path)
    suffix = path.suffix.lower()
    connections = dict[str, Any]()
    ros1 = suffix == ".bag"

    def write(topic: str, kind: str, time: int, data: bytes) -> None:
        try:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=typestore(ros1))
            writer.write(connections[topic], max(time, 1), typestore().cdr_to_ros1(data, kind) if ros1 else data)
        # SQLite's errors, for a full disk among others, are of a package that rosbags chooses.
        except Exception as error:
            raise InputError(f"cannot write {path}: {one_line(error)}") from None

    with naming_write_errors(path), TemporaryDirectory(prefix=".jsk_dl", dir=path.parent) as scratch:
        made = Path(scratch, path.name)
        plugin = rosbag2.StoragePlugin.SQLITE3 if suffix == ".db3" else rosbag2.StoragePlugin.MCAP
        writer: Any = (
            rosbag1.Writer(made) if ros1 else rosbag2.Writer(made, version=_METADATA_VERSION, storage_plugin=plugin)
        )
        if suffix == ".mcap":
            # Detections are mostly the zeros of an unused pose. A folder's metadata would name a mode that ROS lacks.
            writer.set_compression(rosbag2.CompressionMode.STORAGE, rosbag2.CompressionFormat.ZSTD)
        with writer:
            yield write
        with defer_stop():
            (next(made.glob(f"*{suffix}")) if suffix in (".db3", ".mcap") else made).rename(path)
