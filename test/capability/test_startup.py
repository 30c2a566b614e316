import os
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from jsk_dl_perception import Detector, DetectorError
from jsk_dl_perception.capability.probe import check_convolution
from jsk_dl_perception.engines.base import Options
from jsk_dl_perception.errors import GpuUnavailableError
from support import networks
from support.emulator import EmulatedRunner
from support.machine import has_driver
from support.networks import Network
from support.spotter import scene


def assert_falls_back(model, reason, warned, **settings):
    with pytest.raises(DetectorError, match=f"{reason}.*cpu_fallback is false"):
        Detector(model, cpu_fallback=False, **settings)
    with Detector(model, **settings) as detector:
        assert detector.device == "cpu"
        assert detector.detect(scene(("red", 0, 0))).labels == ["red"]
    (warning,) = warned()
    assert reason in detector.fallback_reason and detector.fallback_reason in warning


@pytest.mark.skipif(find_spec("cupy") is not None, reason="CuPy is installed")
def test_without_cupy(spotter, warned):
    assert_falls_back(spotter, "CuPy is not installed", warned)


@pytest.mark.skipif(has_driver(), reason="this machine has an NVIDIA driver")
def test_with_the_cuda12_extra_and_no_driver(cuda12, spotter, warned):
    assert_falls_back(spotter, "there is no NVIDIA driver", warned)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("raise ImportError('libcudart.so.12 is missing')", "cannot be imported: libcudart.so.12 is missing"),
        ("import os; print('the last words', flush=True); os.abort()", "the last words"),
    ],
)
def test_with_a_cupy_that_fails_or_crashes_on_import(spotter, tmp_path, monkeypatch, warned, code, reason):
    (tmp_path / "cupy.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert_falls_back(spotter, reason, warned)


@pytest.mark.gpu
def test_with_a_gpu_that_is_not_there(spotter, warned):
    assert_falls_back(spotter, "there is no cuda:99", warned, device="cuda:99")


@pytest.mark.gpu
def test_with_a_broken_cudnn_which_can_be_skipped(spotter, tmp_path, monkeypatch, warned):
    (tmp_path / "cudnn.py").write_text("raise RuntimeError('CUDNN_STATUS_EXECUTION_FAILED')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert_falls_back(spotter, "a test convolution with cuDNN failed: CUDNN_STATUS_EXECUTION_FAILED", warned)
    with Detector(spotter, use_cudnn=False, cpu_fallback=False) as detector:
        assert detector.detect(scene(("red", 0, 0))).labels == ["red"]


@pytest.mark.gpu
def test_a_model_whose_size_follows_the_frame_says_that_it_is_cpu_only():
    net = Network(resize="short_side")
    with pytest.raises(GpuUnavailableError, match="runs on the CPU only"):
        networks.prepare("gpu", net.showing(net.image))


@pytest.mark.parametrize("spoilt", [False, True])
def test_the_probe_passes_fp16_and_fails_a_wrong_convolution(spoilt):
    def prepare(model, _):
        runner = EmulatedRunner(model, "fp16")
        if spoilt:
            weights = next(step for step in runner.steps if hasattr(step, "shape")).buffers[1]
            runner.memory[weights][: weights.size // 4] = 0
        return runner

    if spoilt:
        with pytest.raises(GpuUnavailableError, match=r"differs from the CPU's by \d+%"):
            check_convolution(SimpleNamespace(prepare=prepare), Options())
    else:
        assert check_convolution(SimpleNamespace(prepare=prepare), Options()) is None
