"""The hand-written kernels round the network: painting before it, and selection after it."""

from dataclasses import replace

import numpy as np
import pytest

from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.images.encodings import LAYOUTS
from jsk_dl_perception.images.preprocess import preprocess
from jsk_dl_perception.models.model import PIXELS, NmsRules
from support.networks import EVERYTHING, Network, assert_agrees, noise, prepare
from support.oracle import table_of


@pytest.mark.parametrize(
    ("resize", "channels"), [("stretch", "rgb"), ("letterbox", "bgr"), ("letterbox_top_left", "rgb")]
)
def test_painting_gives_opencvs_pixels(where, resize, channels):
    net = Network(size=(20, 12), resize=resize, channels=channels, pad=77)
    model = net.showing(net.to_float(PIXELS))
    runner = prepare(where, model)
    sizes = [(20, 12), (40, 24), (1280, 720), (7, 5), (479, 641), (1, 1), (3, 900), (64, 9)]
    for size, (layout, (depth, _)) in zip(sizes, [*LAYOUTS.items()] * 2, strict=False):
        frame = noise(*size, layout, depth)
        found = table_of(runner.run(frame, EVERYTHING))[:, :4].reshape(12, 20, 3)
        # OpenCV itself differs by one level between processors.
        difference = np.abs(found - preprocess(frame, model.canvas))
        assert difference.max() <= 1 and difference.mean() < 0.01, (size, layout)


def test_fine_painting_gives_opencvs_floats(where):
    net = Network(size=(20, 12), resize="letterbox_top_left", float_resize=True)
    model = net.showing(net.to_float(PIXELS))
    runner = prepare(where, model)
    for frame in (noise(641, 479), noise(7, 5, "mono8", 1), noise(40, 24, "bgra8", 4)):
        expected = preprocess(frame, model.canvas)
        assert (expected % 1).any()
        np.testing.assert_allclose(
            table_of(runner.run(frame, EVERYTHING))[:, :4].reshape(12, 20, 3), expected, atol=0.02
        )


def crowd(spoil=None):
    """300 overlapping boxes with scores for 7 classes, many of them equal."""
    net = Network()
    corner = net.random.uniform(0, 50, (300, 2))
    scores = net.random.integers(0, 40, (300, 7)) / 40
    parts = {"boxes": np.hstack([corner, corner + net.random.uniform(5, 40, (300, 2))]), "scores": scores}
    if spoil:
        parts[spoil][scores.argmax() // 7, 0] = np.nan
    return net.model(net.constant(parts["boxes"]), net.constant(scores), 7)


@pytest.mark.parametrize("rules", [NmsRules(), NmsRules(distance_power=0.6, class_limit=40)])
def test_selection_keeps_the_same_boxes_as_the_cpu_engine(where, rules):
    model = replace(crowd(), nms_rules=rules)
    runner = prepare(where, model)
    for query in [
        DetectionParams(0.25, 0.45, 100),
        DetectionParams(0.9, 0.45, 100, multi_label=True),
        DetectionParams(0.0, 0.1, 500, multi_label=True),
        DetectionParams(0.5, 0.0, 100),
        DetectionParams(0.5, 1.0, 3),
        DetectionParams(0.5, 0.6, 100, classes=[0, 6]),
        DetectionParams(0.5, 0.6, 100, multi_label=True, classes=[3]),
    ]:
        assert_agrees(runner, model, query=query, tolerance=0)
    assert table_of(runner.run(noise(), DetectionParams(1, 0.5, 100))).shape == (0, 6)


@pytest.mark.parametrize("part", ["boxes", "scores"])
def test_nan_is_an_error_and_not_an_empty_scene(where, part):
    with pytest.raises(NotFiniteError, match="not finite"):
        prepare(where, crowd(part)).run(noise(), DetectionParams(0.5, 0.5, 10))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fp16_overflow_names_the_way_out(where):
    net = Network()
    huge = net.op("Conv", net.conv(net.op("Mul", net.image, 1e4), 3, 8), net.normal(8, 8, 1, 1) * 1e3)
    model = net.showing(net.op("Clip", net.conv(huge, 8, 4), 0.0, 6.0))
    with pytest.raises(NotFiniteError, match="too large for fp16"):
        prepare(where, model, "fp16").run(noise(), EVERYTHING)
