"""The worker, its supervisor and their clients, as real processes."""

import gc
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import cv2

from jsk_dl_perception import Detector
from support import spotter as spotters
from support.machine import ROOT, has_mapped, has_opened_gpu, jsk_dl, processes, ready_spare, start_python, wait_for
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
    on_gpu = [server] if on_device["device"] == "cuda" else []
    spares = [ready_spare()] if on_gpu else []
    # Importing CuPy maps the driver's library, which the spare then never calls.
    cuda_users = [process for process in processes() if has_mapped(process, "libcuda.so") and process not in spares]
    assert cuda_users == list(filter(has_opened_gpu, processes())) == on_gpu and processes("spare") == spares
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


def test_the_first_clients_ctrl_c_spares_the_worker(spotter):
    first = start_client(spotter, start_new_session=True, stderr=subprocess.DEVNULL)
    first.stdout.readline()
    with Detector(spotter, device="cpu") as detector:
        servers = processes("server")
        # In a session of its own, its threads together would get only one thread's share of busy cores.
        assert os.getsid(servers[0].pid) == first.pid
        os.killpg(first.pid, signal.SIGINT)
        first.communicate()
        assert detector.detect(RED).labels == ["red"]
        assert processes("server") == servers


def test_an_idle_worker_sleeps(spotter, on_device):
    def cpu_seconds():
        times = [process.cpu_times() for process in processes()]
        return sum(each.user + each.system for each in times)

    with Detector(spotter, **on_device) as detector:
        detector.detect(RED)
        if on_device["device"] == "cuda":
            ready_spare()
        time.sleep(0.5)
        before = cpu_seconds()
        time.sleep(2)
        assert cpu_seconds() - before < 0.1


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
        # The first round opens a connection for each thread, so that the second has all its frames waiting at once.
        list(pool.map(lambda _: greedy.detect(RED), range(8)))
        for _ in range(8):
            pool.submit(ask, "greedy", greedy)
        wait_for(lambda: served)
        ask("modest", modest)
    assert served.index("modest") <= 3


def test_a_detector_that_is_dropped_lets_its_worker_go(spotter):
    gc.disable()
    try:
        assert Detector(spotter, device="cpu").detect(RED).labels == ["red"]
        wait_for(lambda: not processes(), 10)
    finally:
        gc.enable()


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


def test_a_python_that_was_built_without_memory_files_detects(spotter, shadow, tmp_path):
    shadow("sitecustomize", "import fcntl, os\ndel os.memfd_create, fcntl.F_ADD_SEALS, fcntl.F_GET_SEALS")
    cv2.imwrite(str(tmp_path / "red.png"), RED)
    assert jsk_dl("detect", tmp_path / "red.png", "--model", spotter, "--device", "cpu").stdout == "red.png: 1 red\n"
