"""The layers of a Caffe network that compute a tensor."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.importers.building_blocks import FeatureMap, pooled_sides, squared_length
from jsk_dl_perception.models.importers.caffe.caffemodel import Caffemodel
from jsk_dl_perception.models.prototxt import Block

_MOST_AXES = 8


class Layers:
    """`kinds` has a method for each type of layer with one bottom, and `joins` for each with several."""

    def __init__(self, builder: Builder, weights: Caffemodel) -> None:
        self.kinds: dict[str, Callable[[Block, FeatureMap], FeatureMap]] = {
            # The other two are what forks call a convolution with one group for each channel.
            **dict.fromkeys(("Convolution", "ConvolutionDepthwise", "DepthwiseConvolution"), self._convolution),
            **dict.fromkeys(("Dropout", "Split"), lambda _, source: source),
            "Pooling": self._pooling,
            "BatchNorm": self._batch_norm,
            "Scale": self._scale,
            "Normalize": self._normalize,
            "ReLU": self._relu,
            "ReLU6": lambda _, source: FeatureMap(self._op("Clip", source.tensor, 0.0, 6.0), source.shape),
            "Sigmoid": lambda _, source: FeatureMap(self._op("Sigmoid", source.tensor), source.shape),
            "Softmax": self._softmax,
            "Permute": self._permute,
            "Flatten": self._flatten,
            "Reshape": self._reshape,
        }
        self.joins: dict[str, Callable[[Block, list[FeatureMap]], FeatureMap]] = {
            "Concat": self._concat,
            "Eltwise": self._eltwise,
        }
        self._builder = builder
        self._op = builder.op
        self._weights = weights

    def _blobs(self, layer: Block, source: FeatureMap, *shapes: tuple[int, ...]) -> list[NDArray[np.float32]]:
        check_is_image(layer, source)
        try:
            return self._weights.take(layer.text("name"), *shapes)
        except LookupError as found:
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
        kernel, strides, pads = _window(options)
        gaps = _pair(options, "dilation", 1)
        shapes = [(filters, source.channels // groups, *kernel), (filters,)][: 1 + options.flag("bias_term", True)]
        blobs = self._blobs(layer, source, *shapes)
        tensor = self._op("Conv", source.tensor, *blobs, strides=strides, pads=pads * 2, dilations=gaps, group=groups)
        axes = zip(source.spatial_shape, kernel, strides, pads, gaps, strict=True)
        sides = ((side + 2 * pad - gap * (size - 1) - 1) // stride + 1 for side, size, stride, pad, gap in axes)
        return FeatureMap(tensor, (1, filters, *sides))

    def _pooling(self, layer: Block, source: FeatureMap) -> FeatureMap:
        check_is_image(layer, source)
        options = layer.block("pooling_param")
        kind = {"MAX": "MaxPool", "AVE": "AveragePool"}.get(options.text("pool", "MAX"))
        if kind is None:
            raise options.error("pool must be MAX or AVE", "pool")
        whole = options.flag("global_pooling", False)
        kernel, strides, pads = (list(source.spatial_shape), [1, 1], [0, 0]) if whole else _window(options)
        sides, far = pooled_sides(source, kernel, strides, pads)
        if any(pad >= size for pad, size in zip(pads, kernel, strict=True)):
            raise options.error("pad must be smaller than the kernel", "pad")
        # Caffe's average counts the stated padding, but not what a last window reaches beyond that.
        counted: dict[str, Any] = {"count_include_pad": 1} if kind == "AveragePool" and any(pads) else {}
        if counted and any(end > pad for end, pad in zip(far, pads, strict=True)):
            raise options.error("a padded AVE pooling whose last window overhangs is not supported", "pad")
        tensor = self._op(kind, source.tensor, kernel_shape=kernel, strides=strides, pads=pads + far, **counted)
        return FeatureMap(tensor, (1, source.channels, *sides))

    def _batch_norm(self, layer: Block, source: FeatureMap) -> FeatureMap:
        options = layer.block("batch_norm_param")
        each = source.shape[1:2]
        if not options.flag("use_global_stats", True):
            raise options.error("use_global_stats: false is for training; take it out", "use_global_stats")
        # The first two are sums, and the third is the weight of all that went into them.
        mean, variance, count = self._blobs(layer, source, each, each, (1,))
        share = 1 / count.item() if count.item() else 0.0
        ones = np.ones(each, np.float32)
        statistics = ones, 0 * ones, mean * share, variance * share
        epsilon = options.number("eps", 1e-5, least=0)
        return FeatureMap(self._op("BatchNormalization", source.tensor, *statistics, epsilon=epsilon), source.shape)

    def _scale(self, layer: Block, source: FeatureMap) -> FeatureMap:
        options = layer.block("scale_param")
        for key in ("axis", "num_axes"):
            options.integer(key, 1, most=1)
        factor, *bias = self._blobs(layer, source, *[source.shape[1:2]] * (1 + options.flag("bias_term", False)))
        # Written as a batch norm, both engines fold it into the convolution before.
        zeros = np.zeros_like(factor)
        statistics = factor, bias[0] if bias else zeros, zeros, zeros + 1
        return FeatureMap(self._op("BatchNormalization", source.tensor, *statistics, epsilon=0.0), source.shape)

    def _normalize(self, layer: Block, source: FeatureMap) -> FeatureMap:
        options = layer.block("norm_param")
        (scale,) = self._blobs(layer, source, (1,) if options.flag("channel_shared", True) else source.shape[1:2])
        squares = squared_length(self._builder, source.tensor)
        if options.flag("across_spatial", True):
            squares = self._builder.reduce("Sum", self._builder.reduce("Sum", squares, 2), 3)
        length = self._op("Sqrt", self._op("Add", squares, options.number("eps", 1e-10, least=0)))
        return FeatureMap(
            self._op("Mul", self._op("Div", source.tensor, length), scale.reshape(1, -1, 1, 1)), source.shape
        )

    def _relu(self, layer: Block, source: FeatureMap) -> FeatureMap:
        slope = layer.block("relu_param").number("negative_slope", 0.0)
        tensor = self._op("LeakyRelu", source.tensor, alpha=slope) if slope else self._op("Relu", source.tensor)
        return FeatureMap(tensor, source.shape)

    def _softmax(self, layer: Block, source: FeatureMap) -> FeatureMap:
        return FeatureMap(
            self._op("Softmax", source.tensor, axis=axis_of(layer.block("softmax_param"), source)), source.shape
        )

    def _permute(self, layer: Block, source: FeatureMap) -> FeatureMap:
        options = layer.block("permute_param")
        rank = len(source.shape)
        order = options.integers("order", 0, rank - 1)
        order += [axis for axis in range(rank) if axis not in order]
        if len(order) != rank:
            raise options.error("order names an axis twice", "order")
        return FeatureMap(self._op("Transpose", source.tensor, perm=order), tuple(source.shape[axis] for axis in order))

    def _flatten(self, layer: Block, source: FeatureMap) -> FeatureMap:
        options = layer.block("flatten_param")
        first = axis_of(options, source)
        end = axis_of(options, source, "end_axis", -1) + 1
        shape = (*source.shape[:first], math.prod(source.shape[first:end]), *source.shape[end:])
        return self._reshaped(options, source, shape)

    def _reshape(self, layer: Block, source: FeatureMap) -> FeatureMap:
        options = layer.block("reshape_param").block("shape")
        asked = options.integers("dim", least=-1)[: _MOST_AXES + 1]
        sides = [side or (source.shape[axis:] or (0,))[0] for axis, side in enumerate(asked)]
        rest = math.prod(source.shape) // max(1, abs(math.prod(sides))) if sides.count(-1) == 1 else 0
        return self._reshaped(options, source, tuple(rest if side == -1 else side for side in sides))

    def _reshaped(self, options: Block, source: FeatureMap, shape: tuple[int, ...]) -> FeatureMap:
        if math.prod(shape) != math.prod(source.shape) or not 1 <= len(shape) <= _MOST_AXES:
            raise options.error(f"the shape {list(source.shape)} cannot become {list(shape)}")
        return FeatureMap(self._op("Reshape", source.tensor, shape), shape)

    def _concat(self, layer: Block, parts: list[FeatureMap]) -> FeatureMap:
        axis = axis_of(layer.block("concat_param"), parts[0])
        shape = parts[0].shape
        if len({(len(part.shape), part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
            raise layer.error(f"its bottoms differ in shape: {[list(part.shape) for part in parts[:9]]}", "bottom")
        tensor = self._op("Concat", *(part.tensor for part in parts), axis=axis)
        return FeatureMap(tensor, (*shape[:axis], sum(part.shape[axis] for part in parts), *shape[axis + 1 :]))

    def _eltwise(self, layer: Block, parts: list[FeatureMap]) -> FeatureMap:
        options = layer.block("eltwise_param")
        kind = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}.get(options.text("operation", "SUM"))
        factors = (options.numbers("coeff") if kind == "Add" else []) or [1.0] * len(parts)
        if kind is None or len(factors) != len(parts) or len({part.shape for part in parts}) > 1:
            raise layer.error("Eltwise takes SUM, PROD or MAX, bottoms of one shape, and a coeff for each or none")
        terms = (p.tensor if f == 1 else self._op("Mul", p.tensor, f) for p, f in zip(parts, factors, strict=True))
        return FeatureMap(reduce(lambda left, right: self._op(kind, left, right), terms), parts[0].shape)


def check_is_image(layer: Block, source: FeatureMap) -> None:
    """Raise unless the layer's bottom is [1, channels, height, width]."""
    if len(source.shape) != 4 or source.shape[0] != 1:
        raise layer.error(f"its bottom must be [1, channels, height, width], not {list(source.shape)}", "bottom")


def axis_of(options: Block, source: FeatureMap, key: str = "axis", default: int = 1) -> int:
    """An axis, counted from the front."""
    rank = len(source.shape)
    return options.integer(key, default, -rank, rank - 1) % rank


def _pair(options: Block, key: str, default: int) -> list[int]:
    """A value for the rows and one for the columns, in any of the three ways that Caffe takes them."""
    least = int(key != "pad")
    stem = key.removesuffix("_size")
    values = options.integers(key, least, 4096) or [default]
    if len(values) > 2:
        raise options.error(f"{key} takes one value or two", key)
    return [options.integer(f"{stem}_h", values[0], least, 4096), options.integer(f"{stem}_w", values[-1], least, 4096)]


def _window(options: Block) -> tuple[list[int], list[int], list[int]]:
    kernel = _pair(options, "kernel_size", 0)
    if not all(kernel):
        raise options.error("kernel_size is missing")
    return kernel, _pair(options, "stride", 1), _pair(options, "pad", 0)
