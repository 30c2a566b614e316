"""Batches that depend on nothing but the seed and how many images came before, so that a run resumes exactly."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ...evaluation.metrics.overlap import Array
from ...images.encodings import Pixels
from .augmentation import Augmentation
from .examples import Example

_AHEAD, _LEAST_THREADS, _PIXELS_A_THREAD = 3, 4, 200_000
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


def loading_threads(examples: Sequence[Example], most: int) -> int:
    """More threads would only take the GIL from the one that feeds the GPU, unless they spend their time decoding."""
    pixels = sum(width * height for width, height in (each.size for each in examples)) // len(examples)
    return min(most, max(_LEAST_THREADS, pixels // _PIXELS_A_THREAD))


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> Array:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(count)


@dataclass(frozen=True)
class Batches:
    """Threads make them: OpenCV frees the GIL, and processes would need more /dev/shm than a container has."""

    examples: Sequence[Example]
    augmentation: Augmentation
    sizes: Sequence[tuple[int, int]]
    seed: int
    batch_size: int

    def starting_at(self, seen: int, pool: Executor) -> Iterator[Batch]:
        """Without end. Each epoch has an order of its own, and a batch may span two."""
        waiting = deque[tuple[Pixels, list[Future[Array]]]]()
        while True:
            width, height = self._size(seen)
            pixels = np.empty((self.batch_size, height, width, 3), np.uint8)
            waiting.append((pixels, [pool.submit(self._view, seen + slot, each) for slot, each in enumerate(pixels)]))
            seen += self.batch_size
            if len(waiting) > _AHEAD:
                pixels, views = waiting.popleft()
                yield Batch(pixels, [view.result() for view in views])

    def _size(self, seen: int) -> tuple[int, int]:
        # The largest come first, so that a lack of memory shows at once, and later steps fit in what they took.
        if seen // self.batch_size < len(self.sizes):
            return sorted(self.sizes, reverse=True)[seen // self.batch_size]
        return self.sizes[int(np.random.default_rng([self.seed, _SIZE, seen]).integers(len(self.sizes)))]

    def _view(self, seen: int, canvas: Pixels) -> Array:
        epoch, place = divmod(seen, len(self.examples))
        example = self.examples[_order(self.seed, epoch, len(self.examples))[place]]
        random = np.random.default_rng([self.seed, _VIEW, seen])
        return self.augmentation.view(random, example.pixels(), example.objects, canvas)
