"""Faults in the training process, and the fallback to a lower back end."""

import json

import pytest

from jsk_dl_perception.training.checkpoints import read_checkpoint
from support import shapes
from support.machine import has_driver, jsk_dl
from support.training import as_flags, inject_faults, needs_torch, small_model

pytestmark = needs_torch
on_stand_in_and_gpu = pytest.mark.parametrize(
    "real_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["stand-in", "gpu"]
)


@pytest.fixture
def train(tmp_path):
    """Return a function that trains for four steps, with a checkpoint after each."""
    settings = small_model(tmp_path, "yolo") | {
        "max_epoch": 1,
        "batch_size": 2,
        "checkpoint_every": 1,
        "cpu_threads": 1,
    }
    flags = shapes.write(tmp_path / "data"), "-o", tmp_path / "out", "--json", "-", *as_flags(settings)
    return lambda *more: jsk_dl("train", *flags, *more)


@on_stand_in_and_gpu
def test_each_fault_is_a_step_down_from_the_last_checkpoint(train, tmp_path, monkeypatch, real_gpu):
    faults = {"cudnn-fp16": ["overflow", 2], "cudnn-fp32": ["cudnn", 2], "cuda-fp32": ["SIGSEGV", 2]}
    inject_faults(tmp_path, monkeypatch, faults, real_gpu)
    outcome = train()
    messages = [
        "training on cudnn-fp16\n",
        "stepping down to cudnn-fp32: the loss is nan after step 1 in mixed precision, which --precision fp32 avoids",
        "training on cudnn-fp32, from step 1",
        "stepping down to cuda-fp32: training failed on cudnn-fp32: " + ("" if real_gpu else "cuDNN error"),
        "training on cuda-fp32, from step 2",
        "stepping down to the CPU, which is many times slower: the training process ended by signal 11",
        "training on cpu, from step 3",
    ]
    positions = [outcome.stderr.find(message) for message in messages]
    assert min(positions) >= 0 and positions == sorted(positions), outcome.stderr
    assert [json.loads(outcome.stdout)[key] for key in ("rung", "steps")] == ["cpu", 4]


@on_stand_in_and_gpu
def test_a_wrong_convolution_fails_the_check_before_the_data_is_read(train, tmp_path, monkeypatch, real_gpu):
    inject_faults(tmp_path, monkeypatch, {"cuda-fp32": ["self_test", 0]}, real_gpu)
    outcome = train("--no-use-cudnn", "--no-cpu-fallback")
    assert outcome.returncode == 1 and not (tmp_path / "out").exists()
    assert "forbids the CPU: a test convolution failed on cuda-fp32: it differs from the CPU's by 10%" in outcome.stderr
    assert "Cause: " in outcome.stderr and "Remedy: " in outcome.stderr


@pytest.mark.parametrize("how", ["hidden" if has_driver() else "absent"])
def test_without_a_gpu_it_says_why_and_takes_the_cpu(train, monkeypatch, how):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    outcome = train()
    assert outcome.stderr.count("stepping down") == 1 and "PyTorch cannot start CUDA" in outcome.stderr
    assert ("CUDA_VISIBLE_DEVICES is ''" if how == "hidden" else "Needed: ") in outcome.stderr
    assert json.loads(outcome.stdout)["rung"] == "cpu"


@pytest.mark.parametrize(
    ("fault", "real_gpu", "cause"),
    [
        ("memory", False, "the machine's memory ran out"),
        ("SIGKILL", False, "the training process was killed, as happens when memory runs out"),
        pytest.param("memory", True, "the GPU's memory ran out", marks=pytest.mark.gpu),
    ],
)
def test_a_lack_of_memory_names_the_batch_size(train, tmp_path, monkeypatch, fault, real_gpu, cause):
    inject_faults(tmp_path, monkeypatch, {"cudnn-fp16": [fault, 2]}, real_gpu)
    outcome = train()
    assert outcome.returncode == 1 and "stepping down" not in outcome.stderr
    assert f"error: {cause}; lower --batch-size from 2 to 1, and go on with --resume" in outcome.stderr
    assert read_checkpoint(tmp_path / "out/checkpoints/last.safetensors").history.step == 1


@pytest.mark.slow
def test_a_hang_is_a_step_down(train, tmp_path, monkeypatch):
    inject_faults(tmp_path, monkeypatch, {"cudnn-fp16": ["hang", 2]})
    monkeypatch.setenv("JSK_DL_TIMEOUT_SCALE", "0.05")
    outcome = train()
    assert "stepping down to cudnn-fp32: the training process hung for 30" in outcome.stderr
    assert json.loads(outcome.stdout)["steps"] == 4


def test_a_broken_pytorch_is_named(train, shadow):
    shadow("torch", "raise OSError('libcudnn.so.9: cannot open shared object file')")
    outcome = train()
    assert outcome.returncode == 1 and "the `train` extra cannot be imported: libcudnn.so.9" in outcome.stderr
