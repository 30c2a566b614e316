"""The spare worker, and the compiled models that one worker leaves to the next."""

import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from jsk_dl_perception import Detector, InputError
from jsk_dl_perception.worker.supervisor.spare import wants_spare
from support import spotter as spotters
from support.machine import (
    ROOT,
    has_mapped,
    has_opened_gpu,
    processes,
    ready_spare,
    shared,
    start_python,
    wait_for,
    worker_of,
)
from support.memory_files import memory_files
from support.networks import noise
from support.spotter import scene

RED = scene(("red", 0, 0))
COMPILED = "jsk_dl_compiled"
CLIENT = """
import sys, numpy
from jsk_dl_perception import Detector
detector = Detector(sys.argv[1], device="cpu")
print("ready", flush=True)
sys.stdin.readline()
detector.detect(numpy.zeros((64, 64, 3), "u1"))
"""


@pytest.fixture
def with_spare(saboteur, monkeypatch):
    """The saboteur, with the spare that a GPU's worker has by default."""
    monkeypatch.delenv("JSK_DL_SPARE_WORKER", raising=False)
    return saboteur


def works(detector):
    return (detector.detect(RED).labels, detector.rung) == (["red"], "cudnn-fp16")


def reaches_full_batches(saboteur, detector):
    """Run a frame of 16 tiles, and return whether eight of them ran together."""
    detector.detect(scene(size=(268, 166)), tile_size=64)
    return 8 in saboteur.batches()[-2:]


def test_the_spare_takes_over_with_the_compiled_model_and_a_second_fault_finds_none(with_spare, spotter):
    with Detector(spotter) as detector:
        spare = ready_spare()
        (supervisor,) = processes("supervisor")
        assert not has_opened_gpu(spare) and has_opened_gpu(worker_of("cuda:0")) == with_spare.real
        assert not has_mapped(supervisor, "numpy") and not has_mapped(supervisor, "libcuda")
        assert memory_files(COMPILED, supervisor.pid) and not memory_files(COMPILED)

        with_spare.inject("illegal address", once=True)
        assert works(detector) and worker_of("cuda:0") == spare
        spare.kill()
        assert works(detector) and detector.worker_faults == 2
        assert with_spare.compiled() == ["cudnn-fp16"]
        wait_for(lambda: reaches_full_batches(with_spare, detector))
        wait_for(lambda: processes("spare"))
    wait_for(lambda: not processes(), 10)


@pytest.mark.extended
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_spare_that_dies_or_is_stopped_is_no_fault(with_spare, spotter, monkeypatch, number):
    with_spare.shorten_waits(monkeypatch, 0.5)
    with Detector(spotter) as detector:
        (spare,) = wait_for(lambda: processes("spare"))
        spare.send_signal(number)
        if number == signal.SIGKILL:
            wait_for(lambda: processes("spare") not in ([], [spare]))
        assert works(detector) and detector.worker_faults == 0
        worker_of("cuda:0").kill()
        assert works(detector) and detector.worker_faults == 1 and not spare.is_running()


@pytest.mark.extended
def test_a_spare_that_hangs_is_passed_over_and_ends_with_the_supervisor(spotter, shadow, monkeypatch):
    monkeypatch.setenv("JSK_DL_SPARE_WORKER", "1")
    hang = "lambda event, args: event == 'import' and args[0] == 'numpy' and time.sleep(1000)"
    shadow("sitecustomize", f"import sys, time\nif sys.orig_argv[3].endswith('spare'):\n    sys.addaudithook({hang})")
    with Detector(spotter, device="cpu") as detector:
        (hung,) = wait_for(lambda: processes("spare"))
        worker_of("cpu").kill()
        assert detector.detect(RED).labels == ["red"] and not hung.is_running()
        (hung,) = wait_for(lambda: processes("spare"))
        wait_for(lambda: hung.status() == psutil.STATUS_SLEEPING)
        processes("supervisor")[0].kill()
        wait_for(lambda: not processes(), 10)


@pytest.mark.extended
def test_a_spare_from_before_an_upgrade_in_place_does_not_serve(spotter, tmp_path, monkeypatch):
    monkeypatch.setenv("JSK_DL_SPARE_WORKER", "1")
    shutil.copytree(ROOT / "jsk_dl_perception", tmp_path / "jsk_dl_perception")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    client = start_python("-c", CLIENT, spotter, cwd=tmp_path, **pipes)
    assert client.stdout.readline() == "ready\n"
    ready_spare()
    with (tmp_path / "jsk_dl_perception/engines/cuda/kernels/nms.cu").open("a") as file:
        file.write("// Another commit.\n")
    worker_of("cpu").kill()
    assert "changed on disk since this program imported it" in client.communicate("\n")[1]


@pytest.mark.parametrize(
    ("device", "value", "expected"),
    [("cuda:0", "", True), ("cuda:1", "0", False), ("cpu", "", False), ("cpu", "1", True)],
)
def test_only_a_gpu_has_a_spare_unless_the_environment_says_otherwise(monkeypatch, device, value, expected):
    monkeypatch.setenv("JSK_DL_SPARE_WORKER", value)
    assert wants_spare(device) == expected


def test_an_unclear_choice_is_named(spotter, monkeypatch):
    monkeypatch.setenv("JSK_DL_SPARE_WORKER", "maybe")
    with pytest.raises(InputError, match="JSK_DL_SPARE_WORKER must be 0 or 1, not 'maybe'"):
        Detector(spotter)


@pytest.mark.extended
def test_a_batch_that_fails_after_a_fault_is_another_fault(saboteur, spotter, warned, monkeypatch):
    monkeypatch.setenv("JSK_DL_SPARE_WORKER", "0")
    with Detector(spotter) as detector:
        # The first worker has all its batches, so this waits for the next one.
        saboteur.inject("error", when="batch", once=True)
        worker_of("cuda:0").kill()
        wait_for(lambda: detector.detect(RED) and detector.worker_faults == 2)
        assert "a batch failed on cudnn-fp16" in warned()[1]
        assert works(detector) and not processes("spare")


@pytest.mark.extended
def test_without_room_for_batches_after_a_fault_frames_run_singly(saboteur, spotter):
    with Detector(spotter) as detector:
        saboteur.inject("memory", when="batch", once=True)
        worker_of("cuda:0").kill()
        wait_for(lambda: works(detector) and saboteur.has_struck())
        # Long enough for a worker that went on trying to prepare larger batches.
        time.sleep(0.7)
        detector.detect(scene(size=(268, 166)), tile_size=64)
        assert set(saboteur.batches()) == {1} and detector.worker_faults == 1


def test_a_compiled_model_goes_with_its_last_user_and_is_not_taken_for_new_files(saboteur, spotter, tmp_path):
    path = spotters.write(tmp_path / "model.onnx")
    with Detector(spotter):
        (supervisor,) = processes("supervisor")
        with Detector(path):
            wait_for(lambda: len(memory_files(COMPILED, supervisor.pid)) == 2)
        wait_for(lambda: len(memory_files(COMPILED, supervisor.pid)) == 1)
        # Only a real plan has weights that lie in the file.
        wait_for(lambda: len(memory_files(COMPILED, worker_of("cuda:0").pid)) == int(saboteur.real))
        with Detector(path) as old:
            worker_of("cuda:0").kill()
            spotters.write(path, names=["x", "y", "z"])
            with Detector(path) as new:
                assert (new.detect(RED).labels, old.detect(RED).labels) == (["x"], ["red"])


@pytest.mark.gpu
def test_a_real_model_gives_the_same_results_after_a_fault_that_breaks_cudnn(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    frame = noise(640, 480).pixels
    with Detector(
        shared("models/onnx/yolov8n.onnx"), cpu_fallback=False, score_thresh=0, max_detections=20
    ) as detector:
        before = detector.detect(frame)
        spare = ready_spare()
        (tmp_path / "libcudnn.so.9").write_text("no library")
        worker_of("cuda:0").kill()
        until = time.monotonic() + 2
        # Meanwhile the batches are prepared, in the memory that these frames use.
        while time.monotonic() < until:
            for found in detector.detect_many([frame] * 8):
                assert (found.boxes.tolist(), found.scores.tolist()) == (before.boxes.tolist(), before.scores.tolist())
        assert (len(before), detector.rung, detector.worker_faults) == (20, "cudnn-fp16", 1)
        assert worker_of("cuda:0") == spare
