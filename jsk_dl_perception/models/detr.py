"""The importer for DETR with a ResNet backbone, from the safetensors that the Hugging Face hub keeps."""

import math
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from ..errors import InputError
from .builder import Builder
from .descriptor import Descriptor, Input
from .model import PIXELS, Model, canvas_of, close_graph, corners, normalise

_INPUT = Input(size=(1333, 800), mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375), resize="short_side")
_BACKBONE = "model.backbone.conv_encoder.model"
_WIDTH, _HEADS = 256, 8


class _Detr:
    """The network's parts. Sequences are [length, 256], since the batch is always one."""

    def __init__(self, weights: dict[str, NDArray[Any]]) -> None:
        self.builder = Builder()
        self._op = self.builder.op
        self._weights = weights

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
        x = self._op("Relu", self._conv(x, f"{_BACKBONE}.conv1", f"{_BACKBONE}.bn1", 2))
        x = self._op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage in range(1, 5):
            for index, block in enumerate(self._numbered(f"{_BACKBONE}.layer{stage}")):
                stride = 2 if stage > 1 and index == 0 else 1
                y = self._op("Relu", self._conv(x, f"{block}.conv1", f"{block}.bn1"))
                y = self._op("Relu", self._conv(y, f"{block}.conv2", f"{block}.bn2", stride))
                if index == 0:
                    x = self._conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
                x = self._op("Relu", self._op("Add", self._conv(y, f"{block}.conv3", f"{block}.bn3"), x))
        return self._op("Conv", x, *(self.weight(f"model.input_projection.{part}") for part in ("weight", "bias")))

    def _positions(self, features: str) -> str:
        """The sine embedding of each cell's row and column, counted from 1 and scaled to a full turn."""
        half = _WIDTH // 2
        frequencies = 2 * math.pi / 10000 ** (np.arange(half) // 2 * 2 / half)
        # A cosine is a sine a quarter turn on, which spares interleaving the two.
        phases = np.arange(half) % 2 * math.pi / 2
        ones = self._op("Add", self._op("Mul", self.builder.cut(features, 0, 1), 0.0), 1.0)
        parts = []
        for axis in (2, 3):
            counted = self._op("CumSum", ones, np.int64(axis))
            share = self._op("Reshape", self._op("Div", counted, self.builder.largest(counted, axis)), [-1, 1])
            parts.append(self._op("Sin", self._op("Add", self._op("Mul", share, frequencies), phases)))
        return self._op("Concat", *parts, axis=1)

    def linear(self, x: str, name: str) -> str:
        return self._op("Gemm", x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"), transB=1)

    def _norm(self, x: str, name: str) -> str:
        return self._op("LayerNormalization", x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"))

    def _attend(self, x: str, name: str, queries: str, keys: str, values: str) -> str:
        def split(tensor: str, part: str, order: list[int]) -> str:
            heads = self._op("Reshape", self.linear(tensor, f"{name}.{part}_proj"), [-1, _HEADS, _WIDTH // _HEADS])
            return self._op("Transpose", heads, perm=order)

        scaled = self._op("Mul", split(queries, "q", [1, 0, 2]), (_WIDTH // _HEADS) ** -0.5)
        shares = self._op("Softmax", self._op("MatMul", scaled, split(keys, "k", [1, 2, 0])), axis=-1)
        mixed = self._op("Transpose", self._op("MatMul", shares, split(values, "v", [1, 0, 2])), perm=[1, 0, 2])
        result = self.linear(self._op("Reshape", mixed, [-1, _WIDTH]), f"{name}.out_proj")
        return self._norm(self._op("Add", x, result), f"{name}_layer_norm")

    def _self_attend(self, x: str, layer: str, positions: str) -> str:
        placed = self._op("Add", x, positions)
        return self._attend(x, f"{layer}.self_attn", placed, placed, x)

    def _feed_forward(self, x: str, layer: str) -> str:
        result = self.linear(self._op("Relu", self.linear(x, f"{layer}.fc1")), f"{layer}.fc2")
        return self._norm(self._op("Add", x, result), f"{layer}.final_layer_norm")

    def transformer(self, features: str) -> str:
        positions = self._positions(features)
        memory = self._op("Transpose", self._op("Reshape", features, [_WIDTH, -1]))
        for layer in self._numbered("model.encoder.layers"):
            memory = self._feed_forward(self._self_attend(memory, layer, positions), layer)
        keys = self._op("Add", memory, positions)
        embeddings = self.weight("model.query_position_embeddings.weight")
        queries, x = self.builder.constant(embeddings), self.builder.constant(np.zeros_like(embeddings))
        for layer in self._numbered("model.decoder.layers"):
            x = self._self_attend(x, layer, queries)
            x = self._attend(x, f"{layer}.encoder_attn", self._op("Add", x, queries), keys, memory)
            x = self._feed_forward(x, layer)
        return self._norm(x, "model.decoder.layernorm")


def import_detr(descriptor: Descriptor) -> Model:
    """Build DETR's graph around the file's tensors."""
    if descriptor.head not in (None, "detr"):
        raise InputError(f"a safetensors file can only have the head detr, not {descriptor.head}")
    try:
        network = _Detr(load_file(descriptor.weights))
    except (SafetensorError, TypeError) as error:
        raise InputError(f"it is cut off or no safetensors file ({error}); download it again") from None
    builder, form = network.builder, descriptor.input.over(_INPUT)
    decoded = network.transformer(network.backbone(normalise(builder, form)))

    # The last column is "no object". COCO's ids start at 1, so with its 92 columns the first is unused too.
    columns = len(network.weight("class_labels_classifier.bias"))
    first = int(columns == 92)
    shares = builder.op("Softmax", network.linear(decoded, "class_labels_classifier"), axis=-1)
    scores = builder.cut(shares, first, columns - 1)
    # A query stands for one object, so it keeps only its best class, with `multi_label` too.
    scores = builder.op("Mul", scores, builder.op("Hardmax", scores, axis=-1))

    for index in range(3):
        decoded = builder.op(
            "Relu" if index < 2 else "Sigmoid", network.linear(decoded, f"bbox_predictor.layers.{index}")
        )
    sides = builder.to_float(builder.op("Gather", builder.op("Shape", PIXELS), [2, 1, 2, 1]))
    boxes = builder.op("Mul", corners(builder, builder.cut(decoded, 0, 2), builder.cut(decoded, 2, 4)), sides)
    canvas = canvas_of(form)
    return Model(close_graph(builder, canvas, boxes, scores), canvas, columns - 1 - first, 1.0)
