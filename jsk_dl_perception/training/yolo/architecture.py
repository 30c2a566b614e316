"""A Darknet cfg as the trainer sees it."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from jsk_dl_perception.models.importers.darknet.cfg import as_cfg
from jsk_dl_perception.models.importers.darknet.heads import Grid
from jsk_dl_perception.models.importers.darknet.weights import as_weights
from jsk_dl_perception.models.limits import MAX_INPUT_SIDE
from jsk_dl_perception.models.model import BOXES, Model
from jsk_dl_perception.training.architecture import Arrays
from jsk_dl_perception.training.data.augmentation import Augmentation, darknet_colours, jittered_window
from jsk_dl_perception.training.data.batches import Batch
from jsk_dl_perception.training.yolo.design import Design
from jsk_dl_perception.training.yolo.loss import yolo_loss

# What `random=1` stands for in Darknet.
_REACH = 1.4
# At a half, opposite edges could meet.
_MOST_JITTER = 0.45
# Darknet's own schedule, loss and further augmentation. The flags and `yolo_loss` take their place.
_NOT_USED = (
    *("batch", "learning_rate", "max_batches", "momentum", "decay", "burn_in", "policy", "mosaic", "mixup", "cutmix"),
    *("blur", "gaussian_noise", "iou_loss", "focal_loss", "label_smooth_eps", "objectness_smooth", "probability"),
    *("resize", "counters_per_class", "stopbackward", "dont_update", "train_only_bn", "onlyforward"),
)


class Yolo:
    """A `Family`."""

    def __init__(self, design: Design, flip: bool) -> None:
        self._design = design
        self._grids = dict[tuple[int, int], list[Grid]]()
        self.cfg = as_cfg(design.sections)
        canvas = design.model.canvas
        # Darknet goes by the last head.
        net = design.sections[0]
        head = design.grids[-1].section
        reach = head.number("random", 0, 0, 4)
        jitter = min(head.number("jitter", 0.2, 0, 1), _MOST_JITTER)
        self.sizes: Sequence[tuple[int, int]] = _sizes(design, _REACH if reach == 1 else max(reach, 1))
        factors = (net.number(key, 1, 0, 100) or 1 for key in ("saturation", "exposure"))
        saturation, exposure = (max(each, 1 / each) for each in factors)
        self.augmentation = Augmentation(
            partial(jittered_window, jitter, canvas.resize != "stretch"),
            partial(darknet_colours, net.number("hue", 0, 0, 1), saturation, exposure),
            (canvas.pad,) * 3,
            flip and bool(net.whole("flip", 1, least=0)),
        )

    @property
    def unused_keys(self) -> list[str]:
        """Those of the cfg that Darknet's training would follow."""
        given = {key for each in self._design.sections for key, (value, _) in each.options.items() if value != "0"}
        return [key for key in _NOT_USED if key in given]

    def pace(self, name: str) -> float:
        """All learn alike."""
        return 1

    def graph(self, size: tuple[int, int]) -> tuple[Model, list[str]]:
        """The loss takes the boxes as the importer's nodes decode them."""
        model, self._grids[size] = self._design.build(size)
        return model, [BOXES, *(grid.rows for grid in self._grids[size])]

    def loss(self, tensors: Sequence[Tensor], batch: Batch) -> Tensor:
        """For a size whose graph has been built."""
        return yolo_loss(tensors[0], tensors[1:], self._grids[batch.size], batch)

    def export(self, arrays: Arrays) -> tuple[Model, dict[str, bytes]]:
        """With Darknet's two files."""
        weights = as_weights(arrays[name] for name in self._design.shapes)
        return self._design.build(arrays=arrays)[0], {".cfg": self.cfg.encode(), ".weights": weights}


def _sizes(design: Design, reach: float) -> list[tuple[int, int]]:
    """The cfg's own, and others of about its shape up to `reach` times as large or small."""
    own = design.model.canvas.size
    step = max(32, *(1 << (own[0] // grid.sides[1] - 1).bit_length() for grid in design.grids))
    longest = max(own)
    steps = range(-int((longest - longest / reach) / step), int((longest * reach - longest) / step) + 1)
    scaled = ([side + step * round(count * side / longest) for side in own] for count in steps)
    others = [(width, height) for width, height in scaled if min(width, height) >= step]
    return list(dict.fromkeys([own, *(size for size in others if max(size) <= MAX_INPUT_SIDE)]))
