"""Frames that wait for one model run together."""

from jsk_dl_perception import Detector
from jsk_dl_perception.images.encodings import to_frame
from jsk_dl_perception.regions import FrameRegions
from support import spotter as spotters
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
