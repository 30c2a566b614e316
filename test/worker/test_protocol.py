"""Which worker a client reaches, and the life of its socket."""

import os
import socket
import stat

import pytest

from jsk_dl_perception import Detector
from jsk_dl_perception.processes import child_environment
from jsk_dl_perception.worker.protocol import socket_path
from support.machine import processes, wait_for
from support.spotter import scene

RED = scene(("red", 0, 0))


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "CUPY_GPU_MEMORY_LIMIT", "LD_LIBRARY_PATH"])
def test_another_environment_gets_another_worker(spotter, monkeypatch, variable):
    with Detector(spotter, device="cpu"):
        monkeypatch.setenv(variable, "7", prepend=os.pathsep)
        with Detector(spotter, device="cpu"):
            assert len(processes("server")) == 2


def test_a_detector_keeps_its_worker_when_the_environment_changes(spotter, monkeypatch):
    with Detector(spotter, device="cpu") as detector:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
        assert len(list(detector.detect_many([RED] * 3))) == 3 and len(processes("server")) == 1


def test_a_supervisor_whose_socket_was_deleted_spares_its_successors(spotter, runtime_folder):
    with Detector(spotter, device="cpu") as first:
        (path,) = runtime_folder.iterdir()
        path.unlink()
        with Detector(spotter, device="cpu"):
            first.close()
            wait_for(lambda: len(processes("supervisor")) == 1)
            assert path.exists()


def test_the_socket_is_private_even_in_an_open_folder_with_a_long_path(spotter, tmp_path, monkeypatch):
    folder = tmp_path / ("long" * 30)
    folder.mkdir(mode=0o755)
    monkeypatch.setenv("JSK_DL_RUNTIME_DIR", str(folder))
    with Detector(spotter, device="cpu"):
        (path,) = folder.rglob("*.sock")
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    wait_for(lambda: not path.exists(), 10)


def test_a_stale_socket_is_replaced(spotter):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as dead:
        dead.bind(str(socket_path("cpu", child_environment())))
    with Detector(spotter, device="cpu") as detector:
        assert detector.detect(RED).labels == ["red"]
