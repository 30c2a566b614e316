"""Boxes and captions drawn on a frame."""

import colorsys
import math
from collections.abc import Sequence
from typing import Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from .encodings import Frame, Pixels, to_colour
from .lettering import can_write, letters

# A caption's height: the least that can be read, and its share of a frame that is shown whole on a screen.
_LEAST_HEIGHT, _SHARE = 14, 1 / 30


class Found(Protocol):
    """What drawing needs to know of a frame's detections."""

    @property
    def boxes(self) -> NDArray[np.float32]: ...
    @property
    def scores(self) -> NDArray[np.float32]: ...
    @property
    def class_ids(self) -> NDArray[np.int32]: ...
    @property
    def labels(self) -> Sequence[str]: ...


def colour_of(class_id: int) -> tuple[int, ...]:
    """Blue, green and red."""
    # Steps of the golden ratio keep neighbouring ids far apart in hue; all are light enough for black text.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(class_id * 0.618034 % 1 + 0.3, 0.6, 1))


def words_for(name: str, score: float, track: int) -> list[str]:
    """The parts of a caption, such as `cup`, `#3` and `0.87`."""
    return [name, *[f"#{track}"] * bool(track), f"{score:.2f}"]


def draw(frame: Frame, found: Found, ids: Sequence[int] = (), scores: bool = True) -> Pixels:
    """A bgr8 copy of the frame with the detections on it. `ids` are their tracks, with 0 for none."""
    picture = to_colour(frame, "bgr").copy()
    height = max(_LEAST_HEIGHT, round(_SHARE * math.sqrt(math.prod(frame.size))))
    stroke, corners = round(height / 9), np.rint(found.boxes).astype(int).tolist()
    colours = [colour_of(class_id) for class_id in found.class_ids.tolist()]
    for (left, top, right, bottom), colour in zip(corners[::-1], colours[::-1], strict=True):
        # The dark edge shows a box on a background of its own colour.
        cv2.rectangle(picture, (left, top), (right, bottom), (0, 0, 0), stroke + 2)
        cv2.rectangle(picture, (left, top), (right, bottom), colour, stroke)
    taken = np.zeros(picture.shape[:2], bool)
    for index, label in enumerate(found.labels):
        name = label if can_write(label) else f"class {found.class_ids[index]}"
        words = words_for(name, found.scores[index], ids[index] if ids else 0)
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
    (left, top, right, bottom), (height, width) = box, shape
    for x in (left, right - width):
        for y in (top - height, top, bottom, bottom - height):
            column, row = max(0, min(x, taken.shape[1] - width)), max(0, min(y, taken.shape[0] - height))
            spot = slice(row, row + height), slice(column, column + width)
            if not taken[spot].any():
                return spot
    return None
