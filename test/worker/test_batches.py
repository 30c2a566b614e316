"""Frames that wait for one model run together."""

import pytest

from jsk_dl_perception import Detector
from jsk_dl_perception.doctor.guard import Watched
from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.engines.cpu import CpuRunner
from support import spotter as spotters
from support.networks import Network, noise
from support.spotter import scene


def test_waiting_frames_are_batched_by_model_and_a_lone_one_is_not(saboteur, spotter, tmp_path):
    other = spotters.write(tmp_path / "other.onnx", gain=9.0)
    with Detector(spotter) as first, Detector(spotter, classes=["red"]) as second, Detector(other) as third:
        detectors = [first, first, second, third, first, third, second]
        frames = [scene(("red", 40 * index, 0), ("blue", 0, 80), size=(320, 200 + index)) for index in range(7)]

        def submit_all():
            tickets = [each._submit(frame, "bgr8") for each, frame in zip(detectors, frames, strict=True)]
            return [each._collect(ticket) for each, ticket in zip(detectors, tickets, strict=True)]

        alone = [each.detect(frame) for each, frame in zip(detectors, frames, strict=True)]
        assert set(saboteur.batches()) == {1}
        # This opens a lane for each frame, which a busy worker would keep waiting.
        submit_all()
        before = len(saboteur.batches())
        saboteur.spoil("slow", once=True)
        together = submit_all()
    assert [len(found) for found in alone] != [len(alone[0])] * 7
    for found, expected in zip(together, alone, strict=True):
        assert (found.boxes.tolist(), found.scores.tolist()) == (expected.boxes.tolist(), expected.scores.tolist())
    # The slow batch takes those that came in time. One more for each model takes the rest.
    sizes = sorted(size for size in saboteur.batches()[before:] if size > 1)
    assert sizes in ([2, 4], [2, 5], [2, 2, 3])


def test_a_frame_that_fails_spares_the_rest_of_its_batch():
    class Picky(CpuRunner):
        def run(self, frame, query):
            if frame.layout == "mono8":
                raise NotFiniteError("fp16")
            return super().run(frame, query)

    net = Network()
    runner = Watched(Picky(net.showing(net.image), 1))
    first, bad, last = runner.run_each(
        [(frame, DetectionParams(0, 1, 5)) for frame in (noise(), noise(8, 6, "mono8", 1), noise())]
    )
    assert len(first) == len(last) == 5
    with pytest.raises(NotFiniteError):
        raise bad
