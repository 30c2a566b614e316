"""Convert the layers of a Caffe network that compute a tensor to ONNX nodes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.importers.building_blocks import (
    FeatureMap,
    ceil_pooling_geometry,
    convolved_length,
    squared_norm,
)
from jsk_dl_perception.models.importers.caffe.caffemodel import BlobMismatchError, Caffemodel
from jsk_dl_perception.models.prototxt import Block

_MAX_AXES = 8
_MAX_WINDOW = 4096
_POOLING_OPS = {"MAX": "MaxPool", "AVE": "AveragePool"}
_ELTWISE_OPS = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}


class _Window(NamedTuple):
    """The geometry of a convolution or a pooling. Each list has y first."""

    kernel: list[int]
    strides: list[int]
    pads: list[int]


class Layers:
    """Adds layers to a graph.

    `single_input` has a method for each type of layer with one bottom, and `multi_input` for each with several.
    A method takes the layer and its bottoms, and returns its top.
    """

    def __init__(self, builder: Builder, weights: Caffemodel) -> None:
        self.single_input: dict[str, Callable[[Block, FeatureMap], FeatureMap]] = {
            "Convolution": self._convolution,
            # These two are what forks call a convolution with one group for each channel.
            "ConvolutionDepthwise": self._convolution,
            "DepthwiseConvolution": self._convolution,
            "Dropout": self._identity,
            "Split": self._identity,
            "Pooling": self._pooling,
            "BatchNorm": self._batch_norm,
            "Scale": self._scale,
            "Normalize": self._normalize,
            "ReLU": self._relu,
            "ReLU6": self._relu6,
            "Sigmoid": self._sigmoid,
            "Softmax": self._softmax,
            "Permute": self._permute,
            "Flatten": self._flatten,
            "Reshape": self._reshape,
        }
        self.multi_input: dict[str, Callable[[Block, list[FeatureMap]], FeatureMap]] = {
            "Concat": self._concat,
            "Eltwise": self._eltwise,
        }
        self._builder = builder
        self._op = builder.op
        self._weights = weights

    def _read_blobs(self, layer: Block, *shapes: tuple[int, ...]) -> list[NDArray[np.float32]]:
        try:
            return self._weights.read_blobs(layer.text("name"), *shapes)
        except BlobMismatchError as found:
            raise layer.error(
                f"the caffemodel does not fit the layer {layer.text('name')!r}: it holds {found}; "
                "it is cut off or belongs to another prototxt"
            ) from None

    def _convolution(self, layer: Block, source: FeatureMap) -> FeatureMap:
        check_is_image(layer, source)
        options = layer.block("convolution_param")
        filters = options.integer("num_output")
        groups = options.integer("group", 1 if layer.text("type") == "Convolution" else source.channels)
        if source.channels % groups or filters % groups:
            raise options.error(f"group must divide {source.channels} channels and {filters} outputs", "group")
        kernel, strides, pads = _read_window(options)
        dilations = _read_pair(options, "dilation", 1)
        shapes = [(filters, source.channels // groups, *kernel)]
        if options.flag("bias_term", True):
            shapes.append((filters,))
        blobs = self._read_blobs(layer, *shapes)
        tensor = self._op(
            "Conv", source.tensor, *blobs, strides=strides, pads=pads + pads, dilations=dilations, group=groups
        )
        spatial_shape = map(convolved_length, source.spatial_shape, kernel, strides, pads, dilations)
        return FeatureMap(tensor, (1, filters, *spatial_shape))

    def _pooling(self, layer: Block, source: FeatureMap) -> FeatureMap:
        check_is_image(layer, source)
        options = layer.block("pooling_param")
        op_type = _POOLING_OPS.get(options.text("pool", "MAX"))
        if op_type is None:
            raise options.error("pool must be MAX or AVE", "pool")
        if options.flag("global_pooling", False):
            window = _Window(kernel=list(source.spatial_shape), strides=[1, 1], pads=[0, 0])
        else:
            window = _read_window(options)
        kernel, strides, pads = window
        if any(pad >= size for pad, size in zip(pads, kernel, strict=True)):
            raise options.error("pad must be smaller than the kernel", "pad")
        spatial_shape, end_pads = ceil_pooling_geometry(source, kernel, strides, pads)
        attributes: dict[str, Any] = {"kernel_shape": kernel, "strides": strides, "pads": pads + end_pads}
        if op_type == "AveragePool" and any(pads):
            # Caffe's average counts the stated padding, but not what a last window reaches beyond that.
            if any(end_pad > pad for end_pad, pad in zip(end_pads, pads, strict=True)):
                raise options.error("a padded AVE pooling whose last window overhangs is not supported", "pad")
            attributes["count_include_pad"] = 1
        return FeatureMap(self._op(op_type, source.tensor, **attributes), (1, source.channels, *spatial_shape))

    def _batch_norm(self, layer: Block, source: FeatureMap) -> FeatureMap:
        check_is_image(layer, source)
        options = layer.block("batch_norm_param")
        if not options.flag("use_global_stats", True):
            raise options.error("use_global_stats: false is for training; take it out", "use_global_stats")
        # The first two are sums, and the third is the weight of all that went into them.
        mean_sum, variance_sum, weight = self._read_blobs(layer, (source.channels,), (source.channels,), (1,))
        factor = 1 / weight.item() if weight.item() else 0.0
        scale = np.ones(source.channels, np.float32)
        bias = np.zeros_like(scale)
        mean = mean_sum * factor
        variance = variance_sum * factor
        epsilon = options.number("eps", 1e-5, least=0)
        tensor = self._op("BatchNormalization", source.tensor, scale, bias, mean, variance, epsilon=epsilon)
        return FeatureMap(tensor, source.shape)

    def _scale(self, layer: Block, source: FeatureMap) -> FeatureMap:
        check_is_image(layer, source)
        options = layer.block("scale_param")
        # Only a factor for each channel is supported.
        options.integer("axis", 1, most=1)
        options.integer("num_axes", 1, most=1)
        if options.flag("bias_term", False):
            scale, bias = self._read_blobs(layer, (source.channels,), (source.channels,))
        else:
            (scale,) = self._read_blobs(layer, (source.channels,))
            bias = np.zeros_like(scale)
        # Written as a batch norm, both engines fold it into the convolution before.
        mean = np.zeros_like(scale)
        variance = np.ones_like(scale)
        tensor = self._op("BatchNormalization", source.tensor, scale, bias, mean, variance, epsilon=0.0)
        return FeatureMap(tensor, source.shape)

    def _normalize(self, layer: Block, source: FeatureMap) -> FeatureMap:
        check_is_image(layer, source)
        options = layer.block("norm_param")
        (scale,) = self._read_blobs(layer, (1,) if options.flag("channel_shared", True) else (source.channels,))
        squares = squared_norm(self._builder, source.tensor)
        if options.flag("across_spatial", True):
            squares = self._builder.reduce("Sum", self._builder.reduce("Sum", squares, 2), 3)
        norm = self._op("Sqrt", self._op("Add", squares, options.number("eps", 1e-10, least=0)))
        tensor = self._op("Mul", self._op("Div", source.tensor, norm), scale.reshape(1, -1, 1, 1))
        return FeatureMap(tensor, source.shape)

    def _identity(self, _: Block, source: FeatureMap) -> FeatureMap:
        return source

    def _relu(self, layer: Block, source: FeatureMap) -> FeatureMap:
        slope = layer.block("relu_param").number("negative_slope", 0.0)
        tensor = self._op("LeakyRelu", source.tensor, alpha=slope) if slope else self._op("Relu", source.tensor)
        return FeatureMap(tensor, source.shape)

    def _relu6(self, _: Block, source: FeatureMap) -> FeatureMap:
        return FeatureMap(self._op("Clip", source.tensor, 0.0, 6.0), source.shape)

    def _sigmoid(self, _: Block, source: FeatureMap) -> FeatureMap:
        return FeatureMap(self._op("Sigmoid", source.tensor), source.shape)

    def _softmax(self, layer: Block, source: FeatureMap) -> FeatureMap:
        axis = _read_axis(layer.block("softmax_param"), source)
        return FeatureMap(self._op("Softmax", source.tensor, axis=axis), source.shape)

    def _permute(self, layer: Block, source: FeatureMap) -> FeatureMap:
        options = layer.block("permute_param")
        rank = len(source.shape)
        order = options.integers("order", least=0, most=rank - 1)
        order += [axis for axis in range(rank) if axis not in order]
        if len(order) != rank:
            raise options.error("order names an axis twice", "order")
        return FeatureMap(self._op("Transpose", source.tensor, perm=order), tuple(source.shape[axis] for axis in order))

    def _flatten(self, layer: Block, source: FeatureMap) -> FeatureMap:
        options = layer.block("flatten_param")
        start = _read_axis(options, source)
        end = _read_axis(options, source, "end_axis", default=-1) + 1
        shape = (*source.shape[:start], math.prod(source.shape[start:end]), *source.shape[end:])
        return self._reshape_to(options, source, shape)

    def _reshape(self, layer: Block, source: FeatureMap) -> FeatureMap:
        options = layer.block("reshape_param").block("shape")
        shape = options.integers("dim", least=-1)[: _MAX_AXES + 1]
        # A 0 copies the bottom's length, and a single -1 takes what is left.
        for axis, length in enumerate(source.shape[: len(shape)]):
            shape[axis] = shape[axis] or length
        inferred = math.prod(source.shape) // max(1, abs(math.prod(shape))) if shape.count(-1) == 1 else 0
        return self._reshape_to(options, source, tuple(inferred if length == -1 else length for length in shape))

    def _reshape_to(self, options: Block, source: FeatureMap, shape: tuple[int, ...]) -> FeatureMap:
        if math.prod(shape) != math.prod(source.shape) or not 1 <= len(shape) <= _MAX_AXES:
            raise options.error(f"the shape {list(source.shape)} cannot become {list(shape)}")
        return FeatureMap(self._op("Reshape", source.tensor, shape), shape)

    def _concat(self, layer: Block, parts: list[FeatureMap]) -> FeatureMap:
        axis = _read_axis(layer.block("concat_param"), parts[0])
        if len({(len(part.shape), part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
            raise layer.error(f"its bottoms differ in shape: {[list(part.shape) for part in parts[:9]]}", "bottom")
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return FeatureMap(self._op("Concat", *(part.tensor for part in parts), axis=axis), tuple(shape))

    def _eltwise(self, layer: Block, parts: list[FeatureMap]) -> FeatureMap:
        options = layer.block("eltwise_param")
        op_type = _ELTWISE_OPS.get(options.text("operation", "SUM"))
        coefficients = options.numbers("coeff") if op_type == "Add" else []
        if op_type is None or len(coefficients) not in (0, len(parts)) or len({part.shape for part in parts}) > 1:
            raise layer.error("Eltwise takes SUM, PROD or MAX, bottoms of one shape, and a coeff for each or none")

        def term(index: int) -> str:
            if coefficients and coefficients[index] != 1:
                return self._op("Mul", parts[index].tensor, coefficients[index])
            return parts[index].tensor

        result = term(0)
        for index in range(1, len(parts)):
            result = self._op(op_type, result, term(index))
        return FeatureMap(result, parts[0].shape)


def check_is_image(layer: Block, source: FeatureMap) -> None:
    """Raise InputError unless the layer's bottom is [1, channels, height, width]."""
    if len(source.shape) != 4 or source.shape[0] != 1:
        raise layer.error(f"its bottom must be [1, channels, height, width], not {list(source.shape)}", "bottom")


def _read_axis(options: Block, source: FeatureMap, key: str = "axis", default: int = 1) -> int:
    """Read an axis, and return it counted from the front."""
    rank = len(source.shape)
    return options.integer(key, default, least=-rank, most=rank - 1) % rank


def _read_pair(options: Block, key: str, default: int, least: int = 1) -> list[int]:
    """Read a value for y and one for x. Caffe takes one for both, a list of two, or keys that end in _h and _w."""
    values = options.integers(key, least, _MAX_WINDOW) or [default]
    if len(values) > 2:
        raise options.error(f"{key} takes one value or two", key)
    stem = key.removesuffix("_size")
    return [
        options.integer(f"{stem}_h", values[0], least, _MAX_WINDOW),
        options.integer(f"{stem}_w", values[-1], least, _MAX_WINDOW),
    ]


def _read_window(options: Block) -> _Window:
    kernel = _read_pair(options, "kernel_size", 0)
    if not all(kernel):
        raise options.error("kernel_size is missing")
    return _Window(kernel, strides=_read_pair(options, "stride", 1), pads=_read_pair(options, "pad", 0, least=0))
