"""4K frames of small objects, made of the test data's images side by side."""

import json
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np

from jsk_dl_perception.images.files import find_sources, read_frames
from support.machine import shared

WIDTH = 3840
HEIGHT = 2160


class Mosaic(NamedTuple):
    pixels: np.ndarray
    #: The rectangle of each image.
    parts: list


def mosaic_of(images, columns):
    """Return images in the corners of a grid's cells. None may be larger than a cell."""
    pixels = np.full((HEIGHT, WIDTH, 3), 114, np.uint8)
    parts = []
    for index, image in enumerate(images):
        left = index % columns * WIDTH // columns
        top = index // columns * HEIGHT * columns // len(images)
        parts.append((left, top, left + image.shape[1], top + image.shape[0]))
        pixels[top : top + image.shape[0], left : left + image.shape[1]] = image
    return Mosaic(pixels, parts)


def pedestrians():
    """Return a mosaic of 15 frames of vtest.avi."""
    (source,) = find_sources([str(shared("data/video/vtest.avi"))])
    return mosaic_of([frame.pixels for frame in islice(read_frames(source), 0, 300, 20)], columns=5)


def coco_mosaics():
    """Return six mosaics of 24 images of coco_val each, and their boxes as COCO's annotations."""
    labels = json.loads(shared("data/coco_val/instances.json").read_text())
    mosaics = []
    annotations = []
    for number in range(6):
        entries = labels["images"][24 * number :][:24]
        scales = [min(640 / entry["width"], 540 / entry["height"]) for entry in entries]
        images = [cv2.imread(str(shared("data/coco_val/images") / entry["file_name"])) for entry in entries]
        images = [cv2.resize(image, None, fx=scale, fy=scale) for image, scale in zip(images, scales, strict=True)]
        mosaics.append(mosaic_of(images, columns=6))
        for entry, scale, (left, top, _, _) in zip(entries, scales, mosaics[-1].parts, strict=True):
            for each in labels["annotations"]:
                if each["image_id"] == entry["id"]:
                    box = (np.multiply(each["bbox"], scale) + np.array([left, top, 0, 0])).tolist()
                    annotations.append(each | {"image_id": number, "bbox": box, "area": each["area"] * scale**2})
    return mosaics, labels | {"images": [{"id": number} for number in range(6)], "annotations": annotations}
