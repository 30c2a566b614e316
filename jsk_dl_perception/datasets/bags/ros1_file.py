"""The readers of ROS 1 bags: one for a file with an index, and one for a file that has lost it."""

import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from rosbags.rosbag1 import Reader, ReaderError
from rosbags.rosbag1.reader import Header, RecordType, read_uint32

from jsk_dl_perception.datasets.bags.storage import (
    MAX_RECORD_BYTES,
    Record,
    ReportLoss,
    Storage,
    Topic,
    decompress,
    ros2_type_name,
)
from jsk_dl_perception.errors import one_line

MAGIC = b"#ROSBAG V2.0\n"


def open_ros1(path: Path, report_loss: ReportLoss) -> Storage:
    """Open a bag through its index if it can. The index is written last, so it is missing after a power loss."""
    # rosbags meets a damaged index with assertions as well as with its own error.
    with suppress(Exception):
        return _IndexedFile(path, report_loss)
    return _UnindexedFile(path, report_loss)


class _IndexedFile:
    """Reads a bag with rosbags."""

    def __init__(self, path: Path, report_loss: ReportLoss) -> None:
        self._report_loss = report_loss
        self._reader = Reader(path)
        self._reader.open()
        self._connections = [
            (Topic(connection.topic, connection.msgtype, ros1=True, definition=connection.msgdef.data), connection)
            for connection in self._reader.connections
        ]
        self.message_counts: dict[Topic, int] = Counter()
        for topic, connection in self._connections:
            self.message_counts[topic] += connection.msgcount

    def records(self, topic: Topic) -> Iterator[Record]:
        connections = [connection for each, connection in self._connections if each == topic]
        try:
            for _, time, data in self._reader.messages(connections):
                yield time, data
        except Exception as error:
            self._report_loss(f"cannot be read to its end ({one_line(error)})")

    def close(self) -> None:
        self._reader.close()


class _UnindexedFile:
    """Reads a bag from the start for as long as its records are whole."""

    def __init__(self, path: Path, report_loss: ReportLoss) -> None:
        self._path = path
        #: By connection id.
        self._topics: dict[int, Topic] = {}
        with path.open("rb") as file:
            file.seek(len(MAGIC))
            if Header.read(file, RecordType.BAGHEADER).get("encryptor"):
                raise ReaderError("it is encrypted")
        report_loss("is cut off, or its index is damaged")
        self.message_counts: dict[Topic, int] = Counter(topic for topic, _ in self._scan())

    def records(self, topic: Topic) -> Iterator[Record]:
        return (record for each, record in self._scan() if each == topic)

    def close(self) -> None:
        """Do nothing, since each scan opens the file for itself."""

    def _scan(self) -> Iterator[tuple[Topic, Record]]:
        # It ends at the first malformed record, and the loss has been reported.
        with self._path.open("rb") as file, suppress(Exception):
            file.seek(len(MAGIC))
            yield from self._read_messages(file, self._path.stat().st_size)

    def _read_messages(self, file: BinaryIO, end: int) -> Iterator[tuple[Topic, Record]]:
        """Yield the messages in a file, or in a decompressed chunk, from its present position on."""
        while _has_whole_header(file, end):
            header = Header.read(file)
            length = read_uint32(file)
            record_type = header.get_uint8("op")
            available = min(end - file.tell(), MAX_RECORD_BYTES)
            if record_type == RecordType.CHUNK:
                # The chunk that was being written still has the length 0.
                chunk = decompress(header.get_string("compression"), file.read(min(length or available, available)))
                yield from self._read_messages(io.BytesIO(chunk), len(chunk))
                continue
            data = file.read(min(length, available))
            if len(data) < length:
                return
            if record_type == RecordType.MSGDATA:
                yield self._topics[header.get_uint32("conn")], (header.get_time("time"), data)
            elif record_type == RecordType.CONNECTION:
                self._topics[header.get_uint32("conn")] = _parse_connection(header, data)


def _has_whole_header(file: BinaryIO, end: int) -> bool:
    """Return whether the next record's header lies before `end`, and leave the file's position as it is."""
    start = file.tell()
    if start >= end:
        return False
    header_length = read_uint32(file)
    file.seek(start)
    return header_length < end - start


def _parse_connection(header: Header, data: bytes) -> Topic:
    # A connection's data has the form of a header, but for the length in front.
    fields = Header.read(io.BytesIO(len(data).to_bytes(4, "little") + data))
    message_type = ros2_type_name(fields.get_string("type"))
    definition = fields.get_string("message_definition")
    return Topic(header.get_string("topic"), message_type, ros1=True, definition=definition)
