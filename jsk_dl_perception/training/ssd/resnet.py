"""A ResNet's graph, from arrays that are named as timm and torchvision name them. Their shapes give its form."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.importers.feature_maps import FeatureMap

_NORM = ("weight", "bias", "running_mean", "running_var")
_EXPECTED = "give a plain ResNet or ResNeXt in timm's or torchvision's layout"


class ResNet:
    """`used` are the arrays that have gone into the graph."""

    def __init__(self, builder: Builder, arrays: Mapping[str, Any]) -> None:
        self.used: dict[str, Any] = {}
        self._builder = builder
        self._op = builder.op
        self._arrays = arrays

    def stages(self, pixels: FeatureMap) -> Iterator[FeatureMap]:
        """The maps of stride 4, 8, 16 and 32."""
        x = self._relu(self._convolve(pixels, "conv1", "bn1", 2))
        pooled = self._op("MaxPool", x.tensor, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        x = FeatureMap(pooled, (1, x.channels, *(-(-side // 2) for side in x.sides)))
        for stage in range(1, 5):
            blocks = next(block for block in count(1) if f"layer{stage}.{block}.conv1.weight" not in self._arrays)
            for block in range(blocks):
                x = self._block(x, f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1)
            yield x
        # Squeeze-and-excitation and the like would otherwise be left out in silence.
        if left := [n for n in self._arrays if n.startswith("layer") and n not in self.used and "num_batches" not in n]:
            raise InputError(f"it has {left[0]}, which no plain ResNet has; {_EXPECTED}")

    def _block(self, source: FeatureMap, name: str, stride: int) -> FeatureMap:
        depth = 3 if f"{name}.conv3.weight" in self._arrays else 2
        x = source
        for part in range(1, depth + 1):
            x = self._convolve(x, f"{name}.conv{part}", f"{name}.bn{part}", stride if part == depth - 1 else 1)
            x = self._relu(x) if part < depth else x
        if source.shape != x.shape or f"{name}.downsample.0.weight" in self._arrays:
            source = self._convolve(source, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        if source.shape != x.shape:
            raise InputError(f"the two paths of {name} differ in shape; {_EXPECTED}")
        return self._relu(FeatureMap(self._op("Add", x.tensor, source.tensor), x.shape))

    def _convolve(self, x: FeatureMap, name: str, norm: str, stride: int) -> FeatureMap:
        names = [f"{name}.weight", *(f"{norm}.{part}" for part in _NORM)]
        if missing := [each for each in names if each not in self._arrays]:
            raise InputError(f"it has no {missing[0]}; {_EXPECTED}")
        kernel, *statistics = arrays = [self._arrays[each] for each in names]
        filters, depth, size, width = kernel.shape if kernel.ndim == 4 and kernel.size else (0, 1, 0, 0)
        fits = size == width and size % 2 and not x.channels % depth and not filters % (x.channels // depth)
        if not fits or any(each.shape != (filters,) for each in statistics):
            raise InputError(f"{names[0]} of shape {list(kernel.shape)} does not fit its neighbours; {_EXPECTED}")
        self.used.update(zip(names, arrays, strict=True))
        weights, *norms = (self._builder.constant(array, each) for each, array in zip(names, arrays, strict=True))
        geometry: dict[str, Any] = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": x.channels // depth}
        tensor = self._op("BatchNormalization", self._op("Conv", x.tensor, weights, **geometry), *norms, epsilon=1e-5)
        return FeatureMap(tensor, (1, filters, *(-(-side // stride) for side in x.sides)))

    def _relu(self, x: FeatureMap) -> FeatureMap:
        return FeatureMap(self._op("Relu", x.tensor), x.shape)
