"""SSD's graph: a ResNet, the extra layers, and on each of their maps a head with its default boxes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.importers.feature_maps import FeatureMap
from jsk_dl_perception.models.importers.multibox import Table, apply_offsets, tile_priors
from jsk_dl_perception.models.model import Model, finish_graph, make_canvas, normalise
from jsk_dl_perception.training.ssd.resnet import ResNet

# ImageNet's.
MEAN = (123.675, 116.28, 103.53)
_STD = (58.395, 57.12, 57.375)
VARIANCES = np.array([[0.1, 0.1, 0.2, 0.2]])
# The paper's sizes for COCO, as shares of the side. They reach smaller objects than those for VOC.
_SCALES = {300: (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05), 512: (0.04, 0.1, 0.26, 0.42, 0.58, 0.74, 0.9, 1.06)}
_WIDEST = 256
_NMS_THRESH = 0.45


class Graph:
    """What `start` lacks beyond the backbone, or has in another shape, is drawn at random. `arrays` has all."""

    def __init__(self, side: int, class_count: int, start: Mapping[str, Any], seed: int) -> None:
        self._builder = Builder()
        self._start = start
        self._random = np.random.default_rng(seed)
        builder = self._builder
        form = InputSpec((side, side), "rgb", MEAN, _STD, "stretch")
        scales = _SCALES[side]
        backbone = ResNet(builder, start)
        _, *maps = backbone.stages(FeatureMap(normalise(builder, form), (1, 3, side, side)))
        #: `width` is the number of channels that the backbone ends in.
        self.arrays = backbone.used
        self.width = maps[-1].channels
        while len(maps) < len(scales) - 1:
            maps.append(self._extra(maps[-1], f"extra{len(maps)}"))
        priors = []
        offsets = []
        logits = []
        for level, each in enumerate(maps):
            sizes = side * _sizes(scales[level], scales[level + 1], with_thirds=0 < level < len(maps) - 2)
            priors.append(tile_priors(each.sides, (side / each.sides[0],) * 2, 0.5, sizes))
            offsets.append(self._head(each, f"offsets{level}", len(sizes), 4))
            logits.append(self._head(each, f"logits{level}", len(sizes), 1 + class_count))
        #: Corner boxes [N, 4], and the tensors with a row for each.
        self.priors = np.vstack(priors)
        self.offsets, self.logits = (builder.op("Concat", *parts, axis=0) for parts in (offsets, logits))
        halves = builder.cut(self.offsets, 0, 2), builder.cut(self.offsets, 2, 4)
        boxes = apply_offsets(builder, *halves, self.priors, VARIANCES)
        canvas = make_canvas(form)
        scores = builder.cut(builder.op("Softmax", self.logits, axis=1), 1, 1 + class_count)
        self.model = Model(finish_graph(builder, canvas, boxes, scores), canvas, class_count, _NMS_THRESH)

    def _extra(self, source: FeatureMap, name: str) -> FeatureMap:
        op = self._builder.op
        width = min(source.channels, _WIDEST)
        stride, pad = (1, 0) if source.sides[0] == 3 else (2, 1)
        narrow = -(-width // 2)
        x = op("Relu", op("Conv", source.tensor, *self._layer(f"{name}.0", (narrow, source.channels, 1, 1), 2)))
        x = op("Conv", x, *self._layer(f"{name}.1", (width, narrow, 3, 3), 2), strides=[stride] * 2, pads=[pad] * 4)
        return FeatureMap(op("Relu", x), (1, width, *((side + 2 * pad - 3) // stride + 1 for side in source.sides)))

    def _head(self, source: FeatureMap, name: str, slots: int, columns: int) -> str:
        op = self._builder.op
        layer = self._layer(name, (slots * columns, source.channels, 3, 3), 0.01)
        x = op("Conv", source.tensor, *layer, pads=[1] * 4)
        return op("Reshape", op("Transpose", x, perm=[0, 2, 3, 1]), [-1, columns])

    def _layer(self, name: str, shape: tuple[int, ...], gain: float) -> list[str]:
        kernel = f"ssd.{name}.weight"
        bias = f"ssd.{name}.bias"
        if np.shape(self._start.get(kernel, ())) == shape and np.shape(self._start.get(bias, ())) == shape[:1]:
            self.arrays |= {kernel: self._start[kernel], bias: self._start[bias]}
        else:
            self.arrays[kernel] = self._random.normal(0, math.sqrt(gain / math.prod(shape[1:])), shape).astype("f4")
            self.arrays[bias] = np.zeros(shape[0], "f4")
        return [self._builder.constant(self.arrays[each], each) for each in (kernel, bias)]


def _sizes(scale: float, larger: float, with_thirds: bool) -> Table:
    """The widths and heights of one cell's default boxes."""
    roots = np.sqrt([1, 2, 1 / 2, *[3, 1 / 3] * with_thirds])
    return np.vstack([scale * np.stack([roots, 1 / roots], axis=1), [math.sqrt(scale * larger)] * 2])
