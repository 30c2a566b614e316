"""Choose the kernel for a convolution: by a stored tuning, or else by rules that were fitted on an H100 and an H200.

Nothing is timed while a model loads, so two runs give the same boxes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from jsk_dl_perception.engines.cuda.compiler.plan import Activation, ConvolutionSpec, ceil_div, pad_channels
from jsk_dl_perception.engines.cuda.compiler.tiles import TILES, Tile
from jsk_dl_perception.engines.cuda.compiler.tuning import Tuning, layer_name, product_name

#: cuDNN ships kernels that fuse these. It would compile any other fusion at every load, for seconds.
CUDNN_ACTIVATIONS = (Activation.LINEAR, Activation.RELU)
# cuDNN is faster from these lengths of a sum: in any layer, in one whose activation it fuses, and in a large such one.
_LONG_SUM = 8192
_LONG_FUSED_SUM = 4096
_LONG_FUSED_SUM_IN_LARGE_LAYER = 1024
_LARGE_LAYER_PRODUCTS = 4e8

# A multiprocessor's nanoseconds, fitted to 148 layers of four detectors. The pairs are for `mma` and for `wgmma`.
_NS_PER_BYTE = 0.0082
_NS_PER_PRODUCT = (0.00041, 0.00018)
_NS_PER_OUTPUT = 0.093
# These are latencies, which the blocks that run side by side share.
_NS_PER_TERM = (2.34, 1.84)
_NS_PER_BLOCK = 350
_REGISTERS_PER_MULTIPROCESSOR = 65536


@dataclass(frozen=True)
class Hardware:
    """What a plan may use."""

    use_cudnn: bool = False
    #: Whether to use our tensor-core kernels, which need FP16 and compute capability 8.0.
    use_tiles: bool = False
    use_wgmma: bool = False
    multiprocessor_count: int = 1
    #: The most shared memory that one block may have. The default is the least among GPUs that run our tiles.
    shared_bytes: int = 99 << 10
    tuning: Tuning = field(default_factory=Tuning)

    def prefers_cudnn(
        self, weights_shape: Sequence[int], output_shape: Sequence[int], activation: Activation = Activation.LINEAR
    ) -> bool:
        """Return whether cuDNN should run the convolution that has these ONNX shapes, and this activation after it."""
        if not self.use_cudnn:
            return False
        filters, channels, *kernel_size = weights_shape
        pixels = math.prod(output_shape) // filters
        sum_length = pad_channels(channels) * math.prod(kernel_size)
        tuned = self.tuning.on_cudnn.get(product_name(pixels, sum_length, pad_channels(filters)))
        if tuned is not None:
            return tuned
        if not self.use_tiles:
            return True
        if activation not in CUDNN_ACTIVATIONS:
            return sum_length >= _LONG_SUM
        is_large = pixels * sum_length * filters >= _LARGE_LAYER_PRODUCTS
        return sum_length >= (_LONG_FUSED_SUM_IN_LARGE_LAYER if is_large else _LONG_FUSED_SUM)

    def usable_tiles(self, spec: ConvolutionSpec) -> list[Tile]:
        """Return the tiles that can run a convolution on this GPU. They all give the same result."""
        if not self.use_tiles:
            return []
        suitable = [tile for tile in TILES if tile.suits(spec) and (self.use_wgmma or not tile.uses_wgmma)]
        return [tile for tile in suitable if tile.shared_bytes(spec) <= self.shared_bytes]

    def best_tile(self, spec: ConvolutionSpec, batch_size: int) -> Tile | None:
        """Return the tile that is known or expected to be the fastest, or None if tiles cannot be used."""
        tiles = self.usable_tiles(spec)
        tuned = self.tuning.tiles.get(layer_name(spec), ())[batch_size - 1 : batch_size]
        candidates = [tile for tile in tiles if tile.kernel in tuned] or tiles
        return min(candidates, key=lambda tile: self._estimated_ns(tile, spec, batch_size), default=None)

    def _estimated_ns(self, tile: Tile, spec: ConvolutionSpec, batch_size: int) -> float:
        """Return the time of the multiprocessor that gets the most blocks."""
        blocks = ceil_div(tile.blocks(spec) * batch_size, self.multiprocessor_count)
        slabs = tile.slab_count(spec)
        terms = slabs * tile.slab_terms
        outputs = tile.pixels * tile.filters
        work = slabs * tile.slab_bytes(spec) * _NS_PER_BYTE
        work += outputs * (terms * _NS_PER_PRODUCT[tile.uses_wgmma] + _NS_PER_OUTPUT)
        latency = terms * _NS_PER_TERM[tile.uses_wgmma] + _NS_PER_BLOCK
        side_by_side = min(
            self.shared_bytes // tile.shared_bytes(spec), _REGISTERS_PER_MULTIPROCESSOR // tile.estimated_registers
        )
        return blocks * work + ceil_div(blocks, side_by_side) * latency
