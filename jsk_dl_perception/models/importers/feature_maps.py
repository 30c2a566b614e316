"""A layer's output, as the importers that build a graph layer by layer keep track of it."""

import math
from dataclasses import dataclass

from jsk_dl_perception.models.limits import MAX_VALUES


@dataclass(frozen=True)
class FeatureMap:
    """A tensor's name and its shape, which starts with a batch of one."""

    tensor: str
    shape: tuple[int, ...]

    @property
    def channels(self) -> int:
        """The size of the second axis."""
        return self.shape[1]

    @property
    def sides(self) -> tuple[int, ...]:
        """Height and width."""
        return self.shape[2:]

    def flaw(self) -> str | None:
        """Why no network can have this output, or None."""
        if min(self.shape) < 1:
            return "the input size is too small for this layer"
        if math.prod(self.shape) > MAX_VALUES:
            return f"its output of shape {list(self.shape)} is above the limit of {MAX_VALUES} values"
        return None
