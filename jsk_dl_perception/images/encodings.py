"""From a camera's encoding to one of the five 8-bit layouts that the engines read."""

from dataclasses import dataclass
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError

Pixels = NDArray[np.uint8]

MAX_SIDE = 16_384
MAX_PIXELS = 8192 * 8192
# For each layout: its channels, and which of them hold red, green and blue.
LAYOUTS = {
    "bgr8": (3, (2, 1, 0)),
    "rgb8": (3, (0, 1, 2)),
    "bgra8": (4, (2, 1, 0)),
    "rgba8": (4, (0, 1, 2)),
    "mono8": (1, (0, 0, 0)),
}


@dataclass(frozen=True)
class Frame:
    """Pixels of shape [height, width, channels] in one of LAYOUTS."""

    pixels: Pixels
    layout: str

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.pixels.shape[1], self.pixels.shape[0]


@dataclass(frozen=True)
class _Encoding:
    layout: str
    channels: int
    depth: int = 1
    conversion: int | None = None
    # NV12 and NV21 keep half as many rows of chroma below the picture.
    planar: bool = False


# OpenCV names a Bayer pattern by its second row, and ROS by its first.
_BAYER = {
    "rggb": cv2.COLOR_BayerBG2BGR,
    "bggr": cv2.COLOR_BayerRG2BGR,
    "gbrg": cv2.COLOR_BayerGR2BGR,
    "grbg": cv2.COLOR_BayerGB2BGR,
}
_ENCODINGS = {
    **{name: _Encoding(name, channels) for name, (channels, _) in LAYOUTS.items()},
    **{name[:-1] + "16": _Encoding(name, channels, depth=2) for name, (channels, _) in LAYOUTS.items()},
    **{f"bayer_{name}{8 * depth}": _Encoding("bgr8", 1, depth, c) for name, c in _BAYER.items() for depth in (1, 2)},
    **dict.fromkeys(("yuv422", "uyvy"), _Encoding("bgr8", 2, conversion=cv2.COLOR_YUV2BGR_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), _Encoding("bgr8", 2, conversion=cv2.COLOR_YUV2BGR_YUY2)),
    "nv12": _Encoding("bgr8", 1, conversion=cv2.COLOR_YUV2BGR_NV12, planar=True),
    "nv21": _Encoding("bgr8", 1, conversion=cv2.COLOR_YUV2BGR_NV21, planar=True),
    "8UC1": _Encoding("mono8", 1),
    "8UC3": _Encoding("bgr8", 3),
    "8UC4": _Encoding("bgra8", 4),
}


class UnknownEncodingError(InputError):
    """The encoding is not built in."""


def refuse_depth(encoding: str) -> None:
    """Raise if the encoding is a depth image's."""
    if encoding in ("16UC1", "32FC1", "64FC1", "compressedDepth"):
        raise InputError(f"encoding {encoding} is a depth image; use the camera's colour or grey image")


def _look_up(encoding: str) -> _Encoding:
    refuse_depth(encoding)
    if encoding not in _ENCODINGS:
        raise UnknownEncodingError(f"unknown encoding {encoding!r}; known are {', '.join(_ENCODINGS)}")
    return _ENCODINGS[encoding]


def check_size(width: int, height: int) -> None:
    """Refuse a frame that is empty or too large."""
    if width < 1 or height < 1:
        raise InputError(f"the frame is empty ({width}x{height})")
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise InputError(f"the frame is {width}x{height}; the limit is {MAX_SIDE} a side and {MAX_PIXELS} pixels")


def unpack(data: Any, encoding: str, width: int, height: int, step: int, big_endian: bool) -> NDArray[Any]:
    """View the bytes of a sensor_msgs/Image as an array, without a copy."""
    kind = _look_up(encoding)
    check_size(width, height)
    if kind.planar and (width % 2 or height % 2):
        raise InputError(f"{encoding} needs an even frame size, not {width}x{height}")
    shape = height * 3 // 2 if kind.planar else height, width, kind.channels
    return view_rows(data, shape, np.dtype(f"{'>' if big_endian else '<'}u{kind.depth}"), step, encoding, height)


def view_rows(
    data: Any, shape: tuple[int, int, int], dtype: np.dtype[Any], step: int, encoding: str, height: int
) -> NDArray[Any]:
    """Rows that are `step` bytes apart. The encoding and the frame's height are for the errors."""
    rows, width, channels = shape
    pixel = channels * dtype.itemsize
    if step < width * pixel:
        raise InputError(f"step is {step}, but a row of {width} {encoding} pixels takes {width * pixel} bytes")
    needed = step * (rows - 1) + width * pixel
    if len(data) < needed:
        raise InputError(f"a {width}x{height} {encoding} frame takes {needed} bytes, but its data has {len(data)}")
    return np.ndarray(shape, dtype, data, strides=(step, pixel, dtype.itemsize))


def to_frame(pixels: object, encoding: str) -> Frame:
    """Check pixels against their encoding, and convert them if the engines cannot read them as they are."""
    kind = _look_up(encoding)
    if not isinstance(pixels, np.ndarray):
        raise InputError(f"pixels must be a NumPy array, not {type(pixels).__name__}")
    array: NDArray[Any] = pixels[:, :, None] if pixels.ndim == 2 else pixels
    if array.shape[2:] != (kind.channels,) or (array.dtype.kind, array.itemsize) != ("u", kind.depth):
        raise InputError(
            f"{encoding} pixels are uint{8 * kind.depth} of shape (height, width, {kind.channels}), "
            f"but these are {pixels.dtype} of shape {pixels.shape}"
        )
    check_size(array.shape[1], -(-array.shape[0] * 2 // 3) if kind.planar else array.shape[0])
    if kind.depth == 2:
        # OpenCV takes neither big-endian values nor rows that start at an odd byte.
        array = np.ascontiguousarray(array, np.uint16)
    if kind.conversion is not None:
        try:
            array = cv2.cvtColor(array, kind.conversion)
        except cv2.error:
            raise InputError(f"{encoding} needs an even frame size, not pixels of shape {pixels.shape}") from None
    if kind.depth == 2:
        array = cv2.convertScaleAbs(array, alpha=255 / 65535).reshape(array.shape)
    return Frame(array, kind.layout)


def to_colour(frame: Frame, order: str) -> Pixels:
    """The frame in three channels of the given order, `rgb` or `bgr`. It may share the frame's memory."""
    if frame.layout == order + "8":
        return frame.pixels
    source = "GRAY" if frame.layout == "mono8" else frame.layout[:-1].upper()
    return cast(Pixels, cv2.cvtColor(frame.pixels, getattr(cv2, f"COLOR_{source}2{order.upper()}")))
