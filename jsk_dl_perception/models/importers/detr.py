"""The importer for DETR with a ResNet backbone, from the safetensors that the Hugging Face hub keeps."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec, resolve_input
from jsk_dl_perception.models.heads.base import scale_to_canvas, xywh_to_corners
from jsk_dl_perception.models.heads.detr import IMAGENET_INPUT, SHORT_SIDE_INPUT, softmax_scores, used_class_columns
from jsk_dl_perception.models.importers.state_dict import StateDict, read_safetensors
from jsk_dl_perception.models.model import (
    EXTENT,
    NO_NMS,
    Decoded,
    Model,
    build_model,
    finish_graph,
    make_canvas,
    normalise,
)

_OTHER_MODELS = (
    "of safetensors files only DETR with a ResNet can be run, and OWL-ViT with an intact config.json beside it"
)
_BACKBONE = "model.backbone.conv_encoder.model"
_CLASSIFIER = "class_labels_classifier"
_BACKBONE_STRIDE = 32
_EMBEDDING_SIZE = 256
_ATTENTION_HEADS = 8
_POSITION_TEMPERATURE = 10_000
# Taken off an attention logit, it makes that weight 0.
_MASKED_LOGIT = 1e9
_Y_AXIS = 2
_X_AXIS = 3


def import_detr(descriptor: Descriptor) -> Model:
    """Build DETR's graph around the file's tensors."""
    assumed = SHORT_SIDE_INPUT.with_defaults(IMAGENET_INPUT)
    provenance = resolve_input(descriptor, "detr", InputSpec(), assumed, any_size=True)
    weights = read_safetensors(descriptor.weights, _OTHER_MODELS)
    # The last column is "no object".
    classes = used_class_columns(weights[f"{_CLASSIFIER}.bias"].size - 1, descriptor.class_count)
    builder = Builder()
    boxes, scores = _Detr(builder, weights).add_network(provenance.input, classes)
    decoded = Decoded(scale_to_canvas(builder, boxes), scores, len(classes), NO_NMS, nms_in_file=True)
    model = build_model(builder, make_canvas(provenance.input), decoded, provenance)
    if model.canvas.resize == "short_side":
        return replace(model, padded=partial(_padded_graph, weights, provenance.input, classes))
    return model


def _padded_graph(weights: StateDict, spec: InputSpec, classes: range) -> onnx.ModelProto:
    """Return the graph for a square canvas that holds a frame of any shape, whose size is the input EXTENT."""
    canvas = make_canvas(spec)
    side = max(canvas.size)
    builder = Builder()
    boxes, scores = _Detr(builder, weights, padded_side=side).add_network(spec, classes)
    boxes = builder.op("Mul", boxes, builder.op("Concat", EXTENT, EXTENT, axis=0))
    graph = finish_graph(builder, replace(canvas, size=(side, side), resize="stretch"), boxes, scores)
    graph.graph.input.append(helper.make_tensor_value_info(EXTENT, TensorProto.FLOAT, [2]))
    return graph


class _Detr:
    """Adds DETR's layers to a graph. Sequences are [length, 256], since the batch is always one.

    With `padded_side`, the frame lies in the corner of a square of that side. The padding is zeroed before each window
    that could reach it and is left out of attention, so the result is that of the frame alone.
    """

    def __init__(self, builder: Builder, weights: StateDict, padded_side: int | None = None) -> None:
        self._builder = builder
        self._op = builder.op
        self._weights = weights
        self._padded_side = padded_side

    def add_network(self, spec: InputSpec, classes: range) -> tuple[str, str]:
        """Add all layers, and return the boxes, whose corners run from 0 to 1, and the scores."""
        x = self._transformer(self._backbone(normalise(self._builder, spec)))
        scores = softmax_scores(self._builder, self._linear(x, _CLASSIFIER), classes)
        for index, activation in enumerate(("Relu", "Relu", "Sigmoid")):
            x = self._op(activation, self._linear(x, f"bbox_predictor.layers.{index}"))
        return xywh_to_corners(self._builder, x), scores

    def _frame_mask(self, stride: int, axis: int) -> str:
        """Add a mask along one axis of a feature map: 1 for each row or column that starts inside the frame, else 0."""
        assert self._padded_side
        starts: NDArray[np.float32] = np.arange(0, self._padded_side, stride, dtype=np.float32)
        if axis == _X_AXIS:
            extent = self._builder.slice(EXTENT, 0, 1, axis=0)
        else:
            extent = self._builder.slice(EXTENT, 1, 2, axis=0)
            starts = starts.reshape(-1, 1)
        return self._op("Clip", self._op("Sub", extent, starts), 0.0, 1.0)

    def _zero_padding(self, x: str, stride: int) -> str:
        if self._padded_side:
            for axis in (_Y_AXIS, _X_AXIS):
                x = self._op("Mul", x, self._frame_mask(stride, axis))
        return x

    def _conv_norm(self, x: str, conv: str, norm: str, stride: int = 1) -> str:
        kernel = self._weights[f"{conv}.weight"]
        x = self._op("Conv", x, kernel, strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)
        statistics = self._weights.parameters(norm, ("weight", "bias", "running_mean", "running_var"))
        return self._op("BatchNormalization", x, *statistics)

    def _backbone(self, x: str) -> str:
        """Add the ResNet, and its projection to the embedding size."""
        x = self._zero_padding(x, stride=1)
        x = self._op("Relu", self._conv_norm(x, f"{_BACKBONE}.conv1", f"{_BACKBONE}.bn1", stride=2))
        x = self._op("MaxPool", self._zero_padding(x, stride=2), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, stage_stride in enumerate((4, 8, 16, _BACKBONE_STRIDE), 1):
            for index, block in enumerate(self._weights.numbered_layers(f"{_BACKBONE}.layer{stage}")):
                stride = 2 if stage > 1 and index == 0 else 1
                x = self._bottleneck(x, block, stage_stride // stride, stride, projects=index == 0)
        return self._op("Conv", x, *self._weights.parameters("model.input_projection"))

    def _bottleneck(self, x: str, block: str, input_stride: int, stride: int, projects: bool) -> str:
        y = self._op("Relu", self._conv_norm(x, f"{block}.conv1", f"{block}.bn1"))
        y = self._zero_padding(y, input_stride)
        y = self._op("Relu", self._conv_norm(y, f"{block}.conv2", f"{block}.bn2", stride))
        if projects:
            x = self._conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        return self._op("Relu", self._op("Add", self._conv_norm(y, f"{block}.conv3", f"{block}.bn3"), x))

    def _transformer(self, features: str) -> str:
        """Add the encoder and the decoder, and return one embedding for each object query."""
        one_channel_shape = self._op("Shape", self._builder.slice(features, 0, 1))
        ones = self._op("ConstantOfShape", one_channel_shape, value=helper.make_tensor("", TensorProto.FLOAT, [1], [1]))
        positions = self._position_embeddings(ones)
        mask = self._attention_mask(ones) if self._padded_side else None

        memory = self._op("Transpose", self._op("Reshape", features, [_EMBEDDING_SIZE, -1]))
        for layer in self._weights.numbered_layers("model.encoder.layers"):
            memory = self._feed_forward(self._self_attention(memory, layer, positions, mask), layer)

        keys = self._op("Add", memory, positions)
        query_embeddings = self._weights["model.query_position_embeddings.weight"]
        query_positions = self._builder.constant(query_embeddings)
        x = self._builder.constant(np.zeros_like(query_embeddings))
        for layer in self._weights.numbered_layers("model.decoder.layers"):
            x = self._self_attention(x, layer, query_positions)
            queries = self._op("Add", x, query_positions)
            x = self._attention(x, f"{layer}.encoder_attn", queries=queries, keys=keys, values=memory, mask=mask)
            x = self._feed_forward(x, layer)
        return self._layer_norm(x, "model.decoder.layernorm")

    def _position_embeddings(self, ones: str) -> str:
        """Add the sine embedding of each cell's row and column, counted from 1 and scaled to a full turn."""
        size = _EMBEDDING_SIZE // 2
        frequencies = 2 * math.pi / _POSITION_TEMPERATURE ** (np.arange(size) // 2 * 2 / size)
        # A cosine is a sine a quarter turn on, which spares interleaving the two.
        phases = np.arange(size) % 2 * math.pi / 2
        parts = []
        for axis in (_Y_AXIS, _X_AXIS):
            position = self._op("CumSum", ones, np.int64(axis))
            in_frame = self._op("Mul", ones, self._frame_mask(_BACKBONE_STRIDE, axis)) if self._padded_side else ones
            fraction = self._op("Div", position, self._builder.reduce("Sum", in_frame, axis))
            angles = self._op("Mul", self._op("Reshape", fraction, [-1, 1]), frequencies)
            parts.append(self._op("Sin", self._op("Add", angles, phases)))
        return self._op("Concat", *parts, axis=1)

    def _attention_mask(self, ones: str) -> str:
        """Add a term for the attention logit of each cell: 0 inside the frame, and very low in the padding."""
        in_frame = self._zero_padding(ones, _BACKBONE_STRIDE)
        return self._op("Reshape", self._op("Mul", self._op("Sub", in_frame, 1.0), _MASKED_LOGIT), [-1])

    def _attention(self, x: str, name: str, *, queries: str, keys: str, values: str, mask: str | None) -> str:
        """Add multi-head attention, its residual connection from `x`, and its layer norm."""
        head_size = _EMBEDDING_SIZE // _ATTENTION_HEADS

        def project(tensor: str, projection: str, perm: list[int]) -> str:
            heads = self._op("Reshape", self._linear(tensor, f"{name}.{projection}"), [-1, _ATTENTION_HEADS, head_size])
            return self._op("Transpose", heads, perm=perm)

        scaled_queries = self._op("Mul", project(queries, "q_proj", [1, 0, 2]), head_size**-0.5)
        logits = self._op("MatMul", scaled_queries, project(keys, "k_proj", [1, 2, 0]))
        if mask:
            logits = self._op("Add", logits, mask)
        attended = self._op("MatMul", self._op("Softmax", logits, axis=-1), project(values, "v_proj", [1, 0, 2]))
        merged = self._op("Reshape", self._op("Transpose", attended, perm=[1, 0, 2]), [-1, _EMBEDDING_SIZE])
        return self._layer_norm(self._op("Add", x, self._linear(merged, f"{name}.out_proj")), f"{name}_layer_norm")

    def _self_attention(self, x: str, layer: str, positions: str, mask: str | None = None) -> str:
        positioned = self._op("Add", x, positions)
        return self._attention(x, f"{layer}.self_attn", queries=positioned, keys=positioned, values=x, mask=mask)

    def _feed_forward(self, x: str, layer: str) -> str:
        hidden = self._op("Relu", self._linear(x, f"{layer}.fc1"))
        return self._layer_norm(self._op("Add", x, self._linear(hidden, f"{layer}.fc2")), f"{layer}.final_layer_norm")

    def _linear(self, x: str, name: str) -> str:
        return self._op("Gemm", x, *self._weights.parameters(name), transB=1)

    def _layer_norm(self, x: str, name: str) -> str:
        return self._op("LayerNormalization", x, *self._weights.parameters(name))
