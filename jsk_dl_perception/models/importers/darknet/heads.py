"""Convert Darknet's `[yolo]` and `[region]` sections, which turn a feature map into boxes and scores."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.importers.building_blocks import FeatureMap, anchor_grid, rows_per_anchor
from jsk_dl_perception.models.importers.darknet.cfg import Section
from jsk_dl_perception.models.limits import MAX_BOXES, MAX_CLASSES
from jsk_dl_perception.models.model import Decoded, NmsRules, corner_boxes

# A prediction is x, y, width and height, the objectness, and then the classes.
_OBJECTNESS = 4
_FIRST_CLASS = 5
_DEFAULT_CLASS_COUNT = 20
_NMS_THRESH = 0.45
_DIOU_POWER = 0.6


@dataclass(frozen=True)
class Grid:
    """One head's cells and anchors, as training needs them."""

    section: Section
    #: The raw tensor, with a row for each anchor of each cell.
    predictions: str
    spatial_shape: tuple[int, ...]
    #: [anchors, 2]: width and height in pixels.
    anchors: NDArray[np.float64]


class Heads:
    """Adds each head's decoding to a graph. `converters` is as in `Layers`; a head passes its input on unchanged."""

    def __init__(self, builder: Builder, input_size: tuple[int, int]) -> None:
        self.converters = {"yolo": self._yolo, "region": self._region}
        self.grids: list[Grid] = []
        self._builder = builder
        self._op = builder.op
        self._input_size = input_size
        self._boxes: list[str] = []
        self._scores: list[str] = []
        self._box_count = 0
        self._class_count = 0
        self._nms_rules = NmsRules()

    def concatenate(self) -> Decoded:
        """Add the nodes that join the boxes and the scores of all heads."""
        boxes = self._op("Concat", *self._boxes, axis=0)
        scores = self._op("Concat", *self._scores, axis=0)
        return Decoded(boxes, scores, self._class_count, _NMS_THRESH, nms_rules=self._nms_rules)

    def _yolo(self, section: Section, source: FeatureMap) -> FeatureMap:
        anchors = _masked_anchors(section)
        predictions = self._predictions(section, source, len(anchors))
        if section.flag("new_coords"):
            # The convolution before has applied the logistic function.
            activated = predictions
            doubled = self._op("Mul", self._builder.slice(predictions, 2, 4), 2.0)
            size_factors = self._op("Mul", doubled, doubled)
        else:
            activated = self._op("Sigmoid", predictions)
            size_factors = self._op("Exp", self._builder.slice(predictions, 2, 4))
        scale = section.number("scale_x_y", 1, least=0, most=100)
        offsets = self._op("Sub", self._op("Mul", self._builder.slice(activated, 0, 2), scale), (scale - 1) / 2)
        self._add_boxes(Grid(section, predictions, source.spatial_shape, anchors), offsets, size_factors)
        self._scores.append(self._op("Mul", self._class_columns(activated), self._objectness_column(activated)))
        # Darknet goes by the last head.
        self._nms_rules = _nms_rules(section)
        return source

    def _region(self, section: Section, source: FeatureMap) -> FeatureMap:
        anchors_in_cells = _anchors(section)
        section.integer("coords", 4, least=4, most=4)
        if not section.flag("softmax"):
            raise section.error("[region] needs softmax=1; without it Darknet's forks give different scores", "softmax")
        predictions = self._predictions(section, source, len(anchors_in_cells))
        anchors = anchors_in_cells * self._cell_size(source.spatial_shape)
        offsets = self._op("Sigmoid", self._builder.slice(predictions, 0, 2))
        size_factors = self._op("Exp", self._builder.slice(predictions, 2, 4))
        self._add_boxes(Grid(section, predictions, source.spatial_shape, anchors), offsets, size_factors)
        class_scores = self._op("Softmax", self._class_columns(predictions), axis=1)
        objectness = self._op("Sigmoid", self._objectness_column(predictions))
        self._scores.append(self._op("Mul", class_scores, objectness))
        return source

    def _predictions(self, section: Section, source: FeatureMap, anchor_count: int) -> str:
        """Check a head's input against its options, and return it with one row for each anchor of each cell."""
        class_count = section.integer("classes", _DEFAULT_CLASS_COUNT, most=MAX_CLASSES)
        columns = _FIRST_CLASS + class_count
        filters = anchor_count * columns
        if source.channels != filters:
            raise section.error(
                f"classes={class_count} needs filters={filters} in the layer before, not {source.channels}"
            )
        if self.grids and class_count != self._class_count:
            raise section.error(f"classes={class_count}, but an earlier head has {self._class_count}", "classes")
        self._class_count = class_count
        self._box_count += anchor_count * math.prod(source.spatial_shape)
        if self._box_count > MAX_BOXES:
            raise section.error(f"the heads have more than the limit of {MAX_BOXES} boxes")
        return rows_per_anchor(self._builder, source.tensor, columns)

    def _add_boxes(self, grid: Grid, offsets: str, size_factors: str) -> None:
        """Add a head's boxes, from each centre's offset in its cell and the factors on its anchor's size."""
        cells, anchor_indices = anchor_grid(grid.spatial_shape, len(grid.anchors))
        centres_in_cells = self._op("Add", offsets, cells.astype(np.float32))
        centres = self._op("Mul", centres_in_cells, self._cell_size(grid.spatial_shape))
        sizes = self._op("Mul", size_factors, grid.anchors[anchor_indices])
        self._boxes.append(corner_boxes(self._builder, centres, sizes))
        self.grids.append(grid)

    def _cell_size(self, spatial_shape: tuple[int, ...]) -> NDArray[np.float64]:
        """Return a cell's width and height in pixels."""
        return np.divide(self._input_size, spatial_shape[::-1])

    def _class_columns(self, predictions: str) -> str:
        return self._builder.slice(predictions, _FIRST_CLASS, _FIRST_CLASS + self._class_count)

    def _objectness_column(self, predictions: str) -> str:
        return self._builder.slice(predictions, _OBJECTNESS, _OBJECTNESS + 1)


def _anchors(section: Section) -> NDArray[np.float64]:
    """Return the width and height of every anchor that a head lists."""
    count = section.integer("num", 1)
    numbers = section.numbers("anchors")
    if len(numbers) != 2 * count:
        raise section.error(f"num={count} needs {2 * count} numbers in anchors, not {len(numbers)}", "anchors")
    return np.reshape(numbers, (-1, 2))


def _masked_anchors(section: Section) -> NDArray[np.float64]:
    """Return the anchors that a `[yolo]` head's mask selects, which is all of them without a mask."""
    anchors = _anchors(section)
    indices = range(len(anchors))
    mask = section.numbers("mask", ",".join(map(str, indices)))
    if not set(mask) <= set(indices):
        raise section.error(f"num={len(anchors)} needs a mask from 0 to {len(anchors) - 1}", "mask")
    return anchors.take(np.array(mask, int), axis=0)


def _nms_rules(section: Section) -> NmsRules:
    kind = section.text("nms_kind", "default")
    if kind == "default":
        return NmsRules()
    # In spite of its name, `greedynms` is DIoU-NMS too, with a fixed power.
    if kind == "greedynms":
        return NmsRules(distance_power=_DIOU_POWER)
    if kind == "diounms":
        return NmsRules(distance_power=section.number("beta_nms", _DIOU_POWER, least=0.01, most=100))
    raise section.error(f"nms_kind={kind} is not supported; supported are default, greedynms, diounms", "nms_kind")
