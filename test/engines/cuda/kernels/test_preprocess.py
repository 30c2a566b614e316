"""The preprocessing kernels against OpenCV and Pillow."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from jsk_dl_perception.images.encodings import LAYOUTS, Frame
from jsk_dl_perception.images.preprocess import preprocess
from jsk_dl_perception.images.tiles import Crop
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


@pytest.mark.parametrize(("resize", "channels"), [("stretch", "rgb"), ("letterbox", "bgr")])
def test_the_bicubic_kernels_give_pillows_pixels(where, resize, channels):
    net = Network(size=(WIDTH, HEIGHT), resize=resize, channels=channels, pad=77)
    net.canvas = replace(net.canvas, bicubic=True)
    runner = prepare(where, net.values_as_boxes(net.to_float(PIXELS)))
    sizes = [(20, 12), (40, 12), (1280, 720), (7, 5), (479, 641), (1, 1), (3, 290), (16384, 1220), (64, 9)]
    frames = [noise(*size, layout, LAYOUTS[layout].channels) for size, layout in zip(sizes, cycle(LAYOUTS))]
    # Black beside white makes the filter overshoot.
    frames.append(Frame(noise(30, 30).pixels // 128 * 255, "rgb8"))
    frames.append(Crop.of(noise(61, 47), (3, 5, 40, 12)))
    for frame in frames:
        np.testing.assert_array_equal(canvas_of(runner, frame), preprocess(frame, net.canvas), str(frame.size))


def test_a_crop_is_read_in_place_and_gives_the_pixels_of_its_copy(where):
    net = Network(size=(WIDTH, HEIGHT), resize="letterbox")
    runner = prepare(where, net.values_as_boxes(net.to_float(PIXELS)))
    for layout in ("bgr8", "mono8", "rgba8"):
        pixels = noise(61, 47, layout, LAYOUTS[layout].channels).pixels
        # The same memory holds one frame after another, as a shared buffer does.
        for _ in range(2):
            pixels[:] = 255 - pixels
            whole = Frame(pixels, layout)
            crops = [Crop.of(whole, box) for box in [(0, 0, 61, 47), (3, 5, 16, 12), (48, 40, 61, 47)]]
            in_place = [canvas_of(runner, crop) for crop in crops]
            copied = [canvas_of(runner, Frame(crop.pixels.copy(), layout)) for crop in crops]
            np.testing.assert_array_equal(in_place, copied)
            np.testing.assert_array_equal(canvas_of(runner, crops[1]), copied[1])


def test_the_float_kernel_gives_opencvs_floats(where):
    net = Network(size=(WIDTH, HEIGHT), resize="letterbox_top_left", float_resize=True)
    model = net.values_as_boxes(net.to_float(PIXELS))
    runner = prepare(where, model)
    for frame in (noise(641, 479), noise(7, 5, "mono8", 1), noise(40, 24, "bgra8", 4)):
        expected = preprocess(frame, model.canvas)
        assert (expected % 1).any()
        np.testing.assert_allclose(canvas_of(runner, frame), expected, atol=0.02)
