"""What the networks that are built layer by layer share: feature maps, the geometry of windows, and SSD's priors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.limits import MAX_FEATURE_MAP_VALUES
from jsk_dl_perception.models.model import NCHW_TO_NHWC, corner_boxes, normalise

#: One row for each prior box, which starts with its corners.
Priors = NDArray[np.float64]


@dataclass(frozen=True)
class FeatureMap:
    """A layer's output: a tensor's name and its shape, which starts with a batch of one."""

    tensor: str
    shape: tuple[int, ...]

    @property
    def channels(self) -> int:
        """The length of the second axis."""
        return self.shape[1]

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """Height and width."""
        return self.shape[2:]

    def shape_problem(self) -> str | None:
        """Return why no network can have an output of this shape, or None."""
        if min(self.shape) < 1:
            return "the input size is too small for this layer"
        if math.prod(self.shape) > MAX_FEATURE_MAP_VALUES:
            return f"its output of shape {list(self.shape)} is above the limit of {MAX_FEATURE_MAP_VALUES} values"
        return None


def input_feature_map(builder: Builder, spec: InputSpec) -> FeatureMap:
    """Add the nodes that normalise the canvas, and return the first layer's input."""
    assert spec.size
    width, height = spec.size
    return FeatureMap(normalise(builder, spec), (1, spec.channel_count, height, width))


def convolved_length(length: int, kernel: int, stride: int, pad: int, dilation: int = 1) -> int:
    """Return an axis's length after a convolution that has `pad` at each end."""
    return (length + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1


def ceil_pooling_geometry(
    source: FeatureMap, kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Return the spatial shape and the end padding of a pooling that rounds up, as Caffe's and Chainer's do."""
    spatial_shape = []
    end_pads = []
    for length, window, stride, pad in zip(source.spatial_shape, kernel, strides, pads, strict=True):
        count = math.ceil((length + 2 * pad - window) / stride) + 1
        # The last window must start inside the map.
        if (count - 1) * stride >= length + pad:
            count -= 1
        spatial_shape.append(count)
        end_pads.append(max(0, (count - 1) * stride + window - length - pad))
    return spatial_shape, end_pads


def squared_norm(builder: Builder, tensor: str) -> str:
    """Add the sum of squares over a feature map's channels."""
    return builder.reduce("Sum", builder.op("Mul", tensor, tensor), 1)


def rows_per_anchor(builder: Builder, tensor: str, columns: int) -> str:
    """Add the nodes that turn [1, anchors * columns, height, width] into one row for each anchor of each cell."""
    return builder.op("Reshape", builder.op("Transpose", tensor, perm=NCHW_TO_NHWC), [-1, columns])


def anchor_grid(spatial_shape: Sequence[int], anchor_count: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return, for each row of `rows_per_anchor`, its cell's x and y [N, 2] and the index of its anchor [N]."""
    y, x, anchor_indices = np.indices((*spatial_shape, anchor_count), np.int32).reshape(3, -1)
    return np.stack([x, y], axis=1), anchor_indices


def grid_priors(
    spatial_shape: tuple[int, ...], steps: tuple[float, ...], offset: float, sizes: NDArray[np.float64]
) -> Priors:
    """Return a prior in pixels for each of `sizes` (width, height) at each cell. `steps` has y first."""
    cells, size_indices = anchor_grid(spatial_shape, len(sizes))
    centres = (cells + offset) * steps[::-1]
    half_sizes = sizes[size_indices] / 2
    return np.hstack([centres - half_sizes, centres + half_sizes])


def decode_offsets(
    builder: Builder, centre_offsets: str, size_offsets: str, priors: Priors, variances: NDArray[np.float64]
) -> str:
    """Add SSD's box decoding, from the network's offsets [N, 2] to the priors' centres and to their sizes."""
    prior_centres = (priors[:, :2] + priors[:, 2:]) / 2
    prior_sizes = priors[:, 2:] - priors[:, :2]
    centres = builder.op("Add", builder.op("Mul", centre_offsets, variances[:, :2] * prior_sizes), prior_centres)
    sizes = builder.op("Mul", builder.op("Exp", builder.op("Mul", size_offsets, variances[:, 2:])), prior_sizes)
    return corner_boxes(builder, centres, sizes)
