"""What the networks that are built layer by layer share."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.limits import MAX_VALUES
from jsk_dl_perception.models.model import corners


@dataclass(frozen=True)
class FeatureMap:
    """A tensor's name and its shape, which starts with a batch of one."""

    tensor: str
    shape: tuple[int, ...]

    @property
    def sides(self) -> tuple[int, ...]:
        """TEMPORARY."""
        return self.spatial_shape

    @property
    def channels(self) -> int:
        """The size of the second axis."""
        return self.shape[1]

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """Height and width."""
        return self.shape[2:]

    def flaw(self) -> str | None:
        """Why no network can have this output, or None."""
        if min(self.shape) < 1:
            return "the input size is too small for this layer"
        if math.prod(self.shape) > MAX_VALUES:
            return f"its output of shape {list(self.shape)} is above the limit of {MAX_VALUES} values"
        return None


Priors = NDArray[np.float64]


def grid_priors(sides: tuple[int, ...], steps: tuple[float, ...], offset: float, sizes: Priors) -> Priors:
    """Corner boxes in pixels: each of `sizes` (width, height) at each cell. `sides` and `steps` have y first."""
    rows, columns, slots = np.indices((*sides, len(sizes)), np.int32).reshape(3, -1)
    centres = (np.stack([columns, rows], axis=1) + offset) * steps[::-1]
    return np.hstack([centres - sizes[slots] / 2, centres + sizes[slots] / 2])


def decode_offsets(builder: Builder, shifts: str, growths: str, priors: Priors, variances: Priors) -> str:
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
    for side, size, stride, pad in zip(source.spatial_shape, kernel, strides, pads, strict=True):
        count = -(-(side + 2 * pad - size) // stride) + 1
        # The last window must start inside the map.
        count -= (count - 1) * stride >= side + pad
        sides.append(count)
        far.append(max(0, (count - 1) * stride + size - side - pad))
    return sides, far
