"""A line of text as a mask of a given height."""

import subprocess
from contextlib import suppress
from functools import lru_cache
from typing import cast

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .encodings import Pixels

_FONT = cv2.FONT_HERSHEY_SIMPLEX


def can_write(text: str) -> bool:
    """Whether a font here has all its letters."""
    return text.isascii() or _font_file(text) is not None


@lru_cache(maxsize=1024)
def letters(text: str, height: int) -> Pixels:
    """How much ink each pixel has, with a margin at each end. The text must be one that `can_write`."""
    margin, baseline = height // 6, round(0.74 * height)
    if text.isascii():
        stroke = max(1, round(height / 14))
        scale = 0.6 * height / cv2.getTextSize("H", _FONT, 1, 1)[0][1]
        mask = np.zeros((height, cv2.getTextSize(text, _FONT, scale, stroke)[0][0] + 2 * margin), np.uint8)
        cv2.putText(mask, text, (margin, baseline), _FONT, scale, (255,), stroke, cv2.LINE_AA)
        return mask
    # OpenCV's fonts have only ASCII.
    font = ImageFont.truetype(cast(str, _font_file(text)), round(0.8 * height))
    picture = Image.new("L", (round(font.getlength(text)) + 2 * margin, height))
    ImageDraw.Draw(picture).text((margin, baseline), text, 255, font, "ls")
    return np.asarray(picture)


@lru_cache(maxsize=1024)
def _font_file(text: str) -> str | None:
    pattern = f":charset={' '.join(f'{ord(letter):x}' for letter in set(text))}"
    with suppress(OSError, subprocess.SubprocessError):
        # fc-match gives the best font, but gives one even if none has the letters.
        complete, best = (
            subprocess.run([tool, "-f", "%{file}\n", pattern], capture_output=True, text=True, timeout=5).stdout
            for tool in ("fc-list", "fc-match")
        )
        if best.strip() in complete.splitlines():
            # It may be a bitmap font, which has no other sizes.
            ImageFont.truetype(best.strip(), 101)
            return best.strip()
    return None
