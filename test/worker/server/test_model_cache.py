"""Loading, sharing and freeing the worker's models."""

import logging
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler

import pytest

from jsk_dl_perception import Detector, DetectorError
from support import spotter as spotters
from support.exports import queries, saved
from support.machine import processes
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


def test_a_model_is_loaded_once_and_freed_with_its_last_user(spotter, tmp_path, on_device):
    path = spotters.write(tmp_path / "model.onnx")
    with Detector(spotter, **on_device), Detector(path, **on_device) as first:
        # The file is overwritten behind its stamp's back, so only a worker that does not read it again can serve it.
        status = path.stat()
        path.write_bytes(b"\xff" * status.st_size)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        with Detector(path, label_names=["x", "y", "z"], score_thresh=0.5, **on_device) as second:
            assert (first.detect(RED).labels, second.detect(RED).labels) == (["red"], ["x"])
        first.close()
        time.sleep(0.2)
        with pytest.raises(DetectorError, match="no ONNX file"):
            Detector(path, **on_device)


def test_a_replaced_file_is_a_new_model_and_is_never_swapped_in_unasked(tmp_path):
    path = spotters.write(tmp_path / "model.onnx")
    with Detector(path, device="cpu") as old:
        spotters.write(path, names=["one", "two", "three"])
        with Detector(path, device="cpu") as new:
            assert (old.detect(RED).labels, new.detect(RED).labels) == (["red"], ["one"])
        processes("server")[0].kill()
        with pytest.raises(DetectorError, match="has changed since the detector opened it"):
            old.detect(RED)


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
