"""DETR on the GPU's kernels, with seeded weights. test/test_accuracy.py has the real ones."""

import cv2
import numpy as np
import pytest
from safetensors.numpy import save_file

from jsk_dl_perception import Detector
from jsk_dl_perception.engines.base import DetectionParams
from support.exports import load
from support.networks import assert_agrees, noise, prepare
from support.oracle import assert_same, rows_of
from support.seeding import kernel, photo


class SeededTensors(dict):
    """Seeded tensors under the names that transformers gives them."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def add_linear(self, name, *shape, gain=1.0):
        self[f"{name}.weight"] = kernel(self.random, *shape, gain=gain)
        self[f"{name}.bias"] = self.random.normal(0, 0.1, shape[0])

    def add_norm(self, name, size):
        for part in ("weight", "running_var"):
            self[f"{name}.{part}"] = self.random.uniform(0.8, 1.2, size)
        for part in ("bias", "running_mean"):
            self[f"{name}.{part}"] = self.random.normal(0, 0.1, size)

    def add_conv_norm(self, conv, norm, *shape, gain=2.0):
        self[f"{conv}.weight"] = kernel(self.random, *shape, gain=gain)
        self.add_norm(norm, shape[0])

    def add_backbone(self, blocks, width):
        resnet = "model.backbone.conv_encoder.model"
        channels = width
        self.add_conv_norm(f"{resnet}.conv1", f"{resnet}.bn1", channels, 3, 7, 7)
        for stage, block_count in enumerate(blocks):
            inner = width << stage
            for index in range(block_count):
                block = f"{resnet}.layer{stage + 1}.{index}"
                self.add_conv_norm(f"{block}.conv1", f"{block}.bn1", inner, channels, 1, 1)
                self.add_conv_norm(f"{block}.conv2", f"{block}.bn2", inner, inner, 3, 3)
                self.add_conv_norm(f"{block}.conv3", f"{block}.bn3", 4 * inner, inner, 1, 1, gain=0.2)
                if index == 0:
                    shortcut = f"{block}.downsample"
                    self.add_conv_norm(f"{shortcut}.0", f"{shortcut}.1", 4 * inner, channels, 1, 1, gain=1)
                channels = 4 * inner
        self.add_linear("model.input_projection", 256, channels, 1, 1)

    def add_transformer_layer(self, layer, attentions, hidden_size):
        for attention in attentions:
            for projection, gain in (("q", 3), ("k", 3), ("v", 1), ("out", 0.5)):
                self.add_linear(f"{layer}.{attention}.{projection}_proj", 256, 256, gain=gain)
            self.add_norm(f"{layer}.{attention}_layer_norm", 256)
        self.add_linear(f"{layer}.fc1", hidden_size, 256)
        self.add_linear(f"{layer}.fc2", 256, hidden_size)
        self.add_norm(f"{layer}.final_layer_norm", 256)


def write_seeded(path, blocks, width, layers, queries):
    """Write a DETR of three classes, whose ResNet has these blocks in its stages and `width` channels in its stem."""
    tensors = SeededTensors()
    tensors.add_backbone(blocks, width)
    for part, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        for index in range(layers):
            tensors.add_transformer_layer(f"model.{part}.layers.{index}", attentions, hidden_size=32 * width)
    tensors.add_norm("model.decoder.layernorm", 256)
    tensors["model.query_position_embeddings.weight"] = tensors.random.normal(size=(queries, 256))
    tensors.add_linear("class_labels_classifier", 4, 256, gain=2)
    for index, size in enumerate((256, 256, 4)):
        tensors.add_linear(f"bbox_predictor.layers.{index}", size, 256, gain=2)
    save_file({name: np.float32(values) for name, values in tensors.items()}, path)
    return path


def test_one_padded_plan_gives_each_shape_of_frame_its_own_result(tmp_path):
    write_seeded(tmp_path / "m.safetensors", blocks=(1, 1, 1, 1), width=2, layers=1, queries=9)
    (tmp_path / "m.yaml").write_text("weights: m.safetensors\ninput: {size: [133, 70]}")
    model = load(tmp_path / "m.yaml")
    runner = prepare("emulated", model)
    assert runner.cpu_subgraph is None
    params = DetectionParams(score_thresh=0.1, nms_thresh=1, max_detections=9)
    for size in [(128, 72), (47, 64), (50, 50), (300, 65)]:
        assert_agrees(runner, model, noise(*size), params, tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "pixels", "score"), [("fp32", 1, 0.01), ("fp16", 12, 0.05)])
def test_detr_of_full_size_on_the_gpu_agrees_with_onnx_runtime(tmp_path, warned, precision, pixels, score):
    path = write_seeded(tmp_path / "m.safetensors", blocks=(3, 4, 6, 3), width=64, layers=6, queries=100)
    with Detector(path, device="cpu") as cpu, Detector(path, precision=precision, cpu_fallback=False) as gpu:
        for size in [(1280, 720), (480, 640)]:
            frame = cv2.resize(photo(), size)
            assert_same(rows_of(gpu.detect(frame)), rows_of(cpu.detect(frame)), least=0.5, pixels=pixels, score=score)
    assert warned() == []
