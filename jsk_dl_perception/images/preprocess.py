"""Where a frame lands in a network's input, and the way back for its boxes."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.images.encodings import Frame, Pixels, to_colour

RESIZE_MODES = ("stretch", "letterbox", "letterbox_top_left", "short_side")


@dataclass(frozen=True)
class Canvas:
    """The picture that a network takes. For `short_side`, `size` holds the limits of the long and short side.

    It has 8 bits unless it is `float_resize`: resized in float32, as torchvision and ChainerCV do it.
    With a `step`, the side that a frame does not fill is shorter by as many steps as can be spared.
    """

    size: tuple[int, int]
    channels: str
    resize: str
    pad: int
    float_resize: bool = False
    step: int = 0


@dataclass(frozen=True)
class ResizeTransform:
    """A frame's place on a canvas. Pairs are (x, y) or (width, height)."""

    source: tuple[int, int]
    canvas: tuple[int, int]
    offset: tuple[int, int]
    size: tuple[int, int]
    scale: tuple[float, float]

    def to_source(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Corner boxes on the canvas, as boxes in the frame and clipped to it."""
        offset, scale, low, high = self._for_corners
        return np.minimum(np.maximum((boxes - offset) / scale, low), high).astype(np.float32)

    @cached_property
    def _for_corners(self) -> list[NDArray[np.float64]]:
        return [np.array(pair * 2, np.float64) for pair in (self.offset, self.scale, (0, 0), self.source)]


@lru_cache(maxsize=64)
def fit_to_canvas(source: tuple[int, int], canvas: Canvas) -> ResizeTransform:
    """Fit a frame of the given width and height to the canvas."""
    width, height = source
    full_width, full_height = canvas.size
    if canvas.step:
        scale = min(full_width / width, full_height / height)
        across, down = (
            full - (full - max(round(side * scale), min(full, 2 * canvas.step))) // canvas.step * canvas.step
            for side, full in zip(source, canvas.size, strict=True)
        )
        return fit_to_canvas(source, replace(canvas, size=(across, down), step=0))
    if canvas.resize == "stretch":
        return ResizeTransform(source, canvas.size, (0, 0), canvas.size, (full_width / width, full_height / height))
    if canvas.resize == "short_side":
        scale = min(min(canvas.size) / min(source), max(canvas.size) / max(source))
        # torchvision truncates. The small extra keeps the side that sets the scale from falling short.
        across, down = (int(side * scale + 1e-6) if canvas.float_resize else round(side * scale) for side in source)
        size = max(1, across), max(1, down)
        return ResizeTransform(source, size, (0, 0), size, (size[0] / width, size[1] / height))
    scale = min(full_width / width, full_height / height)
    # Each letterbox rounds as the models that use it were trained: YOLOX truncates, YOLOv8 rounds.
    if canvas.resize == "letterbox_top_left":
        size = max(1, int(width * scale)), max(1, int(height * scale))
        return ResizeTransform(source, canvas.size, (0, 0), size, (scale, scale))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    offset = (full_width - size[0]) // 2, (full_height - size[1]) // 2
    return ResizeTransform(source, canvas.size, offset, size, (size[0] / width, size[1] / height))


def preprocess(frame: Frame, canvas: Canvas) -> NDArray[Any]:
    """The canvas with the frame on it, of shape [height, width, 3]."""
    placement = fit_to_canvas(frame.size, canvas)
    left, top = placement.offset
    width, height = placement.size
    if canvas.float_resize:
        resized = _resize(frame.pixels.astype(np.float32), placement.size)
    else:
        resized = (_resize if _is_portable() else _resize_portably)(frame.pixels, placement.size)
    result = np.full((placement.canvas[1], placement.canvas[0], 3), canvas.pad, resized.dtype)
    small = Frame(resized, frame.layout)
    result[top : top + height, left : left + width] = to_colour(small, canvas.channels)
    return result


def _resize(pixels: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)).reshape(*size[::-1], -1)


def _resize_portably(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """The pixels of a PC and of the GPU. ARM's own routines, which take up to four channels, round differently."""
    height, width, channels = pixels.shape
    if (width, height) == (2 * size[0], 2 * size[1]):
        # OpenCV takes the mean of four pixels here, and rounds that differently for five channels.
        sums = sum(pixels[row::2, column::2].astype(np.uint16) for row in (0, 1) for column in (0, 1))
        return np.asarray((sums + 2) >> 2, np.uint8)
    wide = np.empty((height, width, 5), np.uint8)
    cv2.mixChannels([pixels], [wide], [channel for channel in range(channels) for _ in range(2)])
    return np.ascontiguousarray(_resize(wide, size)[..., :channels])


@cache
def _is_portable() -> bool:
    # One grey level is enough to change which box NMS keeps.
    noise = np.random.default_rng(0).integers(0, 256, (144, 192, 3), np.uint8)
    return np.array_equal(_resize(noise, (80, 80)), _resize_portably(noise, (80, 80)))
