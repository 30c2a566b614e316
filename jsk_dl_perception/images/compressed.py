"""Decoding JPEG, PNG and other compressed images, with a check of the header first."""

import io
import re
from contextlib import suppress
from typing import Any, cast

import cv2
import numpy as np
from PIL import Image

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import MAX_PIXELS, Frame, Pixels, check_size, refuse_depth, to_frame

# Those that OpenCV decodes too. Some of Pillow's other readers decode as they open.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM", "JPEG2000", "GIF", "SUN", "AVIF")
_EXIF_ORIENTATION = 0x0112
_UPRIGHT = 1
_END_OF_JPEG = re.compile(b"\xff\xd9")
# The header of the last JPEG that passed the check, up to its pixels.
_checked_jpeg_header = b""


def decode_image(data: Any, origin: str, flags: int = cv2.IMREAD_COLOR) -> Pixels:
    """Decode an image file's bytes: by default to bgr8, turned upright by its EXIF tag.

    Raises InputError, which names `origin`, if the image is damaged or too large.
    """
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
    return cast(Pixels, pixels)


def decode_message(data: Any, image_format: str) -> Frame:
    """Decode a CompressedImage from its `data` and `format`. Raises InputError for a damaged or a depth image.

    The format may start with the camera's encoding, before a semicolon.
    """
    encoding = image_format.partition(";")[0].strip()
    origin = f"the compressed frame of format {image_format!r}"
    refuse_depth("compressedDepth" if "compressedDepth" in image_format else encoding)
    # Boxes belong to the pixels as other subscribers see them, and those do not turn a frame by its EXIF tag.
    if not encoding.startswith("bayer_") or "compressed bgr" in image_format:
        return to_frame(decode_image(data, origin, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION), "bgr8")
    # image_transport compresses a Bayer frame as it is, as one grey channel.
    pixels = decode_image(data, origin, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    return to_frame(pixels, encoding.replace("16", "8") if pixels.ndim == 2 else "bgr8")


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
