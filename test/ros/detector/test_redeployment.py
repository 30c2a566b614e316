"""A node whose model file is redeployed while it runs."""

import pytest

from support import spotter as spotters
from support.detector_node import RED, result_for, set_parameters, start_and_connect
from support.machine import worker_of
from support.ros import image, labels


@pytest.mark.extended
def test_it_keeps_its_model_until_the_parameter_is_set_again(peer, tmp_path):
    def answer():
        result = result_for(peer, camera, results, image(RED))
        return labels(result), result.detections[0].results[0].hypothesis.score

    model = spotters.write(tmp_path / "model.onnx")
    node, camera, results = start_and_connect(peer, model=model)
    before = answer()
    spotters.write(model, names=["new", "green", "blue"], gain=9.0)
    worker_of("cpu").kill()
    assert answer() == before == (["red"], pytest.approx(0.924, abs=0.003))
    assert set_parameters(peer, model=str(model)).successful
    assert answer() == (["new"], pytest.approx(0.971, abs=0.003))
    assert "no result for a frame" not in node.output
