"""A head's extra per-box outputs are gathered with the boxes that NMS keeps."""

from dataclasses import replace

import numpy as np
import pytest

from jsk_dl_perception import Detector
from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.models.importers.portable import as_portable
from jsk_dl_perception.models.model import ExtraOutput, Model, finish_graph
from support.emulator import EmulatedRunner
from support.networks import Network, noise, prepare

ROWS = 48


def model_with_extras(points=3, on_cpu=False, row_offset=0.0):
    """Return a model whose box n has its left edge at n / 8, the `row` n, and `points` that count on from 1000 n."""
    net = Network()
    lefts = np.arange(ROWS)[:, None] / 8
    boxes = net.constant(np.hstack([lefts, 0 * lefts, lefts + 1, 0 * lefts + 6]))
    scores = net.op("Sigmoid", net.op("Reshape", net.image, [ROWS, 3]))
    zeros = net.op("Mul", net.slice(scores, 0, 1), 0.0)
    if on_cpu:
        # The CUDA compiler has no such operator.
        zeros = net.op("CumSum", zeros, np.int64(0))
    extras = {
        "row": ExtraOutput(net.op("Add", zeros, 8 * lefts + row_offset)),
        "points": ExtraOutput(net.op("Add", zeros, 8000 * lefts + np.arange(2 * points)), (points, 2)),
    }
    graph = finish_graph(net, net.canvas, boxes, scores, extras)
    shapes = {name: extra.shape for name, extra in extras.items()}
    return Model(graph, net.canvas, class_count=3, nms_thresh=0.5, extras=shapes)


def assert_extras_match(boxes, row, points):
    assert len(boxes) > 3
    np.testing.assert_array_equal(row, 8 * boxes[:, 0])
    np.testing.assert_array_equal(points, 1000 * row[:, None, None] + np.arange(points[0].size).reshape(-1, 2))


@pytest.mark.parametrize("on_cpu", [False, True])
def test_both_engines_gather_the_rows_of_the_kept_boxes(where, on_cpu):
    model = model_with_extras(on_cpu=on_cpu)
    cuda = prepare(where, model) if where == "gpu" or on_cpu else EmulatedRunner(model, capacity=2)
    params = DetectionParams(0.3, 0.5, 100, multi_label=True)
    jobs = [(noise(), params), (noise(9, 7), replace(params, max_detections=5))][: cuda.capacity]
    assert len(jobs) == (1 if on_cpu else 2)
    for result, expected in zip(cuda.run_batch(jobs), CpuRunner(model, 1).run_batch(jobs), strict=True):
        assert result["row"].tolist() == expected["row"].tolist()
        for each in (result, expected):
            assert_extras_match(each["box"], each["row"], each["points"])


def test_an_extra_that_is_not_finite_is_an_error(where):
    model = model_with_extras(row_offset=np.nan)
    for runner in (prepare(where, model), CpuRunner(model, 1)):
        with pytest.raises(NotFiniteError):
            runner.run(noise(), DetectionParams(0.3, 0.5, 100))


def test_extras_of_over_a_mebibyte_reach_the_client_through_an_export(on_device, tmp_path):
    path = tmp_path / "extras.onnx"
    path.write_bytes(as_portable(model_with_extras(points=1000), None).SerializeToString())
    with Detector(path, multi_label=True, precision="fp32", **on_device) as detector:
        found = detector.detect(noise().pixels, score_thresh=0, nms_thresh=1, max_detections=1000)
    assert found.extras["points"].nbytes > 1 << 20
    assert_extras_match(found.boxes, found.extras["row"], found.extras["points"])
