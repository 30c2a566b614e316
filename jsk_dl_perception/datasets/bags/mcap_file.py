"""The reader of MCAP files.

The `mcap` package parses the records. Its own readers are not used, since they keep an object for every chunk.
"""

import heapq
import io
import struct
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

import numpy as np
from mcap.data_stream import ReadDataStream
from mcap.opcode import Opcode
from mcap.records import Channel, Chunk, ChunkIndex, Footer, Message, Schema, Statistics
from numpy.typing import NDArray

from jsk_dl_perception.datasets.bags.storage import (
    MAX_RECORD_BYTES,
    Record,
    ReportLoss,
    Topic,
    decompress,
    ros2_type_name,
)
from jsk_dl_perception.errors import one_line

MAGIC = b"\x89MCAP0\r\n"
#: A record starts with its opcode and the length of its body.
_RECORD_HEADER = struct.Struct("<BQ")
#: The footer's body is two offsets and a checksum.
_FOOTER_BYTES = _RECORD_HEADER.size + struct.calcsize("<QQI")
#: A message starts with its channel, its number, and when it was recorded and published.
_MESSAGE_HEADER = struct.Struct("<HIQQ")
_NO_SCHEMA = Schema(id=0, data=b"", encoding="", name="")


class McapFile:
    """Reads a file through its index, or without one from the start for as long as its records are whole."""

    def __init__(self, path: Path, report_loss: ReportLoss) -> None:
        self._file = path.open("rb")
        self._size = path.stat().st_size
        self._report_loss = report_loss
        #: By channel id. A topic may have several channels.
        self._topics: dict[int, Topic] = {}
        self._schemas: dict[int, Schema] = {}
        #: Where the summary section, which holds the index, starts. 0 if there is none that can be used.
        self._summary_start = 0
        channel_counts = None
        # A damaged summary fails in many ways, and the scan below does without it.
        with suppress(Exception):
            channel_counts = self._read_summary()
        if channel_counts is None:
            self._summary_start = 0
            channel_counts = Counter(message.channel_id for message in self._scan())
        self.message_counts: dict[Topic, int] = Counter()
        for channel, topic in self._topics.items():
            self.message_counts[topic] += channel_counts.get(channel, 0)

    def records(self, topic: Topic) -> Iterator[Record]:
        """Yield the topic's messages in the order in which they were recorded."""
        channels = {channel for channel, channel_topic in self._topics.items() if channel_topic == topic}
        messages = self._read_indexed(channels) if self._summary_start else self._scan()
        return ((message.log_time, message.data) for message in messages if message.channel_id in channels)

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _read_summary(self) -> dict[int, int] | None:
        """Return each channel's number of messages, or None unless the summary lists all channels and chunks."""
        self._file.seek(self._size - len(MAGIC) - _FOOTER_BYTES)
        footer = self._file.read()
        if footer[0] != Opcode.FOOTER or not footer.endswith(MAGIC):
            return None
        self._summary_start = Footer.read(_stream(footer[_RECORD_HEADER.size :])).summary_start
        if not self._summary_start:
            return None
        statistics = None
        indexed_chunks = 0
        for opcode, body in _read_records(self._file, self._summary_start, self._size):
            self._register(opcode, body)
            if opcode == Opcode.CHUNK_INDEX:
                # An index that cannot be read makes the summary unusable, so it must fail here.
                ChunkIndex.read(_stream(body))
                indexed_chunks += 1
            elif opcode == Opcode.STATISTICS:
                statistics = Statistics.read(_stream(body))
        if not statistics or not indexed_chunks or indexed_chunks != statistics.chunk_count:
            return None
        counts = statistics.channel_message_counts
        return counts if counts and counts.keys() <= self._topics.keys() else None

    def _register(self, opcode: int, body: bytes) -> None:
        """Remember a record if it declares a schema or a channel."""
        if opcode == Opcode.SCHEMA:
            schema = Schema.read(_stream(body))
            self._schemas[schema.id] = schema
        elif opcode == Opcode.CHANNEL:
            channel = Channel.read(_stream(body))
            if channel.id not in self._topics:
                schema = self._schemas[channel.schema_id] if channel.schema_id else _NO_SCHEMA
                self._topics[channel.id] = _make_topic(channel, schema)

    def _find_chunks(self, channels: set[int]) -> NDArray[np.uint64]:
        """Return the sorted rows of start time and file offset of the chunks that may hold these channels."""
        values = array("Q")
        for opcode, body in _read_records(self._file, self._summary_start, self._size):
            if opcode == Opcode.CHUNK_INDEX:
                index = ChunkIndex.read(_stream(body))
                if not index.message_index_offsets or channels & index.message_index_offsets.keys():
                    values.extend((index.message_start_time, index.chunk_start_offset))
        chunks = np.array(values, np.uint64).reshape(-1, 2)
        start_times, offsets = chunks.T
        return chunks[np.lexsort((offsets, start_times))]

    def _read_indexed(self, channels: set[int]) -> Iterator[Message]:
        """Yield the channels' messages in order of time."""
        # Chunks may overlap in time, so a message waits until no later chunk can hold an earlier one.
        waiting: list[tuple[int, int, Message]] = []
        arrival = count()
        for start_time, offset in self._find_chunks(channels):
            while waiting and waiting[0][0] <= start_time:
                yield heapq.heappop(waiting)[2]
            opcode, body = next(_read_records(self._file, int(offset), self._size), (0, b""))
            # If no chunk is there, the empty body is reported as one that cannot be read.
            for message in self._read_chunk(body if opcode == Opcode.CHUNK else b""):
                if message.channel_id in channels:
                    heapq.heappush(waiting, (message.log_time, next(arrival), message))
        yield from (message for _, _, message in sorted(waiting))

    def _scan(self) -> Iterator[Message]:
        """Yield all messages in the order of writing, without the index."""
        # A malformed record raises whatever the package's parser happens to meet.
        with suppress(Exception):
            for opcode, body in _read_records(self._file, len(MAGIC), self._size):
                if opcode in (Opcode.DATA_END, Opcode.FOOTER):
                    return
                self._register(opcode, body)
                if opcode == Opcode.CHUNK:
                    yield from self._read_chunk(body)
                elif opcode == Opcode.MESSAGE:
                    yield _read_message(body)
        self._report_loss("is cut off")

    def _read_chunk(self, body: bytes) -> Iterator[Message]:
        """Yield a chunk's whole messages, and report any damage."""
        try:
            chunk = Chunk.read(_stream(body))
            data = decompress(chunk.compression, chunk.data, chunk.uncompressed_size)
            is_whole = len(data) == chunk.uncompressed_size
            if not is_whole:
                self._report_loss("is cut off")
            elif chunk.uncompressed_crc not in (0, zlib.crc32(data)):
                raise ValueError("its checksum is wrong")
            bytes_read = 0
            for opcode, record in _read_records(io.BytesIO(data), 0, len(data)):
                bytes_read += _RECORD_HEADER.size + len(record)
                self._register(opcode, record)
                if opcode == Opcode.MESSAGE:
                    yield _read_message(record)
            if is_whole and bytes_read < len(data):
                raise ValueError("its records end early")
        # The errors of the parser and of the decompressors have no common base.
        except Exception as error:
            self._report_loss(f"has a chunk that cannot be read ({one_line(error)})")


def _make_topic(channel: Channel, schema: Schema) -> Topic:
    ros1 = channel.message_encoding == "ros1"
    if ros1:
        message_type = ros2_type_name(schema.name)
    elif channel.message_encoding == "cdr":
        message_type = schema.name
    else:
        message_type = f"{schema.name} in {channel.message_encoding}"
    # Not strict: a recorder copies .msg files as they are, and a bad byte in a comment must not cost the recording.
    definition = schema.data.decode(errors="replace") if schema.encoding in ("ros1msg", "ros2msg") else ""
    return Topic(channel.topic, message_type, ros1, definition)


def _read_message(body: bytes) -> Message:
    """Parse a message's record, in one step where the package takes one for each field."""
    channel_id, sequence, log_time, publish_time = _MESSAGE_HEADER.unpack_from(body)
    data = body[_MESSAGE_HEADER.size :]
    return Message(channel_id=channel_id, log_time=log_time, data=data, publish_time=publish_time, sequence=sequence)


def _stream(body: bytes) -> ReadDataStream:
    return ReadDataStream(io.BytesIO(body))


def _read_records(file: BinaryIO, offset: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Yield the opcode and body of each whole record from `offset` on, and of a last chunk even if it is cut off.

    An attachment's body is not read.
    """
    while offset + _RECORD_HEADER.size <= end:
        file.seek(offset)
        opcode, length = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
        offset += _RECORD_HEADER.size
        # After a power loss a file may end in zeros.
        if opcode == 0 or (offset + length > end and opcode != Opcode.CHUNK):
            return
        body = b"" if opcode == Opcode.ATTACHMENT else file.read(min(length, end - offset, MAX_RECORD_BYTES))
        yield opcode, body
        offset += length
