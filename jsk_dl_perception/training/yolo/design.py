"""A cfg, as the importer builds it for any number of classes and any size."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec
from jsk_dl_perception.models.importers.darknet.cfg import Section
from jsk_dl_perception.models.importers.darknet.heads import Grid
from jsk_dl_perception.models.importers.darknet.importer import build_darknet
from jsk_dl_perception.models.limits import MAX_WEIGHT_BYTES
from jsk_dl_perception.models.model import Model

_HEADS = ("yolo", "region")
_CONVOLUTIONS = ("convolutional", "conv")


class Design:
    """`shapes` are those of its arrays, in the order of a .weights file."""

    def __init__(self, sections: Sequence[Section], class_count: int) -> None:
        self.sections = copy.deepcopy(list(sections))
        self.class_count = class_count
        #: For the layer that feeds each head, by its number: how many anchors a cell has.
        self.slots: dict[int, int] = {}
        for number, section in enumerate(self.sections[1:]):
            if section.kind in _HEADS:
                self._fit_head(section, number - 1)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.model, self.grids = self.build()
        if 4 * self.count > MAX_WEIGHT_BYTES:
            raise InputError(f"{sections[0].path.name} needs more than {MAX_WEIGHT_BYTES >> 20} MiB of weights")

    @property
    def count(self) -> int:
        """How many numbers it stores."""
        return sum(map(math.prod, self.shapes.values()))

    def with_classes(self, class_count: int) -> "Design":
        """The same network with other heads."""
        return Design(self.sections, class_count)

    def build(
        self, size: tuple[int, int] | None = None, arrays: Mapping[str, Any] | None = None
    ) -> tuple[Model, list[Grid]]:
        """The model and its heads. Without arrays, its graph holds one number in place of each."""

        def source(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
            self.shapes[name] = shape
            return np.asarray(arrays[name] if arrays else np.zeros((1,) * len(shape)), np.float32)

        return build_darknet(Descriptor("", input=InputSpec(size=size)), self.sections, source)

    def _fit_head(self, head: Section, before: int) -> None:
        feeder = self.sections[before + 1]
        if feeder.kind not in _CONVOLUTIONS:
            raise head.error(f"to be trained, [{head.kind}] must follow a [convolutional]")
        # Stock cfgs are trained as they are, so a `filters` that is left from another count is no mistake.
        self.slots[before] = len(head.numbers("mask")) if "mask" in head.options else head.whole("num", 1)
        if head.text("classes", "") != str(self.class_count):
            head.options.pop("counters_per_class", None)
        head.options["classes"] = str(self.class_count), head.line
        feeder.options["filters"] = str(self.slots[before] * (5 + self.class_count)), feeder.line
