"""The parts of SSD that Caffe's and ChainerCV's models share."""

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.importers.feature_maps import FeatureMap
from jsk_dl_perception.models.model import corners

Table = NDArray[np.float64]


def tile_priors(sides: tuple[int, ...], steps: tuple[float, ...], offset: float, sizes: Table) -> Table:
    """Corner boxes in pixels: each of `sizes` (width, height) at each cell. `sides` and `steps` have y first."""
    rows, columns, slots = np.indices((*sides, len(sizes)), np.int32).reshape(3, -1)
    centres = (np.stack([columns, rows], axis=1) + offset) * steps[::-1]
    return np.hstack([centres - sizes[slots] / 2, centres + sizes[slots] / 2])


def apply_offsets(builder: Builder, shifts: str, growths: str, priors: Table, variances: Table) -> str:
    """Corner boxes from the network's changes [N, 2] to the priors' centres and to their sizes."""
    centres = (priors[:, :2] + priors[:, 2:]) / 2
    sizes = priors[:, 2:] - priors[:, :2]
    moved = builder.op("Add", builder.op("Mul", shifts, variances[:, :2] * sizes), centres)
    grown = builder.op("Mul", builder.op("Exp", builder.op("Mul", growths, variances[:, 2:])), sizes)
    return corners(builder, moved, grown)


def squared_length(builder: Builder, tensor: str) -> str:
    """The sum of squares over a map's channels."""
    return builder.reduce("Sum", builder.op("Mul", tensor, tensor), 1)


def pooled_sides(
    source: FeatureMap, kernel: list[int], strides: list[int], pads: list[int]
) -> tuple[list[int], list[int]]:
    """The sides after a pooling that rounds up, as Caffe's and Chainer's do, and the padding at the far edges."""
    sides = []
    far = []
    for side, size, stride, pad in zip(source.sides, kernel, strides, pads, strict=True):
        count = -(-(side + 2 * pad - size) // stride) + 1
        # The last window must start inside the map.
        count -= (count - 1) * stride >= side + pad
        sides.append(count)
        far.append(max(0, (count - 1) * stride + size - side - pad))
    return sides, far
