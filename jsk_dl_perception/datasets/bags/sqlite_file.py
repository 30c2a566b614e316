"""The reader of rosbag2's sqlite3 files.

rosbags' reader is not used, since it refuses a cut-off file and does not look into a write-ahead log.
"""

import os
import shutil
import sqlite3
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jsk_dl_perception.datasets.bags.storage import Record, ReportLoss, Topic

MAGIC = b"SQLite format 3\0"
#: The page size and the number of pages, in the header of a database.
_HEADER = struct.Struct(">16xH10xI")
#: The header writes this page size as 1.
_LARGEST_PAGE_BYTES = 1 << 16
_LOG_SUFFIXES = ("-wal", "-journal")
# SQLite opens no longer path, with its links resolved. It keeps 8 of its 512 bytes for the name of a log.
_MAX_PATH_BYTES = 500


class SqliteFile:
    """Reads a .db3 file, also one that was cut off or never closed. The user's files are never written to."""

    def __init__(self, path: Path, report_loss: ReportLoss) -> None:
        self._report_loss = report_loss
        self._copy_folder = None
        logs = pending_logs(path)
        if logs:
            report_loss("was not closed")
        # SQLite applies a log by writing to the database, so it gets a copy. So it does if it cannot take the path.
        if logs or len(os.fsencode(path.resolve())) > _MAX_PATH_BYTES:
            self._copy_folder = TemporaryDirectory(prefix="jsk_dl")
            path = _copy_database(path, logs, Path(self._copy_folder.name))
        mode = "mode=rw" if logs else "immutable=1"
        self._database = sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)
        try:
            self._is_cut_off = not logs and _is_cut_off(path)
            if self._is_cut_off:
                report_loss("is cut off")
                # Only with this does SQLite read a file that is shorter than its header says.
                self._database.execute("PRAGMA writable_schema = ON")
            self._topics = self._read_topics()
            counts = Counter(topic_id for (topic_id,) in self._rows("SELECT topic_id FROM messages NOT INDEXED"))
        except BaseException:
            self.close()
            raise
        self.message_counts: dict[Topic, int] = Counter()
        for topic_id, topic in self._topics.items():
            self.message_counts[topic] += counts[topic_id]

    def records(self, topic: Topic) -> Iterator[Record]:
        """Yield the topic's messages in the order in which they were recorded."""
        topic_ids = ", ".join(str(int(topic_id)) for topic_id, each in self._topics.items() if each == topic)
        # The index of times has pages all over the file, so a cut-off file is read in the order of writing.
        order = "id" if self._is_cut_off else "timestamp, id"
        query = f"SELECT timestamp, data FROM messages WHERE topic_id IN ({topic_ids}) ORDER BY {order}"
        for time, data in self._rows(query):
            if isinstance(time, int) and isinstance(data, bytes):
                yield time, data
            else:
                self._report_loss("has a row that is no message")

    def close(self) -> None:
        """Close the file, and delete any copy of it."""
        self._database.close()
        if self._copy_folder:
            self._copy_folder.cleanup()

    def _read_topics(self) -> dict[int, Topic]:
        """Return the topics by id."""
        definitions = {}
        # Humble has no such table.
        with suppress(sqlite3.Error):
            query = "SELECT topic_type, encoded_message_definition FROM message_definitions WHERE encoding = 'ros2msg'"
            definitions = dict(self._database.execute(query))
        topics = {}
        rows = self._database.execute("SELECT id, name, type, serialization_format FROM topics")
        for topic_id, name, type_name, serialization in rows:
            message_type = str(type_name) if serialization == "cdr" else f"{type_name} in {serialization}"
            topics[topic_id] = Topic(str(name), message_type, definition=definitions.get(type_name, ""))
        return topics

    def _rows(self, query: str) -> Iterator[Any]:
        """Yield a query's rows as far as the file can be read, and report any damage."""
        try:
            # Not `yield from`, which would close the cursor when the database is closed already.
            for row in self._database.execute(query):  # noqa: UP028
                yield row
        except sqlite3.DatabaseError as error:
            self._report_loss("is cut off" if self._is_cut_off else f"cannot be read to its end ({error})")


def pending_logs(path: Path) -> list[Path]:
    """Return the write-ahead log or the rollback journal that a recorder has left beside the database."""
    database = os.path.realpath(path) if os.path.islink(path) else path
    logs = [f"{database}{suffix}" for suffix in _LOG_SUFFIXES]
    # Unlike pathlib, os.path takes a name that is too long for that of no file.
    return [Path(log) for log in logs if os.path.isfile(log) and os.path.getsize(log)]


def _copy_database(path: Path, logs: list[Path], folder: Path) -> Path:
    """Copy a database and its logs into a folder, under a short name, and return the copy."""
    copy = folder / "bag.db3"
    shutil.copyfile(path, copy)
    for log in logs:
        _, _, kind = log.name.rpartition("-")
        shutil.copyfile(log, f"{copy}-{kind}")
    return copy


def _is_cut_off(path: Path) -> bool:
    """Return whether the file is shorter than its header says."""
    with path.open("rb") as file:
        page_bytes, page_count = _HEADER.unpack(file.read(_HEADER.size))
    if page_bytes == 1:
        page_bytes = _LARGEST_PAGE_BYTES
    return bool(path.stat().st_size < page_count * page_bytes)
