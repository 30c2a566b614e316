"""Which of the depths in a box or a mask are the object's own. Surface boxes, upright boxes and points start here.

1. grids.py samples each object and a margin round it.
2. planes.py finds the table and the wall round it.
3. surfaces.py groups the other depths at the gaps between them, and selection.py chooses one surface, or a plane.
4. Of that surface, the connected parts that end with the box are kept.

NaN stands for all that is unknown, so the callers turn NumPy's warnings off.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jsk_dl_perception.geometry3d.grids import MARGIN_CELLS, Grids, ring_of, sample_grids
from jsk_dl_perception.geometry3d.lens_tables import Floats32
from jsk_dl_perception.geometry3d.planes import PLANE_COUNT, Planes, fit_planes
from jsk_dl_perception.geometry3d.regions import Regions
from jsk_dl_perception.geometry3d.sampling import DepthSampler, DepthView
from jsk_dl_perception.geometry3d.selection import MIN_LEAK, choose_surfaces
from jsk_dl_perception.geometry3d.surfaces import Bools, Labels, count_true, label_components, label_surfaces

# In telling surfaces apart, a sample outside the box or mask counts this much.
_OUTSIDE_WEIGHT = np.float32(0.1)
# Neighbours are joined unless their depths differ by more than so many times their distance across the view.
_MAX_SLOPE = 4.0
# Parts that go on outside are left out if the rest is at least this share of the surface.
_MIN_CONFINED_SHARE = 0.35
# A part that fills this share of the box belongs to the chosen surface, unless they are a share of the box apart.
_MIN_PART_SHARE = 0.05
_MAX_GAP_SHARE = 0.55


@dataclass(frozen=True)
class Segments:
    """The samples of N objects, sorted out. Arrays are [N, G * G], unless they say otherwise."""

    grids: Grids
    planes: Planes
    on_plane: Bools
    #: The object's own samples in its box or mask. An object without depth has none.
    is_object: Bools
    #: Those, and the samples of the same parts that a box or a mask that is too small has missed.
    is_attached: Bools
    #: [N]: whether the object lies in one of its planes, as a sheet of paper or a poster does.
    is_flat: Bools
    #: Whether a surface that is no plane goes on to the next sample without a step.
    joins_right: Bools
    joins_below: Bools


def segment_objects(regions: Regions, sampler: DepthSampler, box_side: int) -> Iterator[Segments]:
    """Yield the objects' samples in batches. `box_side`, an even number of them, lie along a box's side."""
    for grids in sample_grids(regions, sampler, box_side):
        yield _segment(grids, sampler.view)


def _segment(grids: Grids, view: DepthView) -> Segments:
    too_near = None
    if view.min_depth:
        too_near = grids.depths < np.float32(view.min_depth)
        grids.depths[too_near] = np.nan
        grids.loop_depths[grids.loop_depths < np.float32(view.min_depth)] = np.nan
    planes = fit_planes(grids)
    distances = planes.distances(grids.rays, grids.depths)
    on_first, on_second = (distances < planes.tolerances[:, None, None]).swapaxes(0, 1)
    on_plane = on_first | on_second
    off_plane = np.where(on_plane, np.float32(np.nan), grids.depths)
    is_off_plane = off_plane > 0

    labels = label_surfaces(off_plane, grids.weights + _OUTSIDE_WEIGHT)
    labels += on_first + (is_off_plane | on_second & ~on_first) * np.uint8(PLANE_COUNT)
    chosen = choose_surfaces(grids, labels, too_near)
    is_flat = (chosen > 0) & (chosen <= PLANE_COUNT)
    on_surface = (labels == np.where(chosen > 0, chosen, -1)[:, None]) & grids.inside

    joins_right, joins_below = _joins(grids, off_plane, planes.tolerances)
    parts, part_count = label_components(is_off_plane, joins_right, joins_below)
    is_attached = _own_parts(grids, on_surface, parts, part_count, view)
    # An object that touches its neighbour goes on outside its box too, as a flat one does.
    touches = count_true(is_attached & on_surface) < _MIN_CONFINED_SHARE * count_true(on_surface)
    is_attached |= on_surface & touches[:, None]

    is_object = is_attached & grids.inside
    if view.max_depth:
        # The far depths had their say, so that an object out of range is not mistaken for something before it.
        in_range = view.is_in_range(grids.depths)
        in_range[2 * count_true(is_object & in_range) < count_true(is_object)] = False
        is_object &= in_range
        is_attached &= in_range
    return Segments(grids, planes, on_plane, is_object, is_attached, is_flat, joins_right, joins_below)


def _joins(grids: Grids, depths: Floats32, tolerances: Floats32) -> tuple[Bools, Bools]:
    """Return whether each sample is on one smooth surface with the next to the right, and with the next below."""
    limits = _MAX_SLOPE * grids.cell_sizes + tolerances[:, None] / 2
    right, below = np.zeros((2, *depths.shape), np.bool_)
    right[:, :-1] = np.abs(depths[:, 1:] / depths[:, :-1] - 1) < limits[:, :1]
    right[:, grids.side - 1 :: grids.side] = False
    below[:, : -grids.side] = np.abs(depths[:, grids.side :] / depths[:, : -grids.side] - 1) < limits[:, 1:]
    return right, below


def _own_parts(grids: Grids, on_surface: Bools, parts: Labels, part_count: int, view: DepthView) -> Bools:
    """Return the connected parts that end with their box or mask, and lie on the chosen surface or close to it."""
    sizes = np.bincount(parts.ravel(), grids.inside.ravel(), part_count)
    in_ring = np.bincount(parts.take(ring_of(grids.side), axis=1).ravel(), None, part_count)
    is_confined = in_ring * (grids.side - 2 * MARGIN_CELLS) < MIN_LEAK * sizes
    is_confined[0] = False
    is_own = is_confined & (4 * np.bincount(parts.ravel(), on_surface.ravel(), part_count) > sizes)
    others = is_confined & ~is_own & (sizes > _MIN_PART_SHARE * (grids.side - 2 * MARGIN_CELLS) ** 2)
    for part in others.nonzero()[0].tolist():
        is_own[part] = _is_close(grids, parts == part, on_surface, view)
    return np.asarray(is_own.take(parts))


def _is_close(grids: Grids, part: Bools, on_surface: Bools, view: DepthView) -> bool:
    """Return whether a part is close enough to its grid's surface to belong to it, as the far side of a bowl does."""
    index = part.argmax() // grids.side**2
    depths = grids.depths[index, part[index]]
    surface_depths = grids.depths[index, on_surface[index]]
    if not len(surface_depths):
        return False
    gap = max(depths.min() - surface_depths.max(), surface_depths.min() - depths.max())
    size = grids.regions.extents[index, 2:4].min() / min(view.camera.focal_length) * surface_depths.min()
    return bool(gap < _MAX_GAP_SHARE * size)
