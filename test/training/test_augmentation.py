from functools import partial

import cv2
import numpy as np
import pytest

from jsk_dl_perception.datasets.labels.annotations import CROWD, NORMAL, table
from jsk_dl_perception.training.data import augmentation as views

WINDOWS = {
    "ssd": views.ssd_window,
    "stretch": partial(views.jittered_window, 0.3, False),
    "letterbox": partial(views.jittered_window, 0.3, True),
}


def view(window, seed, flip=False, size=(200, 300), kind=NORMAL):
    """Of a black frame with a red square to the left of its middle."""
    bgr = np.zeros((240, 320, 3), np.uint8)
    canvas = np.full((*size[::-1], 3), 255, np.uint8)
    bgr[90:150, 70:130, 2] = 255
    augmentation = views.Augmentation(window, lambda _: views.Colours(0, 1, 1), (0, 0, 99), flip)
    objects = table([((70, 90, 130, 150), 1, kind, np.nan, 1)])
    return canvas, augmentation.view(np.random.default_rng(seed), bgr, objects, canvas)


@pytest.mark.parametrize("name", WINDOWS)
def test_boxes_follow_their_pixels(name):
    widths = []
    aspects = []
    filled = 0
    for seed in range(150):
        canvas, rows = view(WINDOWS[name], seed, flip=True)
        assert canvas[..., 1].max() == 0
        filled += (canvas[..., 2] == 99).any()
        for *box, kind in rows:
            x, y, width, height = cv2.boundingRect((canvas[..., 0] > 127).astype(np.uint8))
            assert (box, kind) == (pytest.approx([x, y, x + width, y + height], abs=1), 1)
            widths.append(width)
            aspects += [width / height] * bool(box[0] > 0 and box[2] < 200 and box[1] > 0 and box[3] < 300)
    assert len(widths) > 110 and filled > 30 and max(widths) > (8 if name == "ssd" else 1.8) * min(widths)
    assert (aspects == pytest.approx([1] * len(aspects), abs=0.05)) == (name == "letterbox")


def test_flipping_can_be_turned_off_and_a_crowd_is_marked():
    still = partial(views.jittered_window, 0, False)
    for flip, lefts in ((False, {70}), (True, {70, 190})):
        assert {view(still, seed, flip, (320, 240))[1][0, 0] for seed in range(12)} == lefts
    assert view(still, 0, kind=CROWD)[1][0, 4] == views.IGNORED


def test_colours_change_as_asked():
    red = np.array([[[0, 0, 200]]], np.uint8)
    changes = {(1 / 3, 1, 1): [0, 200, 0], (0, 0, 1): [200] * 3, (0, 1, 0.5, 20): [110, 10, 10], (0, 1, 2): [255, 0, 0]}
    for change, rgb in changes.items():
        assert views._recoloured(red, views.Colours(*change)).ravel().tolist() == rgb
