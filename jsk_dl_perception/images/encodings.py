"""`Frame`, and the conversion of a camera's image, raw or compressed, to an 8-bit layout that the engines read."""

import io
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.pixel_range import to_8_bits
from jsk_dl_perception.settings import PixelRange

Pixels = NDArray[np.uint8]
#: Returns a contiguous array of this height, width and number of channels, for a frame to be written into.
Allocator = Callable[[tuple[int, int, int]], Pixels]

MAX_SIDE = 16_384
MAX_PIXELS = 8192 * 8192


# Those that OpenCV decodes too. Some of Pillow's other readers decode as they open.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM", "JPEG2000", "GIF", "SUN", "AVIF")
_EXIF_ORIENTATION = 0x0112
_UPRIGHT = 1
_END_OF_JPEG = re.compile(b"\xff\xd9")
# The header of the last JPEG that passed the check, up to its pixels.
_checked_jpeg_header = b""


class Layout(NamedTuple):
    """How many channels a pixel has, and which of them hold red, green and blue."""

    channels: int
    rgb_indices: tuple[int, int, int]


LAYOUTS = {
    "bgr8": Layout(3, (2, 1, 0)),
    "rgb8": Layout(3, (0, 1, 2)),
    "bgra8": Layout(4, (2, 1, 0)),
    "rgba8": Layout(4, (0, 1, 2)),
    "mono8": Layout(1, (0, 0, 0)),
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


class UnknownEncodingError(InputError):
    """The encoding is not built in."""


@dataclass(frozen=True)
class _Encoding:
    """How a camera's pixels are stored, and the layout to which they are converted."""

    layout: str
    channels: int
    channel_bytes: int = 1
    #: The code for `cv2.cvtColor`.
    conversion: int | None = None
    #: NV12 and NV21 keep half as many rows of chroma below the picture.
    planar: bool = False


def _encoding_table() -> dict[str, _Encoding]:
    table = {name: _Encoding(name, layout.channels) for name, layout in LAYOUTS.items()}
    for name, layout in LAYOUTS.items():
        table[name.replace("8", "16")] = _Encoding(name, layout.channels, channel_bytes=2)
    # OpenCV names a Bayer pattern by its second row, and ROS by its first.
    bayer = {
        "rggb": cv2.COLOR_BayerBG2BGR,
        "bggr": cv2.COLOR_BayerRG2BGR,
        "gbrg": cv2.COLOR_BayerGR2BGR,
        "grbg": cv2.COLOR_BayerGB2BGR,
    }
    for pattern, conversion in bayer.items():
        table[f"bayer_{pattern}8"] = _Encoding("bgr8", 1, conversion=conversion)
        table[f"bayer_{pattern}16"] = _Encoding("bgr8", 1, channel_bytes=2, conversion=conversion)
    return table | {
        "yuv422": _Encoding("bgr8", 2, conversion=cv2.COLOR_YUV2BGR_UYVY),
        "uyvy": _Encoding("bgr8", 2, conversion=cv2.COLOR_YUV2BGR_UYVY),
        "yuv422_yuy2": _Encoding("bgr8", 2, conversion=cv2.COLOR_YUV2BGR_YUY2),
        "yuyv": _Encoding("bgr8", 2, conversion=cv2.COLOR_YUV2BGR_YUY2),
        "nv12": _Encoding("bgr8", 1, conversion=cv2.COLOR_YUV2BGR_NV12, planar=True),
        "nv21": _Encoding("bgr8", 1, conversion=cv2.COLOR_YUV2BGR_NV21, planar=True),
        "8UC1": _Encoding("mono8", 1),
        "8UC3": _Encoding("bgr8", 3),
        "8UC4": _Encoding("bgra8", 4),
    }


_ENCODINGS = _encoding_table()


def _find_encoding(encoding: str) -> _Encoding:
    refuse_depth(encoding)
    if encoding not in _ENCODINGS:
        raise UnknownEncodingError(f"unknown encoding {encoding!r}; known are {', '.join(_ENCODINGS)}")
    return _ENCODINGS[encoding]


def refuse_depth(encoding: str) -> None:
    """Raise InputError if the encoding is a depth image's."""
    if encoding in ("16UC1", "32FC1", "64FC1", "compressedDepth"):
        raise InputError(f"encoding {encoding} is a depth image; use the camera's colour or grey image")


def check_size(width: int, height: int) -> None:
    """Raise InputError if a frame of this size is empty or too large."""
    if width < 1 or height < 1:
        raise InputError(f"the frame is empty ({width}x{height})")
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise InputError(f"the frame is {width}x{height}; the limit is {MAX_SIDE} a side and {MAX_PIXELS} pixels")


def unpack_image(data: Any, encoding: str, width: int, height: int, step: int, big_endian: bool) -> NDArray[Any]:
    """View the bytes of a sensor_msgs/Image as an array, without a copy. Raises InputError if its fields disagree."""
    stored = _find_encoding(encoding)
    check_size(width, height)
    if stored.planar and (width % 2 or height % 2):
        raise InputError(f"{encoding} needs an even frame size, not {width}x{height}")
    rows = height * 3 // 2 if stored.planar else height
    dtype = np.dtype(f"{'>' if big_endian else '<'}u{stored.channel_bytes}")
    return view_rows(data, (rows, width, stored.channels), dtype, step, encoding=encoding, height=height)


def view_rows(
    data: Any, shape: tuple[int, int, int], dtype: np.dtype[Any], step: int, *, encoding: str, height: int
) -> NDArray[Any]:
    """View rows that are `step` bytes apart as an array.

    Raises InputError, which names the encoding and the frame's height, if the step or the data is too short.
    """
    rows, width, channels = shape
    pixel_bytes = channels * dtype.itemsize
    row_bytes = width * pixel_bytes
    if step < row_bytes:
        raise InputError(f"step is {step}, but a row of {width} {encoding} pixels takes {row_bytes} bytes")
    needed = step * (rows - 1) + row_bytes
    if len(data) < needed:
        raise InputError(f"a {width}x{height} {encoding} frame takes {needed} bytes, but its data has {len(data)}")
    return np.ndarray(shape, dtype, data, strides=(step, pixel_bytes, dtype.itemsize))


def to_frame(
    pixels: object, encoding: str, pixel_range: PixelRange = "auto", allocate: Allocator | None = None
) -> Frame:
    """Return pixels as a frame, converted only if the engines cannot read them as they are.

    A conversion writes into the array that `allocate` returns. Pixels that need none stay where they are.
    Raises InputError if they do not fit the encoding.
    """
    stored = _find_encoding(encoding)
    if not isinstance(pixels, np.ndarray):
        raise InputError(f"pixels must be a NumPy array, not {type(pixels).__name__}")
    array: NDArray[Any] = pixels[:, :, None] if pixels.ndim == 2 else pixels
    if array.shape[2:] != (stored.channels,) or array.dtype.kind != "u" or array.itemsize != stored.channel_bytes:
        raise InputError(
            f"{encoding} pixels are uint{8 * stored.channel_bytes} of shape (height, width, {stored.channels}), "
            f"but these are {pixels.dtype} of shape {pixels.shape}"
        )
    rows, width, _ = array.shape
    height = math.ceil(rows * 2 / 3) if stored.planar else rows
    check_size(width, height)
    if stored.conversion is None and stored.channel_bytes == 1:
        return Frame(array, stored.layout)
    target = allocate((height, width, LAYOUTS[stored.layout].channels)) if allocate else None
    if stored.channel_bytes == 2:
        # OpenCV takes neither big-endian values nor rows that start at an odd byte.
        array = np.ascontiguousarray(array, np.uint16)
    if stored.conversion is not None:
        try:
            array = cv2.cvtColor(array, stored.conversion, target if stored.channel_bytes == 1 else None)
        except cv2.error:
            raise InputError(f"{encoding} needs an even frame size, not pixels of shape {pixels.shape}") from None
    if stored.channel_bytes == 2:
        array = to_8_bits(array, pixel_range, target)
    return Frame(array, stored.layout)


def to_colour(frame: Frame, order: str) -> Pixels:
    """Return the frame in three channels of the given order, `rgb` or `bgr`. It may share the frame's memory."""
    if frame.layout == order + "8":
        return frame.pixels
    source = "GRAY" if frame.layout == "mono8" else frame.layout.removesuffix("8").upper()
    return cast(Pixels, cv2.cvtColor(frame.pixels, getattr(cv2, f"COLOR_{source}2{order.upper()}")))


def decode_image(data: Any, origin: str, pixel_range: PixelRange = "auto", flags: int = cv2.IMREAD_COLOR) -> Pixels:
    """Decode an image file's bytes to 8 bits: by default to bgr8, turned upright by its EXIF tag.

    Raises InputError, which names `origin`, if the image is damaged or too large.
    """
    pixels = decode_values(data, origin, flags | cv2.IMREAD_ANYDEPTH)
    if pixels.dtype == np.uint16:
        return to_8_bits(np.atleast_3d(pixels), pixel_range).reshape(pixels.shape)
    # OpenCV has its own rules for signed and floating-point images.
    return pixels if pixels.dtype == np.uint8 else decode_values(data, origin, flags)


def decode_values(data: Any, origin: str, flags: int) -> NDArray[Any]:
    """Decode an image file's bytes as OpenCV does with these flags. Raises InputError as `decode_image` does."""
    origin = f"{origin} ({len(data)} bytes)"
    try:
        _check_header(memoryview(data))
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    # The errors of Pillow's readers have no common base.
    except Exception:
        pixels = None
    if pixels is None:
        raise InputError(f"{origin} is not an image that can be decoded")
    return pixels


def decode_message(data: Any, image_format: str, pixel_range: PixelRange = "auto") -> Frame:
    """Decode a CompressedImage from its `data` and `format`. Raises InputError for a damaged or a depth image.

    The format may start with the camera's encoding, before a semicolon.
    """
    encoding = image_format.partition(";")[0].strip()
    origin = f"the compressed frame of format {image_format!r}"
    refuse_depth("compressedDepth" if "compressedDepth" in image_format else encoding)
    # Boxes belong to the pixels as other subscribers see them, and those do not turn a frame by its EXIF tag.
    if not encoding.startswith("bayer_") or "compressed bgr" in image_format:
        return to_frame(
            decode_image(data, origin, pixel_range, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION), "bgr8"
        )
    # image_transport compresses a Bayer frame as it is, as one grey channel.
    pixels = decode_values(data, origin, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION)
    layout = encoding.rstrip("0123456789") if pixels.ndim == 2 else "bgr"
    return to_frame(pixels, f"{layout}{8 * pixels.itemsize}", pixel_range)


def upright_format(data: bytes) -> str | None:
    """Return `jpeg` or `png` for such a file, unless it has an EXIF rotation, which only some readers apply."""
    # The errors of Pillow's readers have no common base.
    with suppress(Exception):
        image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))
        if image.getexif().get(_EXIF_ORIENTATION, _UPRIGHT) == _UPRIGHT:
            return "png" if image.format == "PNG" else "jpeg"
    return None


def _check_header(data: memoryview) -> None:
    """Have Pillow read the header, since OpenCV takes the memory for whatever size a header states."""
    global _checked_jpeg_header
    # A camera's JPEGs start alike, and Pillow would take most of the time for which a frame holds the GIL.
    if _is_whole_jpeg_with_header(data, _checked_jpeg_header):
        return
    file = io.BytesIO(data)
    try:
        image = Image.open(file, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise InputError(f"it states a size far above the limit of {MAX_PIXELS} pixels") from None
    check_size(*image.size)
    # Older versions of OpenCV fill what is missing with grey. The search starts after the EXIF thumbnail.
    if image.format in ("JPEG", "MPO"):
        if not _END_OF_JPEG.search(data, file.tell()):
            raise InputError("it is cut off")
        _checked_jpeg_header = bytes(data[: file.tell()])
    # OpenCV also believes the length that a chunk states, and fills gigabytes for a damaged one.
    if image.format == "PNG":
        image.verify()


def _is_whole_jpeg_with_header(data: memoryview, header: bytes) -> bool:
    body = data[len(header) :]
    return bool(header) and data[: len(header)] == header and body[-2:] == _END_OF_JPEG.pattern
