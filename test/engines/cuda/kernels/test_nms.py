"""The NMS kernels against the CPU engine."""

from dataclasses import replace

import numpy as np
import pytest

from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.models.model import NmsRules
from support.networks import KEEP_ALL, Network, assert_agrees, noise, prepare
from support.oracle import table_of


def crowded_model(nan_in=None):
    """Return a model of 300 overlapping boxes with scores for 7 classes, many of them equal."""
    net = Network()
    corners = net.random.uniform(0, 50, (300, 2))
    scores = net.random.integers(0, 40, (300, 7)) / 40
    outputs = {"boxes": np.hstack([corners, corners + net.random.uniform(5, 40, (300, 2))]), "scores": scores}
    if nan_in:
        outputs[nan_in][scores.argmax() // 7, 0] = np.nan
    return net.model(net.constant(outputs["boxes"]), net.constant(scores), class_count=7)


@pytest.mark.parametrize("rules", [NmsRules(), NmsRules(distance_power=0.6, class_limit=40)])
def test_it_keeps_the_same_boxes_as_the_cpu_engine(where, rules):
    model = replace(crowded_model(), nms_rules=rules)
    runner = prepare(where, model)
    for params in [
        DetectionParams(0.25, 0.45, 100),
        DetectionParams(0.9, 0.45, 100, multi_label=True),
        DetectionParams(0.0, 0.1, 500, multi_label=True),
        DetectionParams(0.5, 0.0, 100),
        DetectionParams(0.5, 1.0, 3),
        DetectionParams(0.5, 0.6, 100, classes=[0, 6]),
        DetectionParams(0.5, 0.6, 100, multi_label=True, classes=[3]),
    ]:
        assert_agrees(runner, model, params=params, tolerance=0)
    assert table_of(runner.run(noise(), DetectionParams(1, 0.5, 100))).shape == (0, 6)


@pytest.mark.parametrize("output", ["boxes", "scores"])
def test_nan_is_an_error_and_not_an_empty_scene(where, output):
    with pytest.raises(NotFiniteError, match="not finite"):
        prepare(where, crowded_model(output)).run(noise(), DetectionParams(0.5, 0.5, 10))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fp16_overflow_names_the_remedy(where):
    net = Network()
    huge = net.op("Conv", net.conv(net.op("Mul", net.image, 1e4), 3, 8), net.normal(8, 8, 1, 1) * 1e3)
    model = net.values_as_boxes(net.op("Clip", net.conv(huge, 8, 4), 0.0, 6.0))
    with pytest.raises(NotFiniteError, match="too large for fp16"):
        prepare(where, model, "fp16").run(noise(), KEEP_ALL)
