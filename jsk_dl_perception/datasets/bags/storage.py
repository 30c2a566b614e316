"""What the three kinds of bag file have in common."""

import bz2
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import lz4.frame
import zstandard

# A chunk holds at least one message, and the largest frame that is accepted takes half of this.
LARGEST_RECORD = 1 << 30
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
#: The time at which a message was recorded, in nanoseconds, and its bytes.
Record = tuple[int, bytes]
#: Is told of each part of a file that is missing or cannot be read.
Loss = Callable[[str], None]


@dataclass(frozen=True)
class Topic:
    """`type` is spelt as in ROS 2. `definition` is the type's .msg text, where the bag has it."""

    name: str
    type: str
    ros1: bool = False
    definition: str = field(default="", compare=False, repr=False)


class Storage(Protocol):
    """One file of a bag."""

    #: How many messages each topic has.
    counts: dict[Topic, int]

    def records(self, topic: Topic) -> Iterator[Record]:
        """The topic's messages, in the order in which they were recorded."""

    def close(self) -> None:
        """Close the file."""


def inflate(compression: str, data: bytes) -> bytes:
    """Decompress a chunk or a message, or as much of it as is there."""
    if compression in ("", "none"):
        return data
    if compression == "bz2":
        return bz2.BZ2Decompressor().decompress(data, LARGEST_RECORD)
    if compression not in ("lz4", "zstd"):
        raise ValueError(f"compression {compression[:20]!r} is unknown")
    # Both libraries take all the memory that is asked for at once, so they are asked for a little at a time.
    pieces = list[bytes]()
    step = 1 << 20
    if compression == "lz4":
        frame = lz4.frame.LZ4FrameDecompressor()
        pieces.append(frame.decompress(data, step))
        while not frame.eof and len(pieces[-1]) == step and len(pieces) * step < LARGEST_RECORD:
            pieces.append(frame.decompress(b"", step))
    else:
        reader = zstandard.ZstdDecompressor().stream_reader(data)
        while len(pieces) * step < LARGEST_RECORD and (piece := reader.read(step)):
            pieces.append(piece)
    return b"".join(pieces)
