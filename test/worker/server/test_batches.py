"""Frames that wait for one model run together."""

import os
from itertools import cycle

import numpy as np
import pytest

from jsk_dl_perception import Detector, DetectorError
from jsk_dl_perception.images.encodings import to_frame
from jsk_dl_perception.images.tiles import tile_views
from jsk_dl_perception.regions import FrameRegions
from support import spotter as spotters
from support.exports import queries, saved
from support.networks import noise
from support.oracle import rows_of
from support.spotter import scene


def test_waiting_frames_are_batched_by_model_and_a_lone_one_is_not(saboteur, spotter, tmp_path):
    other = spotters.write(tmp_path / "other.onnx", gain=9.0)
    with Detector(spotter) as first, Detector(spotter, classes=["red"]) as second, Detector(other) as third:
        detectors = [first, first, second, third, first, third, second]
        frames = [scene(("red", 40 * index, 0), ("blue", 0, 80), size=(320, 200 + index)) for index in range(7)]

        def run_all_at_once():
            pending = [
                each._client.submit(to_frame(frame, "bgr8"), each.detection_params(each.settings), owner=each)
                for each, frame in zip(detectors, frames, strict=True)
            ]
            return [
                each._to_detections(
                    FrameRegions(request.frame, request.params, each.model_info), each._client.collect(request)
                )
                for each, request in zip(detectors, pending, strict=True)
            ]

        alone = [each.detect(frame) for each, frame in zip(detectors, frames, strict=True)]
        assert set(saboteur.batches()) == {1}
        # This opens a connection for each frame, which a busy worker would keep waiting.
        run_all_at_once()
        before = len(saboteur.batches())
        saboteur.inject("slow", once=True)
        together = run_all_at_once()
    assert [len(found) for found in alone] != [len(alone[0])] * 7
    for found, expected in zip(together, alone, strict=True):
        assert (found.boxes.tolist(), found.scores.tolist()) == (expected.boxes.tolist(), expected.scores.tolist())
    # The slow batch takes those that came in time. One more for each model takes the rest.
    sizes = sorted(size for size in saboteur.batches()[before:] if size > 1)
    assert sizes in ([2, 4], [2, 5], [2, 2, 3])


def test_tiles_fill_batches_and_outlast_faults(saboteur, spotter):
    # Five columns and three rows of tiles.
    pixels = np.zeros((166, 268, 3), np.uint8)
    pixels[8:16, 8:16] = pixels[150:158, 252:260] = (0, 255, 0)
    expected = [[8, 8, 16, 16], [252, 150, 260, 158]]
    with Detector(spotter, tile_size=64, cpu_fallback=False) as detector:
        assert detector.detect(pixels).boxes.tolist() == expected
        assert saboteur.batches()[:2] == [8, 8]
        saboteur.inject("memory")
        with pytest.raises(DetectorError, match="memory"):
            detector.detect(pixels)
        saboteur.inject("crash", once=True)
        assert (detector.detect(pixels).boxes.tolist(), detector.worker_faults) == (expected, 1)
        saboteur.inject("nan", backends="cudnn-fp16")
        assert (detector.detect(pixels).boxes.tolist(), detector.rung) == (expected, "cudnn-fp32")


def test_a_model_whose_size_follows_the_frame_gets_a_plan_for_the_whole_and_one_for_the_tiles(saboteur, tmp_path):
    model = saved(queries(dynamic=True), tmp_path, "input: {size: [100, 60], resize: short_side}")
    pixels = noise(150, 100).pixels
    settings = {"precision": "fp32", "score_thresh": 0.2, "tile_size": 60}
    with Detector(model, cpu_fallback=False, **settings) as detector:
        found = [rows_of(detector.detect(pixels)) for _ in range(2)]
        assert saboteur.prepared()[-2:] == [(90, 60), (60, 60)]
        assert 6 in saboteur.batches()
        views = [rows_of(detector.detect(pixels, tile_size=0, roi=view)) for view in tile_views((150, 100), 60)]
    assert len(found[0]) > len(views[0]) and np.array_equal(*found)
    assert set(found[0][:, 4]) <= set(np.vstack(views)[:, 4])


def test_frames_that_are_read_and_uploaded_during_a_batch_get_their_own_results(saboteur, spotter):
    frames = [scene(("red", 8 * index, 0), ("blue", 0, 80), size=(320 + index % 3, 200)) for index in range(24)]
    with Detector(spotter, cpu_fallback=False) as detector:
        for index in range(0, len(frames), 2):
            frames[index], pixels = detector.allocate_frame(frames[index].shape), frames[index]
            frames[index][:] = pixels
        settings = [{"score_thresh": 0.01}, {"classes": ["blue"]}, {"tile_size": 200}, {"roi": [8, 0, 300, 200]}, {}]
        params = cycle(map(detector._call_params, settings))
        jobs = [(to_frame(pixels, "bgr8"), next(params)) for pixels in frames]
        alone = [rows_of(detector.detect_frame(*job)).tolist() for job in jobs]
        for in_flight in (2, 16):
            assert [rows_of(found).tolist() for found in detector.detect_frames(jobs * 4, in_flight)] == alone * 4
        assert max(saboteur.batches()) > 3 and detector.worker_faults == 0
        # Its many connections are of one process, which has no core to spare only on a small machine.
        connections = detector._client._candidates[0].client._owners
        assert {connection._is_crowded for connection in connections} == {len(os.sched_getaffinity(0)) < 4}
