"""Random views of an image. A view is a window on it, which may reach outside, painted onto a canvas."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from jsk_dl_perception.boxes import Array, pairwise_iou
from jsk_dl_perception.datasets.labels.annotations import NORMAL, Table
from jsk_dl_perception.images.encodings import Pixels

_INTERPOLATIONS = (cv2.INTER_LINEAR, cv2.INTER_AREA, cv2.INTER_NEAREST_EXACT, cv2.INTER_CUBIC)
_LEAST_OVERLAPS = np.array([0.1, 0.3, 0.5, 0.7, 0.9, 0])
_TRIES = 50
_LEVELS = np.arange(256)
#: The class of an object that is neither asked for nor punished.
IGNORED = -1


@dataclass(frozen=True)
class Colours:
    """One change of colours. `hue` is a share of the circle, `brightness` is added, and the others multiply."""

    hue: float
    saturation: float
    gain: float
    brightness: float = 0


@dataclass(frozen=True)
class Augmentation:
    """`window` takes the image's size, its boxes and the canvas's size. `fill` is RGB."""

    window: Callable[[Generator, Array, Array, tuple[int, int]], Array]
    colours: Callable[[Generator], Colours]
    fill: tuple[int, ...]
    flip: bool

    def view(self, random: Generator, bgr: Pixels, objects: Table, canvas: Pixels) -> Array:
        """Paint the RGB canvas, and give rows of x1, y1, x2, y2 and class for the objects on it."""
        extent = np.array(bgr.shape[1::-1])
        size = (canvas.shape[1], canvas.shape[0])
        window = self.window(random, extent, objects["box"][objects["kind"] == NORMAL], size).round()
        window[2:] = np.maximum(window[2:], window[:2] + 1)
        origin = np.tile(window[:2], 2)
        scale = np.tile(size / (window[2:] - window[:2]), 2)
        inside = window.clip(0, np.tile(extent, 2))
        placed = ((inside - origin) * scale).round().clip(0, size * 2)
        x1, y1, x2, y2 = inside.astype(int)
        left, top, right, bottom = placed.astype(int)
        if right - left < size[0] or bottom - top < size[1]:
            cv2.rectangle(canvas, (0, 0), size, self.fill, cv2.FILLED)
        if min(x2 - x1, y2 - y1, right - left, bottom - top) < 1:
            return np.empty((0, 5), np.float32)
        how = _INTERPOLATIONS[random.integers(len(_INTERPOLATIONS))]
        part = cv2.resize(bgr[y1:y2, x1:x2], (right - left, bottom - top), interpolation=how)
        canvas[top:bottom, left:right] = _recoloured(part, self.colours(random))
        # From the rounded edges, so that a box lies exactly where its pixels went.
        scale = np.tile((placed[2:] - placed[:2]) / (inside[2:] - inside[:2]), 2)
        boxes = (objects["box"] - np.tile(inside[:2], 2)) * scale + np.tile(placed[:2], 2)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        plain = objects["kind"] == NORMAL
        boxes = boxes.clip(0, size * 2)
        kept = (boxes[:, 2:] - boxes[:, :2] > 1).all(axis=1) & (((centres > 0) & (centres < size)).all(axis=1) | ~plain)
        if self.flip and random.random() < 0.5:
            cv2.flip(canvas, 1, canvas)
            boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
        classes = np.where(plain, objects["name"].astype(int), IGNORED)
        return np.asarray(np.column_stack([boxes, classes])[kept], np.float32)


def _recoloured(bgr: Array, change: Colours) -> Array:
    hue = np.round(_LEVELS + 180 * change.hue) % 180
    tables = np.stack([hue, (_LEVELS * change.saturation).clip(0, 255).round(), _LEVELS], axis=1)
    hsv = cv2.LUT(cv2.cvtColor(bgr, cv2.COLOR_BGR2HSV), tables.astype(np.uint8)[None])
    levels = ((_LEVELS + change.brightness) * change.gain).clip(0, 255).round()
    return cv2.LUT(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), levels.astype(np.uint8))


def ssd_window(random: Generator, extent: Array, boxes: Array, _: tuple[int, int]) -> Array:
    """The SSD paper's: zoom out half of the time, then take the whole or a patch that overlaps an object enough."""
    whole = extent * (random.uniform(1, 4) if random.random() < 0.5 else 1)
    corner = random.random(2) * (extent - whole)
    scales = random.uniform(0.3, 1, (len(_LEAST_OVERLAPS) * _TRIES, 1))
    aspects = random.uniform(np.maximum(0.5, scales**2), np.minimum(2, scales**-2))
    sides = whole * scales * aspects ** np.array([0.5, -0.5])
    starts = corner + random.random(sides.shape) * (whole - sides)
    patches = np.hstack([starts, starts + sides])
    passed = pairwise_iou(patches, boxes).max(axis=1, initial=0).reshape(-1, _TRIES) >= _LEAST_OVERLAPS[:, None]
    choices = [np.hstack([corner, corner + whole])]
    choices += [patches[row * _TRIES + own.argmax()] for row, own in enumerate(passed) if own.any()]
    return np.asarray(choices[random.integers(len(choices))])


def ssd_colours(random: Generator) -> Colours:
    """The SSD paper's photometric distortions, each half of the time."""
    changes = random.uniform([-0.1, 0.5, 0.5, -32], [0.1, 1.5, 1.5, 32])
    return Colours(*np.where(random.random(4) < 0.5, changes, [0, 1, 1, 0]))


def jittered_window(
    jitter: float, keep_aspect: bool, random: Generator, extent: Array, _: Array, size: tuple[int, int]
) -> Array:
    """Darknet's: each edge moves by up to a share of the image. For a letterbox, the window then takes its shape."""
    window = np.tile(extent, 2) * (np.array([0, 0, 1, 1]) + random.uniform(-jitter, jitter, 4))
    sides = window[2:] - window[:2]
    spare = ((sides / size).max() * np.array(size) - sides) / 2 * keep_aspect
    return np.asarray(window + np.hstack([-spare, spare]))


def darknet_colours(hue: float, saturation: float, exposure: float, random: Generator) -> Colours:
    """A factor is as likely to divide as to multiply."""
    factors = random.uniform(1, [saturation, exposure]) ** random.choice([-1, 1], 2)
    return Colours(random.uniform(-hue, hue), *factors)
