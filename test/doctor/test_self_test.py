"""What a worker does at its start when the GPU's libraries are missing, broken or wrong."""

import os
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.recfunctions import unstructured_to_structured

from jsk_dl_perception import Detector, DetectorError
from jsk_dl_perception.doctor.self_test import check_agreement, check_convolution
from jsk_dl_perception.engines.backends import backend_named
from jsk_dl_perception.engines.results import Result, result_dtype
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
    assert_falls_back(spotter, "no NVIDIA", warned)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("raise ImportError('libcudart.so.12 is missing')", "cannot be imported: libcudart.so.12 is missing"),
        ("import os; print('the last words', flush=True); os.abort()", "the last words"),
    ],
)
def test_with_a_cupy_that_fails_or_crashes_on_import(spotter, shadow, warned, code, reason):
    shadow("cupy", code)
    assert_falls_back(spotter, reason, warned)


@pytest.mark.gpu
def test_with_a_gpu_that_is_not_there(spotter, warned):
    assert_falls_back(spotter, "there is no cuda:99", warned, device="cuda:99")


def test_onnx_runtime_dying_on_import_is_named_with_its_remedy(spotter, shadow):
    shadow("onnxruntime", "import signal; signal.raise_signal(signal.SIGILL)")
    with pytest.raises(DetectorError, match=r"on the CPU: .*Illegal instruction.*Remedy: .*pip install .*onnxruntime<"):
        Detector(spotter, device="cpu")


@pytest.mark.gpu
def test_with_the_gpu_hidden(spotter, monkeypatch, warned):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_falls_back(spotter, "Remedy: unset CUDA_VISIBLE_DEVICES", warned)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("file", "content", "variable", "reason"),
    [
        ("libcudnn.so.9", "no library", "LD_LIBRARY_PATH", "out of LD_LIBRARY_PATH"),
        ("cudnn.py", "raise RuntimeError('CUDNN_STATUS_EXECUTION_FAILED')", "PYTHONPATH", "EXECUTION_FAILED"),
        ("cudnn.py", "import ctypes; ctypes.string_at(0)", "PYTHONPATH", "Segmentation fault) while starting cuDNN"),
    ],
)
def test_a_broken_cudnn_leaves_the_gpu_in_use(spotter, tmp_path, monkeypatch, warned, file, content, variable, reason):
    (tmp_path / file).write_text(content)
    monkeypatch.setenv(variable, str(tmp_path), prepend=os.pathsep)
    with Detector(spotter, cpu_fallback=False) as detector:
        assert detector.detect(scene(("red", 0, 0))).labels == ["red"]
    assert detector.rung == "cuda-fp32" and reason in detector.rung_reason and detector.rung_reason in warned()[0]


@pytest.mark.gpu
@pytest.mark.parametrize("filler", [0x00, 0x3C, None])
def test_a_cudnn_kernel_that_is_wrong_for_one_shape_is_found(monkeypatch, filler):
    from cupy.cuda import get_current_stream, runtime

    from jsk_dl_perception.engines.cuda.runtime.gpu import Cudnn, CudnnPlan

    def wrong(addresses, _):
        if filler is not None:
            runtime.memsetAsync(addresses[-1], filler, 24 * 6 * 8 * 4, get_current_stream().ptr)

    build = Cudnn.build

    def build_one_wrong(cudnn, spec, precision):
        return CudnnPlan(wrong, 0) if spec.output.channels == 24 else build(cudnn, spec, precision)

    monkeypatch.setattr(Cudnn, "build", build_one_wrong)
    net = Network()
    model = net.values_as_boxes(net.conv(net.conv(net.conv(net.image, 3, 16), 16, 24), 24, 8))
    with pytest.raises(ArithmeticError, match=r"\(16, 6, 8\) to \(24, 6, 8\) is (off by|not finite)"):
        networks.prepare("gpu", model)


@pytest.mark.gpu
def test_a_cudnn_without_any_plan_does_not_pass_for_working(monkeypatch):
    monkeypatch.setattr("jsk_dl_perception.engines.cuda.runtime.gpu.Cudnn.build", lambda *_: None)
    net = Network()
    with pytest.raises(LookupError, match="has no kernel for any of the convolutions"):
        networks.prepare("gpu", net.values_as_boxes(net.conv(net.image, 3, 8)))


@pytest.mark.parametrize("broken", [False, True])
def test_the_self_test_passes_fp16_and_fails_a_wrong_convolution(broken):
    def prepare(model, _):
        runner = EmulatedRunner(model, "fp16")
        if broken:
            weights = runner.plan.convolutions[0].weights
            runner.memory[weights][: weights.size // 4] = 0
        return runner

    if broken:
        with pytest.raises(ArithmeticError, match=r"differs from the CPU's by \d+%"):
            check_convolution(SimpleNamespace(prepare=prepare), backend_named("cudnn-fp16"))
    else:
        assert check_convolution(SimpleNamespace(prepare=prepare), backend_named("cudnn-fp16")) is None


def test_a_models_boxes_may_change_places_but_not_values():
    rows = np.random.default_rng(0).uniform(0, 1, (300, 6)).astype("f4") * [640, 640, 640, 640, 0.1, 0]

    def as_result(values):
        return Result(unstructured_to_structured(values, result_dtype({})))

    assert check_agreement(as_result(rows[20:36] * 1.01), as_result(rows), 16, 640) is None
    for wrong in (rows[:0], rows[:16] * [1, 1, 1, 1, 0, 1], rows[:16] * [0.5, 0.5, 0.5, 0.5, 1, 1]):
        with pytest.raises(ArithmeticError, match="the CPU"):
            check_agreement(as_result(wrong), as_result(rows), 16, 640)
