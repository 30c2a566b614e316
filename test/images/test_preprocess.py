import platform

import cv2
import numpy as np
import pytest

from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import RESIZE_MODES, Canvas, fit_to_canvas, preprocess


@pytest.mark.parametrize("resize", RESIZE_MODES)
@pytest.mark.parametrize("size", [(1280, 720), (480, 640), (641, 479)])
def test_a_rectangle_maps_back_to_where_it_was(resize, size):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[100:300, 250:400, 2] = 255
    canvas = Canvas((640, 416), "rgb", resize, 114)
    rows, columns = np.nonzero(preprocess(Frame(pixels, "bgr8"), canvas)[..., 0] > 127)
    box = np.float32([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
    np.testing.assert_allclose(fit_to_canvas(size, canvas).to_source(box), [[250, 100, 400, 300]], atol=1.5)


def test_where_each_mode_puts_a_720p_frame():
    transforms = {
        mode: fit_to_canvas((1280, 720), Canvas((1333, 800) if mode == "short_side" else (640, 640), "rgb", mode, 0))
        for mode in RESIZE_MODES
    }
    assert {mode: (each.offset, each.size) for mode, each in transforms.items()} == {
        "stretch": ((0, 0), (640, 640)),
        "letterbox": ((0, 140), (640, 360)),
        "letterbox_top_left": ((0, 0), (640, 360)),
        "short_side": ((0, 0), (1333, 750)),
    }


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86's OpenCV is the reference")
@pytest.mark.parametrize(("layout", "channels"), [("mono8", 1), ("rgb8", 3), ("bgra8", 4)])
def test_the_resize_for_arm_gives_a_pcs_pixels(monkeypatch, layout, channels):
    canvas = Canvas((96, 64), "rgb", "letterbox", 114)
    random = np.random.default_rng(0)
    shapes = [(128, 192), (64, 96), (479, 641), (7, 5)]
    frames = [Frame(random.integers(0, 256, (*shape, channels), np.uint8), layout) for shape in shapes]
    expected = [preprocess(frame, canvas) for frame in frames]
    monkeypatch.setattr("jsk_dl_perception.images.preprocess._opencv_resizes_portably", lambda: False)
    np.testing.assert_array_equal([preprocess(frame, canvas) for frame in frames], expected)


@pytest.mark.parametrize(
    ("scaling", "size", "scale"),
    [
        ("torchvision", (1000, 562), (1000 / 1279, 562 / 720)),
        ("chainercv_faster_rcnn", (1000, 562), (1000 / 1279, 1000 / 1279)),
        ("chainercv_fpn", (1000, 562), (1000 / 1279, 1000 / 1279)),
        ("chainer_mask_rcnn", (1000, 563), (1000 / 1279, 1000 / 1279)),
    ],
)
def test_each_rcnn_tool_rounds_and_scales_in_its_own_way(scaling, size, scale):
    canvas = Canvas((1000, 600), "rgb", "short_side", 0, float_resize=scaling != "chainer_mask_rcnn", scaling=scaling)
    transform = fit_to_canvas((1279, 720), canvas)
    assert transform.canvas == size
    assert transform.scale == pytest.approx(scale)
    # A frame that is too thin for a whole row still gets one.
    assert preprocess(Frame(np.zeros((1, 4000, 3), np.uint8), "rgb8"), canvas).shape == (1, 1000, 3)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86's OpenCV is the reference")
def test_chainer_mask_rcnn_resizes_by_its_scale_and_not_to_the_rounded_size():
    pixels = np.random.default_rng(0).integers(0, 256, (47, 35, 3), np.uint8)
    canvas = Canvas((100, 60), "rgb", "short_side", 0, scaling="chainer_mask_rcnn")
    expected = cv2.resize(pixels, None, fx=60 / 35, fy=60 / 35)
    np.testing.assert_array_equal(preprocess(Frame(pixels, "rgb8"), canvas), expected)
