"""Boxes must follow their pixels through every crop and flip."""

from functools import partial

import cv2
import numpy as np
import pytest

from jsk_dl_perception.datasets.labels.annotations import CROWD, NORMAL, Annotation, annotation_table
from jsk_dl_perception.training.data.augmentation import (
    IGNORED,
    Augmentation,
    ColourChange,
    change_colours,
    darknet_crop,
    ssd_crop,
)

CROPS = {
    "ssd": ssd_crop,
    "stretch": partial(darknet_crop, jitter=0.3, keep_aspect=False),
    "letterbox": partial(darknet_crop, jitter=0.3, keep_aspect=True),
}


def augment_square(crop, seed, flip=False, size=(200, 300), kind=NORMAL):
    """Return the canvas and the targets for a black frame with a red square to the left of its middle."""
    bgr = np.zeros((240, 320, 3), np.uint8)
    canvas = np.full((*size[::-1], 3), 255, np.uint8)
    bgr[90:150, 70:130, 2] = 255
    augmentation = Augmentation(crop, lambda _: ColourChange(), fill=(0, 0, 99), flip=flip)
    objects = annotation_table([Annotation((70, 90, 130, 150), class_id=1, kind=kind)])
    return canvas, augmentation.apply(np.random.default_rng(seed), bgr, objects, canvas)


@pytest.mark.parametrize("name", CROPS)
def test_boxes_follow_their_pixels(name):
    widths = []
    aspects = []
    filled = 0
    for seed in range(150):
        canvas, targets = augment_square(CROPS[name], seed, flip=True)
        assert canvas[..., 1].max() == 0
        filled += (canvas[..., 2] == 99).any()
        for *box, class_id in targets:
            x, y, width, height = cv2.boundingRect((canvas[..., 0] > 127).astype(np.uint8))
            assert (box, class_id) == (pytest.approx([x, y, x + width, y + height], abs=1), 1)
            widths.append(width)
            if box[0] > 0 and box[2] < 200 and box[1] > 0 and box[3] < 300:
                aspects.append(width / height)
    assert len(widths) > 110 and filled > 30 and max(widths) > (8 if name == "ssd" else 1.8) * min(widths)
    assert (aspects == pytest.approx([1] * len(aspects), abs=0.05)) == (name == "letterbox")


def test_flipping_can_be_turned_off_and_a_crowd_is_ignored():
    whole_image = partial(darknet_crop, jitter=0, keep_aspect=False)
    for flip, lefts in ((False, {70}), (True, {70, 190})):
        assert {augment_square(whole_image, seed, flip, (320, 240))[1][0, 0] for seed in range(12)} == lefts
    assert augment_square(whole_image, 0, kind=CROWD)[1][0, 4] == IGNORED


def test_colours_change_as_asked():
    red = np.array([[[0, 0, 200]]], np.uint8)
    changes = {(1 / 3, 1, 1): [0, 200, 0], (0, 0, 1): [200] * 3, (0, 1, 0.5, 20): [110, 10, 10], (0, 1, 2): [255, 0, 0]}
    for change, rgb in changes.items():
        assert change_colours(red, ColourChange(*change)).ravel().tolist() == rgb
