"""The three R-CNNs that Chainer's tools save: their layers, and the constants that their code holds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.graph.regions import roi_align, roi_max_pool
from jsk_dl_perception.images.preprocess import Scaling
from jsk_dl_perception.models.descriptor import InputSpec, RcnnSpec
from jsk_dl_perception.models.importers.building_blocks import FeatureMap
from jsk_dl_perception.models.importers.chainer_layers import ConvNorm, Layers
from jsk_dl_perception.models.model import KEPT_BOXES
from jsk_dl_perception.models.rcnn import DETECTRON_MAX_GROWTH

_RATIOS = (0.5, 1.0, 2.0)
_VOC_SIZE = (1000, 600)
_COCO_SIZE = (1333, 800)
_STRIDE = 16
#: Detectron's limit on a frame's detections.
MAX_MASKS = 100
#: The least side of a box that has an area.
ABOVE_ZERO = 1e-20


class AnchorGrid(NamedTuple):
    """The anchors of one feature map. The fields are arguments of `grid_anchors`."""

    stride: int
    offset: float
    sizes: NDArray[np.float64]


class Network(ABC):
    """One of the networks. Its methods add layers to the graph of the `Layers` that they are given."""

    #: The value of `head` in a descriptor, which also names the tool's way to scale frames.
    name: ClassVar[Scaling]
    #: The array by which it is recognised.
    first_array: ClassVar[str]
    #: The names of the layers of the region proposal network, and of the last two of the box head.
    rpn_layers: ClassVar[tuple[str, str, str]] = ("rpn/conv1", "rpn/loc", "rpn/score")
    box_layers: ClassVar[tuple[str, str]] = ("head/cls_loc", "head/score")
    #: How many logits an anchor has. The last is that of holding an object.
    logits_per_anchor: ClassVar[int] = 1
    pre_nms_count: ClassVar[int] = 6000
    #: The least side of a proposal in the frame's pixels, and whether the best are taken only from those that have it.
    min_proposal_side: ClassVar[float] = 0.0
    min_side_first: ClassVar[bool] = True
    #: Where a tool has no limit, this one changes no clipped box, and keeps the exponential finite.
    max_growth: ClassVar[float] = 20.0
    nms_thresh: ClassVar[float] = 0.5
    float_resize: ClassVar[bool] = True
    #: The image is padded to a multiple of this.
    size_step: ClassVar[int] = 1
    #: Whether a box is dropped that has no area once it is rounded to the frame's pixels.
    measures_rounded_boxes: ClassVar[bool] = False
    #: See `MaskHead`.
    covers_far_corner: ClassVar[bool] = True

    def __init__(self, layers: Layers) -> None:
        self.anchor_count = layers.width(self.rpn_layers[1]) // 4
        self.has_masks = False

    @abstractmethod
    def assumptions(self) -> tuple[InputSpec, RcnnSpec]:
        """Return the tool's defaults. A key of the latter is None if this network does not have it."""

    @abstractmethod
    def extract(self, layers: Layers, image: FeatureMap) -> list[FeatureMap]:
        """Add the backbone, and return the feature maps that have anchors."""

    def anchor_grids(self, spec: RcnnSpec) -> list[AnchorGrid]:
        """Return the anchors of each feature map."""
        assert spec.anchor_scales
        assert spec.anchor_ratios
        shapes = [(ratio**-0.5, ratio**0.5) for ratio in spec.anchor_ratios]
        sizes = [np.multiply(shape, _STRIDE * scale) for shape in shapes for scale in spec.anchor_scales]
        return [AnchorGrid(_STRIDE, _STRIDE / 2, np.array(sizes))]

    @abstractmethod
    def box_features(self, layers: Layers, maps: Sequence[FeatureMap], proposals: str, spec: RcnnSpec) -> FeatureMap:
        """Add the box head up to its last two layers."""

    def pooled_maps(self, maps: Sequence[FeatureMap]) -> Sequence[FeatureMap]:
        """Return those of `extract`'s maps that the heads read."""
        return maps

    def mask_logits(self, layers: Layers, maps: Sequence[FeatureMap], spec: RcnnSpec, class_count: int) -> FeatureMap:
        """Add the mask head of the KEPT_BOXES, if the network `has_masks`."""
        raise NotImplementedError


class FasterRcnnVgg(Network):
    """ChainerCV's FasterRCNNVGG16."""

    name = "chainercv_faster_rcnn"
    first_array = "extractor/conv1_1/conv/W"
    logits_per_anchor = 2
    min_proposal_side = 16.0
    nms_thresh = 0.3

    def assumptions(self) -> tuple[InputSpec, RcnnSpec]:
        pixels = InputSpec(size=_VOC_SIZE, mean=(122.7717, 115.9465, 102.9801))
        return pixels, RcnnSpec(anchor_scales=(8.0, 16.0, 32.0), anchor_ratios=_RATIOS, proposals=300)

    def extract(self, layers: Layers, image: FeatureMap) -> list[FeatureMap]:
        x = image
        for block, conv_count in enumerate((2, 2, 3, 3, 3), 1):
            if block > 1:
                x = layers.halving_max_pool(x, kernel=2, pad=0, cover_all=True)
            for index in range(1, conv_count + 1):
                x = layers.relu(layers.conv(x, f"extractor/conv{block}_{index}/conv", kernel=3))
        return [x]

    def box_features(self, layers: Layers, maps: Sequence[FeatureMap], proposals: str, spec: RcnnSpec) -> FeatureMap:
        (features,) = maps
        pooled = roi_max_pool(layers.builder, features.tensor, 1 / _STRIDE, proposals, size=7)
        x = FeatureMap(pooled, (spec.proposals or 1, features.channels, 7, 7))
        return layers.relu(layers.linear(layers.relu(layers.linear(x, "head/fc6")), "head/fc7"))


class MaskRcnnC4(Network):
    """chainer-mask-rcnn's MaskRCNNResNet: ResNet's first four stages, and its fifth as the head of each region."""

    name = "chainer_mask_rcnn"
    first_array = "extractor/conv1/W"
    # jsk_perception gives it 8-bit frames, which it resizes as they are.
    float_resize = False
    measures_rounded_boxes = True
    _BOTTLENECK = tuple(ConvNorm(f"conv{number}", f"bn{number}") for number in range(1, 5))

    def __init__(self, layers: Layers) -> None:
        super().__init__(layers)
        self.has_masks = True

    def assumptions(self) -> tuple[InputSpec, RcnnSpec]:
        pixels = InputSpec(size=_VOC_SIZE, mean=(123.152, 115.903, 103.063))
        spec = RcnnSpec(anchor_scales=(4.0, 8.0, 16.0, 32.0), anchor_ratios=_RATIOS, roi_size=7, proposals=1000)
        # Its model for COCO has a fifth scale, and larger frames.
        if self.anchor_count == 5 * len(_RATIOS):
            return replace(pixels, size=_COCO_SIZE), replace(spec, anchor_scales=(2.0, 4.0, 8.0, 16.0, 32.0))
        return pixels, spec

    def extract(self, layers: Layers, image: FeatureMap) -> list[FeatureMap]:
        x = layers.relu(layers.conv_norm(image, "extractor", self._BOTTLENECK[0], kernel=7, stride=2))
        x = layers.halving_max_pool(x, kernel=3, pad=1, cover_all=True)
        for stage, stride in (("res2", 1), ("res3", 2), ("res4", 2)):
            x = layers.resnet_stage(x, f"extractor/{stage}", self._BOTTLENECK, stride)
        return [x]

    def box_features(self, layers: Layers, maps: Sequence[FeatureMap], proposals: str, spec: RcnnSpec) -> FeatureMap:
        x = self._res5(layers, maps[0], proposals, spec.proposals or 1, spec)
        return FeatureMap(layers.builder.op("GlobalAveragePool", x.tensor), (*x.shape[:2], 1, 1))

    def mask_logits(self, layers: Layers, maps: Sequence[FeatureMap], spec: RcnnSpec, class_count: int) -> FeatureMap:
        x = layers.upsampling_conv(self._res5(layers, maps[0], KEPT_BOXES, MAX_MASKS, spec), "head/deconv6")
        return layers.conv(layers.relu(x), "head/mask", filters=class_count)

    def _res5(self, layers: Layers, features: FeatureMap, boxes: str, box_count: int, spec: RcnnSpec) -> FeatureMap:
        size = spec.roi_size
        assert size
        pooled = roi_align(layers.builder, [features.tensor], [1 / _STRIDE], boxes, size=size)
        x = FeatureMap(pooled, (box_count, features.channels, size, size))
        return layers.resnet_stage(x, "head/res5", self._BOTTLENECK, stride=size // 7)


class Fpn(Network):
    """ChainerCV's FasterRCNNFPNResNet and MaskRCNNFPNResNet."""

    name = "chainercv_fpn"
    first_array = "extractor/base/conv1/conv/W"
    rpn_layers = ("rpn/conv", "rpn/loc", "rpn/conf")
    box_layers = ("bbox_head/loc", "bbox_head/conf")
    pre_nms_count = 1000
    min_proposal_side = ABOVE_ZERO
    min_side_first = False
    max_growth = DETECTRON_MAX_GROWTH
    size_step = 32
    covers_far_corner = False
    _STRIDES = (4, 8, 16, 32, 64)
    _BOTTLENECK = tuple(ConvNorm(f"{name}/conv", f"{name}/bn") for name in ("conv1", "conv2", "conv3", "residual_conv"))

    def __init__(self, layers: Layers) -> None:
        super().__init__(layers)
        self.has_masks = layers.has_any_under("mask_head")

    def assumptions(self) -> tuple[InputSpec, RcnnSpec]:
        return InputSpec(size=_COCO_SIZE, mean=(123.15163, 115.90288, 103.06262)), RcnnSpec(proposals=1000)

    def extract(self, layers: Layers, image: FeatureMap) -> list[FeatureMap]:
        x = layers.relu(layers.conv_norm(image, "extractor/base", self._BOTTLENECK[0], kernel=7, stride=2))
        x = layers.halving_max_pool(x, kernel=3, pad=1, cover_all=False)
        sums = []
        for level, stage in enumerate(("res2", "res3", "res4", "res5")):
            x = layers.resnet_stage(x, f"extractor/base/{stage}", self._BOTTLENECK, stride=2 if level else 1)
            sums.append(layers.conv(x, f"extractor/inner/{level}"))
        for level in (2, 1, 0):
            coarser = sums[level + 1]
            doubled = layers.builder.op("Resize", coarser.tensor, "", [1.0, 1.0, 2.0, 2.0], mode="nearest")
            sums[level] = layers.add(f"extractor/inner/{level}", sums[level], replace(coarser, tensor=doubled))
        filters = layers.width("extractor/outer/0")
        maps = [layers.conv(x, f"extractor/outer/{level}", kernel=3, filters=filters) for level, x in enumerate(sums)]
        return [*maps, layers.halving_max_pool(maps[-1], kernel=1, pad=0, cover_all=False)]

    def anchor_grids(self, spec: RcnnSpec) -> list[AnchorGrid]:
        grids = []
        for stride in self._STRIDES:
            # The shape is rounded at the size of one cell, and an anchor spans eight.
            widths = np.round(stride / np.sqrt(_RATIOS))
            heights = np.round(widths * _RATIOS)
            grids.append(AnchorGrid(stride, stride / 2, 8 * np.column_stack([widths, heights])))
        return grids

    def pooled_maps(self, maps: Sequence[FeatureMap]) -> Sequence[FeatureMap]:
        return maps[:-1]

    def box_features(self, layers: Layers, maps: Sequence[FeatureMap], proposals: str, spec: RcnnSpec) -> FeatureMap:
        x = self._pool(layers, maps, proposals, spec.proposals or 1, size=7)
        return layers.relu(layers.linear(layers.relu(layers.linear(x, "bbox_head/fc1")), "bbox_head/fc2"))

    def mask_logits(self, layers: Layers, maps: Sequence[FeatureMap], spec: RcnnSpec, class_count: int) -> FeatureMap:
        x = self._pool(layers, maps, KEPT_BOXES, MAX_MASKS, size=14)
        for number in range(1, 5):
            x = layers.relu(layers.conv(x, f"mask_head/conv{number}/conv", kernel=3))
        x = layers.relu(layers.upsampling_conv(x, "mask_head/conv5"))
        return layers.conv(x, "mask_head/seg", filters=1 + class_count)

    def _pool(self, layers: Layers, maps: Sequence[FeatureMap], boxes: str, box_count: int, size: int) -> FeatureMap:
        scales = [1 / stride for stride in self._STRIDES[: len(maps)]]
        pooled = roi_align(layers.builder, [x.tensor for x in maps], scales, boxes, size=size, sampling_ratio=2)
        return FeatureMap(pooled, (box_count, maps[0].channels, size, size))
