"""The layers of Chainer's R-CNNs, each with the weights that a snapshot holds under its name."""

import math
from collections.abc import Sequence
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.importers.building_blocks import FeatureMap, convolved_length
from jsk_dl_perception.models.importers.npz import NpzReader

_BATCH_NORM_EPSILON = 2e-5
_Floats = NDArray[np.float32]


class ConvNorm(NamedTuple):
    """The names, inside a block, of a convolution and of the normalisation after it."""

    conv: str
    norm: str


class Layers:
    """Adds layers to a graph. Their widths come from the snapshot. Raises InputError for arrays that do not fit.

    The graph takes any size. The shapes of its feature maps are those for the largest input, and are only checked.
    """

    def __init__(self, archive: NpzReader, prefix: str) -> None:
        self.builder = Builder()
        self._op = self.builder.op
        self._archive = archive
        self._prefix = prefix

    def for_new_graph(self) -> "Layers":
        """Return the same snapshot's layers, with an empty builder."""
        return Layers(self._archive, self._prefix)

    def has(self, name: str) -> bool:
        """Return whether the snapshot has this array."""
        return self._prefix + name in self._archive.names

    def has_any_under(self, path: str) -> bool:
        """Return whether the snapshot has any array of this part of the network."""
        return bool(self._arrays_under(path))

    def width(self, layer: str, axis: int = 0) -> int:
        """Return a layer's number of outputs, which is the length of this axis of its weights."""
        shape = self._archive.shape(f"{self._prefix}{layer}/W")
        if len(shape) < 2 or shape[axis] < 1:
            raise InputError(f"its array {self._prefix}{layer}/W has the shape {list(shape)}, which no layer's has")
        return shape[axis]

    def relu(self, x: FeatureMap) -> FeatureMap:
        """Add a ReLU."""
        return FeatureMap(self._op("Relu", x.tensor), x.shape)

    def conv(self, x: FeatureMap, name: str, kernel: int = 1, filters: int | None = None) -> FeatureMap:
        """Add a convolution that keeps the size. It must have `filters` outputs, if that is given."""
        filters = filters or self.width(name)
        weights = self._read(f"{name}/W", filters, x.channels, kernel, kernel)
        return self._convolve(x, name, weights, self._read(f"{name}/b", filters))

    def conv_norm(self, x: FeatureMap, path: str, names: ConvNorm, kernel: int = 1, stride: int = 1) -> FeatureMap:
        """Add a convolution, with the normalisation after it folded into its weights."""
        conv = f"{path}/{names.conv}"
        filters = self.width(conv)
        weights = self._read(f"{conv}/W", filters, x.channels, kernel, kernel)
        factors, bias = self._norm_terms(f"{path}/{names.norm}", filters)
        if self.has(f"{conv}/b"):
            bias = bias + factors * self._read(f"{conv}/b", filters)
        return self._convolve(x, conv, weights * factors.reshape(-1, 1, 1, 1), bias, stride)

    def upsampling_conv(self, x: FeatureMap, name: str) -> FeatureMap:
        """Add a transposed convolution that doubles the size."""
        filters = self.width(name, axis=1)
        weights = self._read(f"{name}/W", x.channels, filters, 2, 2)
        tensor = self._op("ConvTranspose", x.tensor, weights, self._read(f"{name}/b", filters), strides=[2, 2])
        return _checked(name, FeatureMap(tensor, (x.shape[0], filters, *(2 * side for side in x.spatial_shape))))

    def linear(self, x: FeatureMap, name: str, outputs: int | None = None) -> FeatureMap:
        """Add a fully connected layer. It must have this many outputs, if that is given."""
        outputs = outputs or self.width(name)
        weights = self._read(f"{name}/W", outputs, math.prod(x.shape[1:]))
        rows = self._op("Flatten", x.tensor) if x.spatial_shape else x.tensor
        tensor = self._op("Gemm", rows, weights, self._read(f"{name}/b", outputs), transB=1)
        return _checked(name, FeatureMap(tensor, (x.shape[0], outputs)))

    def halving_max_pool(self, x: FeatureMap, kernel: int, pad: int, cover_all: bool) -> FeatureMap:
        """Add max pooling with a stride of 2. With Chainer's `cover_all`, no last row or column is left out."""
        pads = [pad, pad, pad + cover_all, pad + cover_all]
        tensor = self._op("MaxPool", x.tensor, kernel_shape=[kernel] * 2, strides=[2, 2], pads=pads)
        sides = (convolved_length(side + cover_all, kernel, 2, pad) for side in x.spatial_shape)
        return FeatureMap(tensor, (*x.shape[:2], *sides))

    def resnet_stage(self, x: FeatureMap, path: str, names: Sequence[ConvNorm], stride: int) -> FeatureMap:
        """Add the bottlenecks `a`, `b1`, `b2` and so on. `names` are a bottleneck's three layers, and its shortcut."""
        first, second, third, projection = names
        later_blocks = takewhile(lambda block: self.has(f"{block}/{first.conv}/W"), (f"{path}/b{n}" for n in count(1)))
        blocks = [f"{path}/a", *later_blocks]
        # A gap would otherwise end the stage early, and the network would run without the blocks after it.
        stored = {name.split("/")[0] for name in self._arrays_under(path)}
        if stored_beyond := stored - {block.rpartition("/")[2] for block in blocks}:
            missing = f"{self._prefix}{path}/b{len(blocks)}/{first.conv}/W"
            raise InputError(f"it has no array {missing}, though it has {path}/{min(stored_beyond)[:60]}")
        for index, block in enumerate(blocks):
            # As in He's ResNet, the stride is in the first convolution.
            y = self.relu(self.conv_norm(x, block, first, stride=1 if index else stride))
            y = self.relu(self.conv_norm(y, block, second, kernel=3))
            y = self.conv_norm(y, block, third)
            x = self.relu(self.add(block, y, x if index else self.conv_norm(x, block, projection, stride=stride)))
        return x

    def add(self, name: str, first: FeatureMap, second: FeatureMap) -> FeatureMap:
        """Add the sum of two feature maps. `name` is for the error if their channels differ."""
        if first.channels != second.channels:
            raise InputError(f"its layer {name} adds {first.channels} channels to {second.channels}")
        return FeatureMap(self._op("Add", first.tensor, second.tensor), first.shape)

    def _arrays_under(self, path: str) -> list[str]:
        start = f"{self._prefix}{path}/"
        return [name.removeprefix(start) for name in self._archive.names if name.startswith(start)]

    def _read(self, name: str, *shape: int) -> _Floats:
        return self._archive.read(self._prefix + name, *shape)

    def _norm_terms(self, name: str, channels: int) -> tuple[_Floats, _Floats]:
        """Return the factor and the shift of each channel. chainer-mask-rcnn stores its batch norms as just these."""
        if self.has(f"{name}/W"):
            return self._read(f"{name}/W", channels), self._read(f"{name}/b", channels)
        keys = ("gamma", "beta", "avg_mean", "avg_var")
        gamma, beta, mean, variance = (self._read(f"{name}/{key}", channels) for key in keys)
        factors = gamma / np.sqrt(variance + _BATCH_NORM_EPSILON)
        return factors, beta - mean * factors

    def _convolve(self, x: FeatureMap, name: str, weights: _Floats, bias: _Floats, stride: int = 1) -> FeatureMap:
        kernel = weights.shape[-1]
        pad = kernel // 2
        tensor = self._op("Conv", x.tensor, weights, bias, strides=[stride] * 2, pads=[pad] * 4)
        sides = (convolved_length(side, kernel, stride, pad) for side in x.spatial_shape)
        return _checked(name, FeatureMap(tensor, (x.shape[0], len(weights), *sides)))


def _checked(name: str, x: FeatureMap) -> FeatureMap:
    if problem := x.shape_problem():
        raise InputError(f"layer {name}: {problem}")
    return x
