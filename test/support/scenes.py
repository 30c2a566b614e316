"""A ray tracer for boards that face the camera. It shares neither code nor OpenCV with the package's geometry."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from support.spotter import BGR


@dataclass(frozen=True)
class Lens:
    """A camera's intrinsics. `focal_length` is in pixels, and `k`, `d` and `model` are as in CameraInfo.

    The principal point counts from the middle of the first pixel, as CameraInfo's does.
    """

    size: tuple = (640, 480)
    focal_length: float = 500.0
    d: tuple = ()
    model: str = "plumb_bob"

    @property
    def k(self):
        return (
            self.focal_length,
            0.0,
            self.size[0] / 2 + 7,
            0.0,
            1.02 * self.focal_length,
            self.size[1] / 2 - 5,
            0.0,
            0.0,
            1.0,
        )

    def distort(self, x, y):
        """Return where the lens shows the rays through x and y at z = 1."""
        r2 = x * x + y * y
        if self.model == "equidistant":
            angle = np.arctan(np.sqrt(r2))
            gain = angle * np.polyval([*self.d[::-1], 1], angle**2) / np.sqrt(r2 + 1e-18)
            return x * gain, y * gain
        k1, k2, p1, p2, k3, k4, k5, k6 = (*self.d, *[0] * 8)[:8]
        gain = np.polyval([k3, k2, k1, 1], r2) / np.polyval([k6, k5, k4, 1], r2)
        return x * gain + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * gain + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)


@cache
def _pixel_rays(lens):
    """Return the ray [height, width, 3] through each pixel. The distortion is undone by iteration."""
    rows, columns = np.indices(lens.size[::-1], dtype=float)
    seen = np.array([(columns - lens.k[2]) / lens.k[0], (rows - lens.k[5]) / lens.k[4]])
    rays = seen.copy()
    for _ in range(40 if lens.d else 0):
        rays += seen - lens.distort(*rays)
    return np.dstack([*rays, np.ones_like(rows)])


@dataclass(frozen=True)
class Board:
    """A rectangle that faces along z, in metres. It is turned from x toward y by `turn`, and may have a hole."""

    centre: tuple
    size: tuple = (0.3, 0.4)
    colour: str = "red"
    turn: float = 0.0
    hole_radius: float = 0.0


def _rotation_about_y(angle):
    """Return a rotation matrix. In an optical frame y points down."""
    return np.array([[np.cos(angle), 0, np.sin(angle)], [0, 1, 0], [-np.sin(angle), 0, np.cos(angle)]])


def render(lens, *boards, place=(0, 0, 0), angle=0.0, wall=5.0):
    """Return the bgr8 pixels and the metres that a camera sees from this place. The wall is black."""
    rays = _pixel_rays(lens) @ _rotation_about_y(angle).T
    pixels = np.zeros(rays.shape, np.uint8)
    depth = (wall - place[2]) / rays[..., 2]
    for board in boards:
        distance = (board.centre[2] - place[2]) / rays[..., 2]
        x, y = (rays[..., axis] * distance + place[axis] - board.centre[axis] for axis in (0, 1))
        along = x * np.cos(board.turn) + y * np.sin(board.turn)
        across = y * np.cos(board.turn) - x * np.sin(board.turn)
        inside = (np.abs(along) < board.size[0] / 2) & (np.abs(across) < board.size[1] / 2)
        visible = inside & (x * x + y * y >= board.hole_radius**2) & (distance < depth)
        pixels[visible] = BGR.get(board.colour, 0)
        depth[visible] = distance[visible]
    return pixels, depth.astype(np.float32)


def bounding_box(pixels):
    """Return the box round all that is not black."""
    rows, columns = np.nonzero(pixels.any(axis=2))
    return np.float32([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


BARREL = Lens(d=(-0.3, 0.09, 0.002, -0.003, 0.0))
RATIONAL = Lens(d=(0.5, -0.1, 0.001, 0.001, 0.02, 0.85, 0.01, 0.01), model="rational_polynomial")
FISHEYE = Lens(focal_length=400.0, d=(0.03, -0.01, 0.002, 0.0), model="equidistant")
