"""Depth images, raw or compressed, in metres. Their units come from the encoding (REP 118)."""

import struct
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.compressed import decode
from jsk_dl_perception.images.encodings import check_size, view_rows

# RVL, the fast codec of compressedDepth (Wilson, "Fast Lossless Depth Image Compression", 2017).
#
# After the width and the height comes a list of numbers: so many zeros, so many other pixels, the change in value at
# each of those, and so on. A number takes three bits of as many nibbles as it needs. A 32-bit word holds eight nibbles.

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
    numbers = nibbles[last].astype(np.int32)
    longer = np.arange(len(last))
    for back in range(1, _MOST_NIBBLES + 1):
        longer = longer[last[longer] >= back]
        longer = longer[nibbles[last[longer] - back] >= 8]
        numbers[longer] = (numbers[longer] << 3) | (nibbles[last[longer] - back] & 7)
    if len(longer):
        raise InputError(_DAMAGED)
    return numbers


def _runs(numbers: memoryview, pixels: int) -> tuple[NDArray[np.intp], int]:
    """Where each pair of counts stands, and where the list ends."""
    starts = []
    at = 0
    while pixels > 0 and at + 1 < len(numbers):
        starts.append(at)
        pixels -= numbers[at] + numbers[at + 1]
        at += 2 + numbers[at + 1]
    if pixels or at > len(numbers):
        raise InputError(_DAMAGED)
    return np.array(starts, np.intp), at


#: [height, width]. A value that is not finite and above 0 is no measurement.
Depth = NDArray[np.float32]
_TYPES = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4", "64FC1": "f8"}
# compressedDepth starts with a number that is not used, and the two by which floats were turned into integers.
_HEAD = struct.Struct("<4xff")


def unpack_depth(data: Any, encoding: str, width: int, height: int, step: int, big_endian: bool) -> Depth:
    """The depth in a sensor_msgs/Image."""
    dtype = np.dtype(f"{'>' if big_endian else '<'}{_type_of(encoding)}")
    check_size(width, height)
    return _metres(view_rows(data, (height, width, 1), dtype, step, encoding, height)[:, :, 0])


def decode_depth(data: Any, form: str) -> Depth:
    """The depth in a sensor_msgs/CompressedImage: compressedDepth, or a plain 16-bit PNG."""
    encoding, _, rest = (part.strip() for part in form.partition(";"))
    what = f"the depth image of format {form!r}"
    data = memoryview(data)
    if data[:4] == b"\x89PNG" and not _TYPES.get(encoding, "").startswith("f"):
        return _metres(_png(data, what))
    # Before there was a choice of codec, the format did not name one.
    codec = rest.removeprefix("compressedDepth").strip() or "png"
    if encoding not in _TYPES or codec not in ("png", "rvl"):
        raise InputError(f"{what} is not compressedDepth in PNG or RVL, of {', '.join(_TYPES)}")
    if len(data) <= _HEAD.size:
        raise InputError(f"{what} has only {len(data)} bytes")
    values = _png(data[_HEAD.size :], what) if codec == "png" else decode_rvl(data[_HEAD.size :])
    if _TYPES[encoding] == "u2":
        return _metres(values)
    scale, offset = _HEAD.unpack_from(data)
    with np.errstate(all="ignore"):
        return np.where(values > 0, scale / (values.astype(np.float32) - offset), 0).astype(np.float32)


def _type_of(encoding: str) -> str:
    if encoding not in _TYPES:
        raise InputError(f"encoding {encoding!r} is no depth image; those are {', '.join(_TYPES)}")
    return _TYPES[encoding]


def _png(data: Any, what: str) -> NDArray[Any]:
    values: NDArray[Any] = decode(data, what, cv2.IMREAD_UNCHANGED)
    if values.dtype != np.uint16 or values.ndim != 2:
        raise InputError(f"{what} does not hold one 16-bit channel")
    return values


def _metres(values: NDArray[Any]) -> Depth:
    with np.errstate(all="ignore"):
        metres = values.astype(np.float32)
    if values.dtype.kind == "u":
        # Some drivers write the largest value for "out of range".
        metres[metres == 0xFFFF] = 0
        metres /= 1000
    return metres
