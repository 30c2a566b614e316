"""However `jsk-dl detect` is stopped, it ends within 2 s, quietly, and its files open."""

import json
import os
import signal
import subprocess
import time

import cv2
import numpy as np
import psutil
import pytest

from support.machine import has_mapped, processes, start_python, wait_for
from support.videos import frame_count, video

STOPS = {"SIGINT": [signal.SIGINT], "SIGTERM": [signal.SIGTERM], "Ctrl-C again and again": [signal.SIGINT] * 20}
each_stop = pytest.mark.parametrize("signals", STOPS.values(), ids=STOPS)


def start(*arguments, command="detect"):
    """Start a command in a process group of its own, as a terminal does."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    return start_python("-m", "jsk_dl_perception", command, "--device", "cpu", *arguments, **options)


def stop(process, signals, status=130):
    """Send the signals, check that the command ends in time and leaves nothing behind, and return what it printed."""
    deadline = time.monotonic() + 2
    for number in signals:
        os.killpg(process.pid, number)
        time.sleep(0.005)
    try:
        assert process.wait(deadline - time.monotonic()) == status
    finally:
        process.kill()
    printed, errors = process.communicate()
    assert "Traceback" not in errors and "error" not in errors
    wait_for(lambda: not processes(), 5)
    assert os.listdir(os.environ["JSK_DL_RUNTIME_DIR"]) == []
    return printed


def json_frame_count(path):
    return len(json.loads(path.read_text())["frames"])


def test_at_the_end_of_the_input(spotter, tmp_path):
    process = start(video(tmp_path / "in.avi", 5), "--model", spotter, "-o", tmp_path / "out.mp4")
    for _ in range(5):
        process.stdout.readline()
    stop(process, [], status=0)
    assert frame_count(tmp_path / "out.mp4") == 5


@each_stop
@pytest.mark.parametrize("stage", ["importing", "loading"])
def test_before_the_first_frame(slow_spotter, tmp_path, signals, stage):
    (tmp_path / "r.json").write_text("an earlier result")
    process = start(video(tmp_path / "in.avi", 50), "--model", slow_spotter, "--json", tmp_path / "r.json")
    wait_for(lambda: has_mapped(process, "numpy") if stage == "importing" else processes("server"))
    stop(process, signals)
    assert (tmp_path / "r.json").read_text() == "an earlier result"


@each_stop
@pytest.mark.extended
def test_during_inference(slow_spotter, tmp_path, signals):
    outputs = "--json", tmp_path / "r.json", "-o", tmp_path / "out.mp4"
    process = start(video(tmp_path / "in.avi", 200), "--model", slow_spotter, *outputs)
    for _ in range(2):
        process.stdout.readline()
    stop(process, signals)
    assert 2 <= json_frame_count(tmp_path / "r.json") == frame_count(tmp_path / "out.mp4") < 200


@each_stop
@pytest.mark.parametrize("output", ["out.mp4", "folder"])
def test_during_writing(spotter, tmp_path, signals, output):
    # Noise takes far longer to encode than to detect in, so the signal finds it writing.
    cv2.imwrite(str(tmp_path / "noise.png"), np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8))
    copies = [tmp_path / f"{number}.png" for number in range(99)]
    for copy in copies:
        copy.symlink_to("noise.png")
    process = start(*copies, "--model", spotter, "--json", "-", "-o", tmp_path / output)
    wait_for(lambda: (tmp_path / output).exists())
    time.sleep(0.02)
    count = len(json.loads(stop(process, signals))["frames"])
    if output == "folder":
        assert [cv2.imread(str(path)).shape for path in (tmp_path / output).iterdir()] == [(1080, 1920, 3)] * count
    else:
        assert 1 <= count == frame_count(tmp_path / output)


def test_while_the_input_has_stalled(spotter, tmp_path):
    data = video(tmp_path / "in.avi", 60).read_bytes()
    os.mkfifo(tmp_path / "camera.avi")
    outputs = "--json", tmp_path / "r.json", "-o", tmp_path / "o.mp4"
    process = start(tmp_path / "camera.avi", "--model", spotter, *outputs)
    with (tmp_path / "camera.avi").open("wb", buffering=0) as camera:
        camera.write(data[: len(data) * 3 // 4])
        process.stdout.readline()
        time.sleep(1)
        stop(process, [signal.SIGINT])
    assert 1 <= json_frame_count(tmp_path / "r.json") == frame_count(tmp_path / "o.mp4")


def test_while_nobody_reads_its_output(spotter, tmp_path):
    arguments = "--model", spotter, "--score-thresh", 0, "--json", "-", "-o", tmp_path / "out.mp4"
    process = start(video(tmp_path / "in.avi", 200), *arguments)
    wait_for(lambda: (tmp_path / "out.mp4").exists())
    wait_for(lambda: psutil.Process(process.pid).cpu_percent(0.3) == 0)
    stop(process, [signal.SIGTERM])
    assert 1 <= frame_count(tmp_path / "out.mp4") < 200


def test_even_a_kill_leaves_json_that_opens(slow_spotter, tmp_path):
    process = start(video(tmp_path / "in.avi", 200), "--model", slow_spotter, "--json", tmp_path / "r.json")
    process.stdout.readline()
    stop(process, [signal.SIGKILL], status=-signal.SIGKILL)
    assert json_frame_count(tmp_path / "r.json") >= 1


def test_while_a_library_that_swallows_interrupts_loads(spotter, tmp_path, shadow):
    hook = f"""
import sys, time
def hook(event, arguments):
    if event == "import" and arguments[0] == "cv2" and "detect" in sys.argv:
        try:
            open({str(tmp_path / "reached")!r}, "w").close()
            time.sleep(0.3)
        except BaseException:
            pass
sys.addaudithook(hook)
"""
    shadow("sitecustomize", hook)
    process = start(video(tmp_path / "in.avi", 50), "--model", spotter)
    wait_for((tmp_path / "reached").exists)
    os.killpg(process.pid, signal.SIGINT)
    # Nothing may be started after the signal.
    while process.poll() is None:
        assert not processes("supervisor")
    assert stop(process, []) == ""


def test_the_doctor_during_a_stage_that_hangs(tmp_path, shadow):
    shadow("onnxruntime", f"import time; open({str(tmp_path / 'reached')!r}, 'w'); time.sleep(999)")
    process = start(command="doctor")
    wait_for((tmp_path / "reached").exists)
    assert stop(process, [signal.SIGINT]) == ""


def test_no_library_is_loaded_before_signals_are_handled():
    code = "import sys, jsk_dl_perception.cli.main; print(sorted({'cv2', 'numpy', 'yaml'} & set(sys.modules)))"
    assert start_python("-c", code, stdout=subprocess.PIPE).communicate()[0] == "[]\n"
