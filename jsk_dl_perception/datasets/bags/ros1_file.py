"""ROS 1 bags."""

import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from rosbags.rosbag1 import Reader, ReaderError
from rosbags.rosbag1.reader import Header, RecordType, read_uint32

from jsk_dl_perception.datasets.bags.storage import LARGEST_RECORD, Loss, Record, Storage, Topic, inflate
from jsk_dl_perception.errors import one_line

MAGIC = b"#ROSBAG V2.0\n"


def open_ros1(path: Path, lose: Loss) -> Storage:
    """A bag is read through its index, which is written last and so is missing after a power loss."""
    # rosbags meets a damaged index with assertions as well as with its own error.
    with suppress(Exception):
        return _Indexed(path, lose)
    return _Scanned(path, lose)


class _Indexed:
    def __init__(self, path: Path, lose: Loss) -> None:
        self._reader = Reader(path)
        self._lose = lose
        self._reader.open()
        self._topics = [(Topic(c.topic, c.msgtype, True, c.msgdef.data), c) for c in self._reader.connections]
        self.counts: dict[Topic, int] = {}
        for topic, connection in self._topics:
            self.counts[topic] = self.counts.get(topic, 0) + connection.msgcount

    def records(self, topic: Topic) -> Iterator[Record]:
        try:
            for _, time, data in self._reader.messages(
                [connection for its, connection in self._topics if its == topic]
            ):
                yield time, data
        except Exception as error:
            self._lose(f"cannot be read to its end ({one_line(error)})")

    def close(self) -> None:
        self._reader.close()


class _Scanned:
    def __init__(self, path: Path, lose: Loss) -> None:
        self._path = path
        self._topics = dict[int, Topic]()
        with path.open("rb") as file:
            file.seek(len(MAGIC))
            if Header.read(file, RecordType.BAGHEADER).get("encryptor"):
                raise ReaderError("it is encrypted")
        lose("is cut off, or its index is damaged")
        self.counts = dict(Counter(topic for topic, _ in self._scan()))

    def records(self, topic: Topic) -> Iterator[Record]:
        return (record for its, record in self._scan() if its == topic)

    def close(self) -> None:
        pass

    def _scan(self) -> Iterator[tuple[Topic, Record]]:
        # It ends at the first thing that makes no sense, and the loss has been reported.
        with self._path.open("rb") as file, suppress(Exception):
            file.seek(len(MAGIC))
            yield from self._messages(file, self._path.stat().st_size)

    def _messages(self, file: BinaryIO, end: int) -> Iterator[tuple[Topic, Record]]:
        while (start := file.tell()) < end and read_uint32(file) < end - start:
            file.seek(start)
            header = Header.read(file)
            length = read_uint32(file)
            kind = header.get_uint8("op")
            left = min(end - file.tell(), LARGEST_RECORD)
            if kind == RecordType.CHUNK:
                # The chunk that was being written still has the length 0.
                data = inflate(header.get_string("compression"), file.read(min(length or left, left)))
                yield from self._messages(io.BytesIO(data), len(data))
            elif len(data := file.read(min(length, left))) < length:
                return
            elif kind == RecordType.MSGDATA:
                yield self._topics[header.get_uint32("conn")], (header.get_time("time"), data)
            elif kind == RecordType.CONNECTION:
                fields = Header.read(io.BytesIO(length.to_bytes(4, "little") + data))
                name = fields.get_string("type").replace("/", "/msg/", 1)
                text = fields.get_string("message_definition")
                self._topics[header.get_uint32("conn")] = Topic(header.get_string("topic"), name, True, text)
