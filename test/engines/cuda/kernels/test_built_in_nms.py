"""The kernels of an export's own NMS against the CPU engine."""

from dataclasses import replace

import numpy as np
import pytest

from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.models.built_in_nms import BuiltInNms
from jsk_dl_perception.models.extras import ORIENTED_BOX
from jsk_dl_perception.models.model import ExtraOutput, Model, NmsRules, finish_graph
from jsk_dl_perception.oriented_boxes import enclosing_boxes
from support.networks import Network, assert_agrees, noise, prepare

PLAIN = BuiltInNms(score_thresh=0.3, iou_thresh=0.5, box_limit=50)
GAUSSIAN = replace(PLAIN, box_limit=30, candidate_limit=70, gaussian_scale=0.1)


def crowded_model(nms, has_nan=False):
    """Return a model of 120 boxes, some of which lie outside its 40x40 pixels, with scores for 4 classes."""
    net = Network()
    random = net.random
    oriented = np.hstack([random.uniform(-10, 50, (120, 2)), random.uniform(8, 30, (120, 2)), random.random((120, 1))])
    scores = random.integers(0, 40, (120, 4)) / 40
    if has_nan:
        scores[7, 0] = np.nan
    extras = {ORIENTED_BOX: ExtraOutput(net.constant(oriented), (5,))} if nms.gaussian_scale else {}
    graph = finish_graph(net, net.canvas, net.constant(enclosing_boxes(oriented)), net.constant(scores), extras)
    shapes = dict.fromkeys(extras, (5,))
    return Model(graph, net.canvas, class_count=4, nms_thresh=1, nms_rules=NmsRules(built_in=nms), extras=shapes)


@pytest.mark.parametrize(
    "nms",
    [
        PLAIN,
        replace(PLAIN, agnostic=True),
        replace(PLAIN, multi_label=True, candidate_limit=15),
        replace(PLAIN, multi_label=True, clip_to=(40, 40)),
        GAUSSIAN,
        replace(GAUSSIAN, agnostic=True, candidate_limit=0),
    ],
    ids=["plain", "agnostic", "limited", "clipped", "gaussian", "gaussian and agnostic"],
)
def test_it_keeps_the_same_boxes_as_the_cpu_engine(where, nms):
    model = crowded_model(nms)
    runner = prepare(where, model)
    for params in [
        DetectionParams(0.1, 1, 100, multi_label=True),
        DetectionParams(0.9, 1, 100, classes=[0, 3]),
        DetectionParams(0.5, 0.2, 100, agnostic_nms=True),
    ]:
        assert_agrees(runner, model, params=params, tolerance=0)
    assert not len(runner.run(noise(), DetectionParams(1, 1, 100)))


def test_nan_is_an_error_and_not_an_empty_scene(where):
    model = crowded_model(PLAIN, has_nan=True)
    for runner in (prepare(where, model), CpuRunner(model, 1)):
        with pytest.raises(NotFiniteError):
            runner.run(noise(), DetectionParams(0.5, 1, 10))
