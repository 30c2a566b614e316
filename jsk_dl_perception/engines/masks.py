"""Instance masks on the CPU. cuda/kernels/masks.cu makes the same ones.

Every model gives a mask as a coarse grid of values. Each pixel of a window in the frame is interpolated from that grid,
and belongs to the object if it is above a threshold.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import NotFiniteError
from jsk_dl_perception.engines.results import mask_byte_count
from jsk_dl_perception.images.preprocess import ResizeTransform
from jsk_dl_perception.masks import Mask, PackedMasks

Floats = NDArray[np.float32]
_MIN_PROBABILITY = 0.5


class _Samples(NamedTuple):
    """Along one axis, the grid's cells that a window reaches, and where among them each of its pixels lies."""

    cells: slice
    #: For each pixel, the index in `cells` of the one before it, and its distance from that.
    before: NDArray[np.intp]
    fractions: Floats


def prototype_masks(
    boxes: Floats, weights: Floats, prototypes: Floats, transform: ResizeTransform, precision: str
) -> PackedMasks:
    """Return the masks of boxes on the canvas: where the sum of prototypes [C, H, W] by weights [N, C] is positive."""
    # The pixels whose centres are inside the box.
    windows = np.ceil(transform.to_source(boxes) - np.float32(0.5)).astype(np.int32)
    windows[:, 2:] = np.maximum(windows[:, 2:], windows[:, :2])
    mask_byte_count(windows)
    _, height, width = prototypes.shape
    cells_per_pixel = np.divide((width, height), transform.canvas)
    steps = cells_per_pixel * transform.scale
    origins = cells_per_pixel * transform.offset + steps / 2 - 0.5

    def crops() -> Iterable[tuple[int, int, Mask]]:
        for (left, top, right, bottom), box_weights in zip(windows.tolist(), weights, strict=True):
            columns = _samples(range(left, right), origins[0], steps[0], width)
            rows = _samples(range(top, bottom), origins[1], steps[1], height)
            # Not a matrix product, whose threads would go on spinning while the next frame needs their cores.
            logits = np.einsum("c,cyx->yx", box_weights, prototypes[:, rows.cells, columns.cells])
            yield left, top, _interpolate(logits, rows, columns, precision) > 0

    return PackedMasks.from_crops(transform.source, crops())


def paste_masks(
    boxes: Floats, box_masks: Floats, covers_far_corner: bool, transform: ResizeTransform, precision: str
) -> PackedMasks:
    """Return the masks of boxes on the canvas from their probabilities [N, side, side], as `MaskHead` describes."""
    grids = np.pad(box_masks, ((0, 0), (1, 1), (1, 1)))
    side = grids.shape[1]
    boxes = transform.to_source(boxes)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    half_sizes = (boxes[:, 2:] - boxes[:, :2]) / 2 * np.float32(side / (side - 2))
    to_whole_pixels = np.trunc if covers_far_corner else np.rint
    starts = to_whole_pixels(centres - half_sizes)
    sizes = np.maximum(to_whole_pixels(centres + half_sizes) - starts + covers_far_corner, 0)
    windows = np.hstack([starts, starts + sizes]).clip(0, transform.source * 2).astype(np.int32)
    mask_byte_count(windows)
    steps = side / np.maximum(sizes, 1, dtype=np.float64)
    origins = (0.5 - starts) * steps - 0.5

    def crops() -> Iterable[tuple[int, int, Mask]]:
        for (left, top, right, bottom), grid, origin, step in zip(windows.tolist(), grids, origins, steps, strict=True):
            columns = _samples(range(left, right), origin[0], step[0], side)
            rows = _samples(range(top, bottom), origin[1], step[1], side)
            yield left, top, _interpolate(grid[rows.cells, columns.cells], rows, columns, precision) > _MIN_PROBABILITY

    return PackedMasks.from_crops(transform.source, crops())


def _samples(pixels: range, origin: float, step: float, cell_count: int) -> _Samples:
    """Return the samples of pixels of which number n lies at `origin + n * step` on a grid with this many cells."""
    if not pixels:
        return _Samples(slice(0), np.zeros(0, np.intp), np.zeros(0, np.float32))
    positions = (np.arange(pixels.start, pixels.stop) * step + origin).clip(0, cell_count - 1)
    before = positions.astype(np.intp)
    return _Samples(slice(before[0], before[-1] + 2), before - before[0], (positions - before).astype(np.float32))


def _interpolate(grid: Floats, rows: _Samples, columns: _Samples, precision: str) -> Floats:
    """Return the bilinear values of a window's pixels. Raises NotFiniteError if the grid is not finite."""
    if not np.isfinite(grid).all():
        raise NotFiniteError(precision)
    # OpenCV's resize cannot start between two cells, and its warps round positions to a 32nd of a cell.
    return _interpolate_rows(np.ascontiguousarray(_interpolate_rows(grid.T, columns).T), rows)


def _interpolate_rows(grid: Floats, samples: _Samples) -> Floats:
    slopes = np.zeros(grid.shape, np.float32)
    slopes[:-1] = grid[1:] - grid[:-1]
    values = slopes[samples.before]
    values *= samples.fractions[:, None]
    values += grid[samples.before]
    return values
