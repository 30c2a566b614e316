"""The importer for OWL-ViT (Minderer et al., 2022), from the weights and the config that the Hugging Face hub keeps.

It is two transformers. The image's gives a box and an embedding for each patch, and the text's an embedding for each
prompt. A score is the likeness of the two.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec, resolve_input
from jsk_dl_perception.models.heads.base import keep_best_class, scale_to_canvas, xywh_to_corners
from jsk_dl_perception.models.importers.state_dict import StateDict, read_state_dict
from jsk_dl_perception.models.limits import MAX_INPUT_SIDE, MAX_PROMPT_TOKENS, MAX_PROMPTS
from jsk_dl_perception.models.model import (
    NO_NMS,
    PROMPT_EMBEDDINGS,
    Decoded,
    Model,
    build_model,
    make_canvas,
    normalise,
)
from jsk_dl_perception.models.owlvit_files import read_json
from jsk_dl_perception.models.text_encoder import ATTENTION_MASK, TOKEN_EMBEDDINGS, TextEncoder
from jsk_dl_perception.settings import ModelThresholds

#: benchmarks/owlvit_thresholds.py measures what these are chosen by.
THRESHOLDS = ModelThresholds(score=0.1, track=0.15)
_CLIP_INPUT = InputSpec(mean=(122.7709383, 116.7460125, 104.09373615), std=(68.5005327, 66.6321579, 70.32316305))
_IMAGE = "owlvit.vision_model"
_TEXT = "owlvit.text_model"
# What transformers takes where a config leaves a key out.
_SHARED_DEFAULTS = {"num_hidden_layers": 12, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_IMAGE_DEFAULTS = {**_SHARED_DEFAULTS, "num_attention_heads": 12, "image_size": 768}
_TEXT_DEFAULTS = {**_SHARED_DEFAULTS, "num_attention_heads": 8}
# CLIP's GELU is x * sigmoid(this * x).
_QUICK_GELU_SLOPE = 1.702
_NORM_EPSILON = 1e-6
_LOGIT_EPSILON = 1e-4


def import_owlvit(descriptor: Descriptor) -> Model:
    """Build the graphs of the image and of the text around the file's tensors."""
    assert descriptor.config
    if descriptor.class_count:
        raise InputError("its classes are the label_names that each user gives, so it can have no class_count")
    config = read_json(Path(descriptor.config))
    image_config = _IMAGE_DEFAULTS | config.get("vision_config", {})
    size = (image_config["image_size"],) * 2
    if descriptor.input.size not in (None, size):
        raise InputError(f"it runs only at its own input.size, {list(size)}; for small objects, set tile_size")
    provenance = resolve_input(descriptor, "owlvit", InputSpec(size=size), _CLIP_INPUT)
    weights = read_state_dict(descriptor.weights, "it does not fit its config.json, which is OWL-ViT's")

    builder = Builder()
    layers = _Transformer.of(builder, weights, _IMAGE, image_config)
    features, grid_side = _add_patch_features(layers, provenance.input)
    boxes = scale_to_canvas(builder, _add_boxes(layers, features, grid_side))
    decoded = Decoded(boxes, _add_scores(layers, features), MAX_PROMPTS, NO_NMS, nms_in_file=True)
    model = build_model(builder, replace(make_canvas(provenance.input), bicubic=True), decoded, provenance)

    text_encoder = _text_encoder(weights, _TEXT_DEFAULTS | config.get("text_config", {}))
    embeddings_shape = ("prompts", text_encoder.embedding_size)
    model.graph.graph.input.append(
        helper.make_tensor_value_info(PROMPT_EMBEDDINGS, TensorProto.FLOAT, embeddings_shape)
    )
    return replace(model, text_encoder=text_encoder, thresholds=THRESHOLDS)


@dataclass(frozen=True)
class _Transformer:
    """Adds the layers of one of CLIP's two transformers to a graph. Sequences are [1, length, width]."""

    builder: Builder
    weights: StateDict
    prefix: str
    layer_count: int
    head_count: int
    epsilon: float

    @classmethod
    def of(cls, builder: Builder, weights: StateDict, prefix: str, config: Mapping[str, Any]) -> "_Transformer":
        """Return the transformer that one part of the config describes."""
        if config["hidden_act"] != "quick_gelu":
            raise InputError(f"its hidden_act is {config['hidden_act']!r}, but only quick_gelu is supported")
        layer_count = len(weights.numbered_layers(f"{prefix}.encoder.layers"))
        if layer_count != config["num_hidden_layers"]:
            raise InputError(
                f"its {prefix} has {layer_count} layers, but its config.json says {config['num_hidden_layers']}"
            )
        return cls(builder, weights, prefix, layer_count, config["num_attention_heads"], config["layer_norm_eps"])

    def encoder(self, x: str, mask: str | None = None) -> str:
        """Add all layers. `mask` is added to the attention's logits."""
        op = self.builder.op
        for index in range(self.layer_count):
            layer = f"{self.prefix}.encoder.layers.{index}"
            x = op("Add", x, self._attention(self.layer_norm(x, f"{layer}.layer_norm1"), f"{layer}.self_attn", mask))
            x = op("Add", x, self._feed_forward(self.layer_norm(x, f"{layer}.layer_norm2"), f"{layer}.mlp"))
        return x

    def linear(self, x: str, name: str) -> str:
        """Add a linear layer."""
        return self._affine(x, *self.weights.parameters(name))

    def layer_norm(self, x: str, name: str) -> str:
        """Add a layer norm."""
        return self.builder.op("LayerNormalization", x, *self.weights.parameters(name), epsilon=float(self.epsilon))

    def _affine(self, x: str, weight: NDArray[Any], bias: NDArray[Any]) -> str:
        return self.builder.op("Add", self.builder.op("MatMul", x, weight.T), bias)

    def _attention(self, x: str, name: str, mask: str | None) -> str:
        op = self.builder.op
        weights, biases = zip(*(self.weights.parameters(f"{name}.{each}_proj") for each in "qkv"), strict=True)
        width = len(weights[0])
        if self.head_count < 1 or width % self.head_count:
            raise InputError(f"its config.json gives {self.head_count} attention heads to a width of {width}")
        head_size = width // self.head_count

        def heads(tensor: str, perm: list[int]) -> str:
            return op("Transpose", op("Reshape", tensor, [0, 0, self.head_count, head_size]), perm=perm)

        # One product for all three, which fills a GPU better.
        projected = self._affine(x, np.concatenate(weights), np.concatenate(biases))
        queries, keys, values = self.builder.split(projected, [width] * 3, axis=2)
        logits = op("Mul", op("MatMul", heads(queries, [0, 2, 1, 3]), heads(keys, [0, 2, 3, 1])), head_size**-0.5)
        if mask:
            logits = op("Add", logits, mask)
        attended = op("MatMul", op("Softmax", logits, axis=-1), heads(values, [0, 2, 1, 3]))
        merged = op("Reshape", op("Transpose", attended, perm=[0, 2, 1, 3]), [0, 0, width])
        return self.linear(merged, f"{name}.out_proj")

    def _feed_forward(self, x: str, name: str) -> str:
        # With its slope moved into the weights on both sides, the GELU is a SiLU, which the GPU's kernels fuse.
        weight, bias = self.weights.parameters(f"{name}.fc1")
        hidden = self._affine(x, weight * _QUICK_GELU_SLOPE, bias * _QUICK_GELU_SLOPE)
        hidden = self.builder.op("Mul", hidden, self.builder.op("Sigmoid", hidden))
        weight, bias = self.weights.parameters(f"{name}.fc2")
        return self._affine(hidden, weight / _QUICK_GELU_SLOPE, bias)


def _add_patch_features(layers: _Transformer, spec: InputSpec) -> tuple[str, int]:
    """Add the image's transformer. Return its features [patches, width], and the number of patches along a side."""
    assert spec.size
    builder = layers.builder
    op = builder.op
    kernel = layers.weights[f"{_IMAGE}.embeddings.patch_embedding.weight"]
    positions = layers.weights[f"{_IMAGE}.embeddings.position_embedding.weight"]
    width, _, patch_side, _ = kernel.shape
    grid_side = spec.size[0] // patch_side
    if len(positions) != 1 + grid_side**2 or spec.size[0] > MAX_INPUT_SIDE:
        raise InputError(
            f"its {len(positions) - 1} patches do not fit the image_size {spec.size[0]} of its config.json"
        )

    patches = op("Conv", normalise(builder, spec), kernel, strides=[patch_side] * 2)
    patches = op("Transpose", op("Reshape", patches, [1, width, -1]), perm=[0, 2, 1])
    class_token = layers.weights[f"{_IMAGE}.embeddings.class_embedding"].reshape(1, 1, width)
    x = op("Add", op("Concat", class_token, patches, axis=1), positions)
    x = layers.encoder(layers.layer_norm(x, f"{_IMAGE}.pre_layernorm"))
    x = op("Reshape", layers.layer_norm(x, f"{_IMAGE}.post_layernorm"), [-1, width])
    merged = op("Mul", builder.slice(x, 1, len(positions), axis=0), builder.slice(x, 0, 1, axis=0))
    return layers.layer_norm(merged, "layer_norm"), grid_side


def _add_boxes(layers: _Transformer, features: str, grid_side: int) -> str:
    """Add the box head, whose corners run from 0 to 1."""
    op = layers.builder.op
    x = features
    for name in ("dense0", "dense1"):
        x = layers.linear(x, f"box_head.{name}")
        x = op("Mul", op("Mul", x, 0.5), op("Add", op("Erf", op("Mul", x, 0.5**0.5)), 1.0))
    # With no offset, a box has its patch's size, and is centred on that patch's bottom right corner.
    rows, columns = np.divmod(np.arange(grid_side**2), grid_side)
    ones = np.ones(grid_side**2)
    priors = np.stack([columns + 1, rows + 1, ones, ones], axis=1) / grid_side
    prior_logits = np.log(priors + _LOGIT_EPSILON) - np.log1p(_LOGIT_EPSILON - priors)
    return xywh_to_corners(layers.builder, op("Sigmoid", op("Add", layers.linear(x, "box_head.dense2"), prior_logits)))


def _add_scores(layers: _Transformer, features: str) -> str:
    """Add the class head, which compares each patch with PROMPT_EMBEDDINGS."""
    builder = layers.builder
    op = builder.op
    patches = _normalised(builder, layers.linear(features, "class_head.dense0"))
    cosines = op("MatMul", patches, op("Transpose", PROMPT_EMBEDDINGS))
    shift = layers.linear(features, "class_head.logit_shift")
    scale = op("Add", op("Elu", layers.linear(features, "class_head.logit_scale")), 1.0)
    scores = op("Sigmoid", op("Mul", op("Add", cosines, shift), scale))
    # A GPU's plan has a fixed number of prompts, so it fills them up with rows of zeros. A blank name has one too.
    is_prompt = op("Greater", op("ReduceL2", PROMPT_EMBEDDINGS, axes=[1], keepdims=0), 0.0)
    scores = op("Mul", scores, builder.to_float(is_prompt))
    # As in transformers.
    return keep_best_class(builder, scores)


def _normalised(builder: Builder, rows: str) -> str:
    return builder.op("Div", rows, builder.op("Add", builder.op("ReduceL2", rows, axes=[1]), _NORM_EPSILON))


def _text_encoder(weights: StateDict, config: Mapping[str, Any]) -> TextEncoder:
    builder = Builder()
    layers = _Transformer.of(builder, weights, _TEXT, config)
    tokens = weights[f"{_TEXT}.embeddings.token_embedding.weight"]
    positions = weights[f"{_TEXT}.embeddings.position_embedding.weight"][:MAX_PROMPT_TOKENS]
    projection = weights["owlvit.text_projection.weight"]
    x = builder.op("Reshape", layers.encoder(TOKEN_EMBEDDINGS, ATTENTION_MASK), [-1, tokens.shape[1]])
    projected = builder.op("MatMul", layers.layer_norm(x, f"{_TEXT}.final_layer_norm"), projection.T)
    inputs = [
        helper.make_tensor_value_info(TOKEN_EMBEDDINGS, TensorProto.FLOAT, [1, "tokens", tokens.shape[1]]),
        helper.make_tensor_value_info(ATTENTION_MASK, TensorProto.FLOAT, ["tokens", "tokens"]),
    ]
    output = helper.make_tensor_value_info(_normalised(builder, projected), TensorProto.FLOAT, None)
    return TextEncoder(builder.finish(inputs, [output]), tokens, positions, embedding_size=len(projection))
