from jsk_dl_perception.doctor.self_test import GuardedRunner
from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.engines.cpu import CpuRunner
from support.networks import Network, noise


def test_a_frame_that_fails_spares_the_rest_of_its_batch():
    class FailsOnMono(CpuRunner):
        def run(self, frame, params):
            if frame.layout == "mono8":
                raise NotFiniteError("fp16")
            return super().run(frame, params)

    net = Network()
    runner = GuardedRunner(FailsOnMono(net.values_as_boxes(net.image), 1))
    params = DetectionParams(score_thresh=0, nms_thresh=1, max_detections=5)
    first, bad, last = runner.run_each([(noise(), params), (noise(8, 6, "mono8", 1), params), (noise(), params)])
    assert len(first) == len(last) == 5
    assert isinstance(bad, NotFiniteError)
