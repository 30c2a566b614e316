"""The importer for Darknet's .cfg and .weights."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .builder import Builder
from .darknet_cfg import Section, read_cfg
from .descriptor import Descriptor, Input
from .model import Model, canvas_of, close_graph, corners, normalise

_EPSILON = 1e-6
# Options that only training reads.
_TRAINING = frozenset(
    {
        *("beta_nms", "cls_normalizer", "counters_per_class", "focal_loss", "ignore_thresh", "iou_loss"),
        *("iou_normalizer", "iou_thresh", "jitter", "label_smooth_eps", "learning_rate", "max", "max_delta"),
        *("obj_normalizer", "objectness_smooth", "probability", "random", "resize", "stopbackward", "truth_thresh"),
    }
)


@dataclass(frozen=True)
class _Map:
    """A layer's output."""

    tensor: str
    channels: int
    height: int
    width: int


class _Weights:
    """The numbers of a .weights file, handed out in order."""

    def __init__(self, path: Path) -> None:
        data = path.read_bytes()
        major, minor = struct.unpack_from("<2i", data.ljust(8, b"\0"))
        # The count of images seen grew from 4 bytes to 8 in version 0.2.
        self._offset = 20 if major * 10 + minor >= 2 else 16
        self._data = data

    def take(self, *shape: int) -> NDArray[np.float32]:
        count, start = math.prod(shape), self._offset
        self._offset += 4 * count
        if self._offset > len(self._data):
            # Reading goes on, so that the error can give the size that the whole cfg needs.
            return np.zeros((1,) * len(shape), np.float32)
        return np.frombuffer(self._data, "<f4", count, start).reshape(shape)

    def check_used_up(self, cfg: Path) -> None:
        if self._offset != len(self._data):
            raise InputError(
                f"it has {len(self._data)} bytes, but {cfg.name} needs {self._offset}; "
                "the file is cut off or belongs to another cfg"
            )


class _Network:
    """Builds the graph, one section at a time."""

    def __init__(self, weights: _Weights, form: Input) -> None:
        self.builder = Builder()
        self.canvas = canvas_of(form)
        self.boxes: list[str] = []
        self.scores: list[str] = []
        self.class_count = 0
        self._weights = weights
        self._image = _Map(normalise(self.builder, form), 3, self.canvas.size[1], self.canvas.size[0])
        self._layers: list[_Map] = []

    def add(self, section: Section) -> None:
        layers = {
            "convolutional": self._convolutional,
            "maxpool": self._maxpool,
            "route": self._route,
            "shortcut": self._shortcut,
            "upsample": self._upsample,
            "dropout": lambda _, source: source,
            "yolo": self._yolo,
        }
        if section.kind not in layers:
            raise section.error(f"[{section.kind}] is not supported; supported are {', '.join(layers)}")
        layer = layers[section.kind](section, self._layers[-1] if self._layers else self._image)
        section.refuse_unread(_TRAINING)
        if min(layer.height, layer.width) < 1:
            raise section.error("the input size is too small for this layer")
        self._layers.append(layer)

    def _earlier(self, section: Section, key: str) -> list[_Map]:
        indices = section.numbers(key)
        if not all(index.is_integer() and -len(self._layers) <= index < len(self._layers) for index in indices):
            raise section.error(f"{key} must name layers before this one, which is number {len(self._layers)}", key)
        return [self._layers[int(index)] for index in indices]

    def _activate(self, section: Section, tensor: str, default: str) -> str:
        activation = section.text("activation", default)
        if activation == "leaky":
            return self.builder.op("LeakyRelu", tensor, alpha=0.1)
        if activation != "linear":
            raise section.error(f"activation {activation} is not supported; supported are leaky, linear", "activation")
        return tensor

    def _convolutional(self, section: Section, source: _Map) -> _Map:
        filters, size, stride, groups = (section.whole(key, 1) for key in ("filters", "size", "stride", "groups"))
        pad = section.whole("padding", 0, least=0)
        if section.whole("pad", 0, least=0):
            pad = size // 2
        if source.channels % groups or filters % groups:
            raise section.error(f"groups must divide {source.channels} channels and {filters} filters", "groups")
        bias = self._weights.take(filters)
        normalised = section.whole("batch_normalize", 0, least=0)
        statistics = [self._weights.take(filters) for _ in range(3 if normalised else 0)]
        inputs = [source.tensor, self._weights.take(filters, source.channels // groups, size, size)]
        geometry: dict[str, Any] = {"strides": [stride] * 2, "pads": [pad] * 4, "group": groups}
        if normalised:
            scale, mean, variance = statistics
            tensor = self.builder.op("Conv", *inputs, **geometry)
            tensor = self.builder.op("BatchNormalization", tensor, scale, bias, mean, variance, epsilon=_EPSILON)
        else:
            tensor = self.builder.op("Conv", *inputs, bias, **geometry)
        height, width = ((side + 2 * pad - size) // stride + 1 for side in (source.height, source.width))
        return _Map(self._activate(section, tensor, "logistic"), filters, height, width)

    def _maxpool(self, section: Section, source: _Map) -> _Map:
        stride = section.whole("stride", 1)
        size = section.whole("size", stride)
        pad = section.whole("padding", size - 1, least=0)
        pads = [pad // 2] * 2 + [pad - pad // 2] * 2
        tensor = self.builder.op("MaxPool", source.tensor, kernel_shape=[size] * 2, strides=[stride] * 2, pads=pads)
        height, width = ((side + pad - size) // stride + 1 for side in (source.height, source.width))
        return _Map(tensor, source.channels, height, width)

    def _route(self, section: Section, _: _Map) -> _Map:
        parts = self._earlier(section, "layers")
        if len({(part.height, part.width) for part in parts}) > 1:
            raise section.error("the layers differ in size; width and height must be multiples of 32", "layers")
        tensor = self.builder.op("Concat", *(part.tensor for part in parts), axis=1)
        return _Map(tensor, sum(part.channels for part in parts), parts[0].height, parts[0].width)

    def _shortcut(self, section: Section, source: _Map) -> _Map:
        tensor, shape = source.tensor, (source.channels, source.height, source.width)
        for other in self._earlier(section, "from"):
            if (other.channels, other.height, other.width) != shape:
                raise section.error("a shortcut between layers of different shapes is not supported", "from")
            tensor = self.builder.op("Add", tensor, other.tensor)
        return _Map(self._activate(section, tensor, "linear"), *shape)

    def _upsample(self, section: Section, source: _Map) -> _Map:
        stride = section.whole("stride", 2)
        scales = np.array([1, 1, stride, stride], np.float32)
        tensor = self.builder.op(
            "Resize", source.tensor, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
        return _Map(tensor, source.channels, source.height * stride, source.width * stride)

    def _yolo(self, section: Section, source: _Map) -> _Map:
        builder, classes, count = self.builder, section.whole("classes", 20), section.whole("num", 1)
        anchors, mask = section.numbers("anchors"), section.numbers("mask", ",".join(map(str, range(count))))
        if len(anchors) != 2 * count or not set(mask) <= set(range(count)):
            raise section.error(f"num={count} needs {2 * count} anchors and a mask from 0 to {count - 1}", "anchors")
        if source.channels != (filters := len(mask) * (5 + classes)):
            raise section.error(f"classes={classes} needs filters={filters} in the layer before, not {source.channels}")
        if self.class_count not in (0, classes):
            raise section.error(f"classes={classes}, but an earlier [yolo] has {self.class_count}", "classes")
        if section.text("nms_kind", "default") not in ("default", "greedynms"):
            raise section.error("only the default nms_kind and greedynms are supported", "nms_kind")
        self.class_count = classes
        reach = section.numbers("scale_x_y", "1")[0]
        rows, columns, slots = np.indices((source.height, source.width, len(mask))).reshape(3, -1)
        cells = np.stack([columns, rows], axis=1) - (reach - 1) / 2
        priors = np.reshape(anchors, (-1, 2))[np.array(mask, int)[slots]]
        strides = np.divide(self.canvas.size, (source.width, source.height))

        raw = builder.op("Reshape", builder.op("Transpose", source.tensor, perm=[0, 2, 3, 1]), [-1, 5 + classes])
        squashed = builder.op("Sigmoid", raw)
        offsets = builder.op("Mul", builder.cut(squashed, 0, 2), reach)
        centres = builder.op("Mul", builder.op("Add", offsets, cells), strides)
        sizes = builder.op("Mul", builder.op("Exp", builder.cut(raw, 2, 4)), priors)
        self.boxes.append(corners(builder, centres, sizes))
        self.scores.append(builder.op("Mul", builder.cut(squashed, 5, 5 + classes), builder.cut(squashed, 4, 5)))
        return source


def import_darknet(descriptor: Descriptor) -> Model:
    """Build the graph that a cfg describes, with the weights in it."""
    cfg = Path(descriptor.config or "")
    net, *sections = read_cfg(cfg)
    if net.whole("channels", 3) != 3:
        raise net.error("only colour input (channels=3) is supported", "channels")
    if net.whole("letter_box", 0, least=0) and descriptor.input.resize is None:
        raise net.error("letter_box is not supported; set input.resize in a descriptor", "letter_box")
    if descriptor.input.resize == "short_side" or descriptor.head not in (None, "darknet"):
        raise InputError("a Darknet model has the head darknet and a fixed input size")
    form = descriptor.input.over(Input(size=(net.whole("width"), net.whole("height")), std=(255,) * 3, pad=127))
    weights = _Weights(Path(descriptor.weights))
    network = _Network(weights, form)
    for section in sections:
        network.add(section)
    if not network.boxes:
        raise InputError(f"{cfg.name} has no [yolo] section, so it is not a detector")
    weights.check_used_up(cfg)
    boxes, scores = (network.builder.op("Concat", *parts, axis=0) for parts in (network.boxes, network.scores))
    return Model(close_graph(network.builder, network.canvas, boxes, scores), network.canvas, network.class_count, 0.45)
