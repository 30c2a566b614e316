"""Loading, sharing and freeing the worker's models."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler

import pytest

from jsk_dl_perception import Detector, DetectorError
from support import spotter as spotters
from support.exports import queries, saved
from support.machine import wait_for, worker_of
from support.memory_files import memory_files
from support.networks import noise
from support.oracle import assert_same, rows_of
from support.spotter import scene

RED = scene(("red", 0, 0))
SETTINGS = {"precision": "fp32", "score_thresh": 0.2}


@pytest.fixture
def logged():
    """Return a function that gives the package's log so far, from INFO up."""
    handler = BufferingHandler(1000)
    logger = logging.getLogger("jsk_dl_perception")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lambda: "\n".join(record.getMessage() for record in handler.buffer)
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def dynamic_model(tmp_path):
    """Return a model whose input size follows the frame's."""
    return saved(queries(dynamic=True), tmp_path, "input: {size: [100, 60], resize: short_side}")


def test_a_model_is_loaded_once_and_freed_with_its_last_user(saboteur, spotter, tmp_path):
    path = spotters.write(tmp_path / "model.onnx")
    with Detector(spotter):
        before = len(saboteur.prepared())
        with Detector(path) as first, Detector(path, label_names=["x", "y", "z"], score_thresh=0.5) as second:
            assert (first.detect(RED).labels, second.detect(RED).labels) == (["red"], ["x"])
        assert len(saboteur.prepared()) == before + 1
        wait_for(lambda: len(memory_files("jsk_dl_model", worker_of("cuda:0").pid)) == 1)
        Detector(path).close()
        assert len(saboteur.prepared()) == before + 2


def test_frames_are_served_while_another_model_loads(spotter, slow_spotter, on_device):
    with Detector(spotter, **on_device) as detector, ThreadPoolExecutor(1) as pool:
        loading = pool.submit(Detector, slow_spotter, **on_device)
        served = 0
        while not loading.done():
            served += detector.detect(RED).labels == ["red"]
        loading.result().close()
    assert served > 10


def test_each_shape_of_frame_gets_a_plan_and_the_last_four_are_kept(saboteur, dynamic_model):
    widths = [80, 60, 70, 60, 80, 90, 100, 65, 60, 70]
    frames = [noise(width, 60).pixels for width in widths]
    with (
        Detector(dynamic_model, device="cpu", **SETTINGS) as cpu,
        Detector(dynamic_model, cpu_fallback=False, **SETTINGS) as gpu,
    ):
        for frame in frames:
            assert_same(rows_of(gpu.detect(frame)), rows_of(cpu.detect(frame)))
        # The first plan is that for 4:3, which always stays.
        assert saboteur.prepared()[2:] == [(width, 60) for width in (60, 70, 90, 100, 65, 70)]
        for found, frame in zip(gpu.detect_many(frames[:4]), frames, strict=False):
            assert_same(rows_of(found), rows_of(cpu.detect(frame)))


def test_a_size_that_cannot_be_loaded_fails_its_frame_only(saboteur, dynamic_model):
    with Detector(dynamic_model, cpu_fallback=False, use_cudnn=False, **SETTINGS) as detector:
        saboteur.inject("error", when="load", once=True)
        with pytest.raises(DetectorError, match="CUDNN_STATUS_EXECUTION_FAILED"):
            detector.detect(noise(60, 60).pixels)
        assert len(detector.detect(noise(60, 60).pixels))


def test_a_slow_load_says_what_it_is_doing(saboteur, spotter, logged):
    saboteur.inject("slow", when="load")
    Detector(spotter).close()
    assert " s: compiling and testing its kernels" in logged() and logged().startswith("spotter.onnx after ")


@pytest.mark.gpu
def test_no_state_of_the_kernel_cache_does_harm(spotter, tmp_path, monkeypatch, logged):
    def start(folder):
        # Another value leads to another worker.
        monkeypatch.setenv("CUPY_CACHE_DIR", str(folder))
        with Detector(spotter, cpu_fallback=False) as detector:
            assert (detector.detect(scene(("red", 0, 0))).labels, detector.rung) == (["red"], "cudnn-fp16")
        return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.cubin")}

    files = start(tmp_path / "cold")
    assert files and start(shutil.copytree(tmp_path / "cold", tmp_path / "warm")) == files
    corrupt = shutil.copytree(tmp_path / "cold", tmp_path / "corrupt")
    for index, name in enumerate(files):
        data = (corrupt / name).read_bytes()
        truncated = data[: len(data) // 2]
        zeroed = data[:99] + bytes(len(data) - 99)
        (corrupt / name).write_bytes([truncated, b"", zeroed][index % 3])
    assert start(corrupt).keys() == files.keys() and "compiled at every start" not in logged()
    # Not even root can create a folder in /sys, or a file.
    for count, folder in enumerate(("/sys/kernels", "/sys"), 1):
        assert start(tmp_path / folder) == {} and logged().count("compiled at every start") == count
