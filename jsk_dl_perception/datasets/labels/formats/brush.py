"""Label Studio's brush masks: an RGBA picture of the whole frame, as runs in a stream of bits.

The stream starts with the number of values, the bits of a value, and four choices for the bits of a run's length.
Each run has a flag, its choice, its length, and then one value if the flag is set, or else all of its values.
"""

import numpy as np

from jsk_dl_perception.images.encodings import check_size
from jsk_dl_perception.masks import Mask

_CHANNELS = 4
_LENGTH_CHOICES = 4


class _BitReader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def read(self, count: int) -> int:
        """Return the next bits as a number. Raises ValueError at the end of the data."""
        start = self._position
        self._position += count
        if self._position > 8 * len(self._data):
            raise ValueError("it is cut off")
        chunk = int.from_bytes(self._data[start // 8 : (self._position + 7) // 8], "big")
        return (chunk >> (-self._position % 8)) & ((1 << count) - 1)


def decode_brush(data: bytes, size: tuple[int, int]) -> Mask:
    """Return the painted pixels of a frame of this width and height. Raises ValueError."""
    check_size(*size)
    width, height = size
    bits = _BitReader(data)
    value_count = bits.read(32)
    value_bits = bits.read(5) + 1
    length_bits = [bits.read(4) + 1 for _ in range(_LENGTH_CHOICES)]
    if value_count != width * height * _CHANNELS or value_bits > 8:
        raise ValueError(f"it is no picture of {width}x{height} pixels")
    # Alpha is each pixel's last value.
    alpha = np.zeros(width * height, np.uint8)
    start = 0
    while start < value_count:
        is_repeated = bits.read(1)
        end = start + bits.read(length_bits[bits.read(2)]) + 1
        if end > value_count:
            raise ValueError("a run reaches past the last pixel")
        if is_repeated:
            values: int | list[int] = bits.read(value_bits)
        else:
            values = [bits.read(value_bits) for _ in range(start, end)][(-start - 1) % _CHANNELS :: _CHANNELS]
        alpha[start // _CHANNELS : end // _CHANNELS] = values
        start = end
    # A stroke's edge is smoothed.
    return np.asarray(alpha > alpha.max() // 2).reshape(height, width)
