import pytest

from jsk_dl_perception.engines.backends import CPU, backend_named, fallback_order


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({}, ["cudnn-auto", "cudnn-fp32", "cuda-fp32", "cpu"]),
        ({"precision": "fp16"}, ["cudnn-fp16", "cudnn-fp32", "cuda-fp32", "cpu"]),
        ({"precision": "fp32", "cpu_fallback": False}, ["cudnn-fp32", "cuda-fp32"]),
        ({"use_cudnn": False}, ["cuda-auto", "cuda-fp32", "cpu"]),
        ({"use_cudnn": False, "precision": "fp32", "cpu_fallback": False}, ["cuda-fp32"]),
    ],
)
def test_the_settings_choose_the_first_backend_and_the_rest_are_fp32(settings, names):
    assert [backend.name for backend in fallback_order("cuda:1", **settings)] == names
    assert fallback_order("cpu", **settings) == [CPU]


def test_each_backend_runs_on_the_device_of_its_engine():
    assert [backend.device("cuda:1") for backend in fallback_order("cuda:1")] == ["cuda:1", "cuda:1", "cuda:1", "cpu"]


@pytest.mark.parametrize(
    ("name", "capability", "resolved"),
    [
        ("cudnn-auto", (6, 1), "cudnn-fp32"),
        ("cudnn-auto", (7, 0), "cudnn-fp16"),
        ("cuda-auto", (12, 0), "cuda-fp16"),
        ("cudnn-fp16", (6, 1), "cudnn-fp16"),
    ],
)
def test_auto_is_fp16_where_there_are_tensor_cores(name, capability, resolved):
    assert backend_named(name).resolve(capability).name == resolved
