"""A model whose input size follows the frame's, on a GPU."""

import pytest

from jsk_dl_perception import Detector, DetectorError
from support.exports import queries, saved
from support.networks import noise
from support.oracle import assert_same, rows_of

SETTINGS = {"precision": "fp32", "score_thresh": 0.2}


@pytest.fixture
def model(tmp_path):
    return saved(queries(dynamic=True), tmp_path, "input: {size: [100, 60], resize: short_side}")


def test_each_shape_of_frame_gets_a_plan_and_the_last_four_are_kept(saboteur, model):
    widths = [80, 60, 70, 60, 80, 90, 100, 65, 60, 70]
    frames = [noise(width, 60).pixels for width in widths]
    with Detector(model, device="cpu", **SETTINGS) as cpu, Detector(model, cpu_fallback=False, **SETTINGS) as gpu:
        for frame in frames:
            assert_same(rows_of(gpu.detect(frame)), rows_of(cpu.detect(frame)))
        # The first plan is that for 4:3, which always stays.
        assert saboteur.prepared()[2:] == [(width, 60) for width in (60, 70, 90, 100, 65, 70)]
        for found, frame in zip(gpu.detect_many(frames[:4]), frames, strict=False):
            assert_same(rows_of(found), rows_of(cpu.detect(frame)))


def test_a_size_that_cannot_be_loaded_fails_its_frame_only(saboteur, model):
    with Detector(model, cpu_fallback=False, use_cudnn=False, **SETTINGS) as detector:
        saboteur.spoil("error", when="load", once=True)
        with pytest.raises(DetectorError, match="CUDNN_STATUS_EXECUTION_FAILED"):
            detector.detect(noise(60, 60).pixels)
        assert len(detector.detect(noise(60, 60).pixels))
