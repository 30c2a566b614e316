"""`jsk-dl bench`."""

import json
from pathlib import Path

import pytest

from jsk_dl_perception.models.catalog import resolve_model
from jsk_dl_perception.models.loading import crop_model, import_model
from support.machine import jsk_dl, shared
from support.networks import prepare
from support.videos import video


def test_it_times_the_frames_that_it_is_given(spotter, on_device, tmp_path):
    flags = "--model", spotter, "--device", on_device["device"], "--no-cpu-fallback", "--seconds", "0.2"
    result = jsk_dl("bench", video(tmp_path / "in.avi", 8), "--size", "160x160", *flags, "--json", tmp_path / "r.json")
    summary = json.loads((tmp_path / "r.json").read_text())
    assert (summary["frame_sizes"], summary["real_frames"], summary["boxes_per_frame"]) == ([[160, 160]], True, 1)
    assert summary["device"].startswith(on_device["device"]) and summary["frames_per_second"] > 0
    latency = summary["latency_ms"]
    assert 0 < latency["median"] <= latency["p99"] <= latency["max"]
    assert f"one at a time, {summary['frames']} frames: median " in result.stdout
    assert "patches of colour of 1280x720" in jsk_dl("bench", *flags).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "720p"], "--size must be a width and a height"),
        (["--size", "0x9"], "the frame is empty"),
        (["--seconds", "0"], "seconds must be a number from"),
        (["--json", "/"], "it is a folder"),
    ],
)
def test_bad_input_is_named(arguments, message):
    result = jsk_dl("bench", *arguments)
    assert result.returncode == 2 and message in result.stderr


def test_tuning_on_the_cpu_is_refused(spotter):
    result = jsk_dl("bench", "--model", spotter, "--device", "cpu", "--tune")
    assert result.returncode == 2 and "--tune chooses among a GPU's kernels, but the CPU is in use" in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("match_aspect", [False, True])
def test_a_tuning_is_stored_and_used_by_later_runs(match_aspect, tmp_path, monkeypatch):
    monkeypatch.setenv("JSK_DL_CACHE_DIR", str(tmp_path))
    path = shared("models/onnx/yolov8n.onnx")
    flags = ["--model", path, "--no-cpu-fallback", "--seconds", "0.1", *["--match-aspect"] * match_aspect]
    result = jsk_dl("bench", "--tune", *flags, "--json", tmp_path / "r.json")
    assert result.returncode == 0, result.stderr
    stored = Path(json.loads((tmp_path / "r.json").read_text())["tuning"]["file"])
    assert f"stored in {stored}" in result.stdout
    assert list(tmp_path.glob("tuning/*/*")) == [stored]
    assert ("640x384" if match_aspect else "640x640") in stored.name
    model = import_model(resolve_model(str(path)))
    runner = prepare("gpu", crop_model(model, (640, 384)) if match_aspect else model, "auto")
    assert f"tuned by {stored}" in runner.backend.summary
