"""SSD's backbone: the pretrained ResNets that can be downloaded, and the ONNX graph of any plain ResNet."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.catalog import CatalogEntry, fetch
from jsk_dl_perception.models.importers.building_blocks import FeatureMap
from jsk_dl_perception.training.config import BACKBONE_NAMES

_DEFAULT_BACKBONE = "resnet18"
_HUB_REVISIONS = {
    "resnet18": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "resnet34": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "resnet50": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
_CHECKSUMS = {
    "resnet18": "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    "resnet34": "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2",
    "resnet50": "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
}
BACKBONES = {
    name: CatalogEntry(
        name,
        summary=f"timm/{name}.a1_in1k, ImageNet",
        credit="Ross Wightman's timm",
        licence="Apache-2.0",
        url=f"https://huggingface.co/timm/{name}.a1_in1k/resolve/{_HUB_REVISIONS[name]}/model.safetensors",
        sha256=_CHECKSUMS[name],
        descriptor={"weights": f"{name}.a1_in1k.safetensors"},
    )
    for name in BACKBONE_NAMES
}
_STAGES = (1, 2, 3, 4)
_BATCH_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
_BATCH_NORM_EPSILON = 1e-5
_REMEDY = "give a plain ResNet or ResNeXt in timm's or torchvision's layout"


def find_backbone(given: str | None) -> Path:
    """Return the file that `--weights` stands for. A backbone that is given by name is downloaded if need be."""
    name = given or _DEFAULT_BACKBONE
    return fetch(BACKBONES[name]) if name in BACKBONES else Path(name)


class ResNet:
    """Adds a ResNet to a graph, from weights that are named as in timm and torchvision.

    The weights' names and shapes give its depth and width.
    """

    def __init__(self, builder: Builder, weights: Mapping[str, Array]) -> None:
        #: The weights that have gone into the graph.
        self.used_weights: dict[str, Array] = {}
        self._builder = builder
        self._weights = weights

    def build(self, pixels: FeatureMap) -> list[FeatureMap]:
        """Return the feature maps of stride 4, 8, 16 and 32. Raises InputError if it is no plain ResNet."""
        x = self._relu(self._conv_batch_norm(pixels, "conv1", "bn1", stride=2))
        pooled = self._builder.op("MaxPool", x.tensor, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        x = FeatureMap(pooled, (1, x.channels, *_strided(x.spatial_shape, 2)))
        feature_maps = []
        for stage in _STAGES:
            x = self._stage(x, f"layer{stage}", stride=1 if stage == 1 else 2)
            feature_maps.append(x)
        # Squeeze-and-excitation and the like would otherwise be left out in silence.
        for name in self._weights:
            if name.startswith("layer") and name not in self.used_weights and "num_batches" not in name:
                raise InputError(f"it has {name}, which no plain ResNet has; {_REMEDY}")
        return feature_maps

    def _stage(self, x: FeatureMap, name: str, stride: int) -> FeatureMap:
        x = self._block(x, f"{name}.0", stride)
        block = 1
        while f"{name}.{block}.conv1.weight" in self._weights:
            x = self._block(x, f"{name}.{block}", stride=1)
            block += 1
        return x

    def _block(self, shortcut: FeatureMap, name: str, stride: int) -> FeatureMap:
        """Add a basic block of two convolutions, or a bottleneck of three. The last but one has the stride."""
        last = 3 if f"{name}.conv3.weight" in self._weights else 2
        x = shortcut
        for number in range(1, last + 1):
            own_stride = stride if number == last - 1 else 1
            x = self._conv_batch_norm(x, f"{name}.conv{number}", f"{name}.bn{number}", own_stride)
            if number < last:
                x = self._relu(x)
        if shortcut.shape != x.shape or f"{name}.downsample.0.weight" in self._weights:
            shortcut = self._conv_batch_norm(shortcut, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        if shortcut.shape != x.shape:
            raise InputError(f"the two paths of {name} differ in shape; {_REMEDY}")
        return self._relu(FeatureMap(self._builder.op("Add", x.tensor, shortcut.tensor), x.shape))

    def _conv_batch_norm(self, x: FeatureMap, conv_name: str, norm_name: str, stride: int) -> FeatureMap:
        kernel_name = f"{conv_name}.weight"
        norm_names = [f"{norm_name}.{part}" for part in _BATCH_NORM_PARTS]
        kernel = self._take(kernel_name)
        norm = [self._take(name) for name in norm_names]
        if not _shapes_fit(x.channels, kernel, norm):
            raise InputError(f"{kernel_name} of shape {list(kernel.shape)} does not fit its neighbours; {_REMEDY}")
        builder = self._builder
        filters, group_channels, size, _ = kernel.shape
        kernel_constant = builder.constant(kernel, kernel_name)
        norm_constants = [builder.constant(array, name) for array, name in zip(norm, norm_names, strict=True)]
        groups = x.channels // group_channels
        tensor = builder.op("Conv", x.tensor, kernel_constant, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
        tensor = builder.op("BatchNormalization", tensor, *norm_constants, epsilon=_BATCH_NORM_EPSILON)
        return FeatureMap(tensor, (1, filters, *_strided(x.spatial_shape, stride)))

    def _take(self, name: str) -> Array:
        if name not in self._weights:
            raise InputError(f"it has no {name}; {_REMEDY}")
        self.used_weights[name] = self._weights[name]
        return self._weights[name]

    def _relu(self, x: FeatureMap) -> FeatureMap:
        return FeatureMap(self._builder.op("Relu", x.tensor), x.shape)


def _shapes_fit(channels: int, kernel: Array, norm: Sequence[Array]) -> bool:
    """Return whether an odd, square kernel and its batch norm can follow a feature map with so many channels."""
    if kernel.ndim != 4 or not kernel.size:
        return False
    filters, group_channels, height, width = kernel.shape
    if height != width or height % 2 == 0 or channels % group_channels:
        return False
    groups = channels // group_channels
    return filters % groups == 0 and all(array.shape == (filters,) for array in norm)


def _strided(sides: Sequence[int], stride: int) -> list[int]:
    return [math.ceil(side / stride) for side in sides]
