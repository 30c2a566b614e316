"""A ray tracer for solids on a table or a floor, in a world whose z axis is up. It shares no code with the package.

    eye = Viewpoint.above((0, 0, 0.7), distance=0.8, elevation=45)
    image = trace(Lens(), eye, Cylinder((0, 0, 0.7), 0.033, 0.12), ground=0.7, noise=0.002)
    image.pixels, image.metres, image.mask(0), image.box(0)

A solid is placed by `base`, the middle of its underside. Lengths are metres and angles degrees. Its colour is a name
that the test models know, or else it is black, as the ground is. A table with edges, or a wall, is a black `Box`.
"""

from dataclasses import dataclass

import numpy as np

from support.scenes import _pixel_rays
from support.spotter import BGR


@dataclass(frozen=True)
class Viewpoint:
    """A camera at `position` that looks at `target`, and is then turned about its optical axis by `roll`."""

    position: tuple
    target: tuple
    roll: float = 0.0

    @classmethod
    def above(cls, target, distance, elevation, azimuth=0.0, roll=0.0):
        """Return a camera that looks down by `elevation`. With an azimuth of 0 it looks along x."""
        down, round_z = np.radians([elevation, azimuth])
        forward = np.array([np.cos(down) * np.cos(round_z), np.cos(down) * np.sin(round_z), -np.sin(down)])
        return cls(tuple((target - distance * forward).tolist()), tuple(target), roll)

    @property
    def matrix(self):
        """The rotation from the optical frame to the world: its columns are right, down and forward."""
        forward = _unit(np.subtract(self.target, self.position))
        right = _unit(np.cross(forward, (0, 0, 1)))
        return np.column_stack([right, np.cross(forward, right), forward]) @ _about_z(self.roll)

    @property
    def quaternion(self):
        """The same rotation as x, y, z, w. With `position`, it is the TF from the world to the optical frame."""
        rotation = self.matrix
        axis = [rotation[2, 1] - rotation[1, 2], rotation[0, 2] - rotation[2, 0], rotation[1, 0] - rotation[0, 1]]
        products = np.empty((4, 4))
        products[:3, :3] = rotation + rotation.T + (1 - np.trace(rotation)) * np.eye(3)
        products[3] = products[:, 3] = [*axis, 1 + np.trace(rotation)]
        return tuple(_unit(products[np.diag(products).argmax()]).tolist())


class _Solid:
    @property
    def centre(self):
        """The middle of the upright box round it, whose sides are `size`."""
        return np.add(self.base, (0, 0, self.size[2] / 2))


@dataclass(frozen=True)
class Box(_Solid):
    """A box that is turned about z by `yaw`."""

    base: tuple
    size: tuple
    yaw: float = 0.0
    colour: str = "red"

    def distances(self, origin, rays):
        """Return how many times its length each ray [N, 3] runs until it hits, or infinity."""
        turn = _about_z(self.yaw)
        start = (origin - self.centre) @ turn
        directions = rays @ turn
        near, far = ((sign * np.copysign(self.size, directions) / 2 - start) / directions for sign in (-1, 1))
        return _first_hit((near.max(axis=1), near.max(axis=1) <= far.min(axis=1)))


@dataclass(frozen=True)
class Cylinder(_Solid):
    """A can. With another `top_radius` and `is_open`, it is a cup or a bowl."""

    base: tuple
    radius: float
    height: float
    colour: str = "red"
    top_radius: float | None = None
    is_open: bool = False

    @property
    def size(self):
        diameter = 2 * max(self.radius, self.top_radius or 0)
        return diameter, diameter, self.height

    def distances(self, origin, rays):
        x, y, z = origin - self.base
        dx, dy, dz = rays.T
        slope = 0 if self.top_radius is None else (self.top_radius - self.radius) / self.height
        radius = self.radius + slope * z
        roots = _roots(
            dx**2 + dy**2 - (slope * dz) ** 2, x * dx + y * dy - radius * slope * dz, x * x + y * y - radius**2
        )
        hits = [(root, np.abs(z + root * dz - self.height / 2) <= self.height / 2) for root in roots]
        for level in (0.002 if self.is_open else self.height, 0):
            distance = (level - z) / dz
            hits.append((distance, np.hypot(x + distance * dx, y + distance * dy) <= self.radius + slope * level))
        return _first_hit(*hits)


@dataclass(frozen=True)
class Sphere(_Solid):
    """A ball."""

    base: tuple
    radius: float
    colour: str = "red"

    @property
    def size(self):
        return (2 * self.radius,) * 3

    def distances(self, origin, rays):
        start = origin - self.centre
        near, _ = _roots((rays**2).sum(axis=1), rays @ start, start @ start - self.radius**2)
        return _first_hit((near, True))


@dataclass(frozen=True)
class Image:
    """What a camera sees: bgr8 `pixels`, `metres` along its axis or 0, and each pixel's solid, or -1."""

    pixels: np.ndarray
    metres: np.ndarray
    instances: np.ndarray

    def mask(self, *indices):
        """Return the pixels of one solid, or of several that make one object."""
        return np.logical_or.reduce([self.instances == index for index in indices])

    def box(self, *indices):
        """Return the box round that mask."""
        mask = self.mask(*indices)
        columns, rows = (np.flatnonzero(mask.any(axis=axis)) for axis in (0, 1))
        return np.float32([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1])


def trace(lens, viewpoint, *solids, ground=0.0, noise=0.0, seed=0):
    """Return the image of these solids, and of an endless plane at the height `ground`, unless that is None.

    `noise` is the standard deviation of the depths.
    """
    shape = lens.size[::-1]
    origin = np.array(viewpoint.position, float)
    rays = _pixel_rays(lens).reshape(-1, 3) @ viewpoint.matrix.T
    lengths = np.sqrt(np.einsum("ni,ni->n", rays, rays))
    depths = np.full(len(rays), np.inf)
    instances = np.full(len(rays), -1, np.int16)
    with np.errstate(all="ignore"):
        if ground is not None:
            depths = _first_hit(((ground - origin[2]) / rays[:, 2], True))
        for index, solid in enumerate(solids):
            # Only the rays that meet the sphere round a solid can hit it.
            offset = solid.centre - origin
            tangent_squared = offset @ offset - np.dot(solid.size, solid.size) / 4
            tried = np.flatnonzero(
                rays @ offset >= lengths * (tangent_squared**0.5 if tangent_squared > 0 else -np.inf)
            )
            distances = solid.distances(origin, rays[tried])
            nearer = distances < depths[tried]
            depths[tried[nearer]] = distances[nearer]
            instances[tried[nearer]] = index
    if noise:
        depths += noise * np.random.default_rng(seed).standard_normal(len(depths), np.float32)
    colours = np.uint8([*(BGR.get(solid.colour, (0, 0, 0)) for solid in solids), (0, 0, 0)])
    metres = np.where(np.isfinite(depths), depths, 0).astype(np.float32)
    return Image(colours.take(instances, axis=0).reshape(*shape, 3), metres.reshape(shape), instances.reshape(shape))


def _unit(vector):
    return vector / np.linalg.norm(vector)


def _about_z(degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def _roots(a, half_b, c):
    """Return the two roots of a quadratic equation, or NaN."""
    spread = np.sqrt(half_b**2 - a * c)
    return (-half_b - spread) / a, (-half_b + spread) / a


def _first_hit(*hits):
    """Return the least positive distance of each ray, from pairs of distances and whether they are on the solid."""
    return np.minimum.reduce([np.where(is_hit & (distance > 0), distance, np.inf) for distance, is_hit in hits])
