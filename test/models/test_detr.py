"""DETR on the GPU's kernels, with seeded weights. test_accuracy.py has the real ones."""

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


def write_seeded(path, blocks, width, layers, queries):
    random = np.random.default_rng(0)
    tensors = {}
    body = "model.backbone.conv_encoder.model"

    def linear(name, *shape, gain=1.0):
        tensors[f"{name}.weight"] = kernel(random, *shape, gain=gain)
        tensors[f"{name}.bias"] = random.normal(0, 0.1, shape[0])

    def norm(name, size):
        tensors.update({f"{name}.{part}": random.uniform(0.8, 1.2, size) for part in ("weight", "running_var")})
        tensors.update({f"{name}.{part}": random.normal(0, 0.1, size) for part in ("bias", "running_mean")})

    def conv(name, its_norm, *shape, gain=2.0):
        tensors[f"{name}.weight"] = kernel(random, *shape, gain=gain)
        norm(its_norm, shape[0])

    conv(f"{body}.conv1", f"{body}.bn1", depth := width, 3, 7, 7)
    for stage, count in enumerate(blocks):
        for index in range(count):
            block = f"{body}.layer{stage + 1}.{index}"
            inner = width << stage
            for number, shape in enumerate([(inner, depth, 1, 1), (inner, inner, 3, 3), (4 * inner, inner, 1, 1)], 1):
                conv(f"{block}.conv{number}", f"{block}.bn{number}", *shape, gain=2 if number < 3 else 0.2)
            if index == 0:
                conv(f"{block}.downsample.0", f"{block}.downsample.1", 4 * inner, depth, 1, 1, gain=1)
            depth = 4 * inner
    linear("model.input_projection", 256, depth, 1, 1)
    for half, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        for layer in (f"model.{half}.layers.{index}" for index in range(layers)):
            for attention in attentions:
                for part, gain in (("q", 3), ("k", 3), ("v", 1), ("out", 0.5)):
                    linear(f"{layer}.{attention}.{part}_proj", 256, 256, gain=gain)
                norm(f"{layer}.{attention}_layer_norm", 256)
            linear(f"{layer}.fc1", 32 * width, 256)
            linear(f"{layer}.fc2", 256, 32 * width)
            norm(f"{layer}.final_layer_norm", 256)
    norm("model.decoder.layernorm", 256)
    tensors["model.query_position_embeddings.weight"] = random.normal(size=(queries, 256))
    linear("class_labels_classifier", 4, 256, gain=2)
    for index, size in enumerate((256, 256, 4)):
        linear(f"bbox_predictor.layers.{index}", size, 256, gain=2)
    save_file({name: np.float32(values) for name, values in tensors.items()}, path)
    return path


def test_one_padded_plan_gives_each_shape_of_frame_its_own_result(tmp_path):
    write_seeded(tmp_path / "m.safetensors", (1, 1, 1, 1), 2, 1, 9)
    (tmp_path / "m.yaml").write_text("weights: m.safetensors\ninput: {size: [133, 70]}")
    model = load(tmp_path / "m.yaml")
    runner = prepare("emulated", model)
    assert runner.tail is None
    for size in [(128, 72), (47, 64), (50, 50), (300, 65)]:
        assert_agrees(runner, model, noise(*size), DetectionParams(0.1, 1, 9), tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "pixels", "score"), [("fp32", 1, 0.01), ("fp16", 12, 0.05)])
def test_detr_of_full_size_on_the_gpu_agrees_with_onnx_runtime(tmp_path, warned, precision, pixels, score):
    path = write_seeded(tmp_path / "m.safetensors", (3, 4, 6, 3), 64, 6, 100)
    with Detector(path, device="cpu") as cpu, Detector(path, precision=precision, cpu_fallback=False) as gpu:
        for size in [(1280, 720), (480, 640)]:
            frame = cv2.resize(photo(), size)
            assert_same(rows_of(gpu.detect(frame)), rows_of(cpu.detect(frame)), 0.5, pixels, score)
    assert warned() == []
