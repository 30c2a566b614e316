"""Grids of depth samples over each object and a margin round it. All have one size, so they are processed together."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.camera import Floats
from jsk_dl_perception.geometry3d.lens_tables import Floats32, rays_at
from jsk_dl_perception.geometry3d.regions import Regions
from jsk_dl_perception.geometry3d.sampling import DepthSampler
from jsk_dl_perception.geometry3d.surfaces import Bools, Labels, count_true
from jsk_dl_perception.oriented_boxes import enclosing_boxes

#: The rows and columns of a grid that lie outside the object's box, on each side.
MARGIN_CELLS = 2
# The margin is this share of the box's side. A box may be a few pixels off, so it is also this share of the frame's.
_MARGIN_SHARE = 0.12
_MIN_MARGIN_SHARE = 1 / 100
#: Planes are looked for on two loops round the box, of so many samples each. The first is the grid's outermost.
LOOP_SAMPLES = 56
# The second is so many margins from the box.
_FAR_LOOP_MARGINS = 3.5
# How much less a depth at a box's edge counts than one at its centre.
_EDGE_DISCOUNT = 0.5
# What a depth in a mask's rim counts, unless the mask is wiry.
_RIM_WEIGHT = np.float32(0.6)
# So many samples are processed at once. That bounds the memory, and lets 16 bits number their components.
_BATCH_SAMPLES = 1 << 15
# A grid with less than this share of depths that count has missed too much, and is filled from so many along a side.
_MIN_COUNTING_SHARE = 0.08
_DENSE_SIDE = 256
# No box is this large, in pixels.
_MAX_COORDINATE = 1e6
_MIN_EXTENT = np.array([-_MAX_COORDINATE, -_MAX_COORDINATE, 0, 0, -_MAX_COORDINATE])


@dataclass(frozen=True)
class Grids:
    """The samples of N objects. Every array is [N, G * G], row by row, unless it says otherwise."""

    #: [N]: the objects' rows in the detections.
    rows: NDArray[np.intp]
    regions: Regions
    #: G, the number of samples along a side.
    side: int
    #: [N, 3, G * G]: each sample's ray at z = 1.
    rays: Floats32
    #: Along the colour camera's z axis. NaN for no measurement.
    depths: Floats32
    #: Whether a sample is in the object's box or mask.
    inside: Bools
    #: How much it counts in finding the object, from 0 to 1. The middle of a box or a mask counts most.
    weights: Floats32
    #: [N, 2]: the margin's width along the box's two sides, in pixels.
    margins: Floats
    #: [N, 2]: how far apart the columns and the rows are at z = 1, but at least one pixel of the depth image.
    cell_sizes: Floats32
    #: [N, 3, 2 * LOOP_SAMPLES] and [N, 2 * LOOP_SAMPLES]: the samples on the two loops, each from the top left.
    loop_rays: Floats32
    loop_depths: Floats32

    def cells_at(self, index: int | slice, x: Floats32, y: Floats32) -> tuple[Labels, Bools]:
        """Return the nearest cells of one object's grid to points, and which of them lie on the grid.

        With a slice, there is one point for each object.
        """
        centre_x, centre_y, width, height, angle = self.regions.extents[index].T.astype(np.float32)
        margin_x, margin_y = self.margins[index].T.astype(np.float32)
        x = x - centre_x
        y = y - centre_y
        columns = self._cells_along(x * np.cos(angle) + y * np.sin(angle), width, margin_x)
        rows = self._cells_along(y * np.cos(angle) - x * np.sin(angle), height, margin_y)
        nearest_rows = rows.clip(0, self.side - 1)
        nearest_columns = columns.clip(0, self.side - 1)
        cells = (nearest_rows * self.side + nearest_columns).astype(np.intp)
        return cells, (rows == nearest_rows) & (columns == nearest_columns)

    def _cells_along(self, offsets: Floats32, length: Floats32, margin: Floats32) -> NDArray[np.int32]:
        in_box = offsets.clip(-length / 2, length / 2)
        cells = in_box * ((self.side - 2 * MARGIN_CELLS) / length) + (offsets - in_box) * (MARGIN_CELLS / margin)
        return np.asarray(np.floor(cells + self.side / 2).astype(np.int32))


def sample_grids(regions: Regions, sampler: DepthSampler, box_side: int) -> Iterator[Grids]:
    """Yield, in batches, the grids of all regions that have an area. `box_side` samples lie along a box's side."""
    usable = np.flatnonzero(((regions.extents > _MIN_EXTENT) & (regions.extents < _MAX_COORDINATE)).all(axis=1))
    batch_size = _BATCH_SAMPLES // (box_side + 2 * MARGIN_CELLS) ** 2
    for start in range(0, len(usable), batch_size):
        rows = usable[start : start + batch_size]
        yield _sample(rows, regions if len(rows) == len(regions.extents) else regions.select(rows), sampler, box_side)


@cache
def ring_of(side: int) -> NDArray[np.intp]:
    """Return the flat indices of a grid's outermost samples, in order round it from the top left."""
    cells = np.arange(side * side).reshape(side, side)
    return np.concatenate([np.rot90(cells, turns)[0, :-1] for turns in range(4)])


@cache
def _loops(side: int) -> NDArray[np.intp]:
    """Return the indices of the two loops' samples. The far loop's follow the grid's."""
    ring = ring_of(side)
    steps = np.arange(LOOP_SAMPLES)
    return np.concatenate([ring[steps * len(ring) // LOOP_SAMPLES], side**2 + steps])


@cache
def _layout(box_side: int) -> tuple[Floats32, Bools, Floats32]:
    """Return where the samples are, whether they are in the box, and their weights.

    The places [5, G * G + LOOP_SAMPLES] end with the far loop. They are the multiples of the box's width and height,
    of the margins along them, and of the centre.
    """
    side = box_side + 2 * MARGIN_CELLS
    rows, columns = np.indices((side, side)) + 0.5 - side / 2
    # The grid is sheared by most of a cell, so that some samples lie close to an edge that runs along it.
    cells = np.array([columns + 0.9 * rows / side, rows - 0.9 * columns / side])
    in_box = np.clip(cells, -box_side / 2, box_side / 2)
    in_margin = (cells - in_box) / MARGIN_CELLS
    places = np.array([*in_box / box_side, *in_margin, np.ones_like(rows)]).reshape(5, -1)
    far_loop = places[:, _loops(side)[:LOOP_SAMPLES]]
    far_loop[2:4] *= _FAR_LOOP_MARGINS
    off_centre = 2 * np.maximum(np.abs(rows), np.abs(columns)).ravel() / box_side
    inside = off_centre < 1
    weights = inside * (1 - _EDGE_DISCOUNT * off_centre**2)
    return np.hstack([places, far_loop]).astype(np.float32), inside, weights.astype(np.float32)


def _sample(rows: NDArray[np.intp], regions: Regions, sampler: DepthSampler, box_side: int) -> Grids:
    places, in_box, box_weights = _layout(box_side)
    side = box_side + 2 * MARGIN_CELLS
    sides = regions.extents[:, 2:4]
    margins = np.maximum(_MARGIN_SHARE * sides, _MIN_MARGIN_SHARE * max(sampler.view.camera.size))
    cos = np.cos(regions.extents[:, 4])
    sin = np.sin(regions.extents[:, 4])
    axes = np.array([(cos, -sin), (sin, cos)]).swapaxes(1, 2)
    steps = np.concatenate([axes * sides, axes * margins, regions.extents.T[:2, :, None]], axis=2, dtype=np.float32)
    # With a batch's few samples, BLAS uses no threads.
    x, y = steps @ places
    samples = np.empty((len(rows), 4, x.shape[1]), np.float32)
    samples[:, 0], samples[:, 1], samples[:, 3] = sampler.at_pixels(x, y)
    samples[:, 2] = 1
    loops = samples.take(_loops(side), axis=2)
    cell_sizes = sides / sampler.view.camera.focal_length / box_side
    grids = Grids(
        rows=rows,
        regions=regions,
        side=side,
        rays=samples[:, :3, : side**2],
        depths=samples[:, 3, : side**2].copy(),
        inside=in_box[None].repeat(len(rows), axis=0),
        weights=box_weights[None].repeat(len(rows), axis=0),
        margins=margins,
        cell_sizes=np.maximum(cell_sizes, sampler.pixel_size).astype(np.float32),
        loop_rays=loops[:, :3],
        loop_depths=loops[:, 3],
    )
    if regions.masks is not None and regions.has_mask.any():
        _apply_masks(grids, regions.are_in_masks(x, y)[:, : side**2].copy())
    # The cells of an object that registration may have missed are filled anew.
    grids.depths[cell_sizes[:, 0] * cell_sizes[:, 1] < sampler.smallest_area / box_side**2] = np.nan
    is_sparse = count_true(grids.weights * grids.depths > 0) < _MIN_COUNTING_SHARE * box_side**2
    if regions.masks is not None:
        rim_counts = (regions.has_mask & ~is_sparse)[:, None]
        np.maximum(grids.weights, (grids.inside & rim_counts) * _RIM_WEIGHT, out=grids.weights)
    for index in is_sparse.nonzero()[0].tolist():
        _refill(grids, index, sampler)
    return grids


def _apply_masks(grids: Grids, in_mask: Bools) -> None:
    """Let the masks take the place of the boxes, with no weight on their rims."""
    regions = grids.regions
    cells_per_pixel = (grids.side - 2 * MARGIN_CELLS) / regions.extents[:, 2:4]
    rim_cells = np.maximum((regions.rim_widths()[:, None] * cells_per_pixel + 0.5).astype(int), 1)
    np.copyto(grids.inside, in_mask, where=regions.has_mask[:, None])
    # The grids' margins keep them apart, so those with one width of rim are eroded as one image.
    rows_by_rim = defaultdict(list)
    for index, rim in zip(regions.has_mask.nonzero()[0].tolist(), rim_cells[regions.has_mask].tolist(), strict=True):
        rows_by_rim[tuple(rim)].append(index)
    for (across, down), rows in rows_by_rim.items():
        stacked = in_mask[rows].view(np.uint8).reshape(-1, grids.side)
        kernel = np.ones((2 * down + 1, 2 * across + 1), np.uint8)
        grids.weights[rows] = cv2.erode(stacked, kernel).reshape(len(rows), -1)


def _refill(grids: Grids, index: int, sampler: DepthSampler) -> None:
    """Give each cell of one grid the best depth anywhere in it. Sparse depth and a wiry mask need this."""
    camera = sampler.view.camera
    extent = grids.regions.extents[index].copy()
    extent[2:4] += 2 * grids.margins[index]
    frame = np.tile(camera.size, 2)
    window = np.clip(enclosing_boxes(extent), 0, frame)
    if (window[2:] <= window[:2]).any():
        return
    depths, x, y = sampler.in_box(window, _DENSE_SIDE)
    cells, is_on_grid = grids.cells_at(index, x, y)
    chosen = np.flatnonzero(is_on_grid)
    if grids.regions.has_mask[index]:
        insets = grids.regions.mask_insets(index, x, y)
        # The last that is written to a cell stays.
        chosen = chosen[np.argsort(insets[chosen])]
        grids.inside[index, cells[chosen]] = insets[chosen] > 0
        grids.weights[index, cells[chosen]] = np.clip(insets[chosen] - 1, 0, 1)
    sources = np.full(grids.side**2, -1)
    sources[cells[chosen]] = chosen
    filled = sources >= 0
    ray_x, ray_y = rays_at(camera, x[sources[filled]], y[sources[filled]])
    grids.rays[index, 0][filled] = ray_x
    grids.rays[index, 1][filled] = ray_y
    grids.depths[index][filled] = np.where(np.isnan(ray_x), np.nan, depths[sources[filled]])
    near_loop = _loops(grids.side)[:LOOP_SAMPLES]
    grids.loop_rays[index, :, :LOOP_SAMPLES] = grids.rays[index][:, near_loop]
    grids.loop_depths[index, :LOOP_SAMPLES] = grids.depths[index].take(near_loop)
