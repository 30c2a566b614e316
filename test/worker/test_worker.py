"""The worker, its supervisor and their clients, as real processes."""

import gc
import os
import shutil
import signal
import socket
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import pytest

from jsk_dl_perception import Detector, DetectorError
from jsk_dl_perception.processes import child_environment
from jsk_dl_perception.worker.address import socket_path
from support import spotter as spotters
from support.machine import ROOT, has_mapped, jsk_dl, processes, start_python, wait_for
from support.spotter import scene

RED = scene(("red", 0, 0))
CLIENT = """
import sys, numpy
from jsk_dl_perception import Detector
detector = Detector(sys.argv[1], device=sys.argv[2], cpu_fallback=False)
for _ in range(2):
    print(detector.detect(numpy.full((64, 64, 3), (255, 0, 0), "u1")).labels[0], flush=True)
    sys.stdin.readline()
"""


def start_client(model, device="cpu", **options):
    return start_python("-c", CLIENT, model, device, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)


def test_clients_that_start_together_share_a_worker_that_leaves_with_the_last(spotter, on_device, runtime_folder):
    before = set(os.listdir("/dev/shm"))
    clients = [start_client(spotter, on_device["device"]) for _ in range(8)]
    assert [client.stdout.readline() for client in clients] == ["blue\n"] * 8
    (server,) = processes("server")
    (_,) = processes("supervisor")
    assert [p for p in processes() if has_mapped(p, "libcuda.so")] == [server] * (on_device["device"] == "cuda")
    assert not has_mapped(server, "libtorch")
    for client in clients[:-1]:
        client.kill()
        client.communicate()
    time.sleep(1)
    clients[-1].stdin.write("\n")
    clients[-1].stdin.flush()
    assert clients[-1].stdout.readline() == "blue\n"
    assert processes("server") == [server]
    clients[-1].kill()
    clients[-1].communicate()
    wait_for(lambda: not processes(), 10)
    assert list(runtime_folder.iterdir()) == []
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "jsk" in name or "psm" in name]


def test_a_model_is_loaded_once_and_freed_with_its_last_user(spotter, tmp_path, on_device):
    path = spotters.write(tmp_path / "model.onnx")
    with Detector(spotter, **on_device), Detector(path, **on_device) as first:
        # The file is spoilt behind its stamp's back, so only a worker that does not read it again can serve it.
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


def test_the_first_clients_ctrl_c_spares_the_worker(spotter):
    first = start_client(spotter, start_new_session=True, stderr=subprocess.DEVNULL)
    first.stdout.readline()
    with Detector(spotter, device="cpu") as detector:
        servers = processes("server")
        os.killpg(first.pid, signal.SIGINT)
        first.communicate()
        assert detector.detect(RED).labels == ["red"]
        assert processes("server") == servers


def test_an_idle_worker_sleeps(spotter, on_device):
    with Detector(spotter, **on_device) as detector:
        detector.detect(RED)
        time.sleep(0.5)
        before = sum(sum(process.cpu_times()[:2]) for process in processes())
        time.sleep(2)
        assert sum(sum(process.cpu_times()[:2]) for process in processes()) - before < 0.1


def test_the_thread_limit_is_kept(spotter):
    counts = []
    for threads in (1, 4):
        with Detector(spotter, device="cpu", cpu_threads=threads):
            counts.append(processes("server")[0].num_threads())
        wait_for(lambda: not processes())
    assert counts[1] - counts[0] == 3


def test_a_greedy_client_does_not_starve_another(tmp_path):
    model = spotters.write(tmp_path / "busy.onnx", busywork=15)
    served = []

    def ask(name, detector):
        detector.detect(RED)
        served.append(name)

    with (
        Detector(model, device="cpu", cpu_threads=1) as greedy,
        Detector(model, device="cpu", cpu_threads=1) as modest,
        ThreadPoolExecutor(8) as pool,
    ):
        # The first round opens a lane for each thread, so that the second has all its frames waiting at once.
        list(pool.map(lambda _: greedy.detect(RED), range(8)))
        for _ in range(8):
            pool.submit(ask, "greedy", greedy)
        wait_for(lambda: served)
        ask("modest", modest)
    assert served.index("modest") <= 3


def test_frames_are_served_while_another_model_loads(spotter, slow_spotter, on_device):
    with Detector(spotter, **on_device) as detector, ThreadPoolExecutor(1) as pool:
        loading = pool.submit(Detector, slow_spotter, **on_device)
        served = 0
        while not loading.done():
            served += detector.detect(RED).labels == ["red"]
        loading.result().close()
    assert served > 10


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


def test_a_detector_that_is_dropped_lets_its_worker_go(spotter):
    gc.disable()
    try:
        assert Detector(spotter, device="cpu").detect(RED).labels == ["red"]
        wait_for(lambda: not processes(), 10)
    finally:
        gc.enable()


def test_a_supervisor_whose_socket_was_deleted_spares_its_successors(spotter, runtime_folder):
    with Detector(spotter, device="cpu") as first:
        (path,) = runtime_folder.iterdir()
        path.unlink()
        with Detector(spotter, device="cpu"):
            first.close()
            wait_for(lambda: len(processes("supervisor")) == 1)
            assert path.exists()


def test_an_upgrade_in_place_never_mixes_two_versions(spotter, tmp_path):
    shutil.copytree(ROOT / "jsk_dl_perception", tmp_path / "jsk_dl_perception")
    old = start_client(spotter, cwd=tmp_path, stderr=subprocess.PIPE)
    assert old.stdout.readline() == "blue\n"
    (first,) = processes("server")
    with (tmp_path / "jsk_dl_perception/worker/protocol.py").open("a") as file:
        file.write("# Another commit, with the same version number.\n")
    new = start_client(spotter, cwd=tmp_path)
    assert new.stdout.readline() == "blue\n" and len(processes("server")) == 2
    # Its replacement is started from the new files.
    first.kill()
    assert "changed on disk since this program imported it" in old.communicate("\n")[1]
    assert new.communicate("\n\n")[0] == "blue\n"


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


def test_a_python_that_was_built_without_memory_files_detects(spotter, shadow, tmp_path):
    shadow("sitecustomize", "import fcntl, os\ndel os.memfd_create, fcntl.F_ADD_SEALS, fcntl.F_GET_SEALS")
    cv2.imwrite(str(tmp_path / "red.png"), RED)
    assert jsk_dl("detect", tmp_path / "red.png", "--model", spotter, "--device", "cpu").stdout == "red.png: 1 red\n"
