"""Writing a bag, in the storage format that its suffix names."""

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

#: Writes one message, given its topic, its type, the time of recording in nanoseconds and the message as CDR.
Write = Callable[[str, str, int, bytes], None]
# The oldest that rosbags writes. Version 9 spells QoS in a way that Humble cannot read.
_METADATA_VERSION: Final = 8


def refuse_existing(path: Path) -> None:
    """Raise InputError if the path exists. A recording cannot be made again, so none is ever replaced."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and a bag is never replaced; remove it or give another name")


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
        try:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message_type, typestore=typestore(ros1))
            if ros1:
                data = typestore().cdr_to_ros1(data, message_type)
            writer.write(connections[topic], max(time, 1), data)
        # SQLite's errors, for a full disk among others, are of a package that rosbags chooses.
        except Exception as error:
            raise InputError(f"cannot write {path}: {one_line(error)}") from None

    with naming_write_errors(path), TemporaryDirectory(prefix=".jsk_dl", dir=path.parent) as scratch:
        written = Path(scratch, path.name)
        writer = _make_writer(written, suffix)
        with writer:
            yield write
        with defer_stop():
            # rosbag2 always writes a folder, from which a single file is taken out.
            if suffix in (".db3", ".mcap"):
                written = next(written.glob(f"*{suffix}"))
            written.rename(path)


def _make_writer(path: Path, suffix: str) -> Any:
    if suffix == ".bag":
        return rosbag1.Writer(path)
    plugin = rosbag2.StoragePlugin.SQLITE3 if suffix == ".db3" else rosbag2.StoragePlugin.MCAP
    writer = rosbag2.Writer(path, version=_METADATA_VERSION, storage_plugin=plugin)
    if suffix == ".mcap":
        # Detections are mostly the zeros of an unused pose. A folder's metadata would name a mode that ROS lacks.
        writer.set_compression(rosbag2.CompressionMode.STORAGE, rosbag2.CompressionFormat.ZSTD)
    return writer
