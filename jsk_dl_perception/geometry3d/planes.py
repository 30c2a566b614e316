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
from jsk_dl_perception.geometry3d.surfaces import Bools, quantiles

PLANE_COUNT = 2
# A sample on the loop next to the box has two votes, and one on the far loop has one. A plane needs this share.
_VOTES = np.repeat(np.float32([2, 1]), LOOP_SAMPLES)
_MIN_VOTE_SHARE = 0.13
# Tables, floors and walls are parallel or at right angles. Another second plane may be chance, so it needs more.
_OBLIQUE_COSINES = (0.2, 0.98)
_MIN_OBLIQUE_VOTE_SHARE = 0.3
# A depth is on a plane within so many standard deviations of the noise, but within these shares of itself.
_TOLERANCE_SIGMAS = 4
_MIN_TOLERANCE = 0.01
_MAX_TOLERANCE = 0.06
# The lower third of second differences is free of edges. With normal noise it ends at 1.05 standard deviations.
_NOISE_QUANTILE = 1 / 3


class Planes(NamedTuple):
    """Up to PLANE_COUNT planes for each of N objects."""

    #: [N, PLANE_COUNT, 3], the largest first. All zero for none.
    vectors: Floats32
    #: [N]: how far two depths of one surface may differ by noise, as a share of them.
    tolerances: Floats32

    def distances(self, rays: Floats32, depths: Floats32) -> Floats32:
        """Return [N, PLANE_COUNT, S]: how far samples with rays [N, 3, S] lie from each plane, as a share of its depth."""
        return np.asarray(np.abs(np.einsum("npk,nks->nps", self.vectors, rays) * depths[:, None] - 1))


def fit_planes(grids: Grids) -> Planes:
    """Return the planes that go on outside each object's box."""
    count = len(grids.rows)
    depths = grids.loop_depths
    is_valid = depths > 0
    rays = np.where(is_valid[:, None], grids.loop_rays, np.float32(0))
    tolerances = _tolerances(depths[:, :LOOP_SAMPLES])
    points = rays * depths[:, None]

    # These products are too small for BLAS to use its threads.
    candidates = _planes_through(points.take(_triples(), axis=2))
    inliers = np.abs(candidates @ points - 1) < tolerances[:, None, None]
    votes = inliers.astype(np.float32)
    members = np.zeros((count, PLANE_COUNT, len(_VOTES)), np.bool_)
    unclaimed = is_valid
    for plane in range(PLANE_COUNT):
        best = (votes @ (unclaimed * _VOTES)[..., None])[..., 0].argmax(axis=1)
        members[:, plane] = inliers[np.arange(count), best] & unclaimed
        unclaimed = unclaimed & ~members[:, plane]

    inverse_depths = np.fmax(1 / depths, 0)
    vectors = _least_squares(rays, inverse_depths, members)
    # Three noisy points leave out some of their plane, and the next plane may be no more than that rest.
    members = np.abs(vectors @ points - 1) < tolerances[:, None, None]
    members[:, 1] &= ~members[:, 0]
    vectors = _least_squares(rays, inverse_depths, members)
    vote_shares = (members * _VOTES).sum(axis=2) / _VOTES.sum()
    first, second = (vectors / np.sqrt((vectors**2).sum(axis=2, keepdims=True))).swapaxes(0, 1)
    cosines = np.abs((first * second).sum(axis=1))
    is_oblique = (cosines > _OBLIQUE_COSINES[0]) & (cosines < _OBLIQUE_COSINES[1])
    vectors[vote_shares < _MIN_VOTE_SHARE] = 0
    vectors[is_oblique & (vote_shares[:, 1] < _MIN_OBLIQUE_VOTE_SHARE), 1] = 0
    return Planes(vectors, tolerances)


def _tolerances(loop_depths: Floats32) -> Floats32:
    """Return each object's tolerance, from how its loop departs from straight lines."""
    middles = loop_depths[:, 2:-2]
    bends = np.abs(middles / loop_depths[:, :-4] + middles / loop_depths[:, 4:] - 2)
    (noise,) = quantiles(bends, bends >= 0, [_NOISE_QUANTILE])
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
    first = points[:, :, 0]
    ux, uy, uz = (points[:, :, 1] - first).swapaxes(0, 1)
    vx, vy, vz = (points[:, :, 2] - first).swapaxes(0, 1)
    normals = np.stack([uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx], axis=2)
    return np.asarray(normals / np.einsum("nhk,nkh->nh", normals, first)[..., None])


def _least_squares(rays: Floats32, inverse_depths: Floats32, members: Bools) -> Floats32:
    """Return the planes [N, P, 3] that fit the members [N, P, R] of rays [N, 3, R] best."""
    precise: Floats = rays.astype(np.float64)[:, None]
    weighted = precise * members[:, :, None]
    # The small diagonal keeps a plane without members solvable.
    products = weighted @ precise.swapaxes(2, 3) + 1e-10 * np.eye(3)
    return np.linalg.solve(products, weighted @ inverse_depths[:, None, :, None])[..., 0].astype(np.float32)
