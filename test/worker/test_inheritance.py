"""Later clients do not pay for how the first was started, and share its worker where they can."""

import ctypes
import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from jsk_dl_perception import Detector
from jsk_dl_perception.worker.protocol import socket_path
from support.machine import ROOT, processes
from support.memory_files import memory_files
from support.spotter import scene

CLIENT = """
import sys
from jsk_dl_perception import Detector
with Detector(sys.argv[1], device="cpu"):
    print("ready", flush=True)
    sys.stdin.read()
"""
FAMILY = """
import subprocess, sys
from jsk_dl_perception import Detector
with Detector(sys.argv[1], device="cpu"):
    import cv2
    subprocess.run([sys.executable, "-c", "import cv2" + sys.argv[2], sys.argv[1]])
"""
PR_CAPBSET_DROP = 24
CAP_SYS_NICE = 23


def drop_privilege():
    """Make the next program as unable to lower its nice value as an ordinary user's, even if it is root's."""
    ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_SYS_NICE, 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_NICE, (0, 0))


@contextmanager
def client_under(wrapper, *arguments, script=CLIENT, **options):
    command = [*wrapper.split(), sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as client:
        assert client.stdout.readline() == b"ready\n"
        yield client


@contextmanager
def own_worker(model):
    """Run a frame from this process, and yield the worker that has its buffer."""
    with Detector(model, device="cpu") as detector:
        assert detector.detect(scene(("red", 0, 0))).labels == ["red"]
        buffers = memory_files("jsk_dl_frame")
        (worker,) = (each for each in processes("server") if memory_files("jsk_dl_frame", each.pid) & buffers)
        yield worker


def scheduling(thread):
    return os.sched_getaffinity(thread), os.getpriority(os.PRIO_PROCESS, thread), os.sched_getscheduler(thread)


def assert_unhindered(worker):
    for process in (worker, worker.parent()):
        assert all(scheduling(thread.id) == scheduling(0) for thread in process.threads())
        assert process.ionice().ioclass != psutil.IOPRIO_CLASS_IDLE
        assert process.rlimit(resource.RLIMIT_NOFILE)[0] >= 1024
        assert process.rlimit(resource.RLIMIT_CPU)[0] == resource.getrlimit(resource.RLIMIT_CPU)[1]


def test_a_pinned_client_keeps_the_worker_pinned_until_another_comes(spotter):
    core = min(os.sched_getaffinity(0))
    with client_under(f"taskset -c {core} ionice -c 3 prlimit --nofile=64: --cpu=500:", spotter):
        (first,) = processes("server")
        assert first.cpu_affinity() == [core]
        with own_worker(spotter) as worker:
            assert worker == first
            assert_unhindered(worker)


@pytest.mark.parametrize(
    ("wrapper", "prepare"),
    [
        ("nice -n 15", drop_privilege),
        pytest.param("nice -n 15", None, marks=pytest.mark.extended),
        pytest.param("chrt --idle 0", drop_privilege, marks=pytest.mark.extended),
        pytest.param("prlimit --nofile=64 --cpu=500", None, marks=pytest.mark.extended),
    ],
)
def test_a_hindered_client_hinders_only_itself(spotter, wrapper, prepare):
    with client_under(wrapper, spotter, preexec_fn=prepare) as client:
        (first,) = processes("server")
        assert scheduling(first.pid) == scheduling(client.pid)
        with own_worker(spotter) as worker:
            assert_unhindered(worker)


def test_a_child_of_a_process_that_imported_opencv_shares_its_worker(spotter):
    with client_under("", spotter, CLIENT, script=FAMILY):
        assert len(processes("server")) == 1


@pytest.mark.parametrize("variable", ["LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH"])
def test_only_the_entries_of_a_search_path_that_have_an_effect_choose_the_worker(tmp_path, runtime_folder, variable):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("a")

    def worker_for(value):
        environment = {} if value is None else {variable: value.replace("@", str(tmp_path))}
        return socket_path("cpu", {"JSK_DL_RUNTIME_DIR": str(runtime_folder), **environment})

    groups = [
        [None, "", "::", "@/missing:"],
        ["@/a:@/b", ":@/a::@/b:", "@/a:@/a:@/b:@/a", "@/missing:@/a/:@/a/../b", "@/link:@/b"],
        ["@/b:@/a"],
        ["@/a"],
        ["/$LIB/a"],
    ]
    workers = [{worker_for(value) for value in group} for group in groups]
    assert [len(each) for each in workers] == [1] * len(groups) and len(set.union(*workers)) == len(groups)
