"""An ONNX Runtime that aborts, as it does on a Jetson Orin with cores offline."""

import json
import subprocess
import sys

import cv2
import pytest

from jsk_dl_perception import Detector
from support.machine import ROOT, jsk_dl, shared
from support.real_models import MODELS
from support.spotter import scene

# Like a real one it prints a line first. It leaves no core file.
ABORTING = """
import os, resource, sys
print("Assertion '__n < this->size()' failed.", file=sys.stderr, flush=True)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
os.abort()
"""
# More cores are present than online, and the real binary aborts when it is loaded from its own file.
OFFLINE_CORES = f"""
import pathlib, sys
read_bytes = pathlib.Path.read_bytes
pathlib.Path.read_bytes = lambda path: b"0-4095" if path.match("cpu/present") else read_bytes(path)

def watch(event, arguments):
    if event == "import" and "/onnxruntime/capi/" in str(arguments[1]):
        exec({ABORTING!r})

sys.addaudithook(watch)
"""
COUNT_CHILDREN = """
import sys
from jsk_dl_perception.graph.onnx_runtime import import_onnxruntime
children = []
sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and children.append(arguments))
print(import_onnxruntime().__name__, len(children))
"""
# The plan's own kernels, compiled for the CPU, and its CPU subgraph.
EMULATE = """
import json, sys, cv2
sys.path.append("test")
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.catalog import resolve_model
from jsk_dl_perception.models.loading import import_model
from support.emulator import EmulatedRunner
runner = EmulatedRunner(import_model(resolve_model(sys.argv[1])), use_cudnn=False)
result = runner.run(Frame(cv2.imread(sys.argv[2]), "bgr8"), DetectionParams(0.3, 0.45, 100))
print(json.dumps(result["score"].tolist()))
"""


def python(*arguments):
    return subprocess.check_output([sys.executable, "-c", *map(str, arguments)], cwd=ROOT, text=True)


@pytest.fixture
def photo(tmp_path):
    cv2.imwrite(str(tmp_path / "red.png"), scene(("red", 0, 0)))
    return tmp_path / "red.png"


def test_a_healthy_machine_tries_it_in_a_child_only_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert [python(COUNT_CHILDREN), python(COUNT_CHILDREN)] == ["onnxruntime 1\n", "onnxruntime 0\n"]


def test_with_cores_offline_the_cpu_detects(shadow, spotter, photo, runtime_folder, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(runtime_folder))
    shadow("sitecustomize", OFFLINE_CORES)
    assert subprocess.run([sys.executable, "-c", "import onnxruntime"], capture_output=True).returncode == -6
    assert jsk_dl("detect", photo, "--model", spotter, "--device", "cpu").stdout.endswith("red.png: 1 red\n")


def test_if_it_always_aborts_inspect_still_compiles_a_model(shadow, spotter):
    shadow("onnxruntime", ABORTING)
    result = jsk_dl("inspect", spotter)
    assert result.returncode == 0 and "red" in result.stdout


@pytest.mark.extended
@pytest.mark.parametrize("command", ["detect", "quantize"])
def test_if_it_always_aborts_what_needs_it_stops_with_a_remedy(shadow, spotter, photo, command):
    shadow("onnxruntime", ABORTING)
    more = ["--device", "cpu"] if command == "detect" else ["-o", photo.with_name("int8.onnx")]
    for number in range(3):
        photo.with_name(f"{number}.png").write_bytes(photo.read_bytes())
    result = jsk_dl(command, photo.parent, "--model", spotter, *more)
    assert result.returncode == 1
    assert "signal 6 (Aborted): Assertion" in result.stderr and "Remedy: " in result.stderr


@pytest.mark.extended
@pytest.mark.parametrize("name", ["yolox_nano", "ssdlite_pedestrian"])
def test_a_real_models_plan_gives_the_same_scores_without_it(shadow, name):
    model = shared(f"models/{MODELS[name].file}")
    image = shared("data/photos/person.jpg")
    with Detector(model, device="cpu", score_thresh=0.3, nms_thresh=0.45, multi_label=False) as detector:
        expected = detector.detect(cv2.imread(str(image))).scores.tolist()
    shadow("onnxruntime", ABORTING)
    assert expected
    assert json.loads(python(EMULATE, model, image)) == pytest.approx(expected, abs=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["yolov8n", "yolox_nano", "yolov3-tiny", "ssd_mobilenet_v1", "ssdlite_pedestrian"])
def test_the_gpu_detects_without_it(shadow, name):
    shadow("onnxruntime", ABORTING)
    model = shared(f"models/{MODELS[name].file}")
    with Detector(model, device="cuda", cpu_fallback=False, label_names=MODELS[name].label_names) as detector:
        assert "person" in detector.detect(cv2.imread(str(shared("data/photos/person.jpg")))).labels


@pytest.mark.gpu
def test_the_doctor_tests_the_gpu_without_it(shadow, spotter):
    shadow("onnxruntime", ABORTING)
    report = json.loads(jsk_dl("doctor", "--model", spotter, "--json", "-").stdout)
    assert (report["problem"]["stage"], report["rung"]) == ("cpu", "cudnn-fp16")
