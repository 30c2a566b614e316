"""The layers of a Darknet network, up to its heads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.importers.building_blocks import FeatureMap
from jsk_dl_perception.models.importers.darknet.cfg import Section
from jsk_dl_perception.models.importers.darknet.weights import Source

# OpenCV's, and near that of the original Darknet.
_EPSILON = 1e-6
_ACTIVATIONS: dict[str, Callable[[Callable[..., str], str], str]] = {
    "linear": lambda _, x: x,
    "leaky": lambda op, x: op("LeakyRelu", x, alpha=0.1),
    "relu": lambda op, x: op("Relu", x),
    "logistic": lambda op, x: op("Sigmoid", x),
    "tanh": lambda op, x: op("Tanh", x),
    "swish": lambda op, x: op("Mul", x, op("Sigmoid", x)),
    "mish": lambda op, x: op("Mul", x, op("Tanh", op("Softplus", x))),
}


class Layers:
    """`kinds` has a method for each kind of section. It takes the output of the layer before, and gives its own."""

    def __init__(self, builder: Builder, weights: Source) -> None:
        self.outputs: list[FeatureMap] = []
        self.kinds: dict[str, Callable[[Section, FeatureMap], FeatureMap]] = {
            **dict.fromkeys(("convolutional", "conv"), self._convolutional),
            **dict.fromkeys(("maxpool", "max"), self._maxpool),
            **dict.fromkeys(("avgpool", "avg"), self._avgpool),
            **dict.fromkeys(("scale_channels", "sam"), self._product),
            "route": self._route,
            "shortcut": self._shortcut,
            "upsample": self._upsample,
            "reorg": self._reorg,
            "dropout": lambda _, source: source,
        }
        self._builder = builder
        self._op = builder.op
        self._weights = weights

    def _earlier(self, section: Section, key: str) -> list[FeatureMap]:
        indices = section.numbers(key)
        count = len(self.outputs)
        if len(indices) > count + 8 or not all(index.is_integer() and -count <= index < count for index in indices):
            raise section.error(f"{key} must name layers before this one, which is number {count}", key)
        return [self.outputs[int(index)] for index in indices]

    def _stored(self, part: str, *shape: int) -> str:
        # Training's checkpoints hold the arrays under these names.
        name = f"{len(self.outputs)}.{part}"
        return self._builder.constant(self._weights(name, shape), name)

    def _activate(self, section: Section, tensor: str, default: str = "linear") -> str:
        name = section.text("activation", default)
        if name not in _ACTIVATIONS:
            known = ", ".join(_ACTIVATIONS)
            raise section.error(f"activation {name} is not supported; supported are {known}", "activation")
        return _ACTIVATIONS[name](self._op, tensor)

    def _convolutional(self, section: Section, source: FeatureMap) -> FeatureMap:
        filters, size, stride, groups = (section.integer(key, 1) for key in ("filters", "size", "stride", "groups"))
        pad = section.integer("padding", 0, least=0, most=size)
        if section.flag("pad"):
            pad = size // 2
        if source.channels % groups or filters % groups:
            raise section.error(f"groups must divide {source.channels} channels and {filters} filters", "groups")
        bias = self._stored("bias", filters)
        normalised = section.flag("batch_normalize")
        statistics = [self._stored(part, filters) for part in ("scale", "mean", "variance") if normalised]
        inputs = [source.tensor, self._stored("kernel", filters, source.channels // groups, size, size)]
        geometry: dict[str, Any] = {"strides": [stride] * 2, "pads": [pad] * 4, "group": groups}
        if statistics:
            scale, mean, variance = statistics
            tensor = self._op("Conv", *inputs, **geometry)
            tensor = self._op("BatchNormalization", tensor, scale, bias, mean, variance, epsilon=_EPSILON)
        else:
            tensor = self._op("Conv", *inputs, bias, **geometry)
        sides = ((side + 2 * pad - size) // stride + 1 for side in source.spatial_shape)
        return FeatureMap(self._activate(section, tensor, "logistic"), (1, filters, *sides))

    def _maxpool(self, section: Section, source: FeatureMap) -> FeatureMap:
        stride = section.integer("stride", 1, most=255)
        size = section.integer("size", stride, most=255)
        pad = section.integer("padding", size - 1, least=0, most=2 * size - 2)
        pads = [pad // 2] * 2 + [pad - pad // 2] * 2
        tensor = self._op("MaxPool", source.tensor, kernel_shape=[size] * 2, strides=[stride] * 2, pads=pads)
        return FeatureMap(
            tensor, (1, source.channels, *((side + pad - size) // stride + 1 for side in source.spatial_shape))
        )

    def _avgpool(self, _: Section, source: FeatureMap) -> FeatureMap:
        return FeatureMap(self._op("GlobalAveragePool", source.tensor), (1, source.channels, 1, 1))

    def _product(self, section: Section, source: FeatureMap) -> FeatureMap:
        other, *more = self._earlier(section, "from")
        expected = other.shape if section.kind == "sam" else (1, other.channels, 1, 1)
        if more or source.shape != expected:
            raise section.error(f"the layer before must have the shape {list(expected)} of one earlier layer", "from")
        return FeatureMap(self._activate(section, self._op("Mul", other.tensor, source.tensor)), other.shape)

    def _route(self, section: Section, _: FeatureMap) -> FeatureMap:
        parts = self._earlier(section, "layers")
        groups = section.integer("groups", 1)
        chosen = section.integer("group_id", 0, least=0, most=groups - 1)
        if len({part.spatial_shape for part in parts}) > 1:
            raise section.error("the layers differ in size; width and height must be multiples of 32", "layers")
        if any(part.channels % groups for part in parts):
            raise section.error("groups must divide the channels of each layer", "groups")
        tensors = (
            self._builder.slice(part.tensor, part.channels // groups * chosen, part.channels // groups * (chosen + 1))
            if groups > 1
            else part.tensor
            for part in parts
        )
        channels = sum(part.channels for part in parts) // groups
        return FeatureMap(self._op("Concat", *tensors, axis=1), (1, channels, *parts[0].spatial_shape))

    def _shortcut(self, section: Section, source: FeatureMap) -> FeatureMap:
        tensor = source.tensor
        cut = self._builder.slice
        for other in self._earlier(section, "from"):
            if other.spatial_shape != source.spatial_shape:
                raise section.error("a shortcut between layers of different sizes is not supported", "from")
            # Only the channels that both have are added.
            if other.channels < source.channels:
                added = self._op("Add", cut(tensor, 0, other.channels), other.tensor)
                tensor = self._op("Concat", added, cut(tensor, other.channels, source.channels), axis=1)
            elif other.channels > source.channels:
                tensor = self._op("Add", tensor, cut(other.tensor, 0, source.channels))
            else:
                tensor = self._op("Add", tensor, other.tensor)
        return FeatureMap(self._activate(section, tensor), source.shape)

    def _upsample(self, section: Section, source: FeatureMap) -> FeatureMap:
        stride = section.integer("stride", 2)
        scales = np.array([1, 1, stride, stride], np.float32)
        tensor = self._op(
            "Resize", source.tensor, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
        return FeatureMap(tensor, (1, source.channels, *(side * stride for side in source.spatial_shape)))

    def _reorg(self, section: Section, source: FeatureMap) -> FeatureMap:
        stride = section.integer("stride", 1)
        height, width = source.spatial_shape
        if source.channels % stride**2 or height % stride or width % stride:
            raise section.error(f"stride={stride} does not divide the shape {list(source.shape)}", "stride")
        # This is not space-to-depth: YOLOv2's weights were trained on memory that is read as a larger, thinner map.
        thinner = self._op("Reshape", source.tensor, [source.channels // stride**2, height, stride, width, stride])
        shape = (1, source.channels * stride**2, height // stride, width // stride)
        return FeatureMap(self._op("Reshape", self._op("Transpose", thinner, perm=[2, 4, 0, 1, 3]), shape), shape)
