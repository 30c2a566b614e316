"""`jsk-dl train` in real processes, and faults for the one that trains."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from jsk_dl_perception.training.config import make_config
from support import shapes
from support.machine import ROOT, start_python, wait_for

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs the train extra: run scripts/test --train")
_HOOK = """import sys
if any("training.process" in each for each in sys.orig_argv):
    from support.training import install
    install({faults!r}, {real!r})
"""


def recipe(data, **given):
    return make_config({"data": str(data), "device": "cpu", "cpu_threads": 1, **given}, None, {})


def small_model(folder, family):
    """The settings of a network that learns the shapes in seconds."""
    if family == "ssd":
        return {"model": "ssd300", "weights": str(shapes.resnet(folder / "resnet.safetensors"))}
    (folder / "small.cfg").write_text(shapes.CFG)
    return {"model": str(folder / "small.cfg"), "weights": "random"}


def as_flags(settings):
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]


def start(*arguments):
    return start_python("-m", "jsk_dl_perception", "train", *arguments, stderr=subprocess.PIPE, start_new_session=True)


def stop_after(run, file, number):
    """Signal a run once a file exists: SIGINT as a terminal does, and others to its first process. Gives its log."""
    wait_for(lambda: file.exists() or run.poll() is not None, 200)
    children = psutil.Process(run.pid).children()
    (os.killpg if number == signal.SIGINT else os.kill)(run.pid, number)
    # The pipe closes only when the training process has gone too.
    log = run.communicate(timeout=60)[1]
    assert children and "Traceback" not in log, log
    return log


def assert_same_arrays(path, other):
    ours = load_file(path)
    theirs = load_file(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not np.array_equal(ours[name], theirs[name])] == []


def sabotage(folder, monkeypatch, faults, real=False):
    """`faults` has, by rung, a fault and the step that meets it, or `trial`. Without `real` the CPU plays the GPU."""
    (folder / "hook").mkdir()
    (folder / "hook/sitecustomize.py").write_text(_HOOK.format(faults=json.dumps(faults), real=real))
    monkeypatch.setenv("PYTHONPATH", f"{folder / 'hook'}{os.pathsep}{ROOT / 'test'}", prepend=os.pathsep)


def install(faults, real):
    import torch

    from jsk_dl_perception.training import rungs
    from jsk_dl_perception.training import trainer as learner

    faults = json.loads(faults)
    convolve = rungs._convolve
    attempt = learner.Trainer.attempt
    steps = [0]

    def choose(device, options):
        return rungs.CPU if device == "cpu" else rungs.Rung(options.rung.replace("auto", "fp16"), rungs.CPU.device)

    def spoilt_trial(rung):
        return [each * (1.1 if faults.get(rung.name) == "trial" else 1) for each in convolve(rung)]

    def spoilt_attempt(self, batch):
        steps[0] += 1
        fault, step = (faults.get(self._rung.name) or ("", 0))[:2]
        if step == steps[0]:
            _strike(fault, self, torch)
        return attempt(self, batch)

    rungs.choose = rungs.choose if real else choose
    rungs._convolve = spoilt_trial
    learner.Trainer.attempt = spoilt_attempt


def _strike(fault, learner, torch):
    device = learner._rung.device
    if fault in ("SIGSEGV", "SIGKILL"):
        os.kill(os.getpid(), signal.Signals[fault])
    elif fault == "hang":
        time.sleep(1000)
    elif fault == "overflow":
        # Too large for FP16 alone, since batch norm follows.
        learner._tensors["0.kernel"].data *= 1e7
    elif fault == "memory":
        torch.empty(1 << 50, device=device)
    elif device.type == "cuda":
        # An index out of range leaves CUDA unusable for this process.
        torch.zeros(1, device=device)[torch.tensor([9], device=device)].item()
    else:
        raise RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")


def train_ssd(*arguments):
    """Run it as its console script does."""
    code = "import sys; from jsk_dl_perception.cli.train_ssd import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], cwd=ROOT, text=True, capture_output=True)


def write_checkpoint_v1(path):
    """A checkpoint as format version 1 has it, with seeded arrays. Users have such files, so never change its form."""
    random = np.random.default_rng(0)
    metadata = (ROOT / "test/training/checkpoint_v1.json").read_text()
    learnt = {"0.bias": 2, "0.scale": 2, "0.kernel": (2, 3, 3, 3), "1.bias": 14, "1.kernel": (14, 2, 1, 1)}
    arrays = {"0.mean": np.zeros(2), "0.variance": np.ones(2)}
    for name, shape in learnt.items():
        arrays[name] = random.normal(0, 0.1, shape)
        gradient = random.normal(0, 0.1, shape)
        moments = {"step": 4, "exp_avg": gradient, "exp_avg_sq": gradient**2}
        arrays |= {f"optimiser/{key}/{name}": value for key, value in moments.items()}
    path.parent.mkdir()
    save_file({name: np.array(value, "f4") for name, value in arrays.items()}, path, {"jsk_dl_checkpoint": metadata})
