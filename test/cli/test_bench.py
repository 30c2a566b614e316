import json

import pytest

from support.machine import jsk_dl
from support.videos import video


def test_it_times_the_frames_that_it_is_given(spotter, on_device, tmp_path):
    flags = "--model", spotter, "--device", on_device["device"], "--no-cpu-fallback", "--seconds", "0.2"
    result = jsk_dl("bench", video(tmp_path / "in.avi", 8), "--size", "160x160", *flags, "--json", tmp_path / "r.json")
    figures = json.loads((tmp_path / "r.json").read_text())
    assert (figures["frame_sizes"], figures["real_frames"], figures["boxes_per_frame"]) == ([[160, 160]], True, 1)
    assert figures["device"].startswith(on_device["device"]) and figures["frames_per_second"] > 0
    assert 0 < figures["latency_ms"]["median"] <= figures["latency_ms"]["p99"] <= figures["latency_ms"]["max"]
    assert f"one at a time, {figures['frames']} frames: median " in result.stdout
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
