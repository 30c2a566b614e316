"""Resizing and padding a frame to a network's input image, and mapping boxes back to the frame."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jsk_dl_perception.images.encodings import Frame, Pixels, to_colour

RESIZE_MODES = ("stretch", "letterbox", "letterbox_top_left", "short_side")
#: The tools of R-CNNs. Each has its own way to round a `short_side` canvas, and to map boxes back from it.
Scaling = Literal["torchvision", "chainercv_fpn", "chainercv_faster_rcnn", "chainer_mask_rcnn"]
#: The name of a second input that a model's graph may have: float32 [2], the frame's own width and height.
FRAME_SIZE = "jsk_dl/frame_size"
# ARM's own resize routines take up to four channels. With more, OpenCV uses its portable code.
_PORTABLE_CHANNELS = 5
# Pillow's number for that filter. Its name has changed between the versions that ROS's distributions have.
_BICUBIC = 3


@dataclass(frozen=True)
class Canvas:
    """A network's input image, and how a frame is fitted to it."""

    #: Width and height. For `short_side`, the limits of the long and the short side.
    size: tuple[int, int]
    #: `rgb` or `bgr`.
    channels: str
    #: One of RESIZE_MODES.
    resize: str
    #: The grey level of the padding.
    pad: int
    #: Whether the frame is resized in float32, as torchvision and ChainerCV do it, and not in 8 bits.
    float_resize: bool = False
    #: If above 0, the side that a frame does not fill is shorter by as many of these steps as can be spared.
    step: int = 0
    #: For `short_side`, the tool whose arithmetic is followed. The graph of such a canvas is right at every size.
    scaling: Scaling | None = None
    #: With `scaling`, the one size for which an engine that needs fixed shapes is to prepare the graph.
    planned_size: tuple[int, int] | None = None
    #: Whether the frame is resized with Pillow's bicubic filter, as CLIP's images are, and not OpenCV's bilinear one.
    bicubic: bool = False


@dataclass(frozen=True)
class ResizeTransform:
    """A frame's place on a canvas. Pairs are (x, y) or (width, height)."""

    #: The sizes of the frame and of the canvas.
    source: tuple[int, int]
    canvas: tuple[int, int]
    #: The top left corner and the size of the resized frame.
    offset: tuple[int, int]
    size: tuple[int, int]
    #: Canvas pixels for each pixel of the frame.
    scale: tuple[float, float]
    #: Whether the pixels are resized by exactly `scale`, and not so that the frame's edges meet those of `size`.
    resizes_by_scale: bool = False

    @property
    def resize_factors(self) -> tuple[float, float]:
        """The factors by which the pixels are resized."""
        if self.resizes_by_scale:
            return self.scale
        return self.size[0] / self.source[0], self.size[1] / self.source[1]

    def to_source(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map boxes [N, 4] from the canvas to the frame, and clip them to it."""
        offset, scale, low, high = self._box_arrays
        return np.minimum(np.maximum((boxes - offset) / scale, low), high).astype(np.float32)

    @cached_property
    def _box_arrays(self) -> list[NDArray[np.float64]]:
        """The offset, the scale and the frame's bounds, each as x, y, x, y."""
        return [np.array([x, y, x, y], np.float64) for x, y in (self.offset, self.scale, (0, 0), self.source)]


@lru_cache(maxsize=64)
def fit_to_canvas(source: tuple[int, int], canvas: Canvas) -> ResizeTransform:
    """Return the place on the canvas of a frame with this width and height."""
    if canvas.step:
        canvas = _trim_canvas(source, canvas)
    width, height = source
    canvas_width, canvas_height = canvas.size
    if canvas.resize == "stretch":
        return _resize_transform(source, canvas.size, size=canvas.size)
    if canvas.resize == "short_side":
        return _short_side_transform(source, canvas)

    scale = min(canvas_width / width, canvas_height / height)
    # Each letterbox rounds as the models that use it were trained: YOLOX truncates, YOLOv8 rounds.
    if canvas.resize == "letterbox_top_left":
        size = max(1, int(width * scale)), max(1, int(height * scale))
        return ResizeTransform(source, canvas.size, offset=(0, 0), size=size, scale=(scale, scale))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    offset = (canvas_width - size[0]) // 2, (canvas_height - size[1]) // 2
    return _resize_transform(source, canvas.size, size=size, offset=offset)


def _resize_transform(
    source: tuple[int, int], canvas: tuple[int, int], size: tuple[int, int], offset: tuple[int, int] = (0, 0)
) -> ResizeTransform:
    """Return the transform that scales a frame to exactly `size`."""
    return ResizeTransform(source, canvas, offset=offset, size=size, scale=(size[0] / source[0], size[1] / source[1]))


def _trim_canvas(source: tuple[int, int], canvas: Canvas) -> Canvas:
    """Return the canvas without the whole steps that would only be padding. At least two steps remain."""
    scale = min(canvas.size[0] / source[0], canvas.size[1] / source[1])

    def trim(canvas_side: int, frame_side: int) -> int:
        needed = max(round(frame_side * scale), min(canvas_side, 2 * canvas.step))
        spare_steps = (canvas_side - needed) // canvas.step
        return canvas_side - spare_steps * canvas.step

    return replace(canvas, size=(trim(canvas.size[0], source[0]), trim(canvas.size[1], source[1])), step=0)


def _short_side_transform(source: tuple[int, int], canvas: Canvas) -> ResizeTransform:
    """Return the transform to the largest size of the frame's aspect ratio within the limits of both sides."""
    scale = min(min(canvas.size) / min(source), max(canvas.size) / max(source))
    if not canvas.float_resize and canvas.scaling in (None, "chainer_mask_rcnn"):
        width, height = (round(side * scale) for side in source)
    else:
        # The small extra keeps the side that sets the scale from falling short, as it sometimes does in the tools.
        extra = 0 if canvas.scaling else 1e-6
        width, height = (int(side * scale + extra) for side in source)
    size = max(1, width), max(1, height)
    transform = _resize_transform(source, size, size=size)
    if canvas.scaling == "chainercv_faster_rcnn":
        return replace(transform, scale=(transform.scale[0], transform.scale[0]))
    if canvas.scaling == "chainercv_fpn":
        return replace(transform, scale=(scale, scale))
    if canvas.scaling == "chainer_mask_rcnn" and min(width, height) > 0:
        return replace(transform, scale=(scale, scale), resizes_by_scale=True)
    return transform


def preprocess(frame: Frame, canvas: Canvas) -> NDArray[Any]:
    """Return the canvas with the resized frame on it, of shape [height, width, 3]."""
    transform = fit_to_canvas(frame.size, canvas)
    if canvas.bicubic:
        # First, since Pillow would weight the colours by a fourth channel.
        frame = Frame(to_colour(frame, canvas.channels), f"{canvas.channels}8")
        resized = _resize_bicubic(frame.pixels, transform.size)
    elif canvas.float_resize:
        resized = _resize(frame.pixels.astype(np.float32), transform)
    elif _opencv_resizes_portably():
        resized = _resize(frame.pixels, transform)
    else:
        resized = _resize_portably(frame.pixels, transform)
    left, top = transform.offset
    width, height = transform.size
    result = np.full((transform.canvas[1], transform.canvas[0], 3), canvas.pad, resized.dtype)
    result[top : top + height, left : left + width] = to_colour(Frame(resized, frame.layout), canvas.channels)
    return result


def _resize(pixels: NDArray[Any], transform: ResizeTransform) -> NDArray[Any]:
    width, height = transform.size
    # OpenCV uses the factors only if it is given no size.
    size = None if transform.resizes_by_scale else transform.size
    x_factor, y_factor = transform.resize_factors
    resized = cv2.resize(pixels, size, fx=x_factor, fy=y_factor, interpolation=cv2.INTER_LINEAR)
    return np.asarray(resized).reshape(height, width, -1)


def _resize_bicubic(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    # One axis at a time, as on the GPU. The order changes the rounding, and Pillow's own depends on its version.
    image = Image.fromarray(pixels)
    return np.asarray(image.resize((size[0], image.height), _BICUBIC).resize(size, _BICUBIC))


def _resize_portably(pixels: Pixels, transform: ResizeTransform) -> Pixels:
    """Resize to the very pixels that a PC and the GPU get. ARM's own routines round differently."""
    height, width, channels = pixels.shape
    if (width, height) == (2 * transform.size[0], 2 * transform.size[1]):
        # OpenCV takes the mean of four pixels here, and rounds that differently for five channels.
        sums = sum(pixels[row::2, column::2].astype(np.uint16) for row in (0, 1) for column in (0, 1))
        return np.asarray((sums + 2) >> 2, np.uint8)
    widened = np.empty((height, width, _PORTABLE_CHANNELS), np.uint8)
    # The list holds pairs of channels, from and to.
    cv2.mixChannels([pixels], [widened], np.arange(channels).repeat(2).tolist())
    return np.ascontiguousarray(_resize(widened, transform)[..., :channels])


@cache
def _opencv_resizes_portably() -> bool:
    # One grey level is enough to change which box NMS keeps.
    noise = np.random.default_rng(0).integers(0, 256, (144, 192, 3), np.uint8)
    transform = _resize_transform((192, 144), (80, 80), size=(80, 80))
    return np.array_equal(_resize(noise, transform), _resize_portably(noise, transform))
