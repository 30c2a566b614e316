"""Convert the layers of a Darknet network, up to its heads, to ONNX nodes."""

from collections.abc import Callable

import numpy as np

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.importers.building_blocks import FeatureMap, convolved_length
from jsk_dl_perception.models.importers.darknet.cfg import Section
from jsk_dl_perception.models.importers.darknet.weights import WeightSource

# OpenCV's, and near that of the original Darknet.
_BATCH_NORM_EPSILON = 1e-6
_LEAKY_SLOPE = 0.1
_ACTIVATIONS = ("linear", "leaky", "relu", "logistic", "tanh", "swish", "mish")
_MAX_POOL_SIZE = 255
# A list of layers may name one twice, but a damaged file must not make it endless.
_MAX_REPEATED_LAYERS = 8


class Layers:
    """Adds layers to a graph.

    `converters` has a method for each kind of section, which takes the output of the layer before and returns its own.
    """

    def __init__(self, builder: Builder, weights: WeightSource) -> None:
        #: Of each layer so far. The caller appends to it.
        self.outputs: list[FeatureMap] = []
        self.converters: dict[str, Callable[[Section, FeatureMap], FeatureMap]] = {
            "convolutional": self._convolutional,
            "conv": self._convolutional,
            "maxpool": self._maxpool,
            "max": self._maxpool,
            "avgpool": self._avgpool,
            "avg": self._avgpool,
            "scale_channels": self._multiply,
            "sam": self._multiply,
            "route": self._route,
            "shortcut": self._shortcut,
            "upsample": self._upsample,
            "reorg": self._reorg,
            "dropout": self._dropout,
        }
        self._builder = builder
        self._op = builder.op
        self._weights = weights

    def _earlier_outputs(self, section: Section, key: str) -> list[FeatureMap]:
        """Return the outputs of the layers that an option lists. A negative index counts back from this layer."""
        indices = section.numbers(key)
        count = len(self.outputs)
        in_range = all(index.is_integer() and -count <= index < count for index in indices)
        if not in_range or len(indices) > count + _MAX_REPEATED_LAYERS:
            raise section.error(f"{key} must name layers before this one, which is number {count}", key)
        return [self.outputs[int(index)] for index in indices]

    def _parameter(self, part: str, *shape: int) -> str:
        """Add the next array of the weights as a constant."""
        # Training's checkpoints hold the arrays under these names.
        name = f"{len(self.outputs)}.{part}"
        return self._builder.constant(self._weights(name, shape), name)

    def _activate(self, section: Section, x: str, default: str = "linear") -> str:
        match section.text("activation", default):
            case "linear":
                return x
            case "leaky":
                return self._op("LeakyRelu", x, alpha=_LEAKY_SLOPE)
            case "relu":
                return self._op("Relu", x)
            case "logistic":
                return self._op("Sigmoid", x)
            case "tanh":
                return self._op("Tanh", x)
            case "swish":
                return self._op("Mul", x, self._op("Sigmoid", x))
            case "mish":
                return self._op("Mul", x, self._op("Tanh", self._op("Softplus", x)))
            case other:
                supported = ", ".join(_ACTIVATIONS)
                raise section.error(f"activation {other} is not supported; supported are {supported}", "activation")

    def _convolutional(self, section: Section, source: FeatureMap) -> FeatureMap:
        filters = section.integer("filters", 1)
        size = section.integer("size", 1)
        stride = section.integer("stride", 1)
        groups = section.integer("groups", 1)
        pad = section.integer("padding", 0, least=0, most=size)
        if section.flag("pad"):
            pad = size // 2
        if source.channels % groups or filters % groups:
            raise section.error(f"groups must divide {source.channels} channels and {filters} filters", "groups")

        def convolve(*bias: str) -> str:
            kernel = self._parameter("kernel", filters, source.channels // groups, size, size)
            return self._op("Conv", source.tensor, kernel, *bias, strides=[stride] * 2, pads=[pad] * 4, group=groups)

        # The file holds the bias first, then the batch norm's statistics, and the kernel last.
        bias = self._parameter("bias", filters)
        if section.flag("batch_normalize"):
            scale = self._parameter("scale", filters)
            mean = self._parameter("mean", filters)
            variance = self._parameter("variance", filters)
            tensor = self._op(
                "BatchNormalization", convolve(), scale, bias, mean, variance, epsilon=_BATCH_NORM_EPSILON
            )
        else:
            tensor = convolve(bias)
        spatial_shape = [convolved_length(length, size, stride, pad) for length in source.spatial_shape]
        return FeatureMap(self._activate(section, tensor, default="logistic"), (1, filters, *spatial_shape))

    def _maxpool(self, section: Section, source: FeatureMap) -> FeatureMap:
        stride = section.integer("stride", 1, most=_MAX_POOL_SIZE)
        size = section.integer("size", stride, most=_MAX_POOL_SIZE)
        total_pad = section.integer("padding", size - 1, least=0, most=2 * size - 2)
        start_pad = total_pad // 2
        end_pad = total_pad - start_pad
        pads = [start_pad, start_pad, end_pad, end_pad]
        tensor = self._op("MaxPool", source.tensor, kernel_shape=[size] * 2, strides=[stride] * 2, pads=pads)
        spatial_shape = [convolved_length(length + total_pad, size, stride, pad=0) for length in source.spatial_shape]
        return FeatureMap(tensor, (1, source.channels, *spatial_shape))

    def _avgpool(self, _: Section, source: FeatureMap) -> FeatureMap:
        return FeatureMap(self._op("GlobalAveragePool", source.tensor), (1, source.channels, 1, 1))

    def _multiply(self, section: Section, source: FeatureMap) -> FeatureMap:
        """`[sam]` weighs each value of an earlier layer, and `[scale_channels]` each of its channels."""
        other, *more = self._earlier_outputs(section, "from")
        expected = other.shape if section.kind == "sam" else (1, other.channels, 1, 1)
        if more or source.shape != expected:
            raise section.error(f"the layer before must have the shape {list(expected)} of one earlier layer", "from")
        return FeatureMap(self._activate(section, self._op("Mul", other.tensor, source.tensor)), other.shape)

    def _route(self, section: Section, _: FeatureMap) -> FeatureMap:
        parts = self._earlier_outputs(section, "layers")
        groups = section.integer("groups", 1)
        group_id = section.integer("group_id", 0, least=0, most=groups - 1)
        if len({part.spatial_shape for part in parts}) > 1:
            raise section.error("the layers differ in size; width and height must be multiples of 32", "layers")
        if any(part.channels % groups for part in parts):
            raise section.error("groups must divide the channels of each layer", "groups")

        def chosen_group(part: FeatureMap) -> str:
            group_size = part.channels // groups
            return self._builder.slice(part.tensor, group_size * group_id, group_size * (group_id + 1))

        tensors = [chosen_group(part) if groups > 1 else part.tensor for part in parts]
        channels = sum(part.channels for part in parts) // groups
        return FeatureMap(self._op("Concat", *tensors, axis=1), (1, channels, *parts[0].spatial_shape))

    def _shortcut(self, section: Section, source: FeatureMap) -> FeatureMap:
        tensor = source.tensor
        for other in self._earlier_outputs(section, "from"):
            if other.spatial_shape != source.spatial_shape:
                raise section.error("a shortcut between layers of different sizes is not supported", "from")
            # Only the channels that both have are added.
            if other.channels < source.channels:
                added = self._op("Add", self._builder.slice(tensor, 0, other.channels), other.tensor)
                tensor = self._op("Concat", added, self._builder.slice(tensor, other.channels, source.channels), axis=1)
            elif other.channels > source.channels:
                tensor = self._op("Add", tensor, self._builder.slice(other.tensor, 0, source.channels))
            else:
                tensor = self._op("Add", tensor, other.tensor)
        return FeatureMap(self._activate(section, tensor), source.shape)

    def _upsample(self, section: Section, source: FeatureMap) -> FeatureMap:
        stride = section.integer("stride", 2)
        height, width = source.spatial_shape
        scales = np.array([1, 1, stride, stride], np.float32)
        tensor = self._op(
            "Resize", source.tensor, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
        return FeatureMap(tensor, (1, source.channels, height * stride, width * stride))

    def _reorg(self, section: Section, source: FeatureMap) -> FeatureMap:
        stride = section.integer("stride", 1)
        height, width = source.spatial_shape
        if source.channels % stride**2 or height % stride or width % stride:
            raise section.error(f"stride={stride} does not divide the shape {list(source.shape)}", "stride")
        # This is not space-to-depth: YOLOv2's weights were trained on memory that is read as a larger, thinner map.
        thinner = self._op("Reshape", source.tensor, [source.channels // stride**2, height, stride, width, stride])
        shape = (1, source.channels * stride**2, height // stride, width // stride)
        return FeatureMap(self._op("Reshape", self._op("Transpose", thinner, perm=[2, 4, 0, 1, 3]), shape), shape)

    def _dropout(self, _: Section, source: FeatureMap) -> FeatureMap:
        return source
