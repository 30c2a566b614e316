"""A sheet of training images with their labels, as they were read."""

import cv2
import numpy as np

from jsk_dl_perception.datasets.labels.annotations import NORMAL
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.images.drawing import draw
from jsk_dl_perception.images.encodings import Frame, Pixels
from jsk_dl_perception.images.preprocess import Canvas, fit_to_canvas, preprocess
from jsk_dl_perception.training.data.dataset import Dataset
from jsk_dl_perception.training.data.examples import Example

_TILE = Canvas((480, 360), "bgr", "letterbox", 32)
_COLUMNS = 4
_MOST = 16


def preview(dataset: Dataset) -> Pixels:
    """Every class is shown if there is room, the rarest first. Other images are spread over the set."""
    examples = dataset.train
    counts = dataset.counts(dataset.train)
    with_class = {name: index for index, each in enumerate(examples) for name in each.objects["name"].tolist()}
    rarest = [with_class[name] for name in sorted(with_class, key=counts.__getitem__)]
    spread = np.linspace(0, len(examples) - 1, _MOST).astype(int).tolist()
    tiles = [_tile(examples[index], dataset.names) for index in list(dict.fromkeys(rarest + spread))[:_MOST]]
    tiles += [np.full_like(tiles[0], _TILE.pad)] * (-len(tiles) % _COLUMNS)
    return np.vstack([np.hstack(tiles[start : start + _COLUMNS]) for start in range(0, len(tiles), _COLUMNS)])


def _tile(example: Example, names: list[str]) -> Pixels:
    placement = fit_to_canvas(example.size, _TILE)
    objects = example.objects
    boxes = (objects["box"] * (placement.scale * 2) + placement.offset * 2).astype(np.float32)
    labels = [names[each["name"]] + " (ignored)" * bool(each["kind"] != NORMAL) for each in objects]
    found = Detections(boxes, objects["score"], objects["name"].astype(np.int32), labels)
    tile = draw(Frame(preprocess(Frame(example.pixels(), "bgr8"), _TILE), "bgr8"), found, scores=False)
    title = example.path.name.encode("ascii", "replace").decode()[-52:]
    tile = np.vstack([tile, np.full((24, tile.shape[1], 3), _TILE.pad, np.uint8)])
    cv2.putText(tile, title, (4, tile.shape[0] - 8), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (255,) * 3, 1, cv2.LINE_AA)
    return tile
