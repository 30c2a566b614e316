"""Where a frame lands in a network's input, and the way back for its boxes."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from .encodings import Frame, Pixels, to_colour

RESIZE_MODES = ("stretch", "letterbox", "letterbox_top_left", "short_side")


@dataclass(frozen=True)
class Canvas:
    """The 8-bit picture that a network takes. For `short_side`, `size` holds the limits of the long and short side."""

    size: tuple[int, int]
    channels: str
    resize: str
    pad: int


@dataclass(frozen=True)
class Placement:
    """A frame's place on a canvas. Pairs are (x, y) or (width, height)."""

    source: tuple[int, int]
    canvas: tuple[int, int]
    offset: tuple[int, int]
    size: tuple[int, int]
    scale: tuple[float, float]

    def to_source(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Corner boxes on the canvas, as boxes in the frame and clipped to it."""
        corners = (boxes.reshape(-1, 2, 2) - self.offset) / self.scale
        return np.asarray(np.minimum(np.maximum(corners, 0), self.source), np.float32).reshape(-1, 4)


@lru_cache(maxsize=64)
def place(source: tuple[int, int], canvas: Canvas) -> Placement:
    """Fit a frame of the given width and height to the canvas."""
    (width, height), (full_width, full_height) = source, canvas.size
    if canvas.resize == "stretch":
        return Placement(source, canvas.size, (0, 0), canvas.size, (full_width / width, full_height / height))
    if canvas.resize == "short_side":
        scale = min(min(canvas.size) / min(source), max(canvas.size) / max(source))
        size = max(1, round(width * scale)), max(1, round(height * scale))
        return Placement(source, size, (0, 0), size, (size[0] / width, size[1] / height))
    scale = min(full_width / width, full_height / height)
    # Each letterbox rounds as the models that use it were trained: YOLOX truncates, YOLOv8 rounds.
    if canvas.resize == "letterbox_top_left":
        size = max(1, int(width * scale)), max(1, int(height * scale))
        return Placement(source, canvas.size, (0, 0), size, (scale, scale))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    offset = (full_width - size[0]) // 2, (full_height - size[1]) // 2
    return Placement(source, canvas.size, offset, size, (scale, scale))


def paint(frame: Frame, canvas: Canvas) -> Pixels:
    """The canvas with the frame on it, of shape [height, width, 3]."""
    placement = place(frame.size, canvas)
    (left, top), (width, height) = placement.offset, placement.size
    resized = cv2.resize(frame.pixels, placement.size, interpolation=cv2.INTER_LINEAR)
    result = np.full((placement.canvas[1], placement.canvas[0], 3), canvas.pad, np.uint8)
    small = Frame(np.asarray(resized, np.uint8).reshape(height, width, -1), frame.layout)
    result[top : top + height, left : left + width] = to_colour(small, canvas.channels)
    return result
