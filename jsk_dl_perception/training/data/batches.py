"""Batches that depend on nothing but the seed and how many images came before, so that a run resumes exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.images.encodings import Pixels
from jsk_dl_perception.training.data.augmentation import Augmentation
from jsk_dl_perception.training.data.examples import Example

# Keep the generators of a seed apart.
_ORDER, _SIZE, _VIEW = range(3)


@dataclass(frozen=True)
class Batch:
    """`pixels` is RGB [images, height, width, 3]. `objects` has each image's rows of x1, y1, x2, y2 and class."""

    pixels: Pixels
    objects: list[Array]

    @property
    def size(self) -> tuple[int, int]:
        """The canvas's width and height."""
        return self.pixels.shape[2], self.pixels.shape[1]


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> Array:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(count)


@dataclass(frozen=True)
class Batches:
    """Each epoch has an order of its own, and a batch may span two. `seen` counts the images before a batch."""

    examples: Sequence[Example]
    augmentation: Augmentation
    sizes: Sequence[tuple[int, int]]
    seed: int
    batch_size: int

    def shape(self, seen: int) -> tuple[int, ...]:
        """That of the batch's pixels."""
        # The largest come first, so that a lack of memory shows at once, and later steps fit in what they took.
        if seen // self.batch_size < len(self.sizes):
            width, height = sorted(self.sizes, reverse=True)[seen // self.batch_size]
        else:
            width, height = self.sizes[int(np.random.default_rng([self.seed, _SIZE, seen]).integers(len(self.sizes)))]
        return self.batch_size, height, width, 3

    def make(self, seen: int, memory: memoryview | None = None) -> Batch:
        """Its pixels are put at the start of `memory`, if that is given."""
        pixels: Pixels = np.ndarray(self.shape(seen), np.uint8, memory)
        return Batch(pixels, [self._view(seen + slot, canvas) for slot, canvas in enumerate(pixels)])

    def _view(self, seen: int, canvas: Pixels) -> Array:
        epoch, place = divmod(seen, len(self.examples))
        example = self.examples[_order(self.seed, epoch, len(self.examples))[place]]
        random = np.random.default_rng([self.seed, _VIEW, seen])
        return self.augmentation.view(random, example.pixels(), example.objects, canvas)
