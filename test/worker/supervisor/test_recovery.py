"""Real faults in the worker and its supervisor."""

import ctypes
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, islice

import cv2
import numpy as np
import psutil
import pytest

from jsk_dl_perception import Detector, DetectorError, InputError
from support import spotter as spotters
from support.machine import processes, shared, start_python, wait_for
from support.spotter import scene

RED = scene(("red", 0, 0))
BUSY_CLIENT = """
import itertools, sys, numpy
from jsk_dl_perception import Detector
frames = itertools.repeat(numpy.full((480, 640, 3), (255, 0, 0), "u1"))
for found in Detector(sys.argv[1], device="cpu").detect_many(frames):
    pass
"""


@pytest.mark.parametrize(
    ("roles", "signal_number", "cause"),
    [
        (["server"], signal.SIGKILL, "ended by signal 9"),
        (["supervisor"], signal.SIGKILL, "was lost"),
        (["server"], signal.SIGSTOP, "was stopped by a signal"),
        (["supervisor", "server"], signal.SIGSTOP, "was stopped by a signal"),
    ],
)
def test_detect_goes_on_after_a_signal(spotter, on_device, warned, roles, signal_number, cause):
    with Detector(spotter, **on_device) as detector:
        (old,) = processes("server")
        backend = detector.rung
        results = detector.detect_many([RED] * 6)
        next(results)
        for role in roles:
            processes(role)[0].send_signal(signal_number)
        wait_for(lambda: old not in processes("server") or old.status() == psutil.STATUS_STOPPED)
        assert [found.labels for found in results] == [["red"]] * 5
        assert detector.detect(RED).labels == ["red"]
        assert old not in processes("server") and (detector.worker_faults, detector.rung) == (1, backend)
    (warning,) = warned()
    assert cause in warning


def test_a_second_fault_raises_with_the_cause(slow_spotter):
    stop = threading.Event()

    def kill_workers():
        while not stop.wait(0.01):
            for server in processes("server"):
                server.send_signal(signal.SIGSEGV)

    with Detector(slow_spotter, device="cpu") as detector, ThreadPoolExecutor(1) as pool:
        pool.submit(kill_workers)
        try:
            with pytest.raises(DetectorError, match=r"the cpu worker ended by signal 11 \(Segmentation fault\)"):
                for _ in range(100):
                    detector.detect(RED)
        finally:
            stop.set()


def test_close_frees_a_thread_that_waits_on_a_stopped_worker(spotter):
    with Detector(spotter, device="cpu") as detector, ThreadPoolExecutor(1) as pool:
        processes("server")[0].suspend()
        waiting = pool.submit(detector.detect, RED)
        time.sleep(0.2)
        detector.close()
        assert "closed" in str(waiting.exception(10))
    wait_for(lambda: not processes(), 10)


def test_a_pause_of_the_whole_machine_is_no_hang(spotter, monkeypatch):
    monkeypatch.setenv("JSK_DL_TIMEOUT_SCALE", "0.15")
    with Detector(spotter, device="cpu") as detector:
        (supervisor,) = processes("supervisor")
        (server,) = processes("server")
        server.suspend()
        supervisor.suspend()
        time.sleep(2)
        # The supervisor looks before the worker has checked in.
        supervisor.resume()
        time.sleep(0.01)
        server.resume()
        time.sleep(0.5)
        assert (detector.detect(RED).labels, detector.worker_faults) == (["red"], 0)


def test_a_bad_timeout_scale_is_named(spotter, monkeypatch):
    monkeypatch.setenv("JSK_DL_TIMEOUT_SCALE", "slow")
    with pytest.raises(InputError, match="JSK_DL_TIMEOUT_SCALE must be a number"):
        Detector(spotter)


@pytest.mark.extended
def test_fifty_kills_give_no_wrong_result_and_leave_nothing(spotter, tmp_path, runtime_folder):
    other = spotters.write(tmp_path / "other.onnx", names=["R", "G", "B"])
    chance = random.Random(3)
    stop = threading.Event()
    descriptors = len(os.listdir("/proc/self/fd"))

    def ask(detector, colour, label, row):
        """Each thread has a colour and a row, and each frame a column and a size, so any crossing shows."""
        numbers = count()
        right = 0
        lost = 0
        while not stop.is_set():
            cases = [(number % 8, 8 + number % 5 * 16) for number in islice(numbers, 1 + row)]
            frames = [scene((colour, column * cell, row * cell), size=(8 * cell,) * 2) for column, cell in cases]
            try:
                for (column, cell), found in zip(cases, detector.detect_many(frames), strict=True):
                    box = [column * cell, row * cell, (column + 1) * cell, (row + 1) * cell]
                    assert (found.labels, found.boxes.tolist()) == ([label], [box])
                    right += 1
            except DetectorError as error:
                assert "worker" in str(error)
                lost += 1
            time.sleep(0.002)
        return right, lost

    with Detector(spotter, device="cpu") as first, Detector(other, device="cpu") as second:
        with ThreadPoolExecutor(4) as pool:
            cases = [(first, "red", "red"), (first, "green", "green"), (second, "red", "R"), (second, "blue", "B")]
            threads = [pool.submit(ask, *case, row) for row, case in enumerate(cases)]
            client = start_python("-c", BUSY_CLIENT, spotter, stderr=subprocess.DEVNULL)
            try:
                for role in chance.sample(["server"] * 30 + ["supervisor"] * 12 + ["client"] * 8, 50):
                    # Half of the kills come at any time, and half once the worker is serving again.
                    if chance.random() < 0.5:
                        with suppress(DetectorError):
                            first.detect(RED)
                    time.sleep(chance.uniform(0, 0.4))
                    if role == "client":
                        client.kill()
                        client.wait()
                        client = start_python("-c", BUSY_CLIENT, spotter, stderr=subprocess.DEVNULL)
                    else:
                        wait_for(lambda role=role: kill_one(role))
            finally:
                stop.set()
                client.kill()
                client.wait()
        outcomes = [thread.result() for thread in threads]
        print(f"measured: (right, lost) for each thread {outcomes}; {first.worker_faults} faults seen")
        assert all(right > 20 for right, _ in outcomes) and first.worker_faults >= 10
        assert (first.detect(RED).labels, second.detect(RED).labels) == (["red"], ["R"])
    wait_for(lambda: not processes(), 10)
    assert list(runtime_folder.iterdir()) == []
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def kill_one(role):
    """Kill a process of this role, and return whether there was one."""
    with suppress(IndexError, psutil.NoSuchProcess):
        processes(role)[0].kill()
        return True
    return False


@pytest.mark.gpu
def test_a_model_over_the_memory_limit_fails_alone(spotter, monkeypatch):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", str(8 << 20))
    large = shared("models/onnx/yolov8n.onnx")
    with Detector(spotter, cpu_fallback=False) as small:
        (worker,) = processes("server")
        with pytest.raises(DetectorError, match=r"for lack of memory.*cpu_fallback is false"):
            Detector(large, cpu_fallback=False)
        with Detector(large) as on_cpu:
            assert on_cpu.device == "cpu" and "lack of memory" in on_cpu.fallback_reason
        with pytest.raises(DetectorError, match="a frame failed on cudnn-fp16 for lack of memory"):
            small.detect(scene(size=(4000, 4000)))
        assert (small.detect(RED).labels, small.rung, small.worker_faults) == (["red"], "cudnn-fp16", 0)
        assert worker.is_running()


@pytest.mark.gpu
def test_cuda_contexts_of_the_clients_own_move_no_box():
    video = cv2.VideoCapture(str(shared("data/video/vtest.avi")))
    frames = [video.read()[1] for _ in range(50)]
    stop = threading.Event()

    made = 0

    def camera_sdk():
        nonlocal made
        cuda = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        memory = ctypes.c_uint64()
        last = ctypes.c_uint8()
        assert cuda.cuInit(0) == 0
        while not stop.is_set():
            made += 1
            assert cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
            assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(1 << 26)) == 0
            assert cuda.cuMemsetD8_v2(memory, made % 256, ctypes.c_size_t(1 << 26)) == 0
            assert cuda.cuMemcpyDtoH_v2(ctypes.byref(last), memory, ctypes.c_size_t(1)) == 0
            assert last.value == made % 256
            assert cuda.cuCtxDestroy_v2(context) == 0

    with Detector(shared("models/onnx/yolov8n.onnx"), cpu_fallback=False) as detector, ThreadPoolExecutor(5) as pool:
        expected = [detector.detect(frame) for frame in frames]

        def moved(first):
            distances = []
            while not contexts.done() and (len(distances) < 1250 or made < 20):
                number = (first + 4 * len(distances)) % 50
                found = detector.detect(frames[number])
                before = expected[number]
                assert found.labels == before.labels and len(found)
                distances.append(np.abs(found.boxes - before.boxes).max())
            return distances

        contexts = pool.submit(camera_sdk)
        try:
            distances = np.concatenate(list(pool.map(moved, range(4))))
        finally:
            stop.set()
        contexts.result()
        print(f"measured: in {len(distances)} frames no box moved over {distances.max()} px, beside {made} contexts")
        assert distances.max() <= 1 and len(distances) >= 5000
        assert (detector.worker_faults, detector.stepped_down) == (0, False)
