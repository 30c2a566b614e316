"""Boxes and captions drawn on a frame."""

import colorsys
import math
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.images.encodings import Frame, Pixels, to_colour

# A line of text as a mask of a given height.

_FONT = cv2.FONT_HERSHEY_SIMPLEX


def can_write(text: str) -> bool:
    """Whether a font here has all its letters."""
    return text.isascii() or _font_file(text) is not None


@lru_cache(maxsize=1024)
def letters(text: str, height: int) -> Pixels:
    """How much ink each pixel has, with a margin at each end. The text must be one that `can_write`."""
    margin = height // 6
    baseline = round(0.74 * height)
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


# A caption's height: the least that can be read, and its share of a frame that is shown whole on a screen.
_LEAST_HEIGHT = 14
_SHARE = 1 / 30


def class_colour(class_id: int) -> tuple[int, ...]:
    """Blue, green and red."""
    # Steps of the golden ratio keep neighbouring ids far apart in hue; all are light enough for black text.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(class_id * 0.618034 % 1 + 0.3, 0.6, 1))


def caption_words(name: str, score: float, track: int | None) -> list[str]:
    """The parts of a caption, such as `cup`, `#3` and `0.87`."""
    return [name, *[f"#{track}"] * (track is not None), f"{score:.2f}"]


def draw(frame: Frame, found: Detections, scores: bool = True) -> Pixels:
    """A bgr8 copy of the frame with the detections on it."""
    picture = to_colour(frame, "bgr").copy()
    height = max(_LEAST_HEIGHT, round(_SHARE * math.sqrt(math.prod(frame.size))))
    stroke = round(height / 9)
    corners = np.rint(found.boxes).astype(int).tolist()
    colours = [class_colour(class_id) for class_id in found.class_ids.tolist()]
    for (left, top, right, bottom), colour in zip(corners[::-1], colours[::-1], strict=True):
        # The dark edge shows a box on a background of its own colour.
        cv2.rectangle(picture, (left, top), (right, bottom), (0, 0, 0), stroke + 2)
        cv2.rectangle(picture, (left, top), (right, bottom), colour, stroke)
    taken = np.zeros(picture.shape[:2], bool)
    for index, (label, track_id) in enumerate(zip(found.labels, found.track_id_list(), strict=True)):
        name = label if can_write(label) else f"class {found.class_ids[index]}"
        words = caption_words(name, found.scores[index], track_id)
        ink = _caption(words if scores else words[:-1], height, frame.size)
        # The best boxes choose first. Half a caption would be misread, so one that finds no room is left out.
        if spot := _free_spot(taken, corners[index], ink.shape):
            taken[spot] = True
            picture[spot] = (255 - ink[:, :, None]) * (np.array(colours[index], np.float32) / 255)
    return picture


def _caption(words: list[str], height: int, size: tuple[int, int]) -> Pixels:
    """The words on as few lines as the frame's width allows."""
    lines = [letters(words[0], height)]
    for ink in (letters(word, height) for word in words[1:]):
        if lines[-1].shape[1] + ink.shape[1] <= size[0]:
            lines[-1] = np.hstack([lines[-1], ink])
        else:
            lines.append(ink)
    caption = np.zeros((len(lines) * height, max(line.shape[1] for line in lines)), np.uint8)
    for row, line in enumerate(lines):
        caption[row * height : (row + 1) * height, : line.shape[1]] = line
    return caption[: size[1], : size[0]]


def _free_spot(taken: NDArray[np.bool_], box: Sequence[int], shape: tuple[int, ...]) -> tuple[slice, slice] | None:
    """A place at a corner of the box, inside the frame."""
    left, top, right, bottom = box
    height, width = shape
    for x in (left, right - width):
        for y in (top - height, top, bottom, bottom - height):
            column = max(0, min(x, taken.shape[1] - width))
            row = max(0, min(y, taken.shape[0] - height))
            spot = slice(row, row + height), slice(column, column + width)
            if not taken[spot].any():
                return spot
    return None
