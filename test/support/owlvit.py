"""OWL-ViTs with seeded weights and a made-up tokenizer, in folders as the Hugging Face hub has them."""

import json
from itertools import count, islice, product
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from support.seeding import kernel

START = "<|startoftext|>"
END = "<|endoftext|>"
#: The made-up tokenizer has one token for each of these, and one for each byte of any other word.
KNOWN_WORDS = ("box", "cup", "dog", "red")


class Tower(NamedTuple):
    width: int
    layers: int
    heads: int


class Size(NamedTuple):
    image: Tower
    text: Tower
    image_side: int
    patch_side: int
    vocabulary_size: int = 49408


SIZES = {
    "tiny": Size(Tower(32, 2, 2), Tower(24, 2, 3), 48, 8, vocabulary_size=600),
    "base-patch32": Size(Tower(768, 12, 12), Tower(512, 12, 8), 768, 32),
    "base-patch16": Size(Tower(768, 12, 12), Tower(512, 12, 8), 768, 16),
    "large-patch14": Size(Tower(1024, 24, 16), Tower(768, 12, 12), 840, 14),
}


class _Tensors(dict):
    """Seeded tensors under the names that transformers gives them."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def add_table(self, name, *shape):
        self[name] = self.random.standard_normal(shape, np.float32)

    def add_linear(self, name, outputs, inputs, gain=1.0, bias=0.0):
        self[f"{name}.weight"] = kernel(self.random, outputs, inputs, gain=gain)
        self[f"{name}.bias"] = np.float32(self.random.normal(bias, 0.01, outputs))

    def add_norm(self, name, width):
        self[f"{name}.weight"] = np.float32(self.random.uniform(0.8, 1.2, width))
        self[f"{name}.bias"] = np.float32(self.random.normal(0, 0.1, width))

    def add_encoder(self, prefix, tower):
        width = tower.width
        for index in range(tower.layers):
            layer = f"{prefix}.encoder.layers.{index}"
            for projection, gain in (("q", 2), ("k", 2), ("v", 1), ("out", 0.2)):
                self.add_linear(f"{layer}.self_attn.{projection}_proj", width, width, gain)
            self.add_linear(f"{layer}.mlp.fc1", 4 * width, width)
            self.add_linear(f"{layer}.mlp.fc2", width, 4 * width, gain=0.5)
            self.add_norm(f"{layer}.layer_norm1", width)
            self.add_norm(f"{layer}.layer_norm2", width)


def seeded_tensors(size):
    """Return the tensors of a model whose scores are as low as the real one's: most are under 0.1."""
    tensors = _Tensors()
    width = size.image.width
    image = "owlvit.vision_model"
    patch_shape = (width, 3, size.patch_side, size.patch_side)
    tensors[f"{image}.embeddings.patch_embedding.weight"] = kernel(tensors.random, *patch_shape)
    tensors.add_table(f"{image}.embeddings.class_embedding", width)
    positions = 1 + (size.image_side // size.patch_side) ** 2
    tensors.add_table(f"{image}.embeddings.position_embedding.weight", positions, width)
    tensors.add_encoder(image, size.image)
    for norm in (f"{image}.pre_layernorm", f"{image}.post_layernorm", "layer_norm"):
        tensors.add_norm(norm, width)

    text_width = size.text.width
    text = "owlvit.text_model"
    tensors.add_table(f"{text}.embeddings.token_embedding.weight", size.vocabulary_size, text_width)
    tensors.add_table(f"{text}.embeddings.position_embedding.weight", 16, text_width)
    tensors.add_encoder(text, size.text)
    tensors.add_norm(f"{text}.final_layer_norm", text_width)
    tensors["owlvit.text_projection.weight"] = kernel(tensors.random, text_width, text_width)
    # The detector uses neither of these.
    tensors["owlvit.visual_projection.weight"] = kernel(tensors.random, text_width, width)
    tensors["owlvit.logit_scale"] = np.array(2.6592, np.float32)

    # The cosines of random vectors have this deviation.
    deviation = text_width**-0.5
    tensors.add_linear("class_head.dense0", text_width, width)
    tensors.add_linear("class_head.logit_shift", 1, width, gain=deviation**2 / 4, bias=-3 * deviation)
    tensors.add_linear("class_head.logit_scale", 1, width, bias=1 / deviation - 1)
    for index, outputs in enumerate((width, width, 4)):
        tensors.add_linear(f"box_head.dense{index}", outputs, width)
    return tensors


def _byte_symbols():
    """Return the characters that byte-level encoding has for the 256 bytes: a visible one is itself."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [*map(chr, visible), *map(chr, range(256, 512 - len(visible)))]


def _unused_tokens():
    return ("".join(letters) for length in count(1) for letters in product(ascii_uppercase, repeat=length))


def _tokenizer(vocabulary_size):
    """Return the vocabulary and the merges."""
    merges = []
    for first, second, third in KNOWN_WORDS:
        merges += [f"{first} {second}", f"{first}{second} {third}</w>"]
    symbols = _byte_symbols()
    tokens = [*symbols, *(f"{symbol}</w>" for symbol in symbols)]
    # Text is put in lower case, so these fill the vocabulary and are never used.
    unused = (f"{first} {second}" for first in _unused_tokens() for second in ascii_uppercase)
    merges += islice(unused, vocabulary_size - len(tokens) - len(merges) - 2)
    tokens += [merge.replace(" ", "") for merge in merges]
    return {token: token_id for token_id, token in enumerate([*tokens, START, END])}, merges


def _tower_config(tower):
    return {
        "hidden_size": tower.width,
        "intermediate_size": 4 * tower.width,
        "num_hidden_layers": tower.layers,
        "num_attention_heads": tower.heads,
    }


def write(folder, size_name="tiny"):
    """Write a model of one of the SIZES into a folder, and return the folder."""
    size = SIZES[size_name]
    folder.mkdir(parents=True, exist_ok=True)
    save_file(seeded_tensors(size), folder / "model.safetensors", metadata={"format": "pt"})
    vocabulary, merges = _tokenizer(size.vocabulary_size)
    config = {
        "model_type": "owlvit",
        "projection_dim": size.text.width,
        "vision_config": _tower_config(size.image) | {"image_size": size.image_side, "patch_size": size.patch_side},
        "text_config": _tower_config(size.text) | {"vocab_size": size.vocabulary_size},
    }
    # Only transformers reads the last two.
    files = {
        "config.json": config,
        "vocab.json": vocabulary,
        "preprocessor_config.json": {"size": {"height": size.image_side, "width": size.image_side}},
        "tokenizer_config.json": {"tokenizer_class": "CLIPTokenizer", "pad_token": "!", "model_max_length": 16},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    return folder
