"""Which kernel runs a convolution. It goes by shapes and not by timing, so that two runs give the same boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jsk_dl_perception.engines.cuda.compiler.plan import ConvolutionShape

# cuDNN ships kernels that fuse these. It would compile any other fusion at every load, for seconds.
CUDNN_ACTIVATIONS = ("linear", "relu")
TILE_THREADS = 128
# On an H100, cuDNN gains more than fusing would where each value is a very long sum, or a long one in a large layer.
_VERY_LONG = 4096
_LONG = 1024
_MANY_PRODUCTS = 4e8


class Tile(NamedTuple):
    """The template arguments of kernels/convolve_tile.cuh."""

    pixels: int
    filters: int
    warps_across: int
    depth: int
    stages: int

    @property
    def kernel(self) -> str:
        """Its kernel's name."""
        return f"convolve_{self.pixels}_by_{self.filters}"

    def blocks(self, shape: ConvolutionShape) -> int:
        """How many cover one frame's target."""
        filters, height, width = shape.target
        return -(-height * width // self.pixels) * -(-filters // self.filters)


TILES = (Tile(32, 32, 2, 64, 4), Tile(64, 64, 2, 64, 3), Tile(128, 16, 1, 32, 3), Tile(128, 32, 1, 32, 3))


@dataclass(frozen=True)
class Hardware:
    """What a plan may use. `tiles` are our tensor-core kernels, which need FP16 and compute capability 8.0."""

    cudnn: bool = False
    tiles: bool = False
    processors: int = 1

    def prefers_cudnn(self, weights: Sequence[int], target: Sequence[int]) -> bool:
        """Whether cuDNN gets the convolution whose weights and target have these ONNX shapes."""
        length = math.prod(weights[1:])
        large = length >= (_LONG if length * math.prod(target) >= _MANY_PRODUCTS else _VERY_LONG)
        return self.cudnn and (large or not self.tiles)

    def tile_for(self, shape: ConvolutionShape, frames: int) -> Tile | None:
        """The tile that is expected to be the fastest, if tiles can be used."""
        return min(TILES, key=lambda tile: self._cost(tile, shape, frames)) if self.tiles else None

    def _cost(self, tile: Tile, shape: ConvolutionShape, frames: int) -> float:
        rounds = -(-tile.blocks(shape) * frames // self.processors)
        length = -(-shape.source[0] * math.prod(shape.taps) // tile.depth) * tile.depth
        # Products, patches and weights, weighted by a fit to the layers of five detectors on an H100.
        return rounds * length * (tile.pixels * tile.filters / 128 + tile.pixels + tile.filters / 2)
