"""What the readers of MCAP, sqlite3 and ROS 1 files share: the `Storage` interface, `Topic` and decompression."""

import bz2
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import lz4.frame
import zstandard

# A chunk holds at least one message, and the largest frame that is accepted takes half of this.
MAX_RECORD_BYTES = 1 << 30
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# lz4 and zstandard allocate all the memory that is asked for at once, so they are asked for a little at a time.
_PIECE_BYTES = 1 << 20
_MAX_FIRST_PIECE_BYTES = 16 << 20
_MAX_PIECES = MAX_RECORD_BYTES // _PIECE_BYTES

#: The time at which a message was recorded, in nanoseconds, and the serialized message.
Record = tuple[int, bytes]
#: Is called for each part of a file that is missing or unreadable, with words that follow its name: "is cut off".
ReportLoss = Callable[[str], None]


@dataclass(frozen=True)
class Topic:
    """A topic of a bag."""

    name: str
    #: The message type, spelt as in ROS 2.
    type: str
    #: Whether its messages are serialized as in ROS 1, and not as CDR.
    ros1: bool = False
    #: The type's .msg text, if the bag has it.
    definition: str = field(default="", compare=False, repr=False)


class Storage(Protocol):
    """The reader of one file of a bag."""

    message_counts: dict[Topic, int]

    def records(self, topic: Topic) -> Iterator[Record]:
        """Yield the topic's messages in the order in which they were recorded."""

    def close(self) -> None:
        """Close the file."""


def ros2_type_name(ros1_name: str) -> str:
    """Return a ROS 1 type such as `std_msgs/Header` as ROS 2 spells it."""
    return ros1_name.replace("/", "/msg/", 1)


def decompress(compression: str, data: bytes, stated_size: int = 0) -> bytes:
    """Decompress a chunk or a message, or as much of it as is there. Raises ValueError for an unknown compression.

    `stated_size` need not be right. Where it is, it saves a copy.
    """
    if compression in ("", "none"):
        return data
    if compression == "bz2":
        return bz2.BZ2Decompressor().decompress(data, MAX_RECORD_BYTES)
    if compression == "lz4":
        return _decompress_lz4(data)
    if compression == "zstd":
        return _decompress_zstd(data, min(stated_size, _MAX_FIRST_PIECE_BYTES) or _PIECE_BYTES)
    raise ValueError(f"compression {compression[:20]!r} is unknown")


def _decompress_lz4(data: bytes) -> bytes:
    decompressor = lz4.frame.LZ4FrameDecompressor()
    pieces = [decompressor.decompress(data, _PIECE_BYTES)]
    while not decompressor.eof and len(pieces[-1]) == _PIECE_BYTES and len(pieces) < _MAX_PIECES:
        pieces.append(decompressor.decompress(b"", _PIECE_BYTES))
    return b"".join(pieces)


def _decompress_zstd(data: bytes, first_piece_bytes: int) -> bytes:
    reader = zstandard.ZstdDecompressor().stream_reader(data)
    pieces: list[bytes] = []
    while len(pieces) < _MAX_PIECES and (piece := reader.read(_PIECE_BYTES if pieces else first_piece_bytes)):
        pieces.append(piece)
    return b"".join(pieces)
