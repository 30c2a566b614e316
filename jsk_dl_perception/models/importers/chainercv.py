"""The importer for Chainer's snapshots, and ChainerCV's SSD. A snapshot holds only weights, not its network."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec, resolve_input
from jsk_dl_perception.models.importers.building_blocks import (
    FeatureMap,
    Priors,
    ceil_pooling_geometry,
    convolved_length,
    decode_offsets,
    grid_priors,
    input_feature_map,
    rows_per_anchor,
    squared_norm,
)
from jsk_dl_perception.models.importers.chainer_rcnn import RCNNS, import_rcnn
from jsk_dl_perception.models.importers.npz import NpzReader, check_class_count
from jsk_dl_perception.models.model import Decoded, Model, build_model, make_canvas

_FIRST_ARRAY = "extractor/conv1_1/W"
_ASSUMED_INPUT = InputSpec(mean=(123, 117, 104))
_VARIANCES = np.array([[0.1, 0.1, 0.2, 0.2]])
_NORM_EPSILON = 1e-5


class _Conv(NamedTuple):
    filters: int
    kernel: int = 3
    stride: int = 1
    pad: int = 1
    dilation: int = 1


@dataclass(frozen=True)
class _Variant:
    """SSD300 or SSD512."""

    input_side: int
    #: The second convolution of each block after VGG.
    extra_blocks: tuple[_Conv, ...]
    #: For each feature map with a head: the distance of its cells, its priors' size, and their widest aspect ratio.
    steps: tuple[int, ...]
    prior_sizes: tuple[float, ...]
    max_aspect_ratios: tuple[int, ...]


# Each block's filters and number of convolutions.
_VGG16 = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
_HALVING = _Conv(256, stride=2)
_SSD300 = _Variant(
    input_side=300,
    extra_blocks=(_Conv(512, stride=2), _HALVING, _Conv(256, pad=0), _Conv(256, pad=0)),
    steps=(8, 16, 32, 64, 100, 300),
    prior_sizes=(30, 60, 111, 162, 213, 264, 315),
    max_aspect_ratios=(2, 3, 3, 3, 2, 2),
)
_SSD512 = _Variant(
    input_side=512,
    extra_blocks=(_Conv(512, stride=2), _HALVING, _HALVING, _HALVING, _Conv(256, kernel=4)),
    steps=(8, 16, 32, 64, 128, 256, 512),
    prior_sizes=(35.84, 76.8, 153.6, 230.4, 307.2, 384.0, 460.8, 537.6),
    max_aspect_ratios=(2, 3, 3, 3, 3, 2, 2),
)


def import_chainercv(descriptor: Descriptor) -> Model:
    """Build the network around a snapshot's arrays. The name of its first layer tells which network it is."""
    with open(descriptor.weights, "rb") as file:
        archive = NpzReader(file)
        for network in RCNNS:
            if (prefix := archive.prefix_of(network.first_array)) is not None:
                return import_rcnn(descriptor, network, archive, prefix)
        if (prefix := archive.prefix_of(_FIRST_ARRAY)) is not None:
            return _import_ssd(descriptor, archive, prefix)
    raise InputError(
        "its arrays are those of no known network; of .npz files only ChainerCV's SSD300 and SSD512, its Faster R-CNN "
        "with VGG-16, its FPN models and chainer-mask-rcnn's ResNets can be run"
    )


def _import_ssd(descriptor: Descriptor, archive: NpzReader, prefix: str) -> Model:
    builder = Builder()
    network = _Ssd(builder, archive, prefix)
    side = network.variant.input_side
    provenance = resolve_input(descriptor, "chainercv_ssd", InputSpec(size=(side, side)), _ASSUMED_INPUT)
    canvas = make_canvas(provenance.input, float_resize=True)
    if canvas.size != (side, side):
        raise InputError(f"its input size is fixed at {side}, but input.size is {list(canvas.size)}")
    features = network.add_extractor(input_feature_map(builder, provenance.input))
    return build_model(builder, canvas, network.add_multibox(features), provenance)


class _Ssd:
    """Adds the layers of the SSD in a snapshot to a graph. Raises InputError for a snapshot of another network."""

    def __init__(self, builder: Builder, archive: NpzReader, prefix: str) -> None:
        self._builder = builder
        self._op = builder.op
        self._archive = archive
        self._prefix = prefix
        self.variant = _SSD512 if f"{self._prefix}extractor/conv12_1/W" in archive.names else _SSD300
        # The first head scores the classes and the background for each prior of a cell.
        first_head_filters = math.prod(archive.shape(f"{self._prefix}multibox/conf/0/b"))
        self._class_count = check_class_count(first_head_filters // self._priors_per_cell(0) - 1)

    def add_extractor(self, x: FeatureMap) -> list[FeatureMap]:
        """Add VGG-16 and the blocks after it, and return the feature maps that have a head."""
        features = []
        for block, (filters, conv_count) in enumerate(_VGG16, 1):
            for index in range(1, conv_count + 1):
                x = self._conv_relu(x, f"conv{block}_{index}", _Conv(filters))
            if block == 4:
                features.append(self._l2_normalise(x, "norm4"))
            is_last = block == len(_VGG16)
            x = (
                self._max_pool(x, kernel=3, stride=1, pad=1)
                if is_last
                else self._max_pool(x, kernel=2, stride=2, pad=0)
            )
        x = self._conv_relu(x, "conv6", _Conv(1024, pad=6, dilation=6))
        x = self._conv_relu(x, "conv7", _Conv(1024, kernel=1, pad=0))
        features.append(x)
        for block, conv in enumerate(self.variant.extra_blocks, 8):
            x = self._conv_relu(x, f"conv{block}_1", _Conv(conv.filters // 2, kernel=1, pad=0))
            x = self._conv_relu(x, f"conv{block}_2", conv)
            features.append(x)
        return features

    def add_multibox(self, features: list[FeatureMap]) -> Decoded:
        """Add the heads, and the decoding of their offsets and logits."""
        offsets = self._predictions(features, "loc", 4)
        # ChainerCV puts y before x.
        centre_offsets = self._op("Gather", offsets, [1, 0], axis=1)
        size_offsets = self._op("Gather", offsets, [3, 2], axis=1)
        boxes = decode_offsets(self._builder, centre_offsets, size_offsets, self._priors(features), _VARIANCES)
        columns = 1 + self._class_count
        scores = self._op("Softmax", self._predictions(features, "conf", columns), axis=1)
        return Decoded(boxes, self._builder.slice(scores, 1, columns), self._class_count, nms_thresh=0.45)

    def _conv(self, x: FeatureMap, name: str, conv: _Conv) -> FeatureMap:
        filters, kernel, stride, pad, dilation = conv
        weights = self._archive.read(f"{self._prefix}{name}/W", filters, x.channels, kernel, kernel)
        bias = self._archive.read(f"{self._prefix}{name}/b", filters)
        tensor = self._op(
            "Conv", x.tensor, weights, bias, strides=[stride] * 2, pads=[pad] * 4, dilations=[dilation] * 2
        )
        spatial_shape = [convolved_length(length, kernel, stride, pad, dilation) for length in x.spatial_shape]
        return FeatureMap(tensor, (1, filters, *spatial_shape))

    def _conv_relu(self, x: FeatureMap, name: str, conv: _Conv) -> FeatureMap:
        x = self._conv(x, f"extractor/{name}", conv)
        return FeatureMap(self._op("Relu", x.tensor), x.shape)

    def _max_pool(self, x: FeatureMap, kernel: int, stride: int, pad: int) -> FeatureMap:
        spatial_shape, end_pads = ceil_pooling_geometry(x, [kernel] * 2, [stride] * 2, [pad] * 2)
        pads = [pad, pad, *end_pads]
        tensor = self._op("MaxPool", x.tensor, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=pads)
        return FeatureMap(tensor, (1, x.channels, *spatial_shape))

    def _l2_normalise(self, x: FeatureMap, name: str) -> FeatureMap:
        norm = self._op("Add", self._op("Sqrt", squared_norm(self._builder, x.tensor)), _NORM_EPSILON)
        scale = self._archive.read(f"{self._prefix}extractor/{name}/scale", x.channels).reshape(1, -1, 1, 1)
        return FeatureMap(self._op("Mul", self._op("Div", x.tensor, norm), scale), x.shape)

    def _predictions(self, features: list[FeatureMap], head: str, columns: int) -> str:
        """Add the `loc` or the `conf` convolution of each feature map, and return one row for each prior."""
        parts = []
        for level, x in enumerate(features):
            output = self._conv(x, f"multibox/{head}/{level}", _Conv(self._priors_per_cell(level) * columns))
            parts.append(rows_per_anchor(self._builder, output.tensor, columns))
        return self._op("Concat", *parts, axis=0)

    def _priors_per_cell(self, level: int) -> int:
        return len(self._prior_sizes(level))

    def _prior_sizes(self, level: int) -> list[tuple[float, float]]:
        """Return the width and height of a cell's priors: two squares, then a wide and a tall one for each ratio."""
        side, next_side = self.variant.prior_sizes[level : level + 2]
        between = math.sqrt(side * next_side)
        sizes = [(side, side), (between, between)]
        for ratio in range(2, self.variant.max_aspect_ratios[level] + 1):
            root = math.sqrt(ratio)
            sizes += [(side * root, side / root), (side / root, side * root)]
        return sizes

    def _priors(self, features: list[FeatureMap]) -> Priors:
        levels = []
        for level, (x, step) in enumerate(zip(features, self.variant.steps, strict=True)):
            levels.append(
                grid_priors(x.spatial_shape, (step, step), offset=0.5, sizes=np.array(self._prior_sizes(level)))
            )
        return np.vstack(levels)
