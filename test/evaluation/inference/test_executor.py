"""The inference loop on a GPU, where many frames of a recording are in flight at once."""

from unittest.mock import patch

import numpy as np

from jsk_dl_perception.datasets.playback import RecordedFrame
from jsk_dl_perception.datasets.recordings import find_recording
from jsk_dl_perception.evaluation.inference.detector import DetectorConfig, FixedBackendDetector
from jsk_dl_perception.evaluation.inference.executor import process_frames, run_recording
from jsk_dl_perception.settings import ProcessorSettings
from support import bags
from support.exports import queries, saved
from support.networks import noise


def open_detector(model, **settings):
    return FixedBackendDetector(DetectorConfig(ProcessorSettings(model=str(model), **settings)))


def test_every_frame_keeps_its_place_and_only_those_that_ran_alone_are_timed(saboteur, spotter, tmp_path):
    numbers = range(290)
    broken = 70
    records = bags.frames(numbers)
    topic, time, _ = records[broken]
    records[broken] = (topic, time, bags.compressed(b"broken", bags.stamp(broken)))
    recording = find_recording(str(bags.mcap_file(tmp_path / "run", records)))
    with open_detector(spotter, cpu_fallback=False) as detector:
        run = run_recording(recording, detector, topic=None)
    assert run.frames["stamp"].tolist() == [bags.stamp(number) for number in numbers]
    expected_boxes = [[] if number == broken else [bags.square(number)] for number in numbers]
    assert [run.detections_in(number).boxes.tolist() for number in numbers] == expected_boxes
    assert np.flatnonzero(~run.frames["done"]).tolist() == [broken] and f"frame {broken}" in run.skipped[0]
    assert np.flatnonzero(np.isfinite(run.frames["ms"])).tolist() == [*range(20), 276]


def test_frames_that_are_in_flight_together_are_tracked_in_order(saboteur, spotter, tmp_path):
    numbers = [*range(30), *range(100, 130)]
    records = [(bags.CAMERA, bags.stamp(n), bags.compressed(bags.picture(0), bags.stamp(n))) for n in numbers]
    recording = find_recording(str(bags.mcap_file(tmp_path / "run", records)))
    with open_detector(spotter, cpu_fallback=False, track=True) as detector:
        runs = [run_recording(recording, detector, topic=None) for _ in range(2)]
    for run in runs:
        assert run.tracks["frame"].tolist() == list(range(60))
        assert run.tracks["track_id"].tolist() == [1] * 30 + [2] * 30


def test_the_load_for_a_new_shape_is_not_timed(saboteur, tmp_path):
    model = saved(queries(dynamic=True), tmp_path, "input: {size: [100, 60], resize: short_side}")
    frames = [RecordedFrame(0, 0, "", bags.image(noise(60, 60).pixels, 0))]
    with open_detector(model, precision="fp32") as detector:
        loads_before = len(saboteur.prepared())
        # With a clock that counts loads, the latency is 0 only if none falls within it.
        with patch("time.perf_counter", lambda: len(saboteur.prepared())):
            (result,) = process_frames(frames, detector)
    assert result.latency_ms == 0 and len(saboteur.prepared()) == loads_before + 1
