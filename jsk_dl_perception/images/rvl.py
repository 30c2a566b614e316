"""RVL, the fast codec of compressedDepth (Wilson, "Fast Lossless Depth Image Compression", 2017).

After the width and the height comes a list of numbers: so many zeros, so many other pixels, the change in value at each
of those, and so on. A number takes three bits of as many nibbles as it needs, and a 32-bit word holds eight nibbles.
"""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .encodings import check_size

_SIZE = struct.Struct("<II")
_MOST_NIBBLES = 10
_DAMAGED = "the RVL depth image is cut off or damaged"


def decode_rvl(data: Any) -> NDArray[np.uint16]:
    """The values, as [height, width]."""
    if len(data) < _SIZE.size + 4:
        raise InputError(_DAMAGED)
    width, height = _SIZE.unpack_from(data)
    check_size(width, height)
    numbers = _numbers(np.frombuffer(data, "<u4", (len(data) - _SIZE.size) // 4, _SIZE.size))
    starts, end = _runs(numbers.data, width * height)
    heads = (starts[:, None] + (0, 1)).ravel()
    changes = np.delete(numbers[:end], heads)
    values = np.zeros(width * height, np.uint16)
    # The lowest bit is the sign. Sums wrap round, as they do in the encoder.
    values[np.tile([False, True], len(starts)).repeat(numbers[heads])] = np.cumsum((changes >> 1) ^ -(changes & 1))
    return values.reshape(height, width)


def _numbers(words: NDArray[Any]) -> NDArray[np.int32]:
    octets = words.astype(">u4").view(np.uint8)
    nibbles = np.stack([octets >> 4, octets & 15], axis=1).ravel()
    # The high bit says that more follows. A number's last nibble has its highest bits.
    last = np.flatnonzero(nibbles < 8)
    numbers, longer = nibbles[last].astype(np.int32), np.arange(len(last))
    for back in range(1, _MOST_NIBBLES + 1):
        longer = longer[last[longer] >= back]
        longer = longer[nibbles[last[longer] - back] >= 8]
        numbers[longer] = (numbers[longer] << 3) | (nibbles[last[longer] - back] & 7)
    if len(longer):
        raise InputError(_DAMAGED)
    return numbers


def _runs(numbers: memoryview, pixels: int) -> tuple[NDArray[np.intp], int]:
    """Where each pair of counts stands, and where the list ends."""
    starts, at = [], 0
    while pixels > 0 and at + 1 < len(numbers):
        starts.append(at)
        pixels -= numbers[at] + numbers[at + 1]
        at += 2 + numbers[at + 1]
    if pixels or at > len(numbers):
        raise InputError(_DAMAGED)
    return np.array(starts, np.intp), at
