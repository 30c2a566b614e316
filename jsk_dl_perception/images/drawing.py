"""Boxes and captions drawn on a frame."""

import colorsys
from collections.abc import Sequence
from typing import Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from .encodings import Frame, Pixels, to_colour

_FONT = cv2.FONT_HERSHEY_SIMPLEX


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


def _colour(class_id: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep neighbouring ids far apart in hue; all are light enough for black text.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(class_id * 0.618034 % 1 + 0.3, 0.6, 1))


def draw(frame: Frame, found: Found) -> Pixels:
    """A bgr8 copy of the frame with the detections on it."""
    picture = to_colour(frame, "bgr").copy()
    scale = max(0.4, max(frame.size) / 1600)
    stroke = max(1, round(scale * 1.5))
    # The best boxes come last, so that their captions stay on top.
    for index in reversed(range(len(found.labels))):
        left, top, right, bottom = (round(float(edge)) for edge in found.boxes[index])
        class_id, label = int(found.class_ids[index]), found.labels[index]
        colour = _colour(class_id)
        # OpenCV's fonts have only ASCII.
        caption = f"{label if label.isascii() else f'class {class_id}'} {found.scores[index]:.2f}"
        (width, height), below = cv2.getTextSize(caption, _FONT, scale, stroke)
        x, y = max(0, min(left, frame.size[0] - width)), max(top, height + below + stroke)
        cv2.rectangle(picture, (left, top), (right, bottom), colour, stroke + 1)
        cv2.rectangle(picture, (x, y - height - below - stroke), (x + width, y), colour, cv2.FILLED)
        cv2.putText(picture, caption, (x, y - below), _FONT, scale, (0, 0, 0), stroke, cv2.LINE_AA)
    return picture
