"""A ray tracer for boards that face the camera. It shares neither code nor OpenCV with the package's geometry."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from support.spotter import BGR


@dataclass(frozen=True)
class Lens:
    """The centre counts from the middle of the first pixel, as CameraInfo's does."""

    size: tuple = (640, 480)
    focus: float = 500.0
    d: tuple = ()
    model: str = "plumb_bob"

    @property
    def k(self):
        return (self.focus, 0.0, self.size[0] / 2 + 7, 0.0, 1.02 * self.focus, self.size[1] / 2 - 5, 0.0, 0.0, 1.0)

    def bend(self, x, y):
        r2 = x * x + y * y
        if self.model == "equidistant":
            angle = np.arctan(np.sqrt(r2))
            gain = angle * np.polyval([*self.d[::-1], 1], angle**2) / np.sqrt(r2 + 1e-18)
            return x * gain, y * gain
        k1, k2, p1, p2, k3, k4, k5, k6 = (*self.d, *[0] * 8)[:8]
        gain = np.polyval([k3, k2, k1, 1], r2) / np.polyval([k6, k5, k4, 1], r2)
        return x * gain + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * gain + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)


@cache
def rays_of(lens):
    rows, columns = np.indices(lens.size[::-1], dtype=float)
    seen = np.array([(columns - lens.k[2]) / lens.k[0], (rows - lens.k[5]) / lens.k[4]])
    rays = seen.copy()
    for _ in range(40 if lens.d else 0):
        rays += seen - lens.bend(*rays)
    return np.dstack([*rays, np.ones_like(rows)])


@dataclass(frozen=True)
class Board:
    centre: tuple
    size: tuple = (0.3, 0.4)
    colour: str = "red"


def turned(angle):
    """About y, which in an optical frame points down."""
    return np.array([[np.cos(angle), 0, np.sin(angle)], [0, 1, 0], [-np.sin(angle), 0, np.cos(angle)]])


def render(lens, *boards, place=(0, 0, 0), angle=0.0, wall=5.0):
    """The bgr8 pixels and the metres that a camera sees from this place. The wall is black."""
    rays = rays_of(lens) @ turned(angle).T
    pixels = np.zeros(rays.shape, np.uint8)
    depth = (wall - place[2]) / rays[..., 2]
    for board in boards:
        far = (board.centre[2] - place[2]) / rays[..., 2]
        off = np.abs(rays[..., :2] * far[..., None] + place[:2] - board.centre[:2])
        hit = (off < np.divide(board.size, 2)).all(axis=2) & (far < depth)
        pixels[hit], depth[hit] = BGR.get(board.colour, 0), far[hit]
    return pixels, depth.astype(np.float32)


def bounding_box(pixels):
    rows, columns = np.nonzero(pixels.any(axis=2))
    return np.float32([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


BARREL = Lens(d=(-0.3, 0.09, 0.002, -0.003, 0.0))
RATIONAL = Lens(d=(0.5, -0.1, 0.001, 0.001, 0.02, 0.85, 0.01, 0.01), model="rational_polynomial")
FISHEYE = Lens(focus=400.0, d=(0.03, -0.01, 0.002, 0.0), model="equidistant")
box_round = bounding_box  # TEMPORARY
