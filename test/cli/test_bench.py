"""`jsk-dl bench`."""

import json

import pytest

from support.machine import jsk_dl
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
