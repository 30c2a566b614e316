"""Darknet's `[yolo]` and `[region]` sections, which turn a map into boxes and scores."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.importers.building_blocks import FeatureMap
from jsk_dl_perception.models.importers.darknet.cfg import Section
from jsk_dl_perception.models.limits import MAX_BOXES, MAX_CLASSES
from jsk_dl_perception.models.model import NmsRules, corners

# In spite of its name, `greedynms` is DIoU-NMS too, with a fixed power.
_POWERS = {"default": 0.0, "greedynms": 0.6, "diounms": 0.6}


@dataclass(frozen=True)
class Grid:
    """One head. `rows` is its map with a row for each anchor of each cell, and `anchors` are in pixels."""

    section: Section
    predictions: str
    spatial_shape: tuple[int, ...]
    anchors: NDArray[np.float64]

    @property
    def sides(self) -> tuple[int, ...]:
        """TEMPORARY."""
        return self.spatial_shape

    @property
    def rows(self) -> str:
        """TEMPORARY."""
        return self.predictions


class Heads:
    """Collects what each head finds."""

    def __init__(self, builder: Builder, size: tuple[int, int]) -> None:
        self.kinds = {"yolo": self._yolo, "region": self._region}
        self.boxes: list[str] = []
        self.scores: list[str] = []
        self.grids: list[Grid] = []
        self.class_count = 0
        self.nms_rules = NmsRules()
        self._builder = builder
        self._op = builder.op
        self._size = size
        self._box_count = 0

    def _yolo(self, section: Section, source: FeatureMap) -> FeatureMap:
        op = self._op
        cut = self._builder.slice
        anchors = _anchors(section)
        mask = section.numbers("mask", ",".join(map(str, range(len(anchors)))))
        if not set(mask) <= set(range(len(anchors))):
            raise section.error(f"num={len(anchors)} needs a mask from 0 to {len(anchors) - 1}", "mask")
        raw = self._rows(section, source, len(mask))
        if section.flag("new_coords"):
            # The convolution before has applied the logistic function.
            squashed = raw
            doubled = op("Mul", cut(raw, 2, 4), 2.0)
            growth = op("Mul", doubled, doubled)
        else:
            squashed = op("Sigmoid", raw)
            growth = op("Exp", cut(raw, 2, 4))
        reach = section.number("scale_x_y", 1, 0, 100)
        offsets = op("Sub", op("Mul", cut(squashed, 0, 2), reach), (reach - 1) / 2)
        self._add_boxes(Grid(section, raw, source.spatial_shape, anchors[np.array(mask, int)]), offsets, growth)
        self.scores.append(op("Mul", cut(squashed, 5, 5 + self.class_count), cut(squashed, 4, 5)))
        if (kind := section.text("nms_kind", "default")) not in _POWERS:
            raise section.error(f"nms_kind={kind} is not supported; supported are {', '.join(_POWERS)}", "nms_kind")
        # Darknet goes by the last head.
        self.nms_rules = NmsRules(section.number("beta_nms", 0.6, 0.01, 100) if kind == "diounms" else _POWERS[kind])
        return source

    def _region(self, section: Section, source: FeatureMap) -> FeatureMap:
        op = self._op
        cut = self._builder.slice
        anchors = _anchors(section)
        section.integer("coords", 4, least=4, most=4)
        if not section.flag("softmax"):
            raise section.error("[region] needs softmax=1; without it Darknet's forks give different scores", "softmax")
        raw = self._rows(section, source, len(anchors))
        # These anchors are in cells, not in pixels.
        sizes = anchors * np.divide(self._size, source.spatial_shape[::-1])
        self._add_boxes(
            Grid(section, raw, source.spatial_shape, sizes), op("Sigmoid", cut(raw, 0, 2)), op("Exp", cut(raw, 2, 4))
        )
        shares = op("Softmax", cut(raw, 5, 5 + self.class_count), axis=1)
        self.scores.append(op("Mul", shares, op("Sigmoid", cut(raw, 4, 5))))
        return source

    def _rows(self, section: Section, source: FeatureMap, slots: int) -> str:
        """The map with one row for each anchor of each cell."""
        classes = section.integer("classes", 20, most=MAX_CLASSES)
        if source.channels != (filters := slots * (5 + classes)):
            raise section.error(f"classes={classes} needs filters={filters} in the layer before, not {source.channels}")
        if self.class_count not in (0, classes):
            raise section.error(f"classes={classes}, but an earlier head has {self.class_count}", "classes")
        self.class_count = classes
        self._box_count += slots * math.prod(source.spatial_shape)
        if self._box_count > MAX_BOXES:
            raise section.error(f"the heads have more than the limit of {MAX_BOXES} boxes")
        return self._op("Reshape", self._op("Transpose", source.tensor, perm=[0, 2, 3, 1]), [-1, 5 + classes])

    def _add_boxes(self, grid: Grid, offsets: str, growth: str) -> None:
        rows, columns, slots = np.indices((*grid.spatial_shape, len(grid.anchors)), np.int32).reshape(3, -1)
        cells = self._op("Add", offsets, np.stack([columns, rows], axis=1).astype(np.float32))
        centres = self._op("Mul", cells, np.divide(self._size, grid.spatial_shape[::-1]))
        self.boxes.append(corners(self._builder, centres, self._op("Mul", growth, grid.anchors[slots])))
        self.grids.append(grid)


def _anchors(section: Section) -> NDArray[np.float64]:
    count = section.integer("num", 1)
    anchors = section.numbers("anchors")
    if len(anchors) != 2 * count:
        raise section.error(f"num={count} needs {2 * count} numbers in anchors, not {len(anchors)}", "anchors")
    return np.reshape(anchors, (-1, 2))
