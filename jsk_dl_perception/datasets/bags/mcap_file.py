"""MCAP files. The `mcap` package parses each record; its readers would keep an object for every chunk."""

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

from jsk_dl_perception.datasets.bags.storage import LARGEST_RECORD, Loss, Record, Topic, inflate
from jsk_dl_perception.errors import one_line

MAGIC = b"\x89MCAP0\r\n"
_FRAMING = struct.Struct("<BQ")
_FOOTER_BYTES = _FRAMING.size + 20


class McapFile:
    """Read through its index if it has one, and else from the start for as long as it makes sense."""

    def __init__(self, path: Path, lose: Loss) -> None:
        self._file = path.open("rb")
        self._size = path.stat().st_size
        self._lose = lose
        self._topics: dict[int, Topic] = {}
        self._schemas: dict[int, Schema] = {}
        self._summary = 0
        self.counts: dict[Topic, int] = {}
        numbers = None
        # A damaged summary fails in many ways, and the scan below does without it.
        with suppress(Exception):
            numbers = self._read_summary()
        if numbers is None:
            self._summary, numbers = 0, Counter(message.channel_id for message in self._scan())
        for channel, topic in self._topics.items():
            self.counts[topic] = self.counts.get(topic, 0) + numbers.get(channel, 0)

    def records(self, topic: Topic) -> Iterator[Record]:
        """The topic's messages."""
        channels = {channel for channel, its in self._topics.items() if its == topic}
        messages = self._by_time(channels) if self._summary else self._scan()
        return ((message.log_time, message.data) for message in messages if message.channel_id in channels)

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _read_summary(self) -> dict[int, int] | None:
        """Each channel's number of messages, or None unless the summary lists all channels and chunks."""
        self._file.seek(self._size - len(MAGIC) - _FOOTER_BYTES)
        footer = self._file.read()
        if footer[0] != Opcode.FOOTER or not footer.endswith(MAGIC):
            return None
        self._summary = Footer.read(_stream(footer[_FRAMING.size :])).summary_start
        statistics = None
        chunks = 0
        for opcode, body in _walk(self._file, self._summary, self._size) if self._summary else ():
            self._learn(opcode, body)
            chunks += opcode == Opcode.CHUNK_INDEX
            statistics = Statistics.read(_stream(body)) if opcode == Opcode.STATISTICS else statistics
        if not statistics or not 0 < chunks == statistics.chunk_count:
            return None
        numbers = statistics.channel_message_counts
        return numbers if numbers and numbers.keys() <= self._topics.keys() else None

    def _learn(self, opcode: int, body: bytes) -> None:
        if opcode == Opcode.SCHEMA:
            schema = Schema.read(_stream(body))
            self._schemas[schema.id] = schema
        elif opcode == Opcode.CHANNEL and (channel := Channel.read(_stream(body))).id not in self._topics:
            schema = self._schemas[channel.schema_id] if channel.schema_id else Schema(0, b"", "", "")
            ros1 = channel.message_encoding == "ros1"
            kind = schema.name
            if ros1:
                kind = kind.replace("/", "/msg/", 1)
            elif channel.message_encoding != "cdr":
                kind = f"{kind} in {channel.message_encoding}"
            text = schema.data.decode(errors="replace") if schema.encoding in ("ros1msg", "ros2msg") else ""
            self._topics[channel.id] = Topic(channel.topic, kind, ros1, text)

    def _by_time(self, channels: set[int]) -> Iterator[Message]:
        places = array("Q")
        for opcode, body in _walk(self._file, self._summary, self._size):
            if opcode == Opcode.CHUNK_INDEX:
                index = ChunkIndex.read(_stream(body))
                if not index.message_index_offsets or channels & index.message_index_offsets.keys():
                    places.extend((index.message_start_time, index.chunk_start_offset))
        chunks = np.array(places, np.uint64).reshape(-1, 2)
        # Chunks may overlap in time, so a message waits until no later chunk can hold an earlier one.
        waiting = list[tuple[int, int, Message]]()
        arrival = count()
        for start, offset in chunks[np.lexsort(chunks.T[::-1])]:
            while waiting and waiting[0][0] <= start:
                yield heapq.heappop(waiting)[2]
            opcode, body = next(_walk(self._file, int(offset), self._size), (0, b""))
            for message in self._in_chunk(body if opcode == Opcode.CHUNK else b""):
                if message.channel_id in channels:
                    heapq.heappush(waiting, (message.log_time, next(arrival), message))
        yield from (message for _, _, message in sorted(waiting))

    def _scan(self) -> Iterator[Message]:
        # A malformed record raises whatever the package's parser happens to meet.
        with suppress(Exception):
            for opcode, body in _walk(self._file, len(MAGIC), self._size):
                if opcode in (Opcode.DATA_END, Opcode.FOOTER):
                    return
                self._learn(opcode, body)
                if opcode == Opcode.CHUNK:
                    yield from self._in_chunk(body)
                elif opcode == Opcode.MESSAGE:
                    yield Message.read(_stream(body), len(body))
        self._lose("is cut off")

    def _in_chunk(self, body: bytes) -> Iterator[Message]:
        try:
            chunk = Chunk.read(_stream(body))
            data = inflate(chunk.compression, chunk.data)
            if len(data) != chunk.uncompressed_size:
                self._lose("is cut off")
            elif chunk.uncompressed_crc not in (0, zlib.crc32(data)):
                raise ValueError("its checksum is wrong")
            reached = 0
            for opcode, record in _walk(io.BytesIO(data), 0, len(data)):
                reached += _FRAMING.size + len(record)
                self._learn(opcode, record)
                if opcode == Opcode.MESSAGE:
                    yield Message.read(_stream(record), len(record))
            if reached < len(data) == chunk.uncompressed_size:
                raise ValueError("its records end early")
        # The errors of the parser and of the decompressors have no common base.
        except Exception as error:
            self._lose(f"has a chunk that cannot be read ({one_line(error)})")


def _stream(body: bytes) -> ReadDataStream:
    return ReadDataStream(io.BytesIO(body))


def _walk(file: BinaryIO, at: int, end: int) -> Iterator[tuple[int, bytes]]:
    """The whole records from a place on, and what there is of a last chunk."""
    while at + _FRAMING.size <= end:
        file.seek(at)
        opcode, length = _FRAMING.unpack(file.read(_FRAMING.size))
        at += _FRAMING.size
        # After a power loss a file may end in zeros.
        if opcode == 0 or (at + length > end and opcode != Opcode.CHUNK):
            return
        yield opcode, file.read(min(length, end - at, LARGEST_RECORD) * (opcode != Opcode.ATTACHMENT))
        at += length
