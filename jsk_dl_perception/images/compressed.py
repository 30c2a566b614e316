"""JPEG, PNG and other image files' bytes."""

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
_ORIENTATION = 0x0112
_END_OF_JPEG = re.compile(b"\xff\xd9")
# The header of the last JPEG that passed, up to its pixels.
_checked = [b""]


def decode(data: Any, what: str, flags: int = cv2.IMREAD_COLOR) -> Pixels:
    """Decode a file's bytes to bgr8, upright by its EXIF tag. `what` names them in an error."""
    what = f"{what} ({len(data)} bytes)"
    try:
        _check_header(data)
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except InputError as error:
        raise InputError(f"{what}: {error}") from None
    # The errors of Pillow's readers have no common base.
    except Exception:
        pixels = None
    if pixels is None:
        raise InputError(f"{what} is not an image that can be decoded")
    return cast(Pixels, pixels)


def decode_message(data: Any, form: str) -> Frame:
    """The pixels of a CompressedImage. Its format may start with the camera's encoding, before a semicolon."""
    encoding = form.partition(";")[0].strip()
    what = f"the compressed frame of format {form!r}"
    refuse_depth("compressedDepth" if "compressedDepth" in form else encoding)
    # Boxes belong to the pixels as other subscribers see them, and those do not turn a frame by its EXIF tag.
    if not encoding.startswith("bayer_") or "compressed bgr" in form:
        return to_frame(decode(data, what, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION), "bgr8")
    # image_transport compresses a Bayer frame as it is, as one grey channel.
    pixels = decode(data, what, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    return to_frame(pixels, encoding.replace("16", "8") if pixels.ndim == 2 else "bgr8")


def upright_format(data: bytes) -> str | None:
    """`jpeg` or `png` for such a file, unless it has an EXIF rotation, which some readers apply and some do not."""
    # The errors of Pillow's readers have no common base.
    with suppress(Exception):
        image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))
        if image.getexif().get(_ORIENTATION, 1) == 1:
            return "png" if image.format == "PNG" else "jpeg"
    return None


def _check_header(data: Any) -> None:
    """OpenCV takes the memory for whatever size a header states, so Pillow reads the header first."""
    known = _checked[0]
    data = memoryview(data)
    # A camera's JPEGs start alike, and Pillow would take most of the time for which a frame holds the GIL.
    if known and data[: len(known)] == known and data[len(known) :][-2:] == _END_OF_JPEG.pattern:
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
        _checked[0] = bytes(data[: file.tell()])
    # OpenCV also believes the length that a chunk states, and fills gigabytes for a damaged one.
    if image.format == "PNG":
        image.verify()
