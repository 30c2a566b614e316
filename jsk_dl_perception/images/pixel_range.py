"""Converting 16-bit pixels to 8 bits. Few cameras use the whole range: most have 10 to 14 bits, or measure heat."""

import math
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.settings import PixelRange

_FULL_RANGE = (0, 65535)
_SAMPLED_PIXELS = 1 << 14
# This share of the values at either end is left out, so that hot and dead pixels change nothing.
_OUTLIER_SHARE = 0.002
# A frame whose values span no more than a 14-bit sensor's is stretched, and one that spans half as much again is not.
_STRETCHED_SPAN = 1 << 14
_UNSTRETCHED_SPAN = 3 << 13
# No step of the sensor becomes more than one grey level, or a blank scene would be all noise.
_MIN_SPAN = 255
# 8 bits are widened to 16 by multiplying with this.
_WIDENING_FACTOR = 257


def to_8_bits(
    pixels: NDArray[np.uint16], pixel_range: PixelRange, out: NDArray[np.uint8] | None = None
) -> NDArray[np.uint8]:
    """Scale pixels of shape [height, width, channels] so that the ends of the range become 0 and 255.

    The result is written into `out` if that is given, which must be contiguous and of the same shape.
    """
    if isinstance(pixel_range, tuple):
        black, white = pixel_range
    else:
        black, white = _FULL_RANGE if pixel_range == "full" else estimate_range(pixels)
    gain = 255 / (white - black)
    if black:
        # OpenCV would take the absolute value of what lies below black.
        pixels = np.maximum(pixels, np.uint16(black))
    scaled = cv2.convertScaleAbs(pixels, out, alpha=gain, beta=-black * gain)
    return cast(NDArray[np.uint8], scaled.reshape(pixels.shape)) if out is None else out


def estimate_range(pixels: NDArray[np.uint16]) -> tuple[int, int]:
    """Return the values of black and white for `pixel_range: auto`.

    They depend on this frame alone, so that results do not depend on the frames' order or on those that were dropped.
    """
    height, width, _ = pixels.shape
    step = max(1, math.isqrt(height * width // _SAMPLED_PIXELS))
    sample = pixels[::step, ::step, :3]
    outliers = math.ceil(sample.size * _OUTLIER_SHARE) if sample.size > 2 else 0
    values = np.sort(sample, axis=None, kind="stable")[outliers : sample.size - outliers]
    darkest = int(values[0])
    brightest = int(values[-1])
    was_8_bits = np.count_nonzero(values % _WIDENING_FACTOR) <= outliers < np.count_nonzero(values) / 2
    if darkest == brightest or was_8_bits:
        return _FULL_RANGE
    # A thermal camera's values start far above 0. An offset would change a colour camera's hues.
    black = darkest if _is_grey(sample) else 0
    white = max(brightest, black + _MIN_SPAN)
    # Between the two spans it moves by degrees, since a jump would flicker in a scene at the border.
    share_of_full = np.interp(white - black, (_STRETCHED_SPAN, _UNSTRETCHED_SPAN), (0, 1))
    return round(black * (1 - share_of_full)), round(white + (_FULL_RANGE[1] - white) * share_of_full)


def _is_grey(pixels: NDArray[Any]) -> bool:
    return bool((pixels == pixels[:, :, :1]).all())
