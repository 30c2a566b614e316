"""The inference loop on a GPU, where many frames of a recording are in flight at once."""

import os
from unittest.mock import patch

import cv2
import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.datasets.playback import RecordedFrame
from jsk_dl_perception.datasets.recordings import find_recording
from jsk_dl_perception.evaluation.inference.detector import DetectorConfig, FixedBackendDetector
from jsk_dl_perception.evaluation.inference.executor import run_recording
from jsk_dl_perception.evaluation.inference.loop import process_frames
from jsk_dl_perception.evaluation.inference.run import DETECTION_DTYPE
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.settings import ProcessorSettings
from support import bags
from support.exports import queries, saved
from support.labels import coco, folder_of
from support.networks import noise
from support.scoring import result_of, without_timing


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


@pytest.fixture
def forks(monkeypatch):
    """Let a few dozen frames be split as a long recording's are, and return a mock that counts the forks."""
    for name, value in {
        "inference.executor._MIN_FRAMES_FOR_PROCESSES": 30,
        "inference.loop._FRAMES_PER_TASK": 5,
        "inference.loop._Processes.untimed_frames": 23,
        "scoring.matching._FRAMES_PER_PART": 7,
        "export._IMAGES_PER_PART": 7,
    }.items():
        monkeypatch.setattr(f"jsk_dl_perception.evaluation.{name}", value)
    with patch("os.fork", wraps=os.fork) as fork:
        yield fork


def test_processes_keep_the_order_through_bad_frames_and_a_crash_of_the_worker(
    saboteur, spotter, tmp_path, forks, monkeypatch
):
    numbers = range(60)
    records = bags.frames(numbers)
    records[31] = (*records[31][:2], bags.compressed(b"broken", bags.stamp(31)))
    recording = find_recording(str(bags.mcap_file(tmp_path / "run", records)))
    make_picklable = RecordedFrame.picklable

    def crash_at_frame_35(recorded):
        if recorded.stamp == bags.stamp(35):
            saboteur.inject("crash", once=True)
        return make_picklable(recorded)

    monkeypatch.setattr(RecordedFrame, "picklable", crash_at_frame_35)
    with open_detector(spotter, cpu_fallback=False) as detector:
        run = run_recording(recording, detector, topic=None, max_processes=3)
    assert forks.call_count == 3 and saboteur.prepared().count((64, 64)) == 2
    assert run.frames["stamp"].tolist() == [bags.stamp(number) for number in numbers]
    expected_boxes = [[] if number == 31 else [bags.square(number)] for number in numbers]
    assert [run.detections_in(number).boxes.tolist() for number in numbers] == expected_boxes
    assert np.flatnonzero(~run.frames["done"]).tolist() == [31] and "frame 31" in run.skipped[0]
    assert np.flatnonzero(np.isfinite(run.frames["ms"])).tolist() == [*range(20), *range(43, 47)]


def test_a_frame_that_does_not_suit_the_settings_is_the_recordings_fault(spotter, model):
    frames = [Frame(bags.picture(0)[:side, :side], "bgr8") for side in (320, 90)]
    with open_detector(spotter, device="cpu", roi=(100, 100, 320, 320)) as detector:
        results = detector.detect_many(frames, in_flight=3)
        assert len(next(results)) == 0
        with pytest.raises(InputError, match="lies outside the 90x90 frame"):
            next(results)


def test_frames_that_are_converted_into_shared_memory_keep_their_own_boxes(spotter, model):
    images = [bags.image(cv2.cvtColor(bags.picture(n), cv2.COLOR_BGR2YUV_UYVY), 0, encoding="uyvy") for n in range(3)]
    with open_detector(spotter, device="cpu") as detector:
        results = list(process_frames([RecordedFrame(0, 0, "", image) for image in images], detector))
        last_pixels = detector.reuse_frame((320, 320, 3))
    boxes = [np.frombuffer(result.found.rows, DETECTION_DTYPE)["box"].tolist() for result in results]
    assert boxes == [[bags.square(number)] for number in range(3)]
    np.testing.assert_allclose(last_pixels, bags.picture(2), atol=2)


def test_processes_change_no_output_of_the_command(saboteur, spotter, tmp_path, forks, monkeypatch):
    images = folder_of(tmp_path / "images", {f"{number}.png": bags.picture(number) for number in range(40)})
    # Every third label is wrong.
    objects = {f"{number}.png": [("red", bags.square(number + (number % 3 == 0)))] for number in range(40)}
    labels = coco(tmp_path / "labels", objects, size=(320, 320))
    outputs = []
    with open_detector(spotter):
        for count in (0, 2):
            for module in ("inference.executor", "evaluate", "export"):
                monkeypatch.setattr(f"jsk_dl_perception.evaluation.{module}.useful_process_count", count.__int__)
            saved_boxes = tmp_path / f"{count}.json"
            result = result_of("eval", images, "--labels", labels, "--model", spotter, "--save-coco", saved_boxes)
            outputs.append((without_timing(result), saved_boxes.read_bytes()))
            # To detect, to match and to save.
            assert forks.call_count == 3 * count
    assert outputs[0] == outputs[1] and result["metrics"]["working"]["hits"] == 26


def test_the_load_for_a_new_shape_is_not_timed(saboteur, tmp_path):
    model = saved(queries(dynamic=True), tmp_path, "input: {size: [100, 60], resize: short_side}")
    frames = [RecordedFrame(0, 0, "", bags.image(noise(60, 60).pixels, 0))]
    with open_detector(model, precision="fp32") as detector:
        loads_before = len(saboteur.prepared())
        # With a clock that counts loads, the latency is 0 only if none falls within it.
        with patch("time.perf_counter", lambda: len(saboteur.prepared())):
            (result,) = process_frames(frames, detector)
    assert result.latency_ms == 0 and len(saboteur.prepared()) == loads_before + 1
