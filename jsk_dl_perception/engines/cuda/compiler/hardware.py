"""Choose the kernel for a convolution. It goes by shapes and not by timing, so that two runs give the same boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jsk_dl_perception.engines.cuda.compiler.plan import Activation, ConvolutionSpec, ceil_div, round_up
from jsk_dl_perception.engines.cuda.compiler.program import join_sources

#: cuDNN ships kernels that fuse these. It would compile any other fusion at every load, for seconds.
CUDNN_ACTIVATIONS = (Activation.LINEAR, Activation.RELU)
#: The threads in a block of kernels/conv_tile.cuh.
TILE_BLOCK_SIZE = 128
# On an H100, cuDNN gains more than fusing would where each value is a very long sum, or a long one in a large layer.
_VERY_LONG_SUM = 4096
_LONG_SUM = 1024
_LARGE_LAYER_PRODUCTS = 4e8


class Tile(NamedTuple):
    """One variant of the tensor-core convolution: the template arguments of kernels/conv_tile.cuh."""

    pixels: int
    filters: int
    warp_columns: int
    depth: int
    stages: int

    @property
    def kernel(self) -> str:
        """The name of its kernel."""
        return f"conv_tile_{self.pixels}x{self.filters}"

    def blocks(self, spec: ConvolutionSpec) -> int:
        """Return how many blocks cover one frame's output."""
        return ceil_div(spec.output_pixels, self.pixels) * ceil_div(spec.output.channels, self.filters)


def tile_source(tile: Tile) -> str:
    """Return the source of a tensor-core kernel. It depends on no model, so all models share its compiled form."""
    signature = f'extern "C" __global__ void __launch_bounds__({TILE_BLOCK_SIZE}) {tile.kernel}(const Convolution c)'
    template_arguments = ", ".join(map(str, tile))
    return join_sources(
        "half_t", ("tensor_cores.cuh", "conv_tile.cuh"), [f"{signature} {{ conv_tile<{template_arguments}>(c); }}\n"]
    )


TILES = (
    Tile(pixels=32, filters=32, warp_columns=2, depth=64, stages=4),
    Tile(pixels=64, filters=64, warp_columns=2, depth=64, stages=3),
    Tile(pixels=128, filters=16, warp_columns=1, depth=32, stages=3),
    Tile(pixels=128, filters=32, warp_columns=1, depth=32, stages=3),
)


@dataclass(frozen=True)
class Hardware:
    """What a plan may use."""

    use_cudnn: bool = False
    #: Whether to use our tensor-core kernels, which need FP16 and compute capability 8.0.
    use_tiles: bool = False
    multiprocessor_count: int = 1

    def prefers_cudnn(self, weights_shape: Sequence[int], output_shape: Sequence[int]) -> bool:
        """Return whether cuDNN should run the convolution that has these ONNX shapes."""
        if not self.use_cudnn:
            return False
        if not self.use_tiles:
            return True
        sum_length = math.prod(weights_shape[1:])
        is_large = sum_length * math.prod(output_shape) >= _LARGE_LAYER_PRODUCTS
        return sum_length >= (_LONG_SUM if is_large else _VERY_LONG_SUM)

    def best_tile(self, spec: ConvolutionSpec, batch_size: int) -> Tile | None:
        """Return the tile that is expected to be the fastest, or None if tiles cannot be used."""
        if not self.use_tiles:
            return None
        return min(TILES, key=lambda tile: self._estimated_cost(tile, spec, batch_size))

    def _estimated_cost(self, tile: Tile, spec: ConvolutionSpec, batch_size: int) -> float:
        waves = ceil_div(tile.blocks(spec) * batch_size, self.multiprocessor_count)
        sum_length = round_up(spec.input.channels * math.prod(spec.kernel_size), tile.depth)
        # Products, input loads and weight loads, weighted by a fit to the layers of five detectors on an H100.
        return waves * sum_length * (tile.pixels * tile.filters / 128 + tile.pixels + tile.filters / 2)
