"""A mosaic of training images with their labels, as they were read."""

import cv2
import numpy as np

from jsk_dl_perception.datasets.labels.annotations import NORMAL
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.images.drawing import draw_detections
from jsk_dl_perception.images.encodings import Frame, Pixels
from jsk_dl_perception.images.preprocess import Canvas, fit_to_canvas, preprocess
from jsk_dl_perception.training.data.dataset import Dataset
from jsk_dl_perception.training.data.examples import Example

_TILE = Canvas((480, 360), "bgr", "letterbox", 32)
_COLUMNS = 4
_MAX_TILES = 16
_CAPTION_HEIGHT = 24
_CAPTION_LENGTH = 52
# The left end of the text's baseline, in the caption.
_CAPTION_ORIGIN = (4, 16)
_FONT_SCALE = 0.45
_WHITE = (255, 255, 255)


def draw_preview(dataset: Dataset) -> Pixels:
    """Return the mosaic as bgr8."""
    tiles = [_draw_tile(example, dataset.class_names) for example in _choose_examples(dataset)]
    while len(tiles) % _COLUMNS:
        tiles.append(np.full_like(tiles[0], _TILE.pad))
    return np.vstack([np.hstack(tiles[start : start + _COLUMNS]) for start in range(0, len(tiles), _COLUMNS)])


def _choose_examples(dataset: Dataset) -> list[Example]:
    """Return an example of every class while there is room, the rarest first, and then others spread over the set."""
    examples = dataset.train
    counts = dataset.class_counts(examples)
    index_by_class: dict[int, int] = {}
    for index, example in enumerate(examples):
        index_by_class |= dict.fromkeys(example.objects["class_id"].tolist(), index)
    rarest_first = [index_by_class[class_id] for class_id in sorted(index_by_class, key=counts.__getitem__)]
    spread = np.linspace(0, len(examples) - 1, _MAX_TILES).astype(int).tolist()
    indices = list(dict.fromkeys(rarest_first + spread))
    return [examples[index] for index in indices[:_MAX_TILES]]


def _draw_tile(example: Example, class_names: list[str]) -> Pixels:
    objects = example.objects
    transform = fit_to_canvas(example.size, _TILE)
    boxes = objects["box"] * np.tile(transform.scale, 2) + np.tile(transform.offset, 2)
    labels = []
    for row in objects:
        name = class_names[row["class_id"]]
        labels.append(name if row["kind"] == NORMAL else f"{name} (ignored)")
    labelled = Detections(boxes.astype(np.float32), objects["score"], objects["class_id"].astype(np.int32), labels)
    pixels = preprocess(Frame(example.read_pixels(), "bgr8"), _TILE)
    return np.vstack([draw_detections(Frame(pixels, "bgr8"), labelled, scores=False), _draw_caption(example.path.name)])


def _draw_caption(file_name: str) -> Pixels:
    caption = np.full((_CAPTION_HEIGHT, _TILE.size[0], 3), _TILE.pad, np.uint8)
    # OpenCV's fonts have only ASCII.
    text = file_name.encode("ascii", "replace").decode()[-_CAPTION_LENGTH:]
    cv2.putText(caption, text, _CAPTION_ORIGIN, cv2.FONT_HERSHEY_SIMPLEX, _FONT_SCALE, _WHITE, lineType=cv2.LINE_AA)
    return caption
