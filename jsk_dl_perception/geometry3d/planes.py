"""The planes round each object, such as the table under it and the wall behind it, by RANSAC on two loops.

A plane is the vector n for which n . p = 1 at its points p. So n . ray is the inverse of its depth on a ray, and
n . p - 1 is how far a point lies behind it, as a share of that depth.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.camera import Floats
from jsk_dl_perception.geometry3d.grids import LOOP_SAMPLES, Grids
from jsk_dl_perception.geometry3d.lens_tables import Floats32
from jsk_dl_perception.geometry3d.surfaces import count_true

PLANE_COUNT = 2
# A sample on the loop next to the box has two votes, and one on the far loop has one. A plane needs so many.
_VOTES = np.repeat(np.array([2, 1], np.float32), LOOP_SAMPLES)
_MIN_VOTES = 0.13 * 3 * LOOP_SAMPLES
# Tables, floors and walls are parallel or at right angles. Another second plane may be chance, so it needs more.
_OBLIQUE_COSINES = (0.2, 0.98)
_MIN_OBLIQUE_VOTES = 0.3 * 3 * LOOP_SAMPLES
# A depth is on a plane within so many standard deviations of the noise, but within these shares of itself.
_TOLERANCE_SIGMAS = 4
_MIN_TOLERANCE = 0.01
_MAX_TOLERANCE = 0.06
# The lower third of second differences is free of edges. With normal noise it ends at 1.05 standard deviations.
_NOISE_DIVISOR = 3
# The first plane keeps the samples within so many tolerances of it from the second.
_CLAIM_TOLERANCES = 1.5
_CYCLE = np.array([0, 1, 2, 0, 1])
# It keeps a plane without samples solvable.
_RIDGE = 1e-10 * np.eye(3)


class Planes(NamedTuple):
    """Up to PLANE_COUNT planes for each of N objects."""

    #: [N, PLANE_COUNT, 3], the largest first. All zero for none.
    vectors: Floats32
    #: [N]: how far two depths of one surface may differ by noise, as a share of them.
    tolerances: Floats32

    def distances(self, rays: Floats32, depths: Floats32) -> Floats32:
        """Return [N, PLANE_COUNT, S]: how far samples with rays [N, 3, S] lie from each plane, as a share of its depth.

        S is at most a grid's samples, for which BLAS uses no threads.
        """
        return np.asarray(np.abs(self.vectors @ rays * depths[:, None] - 1))


def fit_planes(grids: Grids) -> Planes:
    """Return the planes that go on outside each object's box."""
    rows = np.arange(len(grids.rows))
    tolerances = _tolerances(grids.loop_depths[:, :LOOP_SAMPLES])
    points = grids.loop_rays * grids.loop_depths[:, None]
    # All matrix products here are too small for BLAS to use its threads.
    distances = np.abs(_planes_through(points.take(_triples(), axis=2)) @ points - 1)
    inliers = (distances < tolerances[:, None, None]).astype(np.float32)
    first = (inliers @ _VOTES).argmax(axis=1)
    # Three noisy points leave out some of their plane, which must not make a second one.
    unclaimed = (distances[rows, first] > _CLAIM_TOLERANCES * tolerances[:, None]) * _VOTES
    second = (inliers @ unclaimed[..., None]).argmax(axis=1)[:, 0]
    votes = np.empty((len(rows), PLANE_COUNT, len(_VOTES)))
    votes[:, 0] = inliers[rows, first] * _VOTES
    votes[:, 1] = inliers[rows, second] * unclaimed

    vectors = _least_squares(grids.loop_rays, grids.loop_depths, votes)
    products = vectors @ vectors.swapaxes(1, 2)
    cosines = np.abs(products[:, 0, 1]) / np.sqrt(products[:, 0, 0] * products[:, 1, 1])
    totals = votes.sum(axis=2)
    is_chance = totals < _MIN_VOTES
    is_oblique = (cosines > _OBLIQUE_COSINES[0]) & (cosines < _OBLIQUE_COSINES[1])
    is_chance[:, 1] |= is_oblique & (totals[:, 1] < _MIN_OBLIQUE_VOTES)
    vectors[is_chance] = 0
    return Planes(vectors.astype(np.float32), tolerances)


def _tolerances(loop_depths: Floats32) -> Floats32:
    """Return each object's tolerance, from how its loop departs from straight lines."""
    middles = loop_depths[:, 1:-1]
    bends = np.abs(middles / loop_depths[:, :-2] + middles / loop_depths[:, 2:] - 2)
    bends.sort(axis=1)
    noise = bends[np.arange(len(bends)), count_true(bends >= 0) // _NOISE_DIVISOR]
    return np.asarray(np.minimum(np.fmax(_TOLERANCE_SIGMAS * noise, _MIN_TOLERANCE), _MAX_TOLERANCE))


@cache
def _triples() -> NDArray[np.intp]:
    """Return [3, H]: the places on the loops of the points that the candidate planes go through.

    No two are on one side with the third on the opposite one: a row on the table and one on the wall lie in a plane.
    """
    # Each point's way along its loop, in sides from a corner, and whether that is the far loop.
    patterns = np.array(
        [
            [(-0.2, 0), (0, 1), (0.2, 0)],
            [(-0.15, 0), (0.1, 0), (0.7, 0)],
            [(-0.7, 0), (-0.1, 0), (0.15, 0)],
            [(-0.3, 0), (0.5, 0), (1.3, 0)],
            [(0.1, 1), (0.3, 0), (0.5, 1)],
            [(0.5, 1), (0.7, 0), (0.9, 1)],
            [(-0.5, 1), (0.05, 1), (0.4, 1)],
        ]
    )
    along = np.round((np.arange(4)[:, None, None] + patterns[..., 0]) * LOOP_SAMPLES / 4) % LOOP_SAMPLES
    return np.asarray((along + patterns[..., 1] * LOOP_SAMPLES).astype(np.intp).reshape(-1, 3).T)


def _planes_through(points: Floats32) -> Floats32:
    """Return the planes [N, H, 3] through triples of points [N, 3 coordinates, 3 points, H]."""
    first, second, third = np.ascontiguousarray(points.transpose(2, 1, 0, 3))
    # With x and y repeated after z, the cross product takes two slices of each.
    u = (second - first).take(_CYCLE, axis=0)
    v = (third - first).take(_CYCLE, axis=0)
    normals = u[1:4] * v[2:] - u[2:] * v[1:4]
    return np.ascontiguousarray((normals / (normals * first).sum(axis=0)).transpose(1, 2, 0))


def _least_squares(rays: Floats32, depths: Floats32, weights: Floats) -> Floats:
    """Return the planes [N, P, 3] that fit samples with rays [N, 3, R] best, for each of their weights [N, P, R]."""
    terms = np.concatenate([rays, 1 / depths[:, None]], axis=1, dtype=np.float64)
    terms[np.isnan(terms)] = 0
    products = (terms[:, None, :3] * weights[:, :, None]) @ terms.swapaxes(1, 2)[:, None]
    return np.asarray(np.linalg.solve(products[..., :3] + _RIDGE, products[..., 3:])[..., 0])
