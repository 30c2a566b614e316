"""The preprocessing kernels against OpenCV."""

import numpy as np
import pytest

from jsk_dl_perception.images.encodings import LAYOUTS
from jsk_dl_perception.images.preprocess import preprocess
from jsk_dl_perception.models.model import PIXELS
from support.networks import KEEP_ALL, Network, noise, prepare
from support.oracle import table_of

WIDTH = 20
HEIGHT = 12


def canvas_of(runner, frame):
    """Return the canvas of a model whose boxes are its input."""
    return table_of(runner.run(frame, KEEP_ALL))[:, :4].reshape(HEIGHT, WIDTH, 3)


@pytest.mark.parametrize(
    ("resize", "channels"), [("stretch", "rgb"), ("letterbox", "bgr"), ("letterbox_top_left", "rgb")]
)
def test_the_uint8_kernel_gives_opencvs_pixels(where, resize, channels):
    net = Network(size=(WIDTH, HEIGHT), resize=resize, channels=channels, pad=77)
    model = net.values_as_boxes(net.to_float(PIXELS))
    runner = prepare(where, model)
    sizes = [(20, 12), (40, 24), (1280, 720), (7, 5), (479, 641), (1, 1), (3, 900), (64, 9)]
    for size, layout in zip(sizes, [*LAYOUTS] * 2, strict=False):
        frame = noise(*size, layout, LAYOUTS[layout].channels)
        difference = np.abs(canvas_of(runner, frame) - preprocess(frame, model.canvas))
        # OpenCV itself differs by one level between processors.
        assert difference.max() <= 1, (size, layout)
        assert difference.mean() < 0.01, (size, layout)


def test_the_float_kernel_gives_opencvs_floats(where):
    net = Network(size=(WIDTH, HEIGHT), resize="letterbox_top_left", float_resize=True)
    model = net.values_as_boxes(net.to_float(PIXELS))
    runner = prepare(where, model)
    for frame in (noise(641, 479), noise(7, 5, "mono8", 1), noise(40, 24, "bgra8", 4)):
        expected = preprocess(frame, model.canvas)
        assert (expected % 1).any()
        np.testing.assert_allclose(canvas_of(runner, frame), expected, atol=0.02)
