"""Reading depth images, raw or compressed, as metres. Their units come from the encoding (REP 118)."""

import struct
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import check_size, decode_values, view_rows

# No depth camera sees nearer or further, in metres.
MIN_DEPTH = 0.02
MAX_DEPTH = 1000.0
# The NumPy type of each encoding. Integers are millimetres, and floats are metres.
_DTYPES = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4", "64FC1": "f8"}
# Some drivers write the largest value for "out of range".
_OUT_OF_RANGE = 0xFFFF
_PNG_SIGNATURE = b"\x89PNG"
# compressedDepth starts with a number that is not used, and the two by which floats were turned into integers.
_COMPRESSED_HEADER = struct.Struct("<4xff")

_RVL_HEADER = struct.Struct("<II")
_RVL_WORD_BYTES = 4
_RVL_MAX_NIBBLES = 10
# A nibble has three bits of a number, and a high bit that says that more follows.
_RVL_VALUE_BITS = 0b0111
_RVL_MORE = 0b1000
_RVL_DAMAGED = "the RVL depth image is cut off or damaged"


class MillimetreImage:
    """A 16-bit depth image that is sliced like an array of metres. Only the pixels that are read are converted."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = np.require(values, np.uint16, ["C", "A"])
        self.shape = values.shape

    def __getitem__(self, window: tuple[slice, slice]) -> NDArray[np.float32]:
        return _to_metres(self.values[window])

    def tolist(self) -> Any:
        """Return all rows, in metres."""
        return self[:, :].tolist()


#: [height, width], in metres. `is_measured` says which values count.
Depth = NDArray[np.float32] | MillimetreImage


def is_measured(depths: NDArray[Any]) -> NDArray[np.bool_]:
    """Return which depths are measurements."""
    return (depths > MIN_DEPTH) & (depths < MAX_DEPTH)


def read_pixels(metres: Depth, columns: NDArray[np.float32], rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the depths of the pixels nearest to these [N, S], or NaN for no measurement and outside the image."""
    image = metres.values if isinstance(metres, MillimetreImage) else metres
    values = cv2.remap(image, columns, rows, cv2.INTER_NEAREST)
    if isinstance(metres, MillimetreImage):
        return _metres_by_millimetre().take(values.astype(np.intp))
    return np.where(is_measured(values), values, np.nan).astype(np.float32, copy=False)


@cache
def _metres_by_millimetre() -> NDArray[np.float32]:
    metres = _to_metres(np.arange(1 << 16, dtype=np.uint16))
    metres[~is_measured(metres)] = np.nan
    return metres


def unpack_depth(data: Any, encoding: str, width: int, height: int, step: int, big_endian: bool) -> Depth:
    """Return the depth in a sensor_msgs/Image. Raises InputError for another encoding, or if the data is short."""
    if encoding not in _DTYPES:
        raise InputError(f"encoding {encoding!r} is no depth image; those are {', '.join(_DTYPES)}")
    dtype = np.dtype(f"{'>' if big_endian else '<'}{_DTYPES[encoding]}")
    check_size(width, height)
    values = view_rows(data, (height, width, 1), dtype, step, encoding=encoding, height=height)
    return MillimetreImage(values[:, :, 0]) if dtype.kind == "u" else _to_metres(values[:, :, 0])


def decode_depth(data: Any, image_format: str) -> NDArray[np.float32]:
    """Return the depth in a sensor_msgs/CompressedImage: compressedDepth, or a plain 16-bit PNG.

    Raises InputError for any other content.
    """
    encoding, _, transport = (part.strip() for part in image_format.partition(";"))
    origin = f"the depth image of format {image_format!r}"
    is_float = _DTYPES.get(encoding, "").startswith("f")
    data = memoryview(data)
    if data[: len(_PNG_SIGNATURE)] == _PNG_SIGNATURE and not is_float:
        return _to_metres(_decode_png(data, origin))

    # Before there was a choice of codec, the format did not name one.
    codec = transport.removeprefix("compressedDepth").strip() or "png"
    if encoding not in _DTYPES or codec not in ("png", "rvl"):
        raise InputError(f"{origin} is not compressedDepth in PNG or RVL, of {', '.join(_DTYPES)}")
    if len(data) <= _COMPRESSED_HEADER.size:
        raise InputError(f"{origin} has only {len(data)} bytes")
    body = data[_COMPRESSED_HEADER.size :]
    values = _decode_png(body, origin) if codec == "png" else decode_rvl(body)
    if not is_float:
        return _to_metres(values)
    # Floats are stored as quantised inverse depth.
    scale, offset = _COMPRESSED_HEADER.unpack_from(data)
    with np.errstate(all="ignore"):
        return np.where(values > 0, scale / (values.astype(np.float32) - offset), 0).astype(np.float32)


def decode_rvl(data: Any) -> NDArray[np.uint16]:
    """Decode RVL, the fast codec of compressedDepth, to [height, width]. Raises InputError if it is damaged.

    See Wilson, "Fast Lossless Depth Image Compression", 2017. After the width and the height comes a list of numbers,
    in runs: the count of zeros, the count of other pixels, and the change in value at each of those.
    """
    if len(data) < _RVL_HEADER.size + _RVL_WORD_BYTES:
        raise InputError(_RVL_DAMAGED)
    width, height = _RVL_HEADER.unpack_from(data)
    check_size(width, height)
    word_count = (len(data) - _RVL_HEADER.size) // _RVL_WORD_BYTES
    numbers = _rvl_numbers(np.frombuffer(data, "<u4", word_count, _RVL_HEADER.size))
    run_starts, end = _rvl_runs(numbers.data, width * height)
    count_indices = (run_starts[:, None] + (0, 1)).ravel()
    is_nonzero = np.tile([False, True], len(run_starts)).repeat(numbers[count_indices])
    zigzag = np.delete(numbers[:end], count_indices)
    values = np.zeros(width * height, np.uint16)
    # The lowest bit is the sign. Sums wrap round, as they do in the encoder.
    values[is_nonzero] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1))
    return values.reshape(height, width)


def _rvl_numbers(words: NDArray[Any]) -> NDArray[np.int32]:
    """Return the numbers in 32-bit words of eight nibbles each. A number takes as many nibbles as it needs."""
    octets = words.astype(">u4").view(np.uint8)
    nibbles = np.stack([octets >> 4, octets & 0xF], axis=1).ravel()
    # A number's last nibble has its highest bits, so all numbers are read backwards from there, side by side.
    last = np.flatnonzero(nibbles < _RVL_MORE)
    numbers = nibbles[last].astype(np.int32)
    unfinished = np.arange(len(last))
    for back in range(1, _RVL_MAX_NIBBLES + 1):
        unfinished = unfinished[last[unfinished] >= back]
        unfinished = unfinished[nibbles[last[unfinished] - back] >= _RVL_MORE]
        numbers[unfinished] = (numbers[unfinished] << 3) | (nibbles[last[unfinished] - back] & _RVL_VALUE_BITS)
    if len(unfinished):
        raise InputError(_RVL_DAMAGED)
    return numbers


def _rvl_runs(numbers: memoryview, pixel_count: int) -> tuple[NDArray[np.intp], int]:
    """Return the index at which each run starts, and the index at which the last one ends."""
    starts = []
    index = 0
    remaining = pixel_count
    while remaining > 0 and index + 1 < len(numbers):
        starts.append(index)
        nonzero_count = numbers[index + 1]
        remaining -= numbers[index] + nonzero_count
        index += 2 + nonzero_count
    if remaining or index > len(numbers):
        raise InputError(_RVL_DAMAGED)
    return np.array(starts, np.intp), index


def _decode_png(data: Any, origin: str) -> NDArray[Any]:
    values = decode_values(data, origin, cv2.IMREAD_UNCHANGED)
    if values.dtype != np.uint16 or values.ndim != 2:
        raise InputError(f"{origin} does not hold one 16-bit channel")
    return values


def _to_metres(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype.kind == "f":
        with np.errstate(all="ignore"):
            return np.require(values, np.float32, ["C", "A"])
    metres = values.astype(np.float32)
    metres[values == _OUT_OF_RANGE] = 0
    metres /= 1000
    return metres
