"""What a slow start shows, and a cache of compiled kernels that is in a bad way."""

import logging
import shutil
from logging.handlers import BufferingHandler

import pytest

from jsk_dl_perception import Detector
from support.spotter import scene


@pytest.fixture
def told():
    handler = BufferingHandler(1000)
    logger = logging.getLogger("jsk_dl_perception")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lambda: "\n".join(record.getMessage() for record in handler.buffer)
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


def test_a_slow_load_says_what_it_is_at(saboteur, spotter, told):
    saboteur.spoil("slow", when="load")
    Detector(spotter).close()
    assert " s: compiling and testing its kernels" in told() and told().startswith("spotter.onnx after ")


@pytest.mark.gpu
def test_no_state_of_the_kernel_cache_does_harm(spotter, tmp_path, monkeypatch, told):
    def start(folder):
        # Another value leads to another worker.
        monkeypatch.setenv("CUPY_CACHE_DIR", str(folder))
        with Detector(spotter, cpu_fallback=False) as detector:
            assert (detector.detect(scene(("red", 0, 0))).labels, detector.rung) == (["red"], "cudnn-fp16")
        return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.cubin")}

    files = start(tmp_path / "cold")
    assert files and start(shutil.copytree(tmp_path / "cold", tmp_path / "warm")) == files
    spoilt = shutil.copytree(tmp_path / "cold", tmp_path / "corrupt")
    for index, name in enumerate(files):
        data = (spoilt / name).read_bytes()
        (spoilt / name).write_bytes([data[: len(data) // 2], b"", data[:99] + bytes(len(data) - 99)][index % 3])
    assert start(spoilt).keys() == files.keys() and "compiled at every start" not in told()
    # Not even root can create a folder in /sys, or a file.
    for count, folder in enumerate(("/sys/kernels", "/sys"), 1):
        assert start(tmp_path / folder) == {} and told().count("compiled at every start") == count
