"""rosbag2's sqlite3 files. rosbags' reader refuses a cut-off one, and does not look into a write-ahead log."""

import shutil
import sqlite3
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jsk_dl_perception.datasets.bags.storage import Loss, Record, Topic

MAGIC = b"SQLite format 3\0"


class SqliteFile:
    """The user's files are never written to."""

    def __init__(self, path: Path, lose: Loss) -> None:
        self._lose = lose
        self._copy = None
        mode = "immutable=1"
        logs = [path.with_name(path.name + end) for end in ("-wal", "-journal")]
        if logs := [log for log in logs if log.is_file() and log.stat().st_size]:
            # SQLite brings the log in by writing to the database.
            lose("was not closed")
            self._copy = TemporaryDirectory(prefix="jsk_dl")
            for file in (path, *logs):
                shutil.copyfile(file, Path(self._copy.name, file.name))
            path = Path(self._copy.name, path.name)
            mode = "mode=rw"
        self._database = sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)
        try:
            self._is_cut = not logs and _is_cut(path)
            if self._is_cut:
                lose("is cut off")
                # Only with this does SQLite read a file that is shorter than its header says.
                self._database.execute("PRAGMA writable_schema = ON")
            self._topics = self._read_topics()
            numbers = Counter(number for (number,) in self._rows("SELECT topic_id FROM messages NOT INDEXED"))
        except BaseException:
            self.close()
            raise
        self.counts: dict[Topic, int] = {}
        for number, topic in self._topics.items():
            self.counts[topic] = self.counts.get(topic, 0) + numbers[number]

    def records(self, topic: Topic) -> Iterator[Record]:
        """The topic's messages."""
        numbers = ", ".join(str(int(number)) for number, its in self._topics.items() if its == topic)
        # The index of times has pages all over the file, so a cut-off file is read in the order of writing.
        order = "id" if self._is_cut else "timestamp, id"
        query = f"SELECT timestamp, data FROM messages WHERE topic_id IN ({numbers}) ORDER BY {order}"
        for time, data in self._rows(query):
            if isinstance(time, int) and isinstance(data, bytes):
                yield time, data
            else:
                self._lose("has a row that is no message")

    def close(self) -> None:
        """Close the file."""
        self._database.close()
        if self._copy:
            self._copy.cleanup()

    def _read_topics(self) -> dict[int, Topic]:
        texts = {}
        # Humble has no such table.
        with suppress(sqlite3.Error):
            query = "SELECT topic_type, encoded_message_definition FROM message_definitions WHERE encoding = 'ros2msg'"
            texts = dict(self._database.execute(query))
        return {
            number: Topic(str(name), str(kind) if form == "cdr" else f"{kind} in {form}", False, texts.get(kind, ""))
            for number, name, kind, form in self._database.execute(
                "SELECT id, name, type, serialization_format FROM topics"
            )
        }

    def _rows(self, query: str) -> Iterator[Any]:
        try:
            # Not `yield from`, which would close the cursor when the database is closed already.
            for row in self._database.execute(query):  # noqa: UP028
                yield row
        except sqlite3.DatabaseError as error:
            self._lose("is cut off" if self._is_cut else f"cannot be read to its end ({error})")


def _is_cut(path: Path) -> bool:
    with path.open("rb") as file:
        page, pages = struct.unpack(">16xH10xI", file.read(32))
    # A page size of 1 stands for 65536.
    return bool(path.stat().st_size < pages * (1 << 16 if page == 1 else page))
