"""The importer for DETR with a ResNet backbone, from the safetensors that the Hugging Face hub keeps."""

import math
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper
from safetensors import SafetensorError
from safetensors.numpy import load_file

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec, settle
from jsk_dl_perception.models.heads.base import corners_of, in_pixels
from jsk_dl_perception.models.heads.detr import IMAGENET, SHORT_SIDE, foreground, softmax_scores
from jsk_dl_perception.models.model import EXTENT, Model, finish_graph, make_canvas, normalise

_BACKBONE = "model.backbone.conv_encoder.model"
_WIDTH = 256
_HEADS = 8
_STRIDE = 32


class _Detr:
    """The network's parts. Sequences are [length, 256], since the batch is always one.

    With `side`, the frame lies in the corner of a square of that side. All outside it is zeroed before each window
    that could reach it and is left out of attention, so the result is that of the frame alone.
    """

    def __init__(self, weights: dict[str, NDArray[Any]], side: int | None) -> None:
        self.builder = Builder()
        self._op = self.builder.op
        self._weights = weights
        self._side = side

    def _inside(self, stride: int, axis: int) -> str:
        """1 for each row (axis 2) or column (axis 3) of a map that starts inside the frame, and 0 for the others."""
        starts = np.arange(0, self._side or 0, stride, dtype=np.float32).reshape(-1, *[1] * (3 - axis))
        return self._op("Clip", self._op("Sub", self.builder.slice(EXTENT, 3 - axis, 4 - axis, 0), starts), 0.0, 1.0)

    def _masked(self, x: str, stride: int) -> str:
        for axis in (2, 3) if self._side else ():
            x = self._op("Mul", x, self._inside(stride, axis))
        return x

    def weight(self, name: str) -> NDArray[np.float32]:
        if name not in self._weights:
            raise InputError(f"it has no tensor {name}; of safetensors files only DETR with a ResNet can be run")
        return self._weights[name].astype(np.float32, copy=False)

    def _numbered(self, prefix: str) -> list[str]:
        names = (f"{prefix}.{index}" for index in count())
        return list(takewhile(lambda name: any(key.startswith(name + ".") for key in self._weights), names))

    def _conv(self, x: str, conv: str, norm: str, stride: int = 1) -> str:
        kernel = self.weight(f"{conv}.weight")
        x = self._op("Conv", x, kernel, strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)
        statistics = (self.weight(f"{norm}.{part}") for part in ("weight", "bias", "running_mean", "running_var"))
        return self._op("BatchNormalization", x, *statistics)

    def backbone(self, x: str) -> str:
        x = self._op("Relu", self._conv(self._masked(x, 1), f"{_BACKBONE}.conv1", f"{_BACKBONE}.bn1", 2))
        x = self._op("MaxPool", self._masked(x, 2), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage in range(1, 5):
            for index, block in enumerate(self._numbered(f"{_BACKBONE}.layer{stage}")):
                stride = 2 if stage > 1 and index == 0 else 1
                y = self._op("Relu", self._conv(x, f"{block}.conv1", f"{block}.bn1"))
                y = self._masked(y, (2 << stage) // stride)
                y = self._op("Relu", self._conv(y, f"{block}.conv2", f"{block}.bn2", stride))
                if index == 0:
                    x = self._conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
                x = self._op("Relu", self._op("Add", self._conv(y, f"{block}.conv3", f"{block}.bn3"), x))
        return self._op("Conv", x, *(self.weight(f"model.input_projection.{part}") for part in ("weight", "bias")))

    def _positions(self, ones: str) -> str:
        """The sine embedding of each cell's row and column, counted from 1 and scaled to a full turn."""
        half = _WIDTH // 2
        frequencies = 2 * math.pi / 10000 ** (np.arange(half) // 2 * 2 / half)
        # A cosine is a sine a quarter turn on, which spares interleaving the two.
        phases = np.arange(half) % 2 * math.pi / 2
        parts = []
        for axis in (2, 3):
            counted = self._op("CumSum", ones, np.int64(axis))
            inside = self._op("Mul", ones, self._inside(_STRIDE, axis)) if self._side else ones
            share = self._op("Reshape", self._op("Div", counted, self.builder.reduce("Sum", inside, axis)), [-1, 1])
            parts.append(self._op("Sin", self._op("Add", self._op("Mul", share, frequencies), phases)))
        return self._op("Concat", *parts, axis=1)

    def linear(self, x: str, name: str) -> str:
        return self._op("Gemm", x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"), transB=1)

    def _norm(self, x: str, name: str) -> str:
        return self._op("LayerNormalization", x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"))

    def _attend(self, x: str, name: str, queries: str, keys: str, values: str, outside: str | None) -> str:
        def split(tensor: str, part: str, order: list[int]) -> str:
            heads = self._op("Reshape", self.linear(tensor, f"{name}.{part}_proj"), [-1, _HEADS, _WIDTH // _HEADS])
            return self._op("Transpose", heads, perm=order)

        scaled = self._op("Mul", split(queries, "q", [1, 0, 2]), (_WIDTH // _HEADS) ** -0.5)
        logits = self._op("MatMul", scaled, split(keys, "k", [1, 2, 0]))
        shares = self._op("Softmax", self._op("Add", logits, outside) if outside else logits, axis=-1)
        mixed = self._op("Transpose", self._op("MatMul", shares, split(values, "v", [1, 0, 2])), perm=[1, 0, 2])
        result = self.linear(self._op("Reshape", mixed, [-1, _WIDTH]), f"{name}.out_proj")
        return self._norm(self._op("Add", x, result), f"{name}_layer_norm")

    def _self_attend(self, x: str, layer: str, positions: str, outside: str | None = None) -> str:
        placed = self._op("Add", x, positions)
        return self._attend(x, f"{layer}.self_attn", placed, placed, x, outside)

    def _feed_forward(self, x: str, layer: str) -> str:
        result = self.linear(self._op("Relu", self.linear(x, f"{layer}.fc1")), f"{layer}.fc2")
        return self._norm(self._op("Add", x, result), f"{layer}.final_layer_norm")

    def transformer(self, features: str) -> str:
        cells = self._op("Shape", self.builder.slice(features, 0, 1))
        ones = self._op("ConstantOfShape", cells, value=helper.make_tensor("", TensorProto.FLOAT, [1], [1]))
        positions = self._positions(ones)
        outside = None
        if self._side:
            outside = self._op("Reshape", self._op("Mul", self._op("Sub", self._masked(ones, _STRIDE), 1.0), 1e9), [-1])
        memory = self._op("Transpose", self._op("Reshape", features, [_WIDTH, -1]))
        for layer in self._numbered("model.encoder.layers"):
            memory = self._feed_forward(self._self_attend(memory, layer, positions, outside), layer)
        keys = self._op("Add", memory, positions)
        embeddings = self.weight("model.query_position_embeddings.weight")
        queries = self.builder.constant(embeddings)
        x = self.builder.constant(np.zeros_like(embeddings))
        for layer in self._numbered("model.decoder.layers"):
            x = self._self_attend(x, layer, queries)
            x = self._attend(x, f"{layer}.encoder_attn", self._op("Add", x, queries), keys, memory, outside)
            x = self._feed_forward(x, layer)
        return self._norm(x, "model.decoder.layernorm")


def _graph(weights: dict[str, NDArray[Any]], form: InputSpec, classes: range, side: int | None) -> onnx.ModelProto:
    network = _Detr(weights, side)
    builder = network.builder
    op = network.builder.op
    decoded = network.transformer(network.backbone(normalise(builder, form)))
    scores = softmax_scores(builder, network.linear(decoded, "class_labels_classifier"), classes)
    for index in range(3):
        decoded = op("Relu" if index < 2 else "Sigmoid", network.linear(decoded, f"bbox_predictor.layers.{index}"))
    boxes = corners_of(builder, decoded)
    canvas = make_canvas(form)
    if side is None:
        return finish_graph(builder, canvas, in_pixels(builder, boxes), scores)
    square = Canvas((side, side), canvas.channels, "stretch", canvas.pad)
    graph = finish_graph(builder, square, op("Mul", boxes, op("Concat", EXTENT, EXTENT, axis=0)), scores)
    graph.graph.input.append(helper.make_tensor_value_info(EXTENT, TensorProto.FLOAT, [2]))
    return graph


def import_detr(descriptor: Descriptor) -> Model:
    """Build DETR's graph around the file's tensors."""
    provenance = settle(descriptor, "detr", InputSpec(), SHORT_SIDE.over(IMAGENET), flexible=True)
    try:
        weights = load_file(descriptor.weights)
    except (SafetensorError, TypeError) as error:
        raise InputError(f"it is cut off or no safetensors file ({error}); download it again") from None
    columns = _Detr(weights, None).weight("class_labels_classifier.bias").size
    classes = foreground(columns - 1, descriptor.class_count)
    canvas = make_canvas(provenance.input)
    build = partial(_graph, weights, provenance.input, classes)
    padded = partial(build, max(canvas.size)) if canvas.resize == "short_side" else None
    provenance = provenance.with_from_file(["nms_thresh"])
    return Model(build(None), canvas, len(classes), 1.0, provenance=provenance, padded=padded)
