"""The variants of our tensor-core convolutions, which differ in the tile of the output that one block computes."""

from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass
from functools import cache, cached_property
from typing import ClassVar, NamedTuple

from jsk_dl_perception.engines.cuda.compiler.plan import WEIGHT_BLOCK, ConvolutionSpec, ceil_div, round_up
from jsk_dl_perception.engines.cuda.compiler.program import join_sources

_WARP_SIZE = 32
_HALF_BYTES = 2
#: NVRTC compiles `wgmma` only for this target. It must come before CuPy's own, since the first one counts.
WGMMA_OPTION = "--gpu-architecture=sm_90a"
# `ldmatrix` reads this many pixels at once, and is slower unless they are neighbours.
_PIXELS_PER_READ = 8
_MAX_SUMS_FOR_TWO_BLOCKS = 48


class Rectangle(NamedTuple):
    """The pixels of a block of kernels/conv_direct.cuh, and the patch of the input under them."""

    width: int
    height: int
    patch_width: int
    patch_height: int

    @property
    def plane_size(self) -> int:
        """The room for the patch's pixels. The extra four put two planes into different banks of shared memory."""
        return round_up(self.patch_width * self.patch_height, _PIXELS_PER_READ) + 4

    def count_in(self, width: int, height: int) -> int:
        """Return how many cover an output of this size."""
        return ceil_div(width, self.width) * ceil_div(height, self.height)


@dataclass(frozen=True)
class Tile(ABC):
    """One variant of a kernel. The fields are its template's arguments."""

    #: The name of that template, and of its file in kernels/.
    template: ClassVar[str]
    #: The types of the kernel's arguments.
    parameter_types: ClassVar[tuple[str, ...]]

    pixels: int
    filters: int
    warp_rows: int
    warp_columns: int
    stages: int
    #: 1 if it multiplies with `wgmma`, which only compute capability 9.0 has.
    uses_wgmma: int

    @cached_property
    def kernel(self) -> str:
        """The name of its kernel."""
        return "_".join(map(str, (self.template, *astuple(self))))

    @property
    def block_size(self) -> int:
        """The threads in a block."""
        return _WARP_SIZE * self.warp_rows * self.warp_columns

    @property
    def estimated_registers(self) -> int:
        """About how many registers a block takes: for the sums, the fragments and the addresses."""
        return min(60 * self.block_size + self.pixels * self.filters * 3 // 2, 255 * self.block_size)

    @property
    @abstractmethod
    def slab_terms(self) -> int:
        """The terms that one run of the main loop adds to each sum."""

    @abstractmethod
    def suits(self, spec: ConvolutionSpec) -> bool:
        """Return whether it can run a convolution."""

    @abstractmethod
    def pixel_tiles(self, spec: ConvolutionSpec) -> int:
        """Return how many tiles cover the pixels of one frame's output."""

    @abstractmethod
    def slab_count(self, spec: ConvolutionSpec) -> int:
        """Return how many times a block's main loop runs."""

    @abstractmethod
    def slab_bytes(self, spec: ConvolutionSpec) -> int:
        """Return the bytes of inputs and weights that a block copies each time."""

    def blocks(self, spec: ConvolutionSpec) -> int:
        """Return how many blocks cover one frame's output."""
        return self.pixel_tiles(spec) * ceil_div(spec.output.channels, self.filters)

    def shared_bytes(self, spec: ConvolutionSpec) -> int:
        """Return the shared memory of a block."""
        return min(self.stages, self.slab_count(spec)) * self.slab_bytes(spec)

    def source(self) -> str:
        """Return the source of its kernel. It depends on no model, so all models share its compiled form."""
        parameters = ", ".join(f"const {name} {name.lower()}" for name in self.parameter_types)
        call = f"{self.template}<{', '.join(map(str, astuple(self)))}>({', '.join(self.parameter_types).lower()})"
        # Room for two blocks keeps the compiler from saving registers at the cost of latency. More sums would spill.
        min_blocks = 2 if self.pixels * self.filters <= _MAX_SUMS_FOR_TWO_BLOCKS * self.block_size else 1
        bounds = f"__launch_bounds__({self.block_size}, {min_blocks})"
        kernel = f'extern "C" __global__ void {bounds} {self.kernel}({parameters}) {{ {call}; }}\n'
        source = join_sources("half_t", ("tensor_cores.cuh", "conv_sums.cuh", f"{self.template}.cuh"), [kernel])
        return _wgmma_source(self.filters) + source if self.uses_wgmma else source


@dataclass(frozen=True)
class Im2colTile(Tile):
    """A variant of the kernel for any dense convolution."""

    template = "conv_im2col"
    parameter_types = ("Convolution",)

    depth: int

    @property
    def slab_terms(self) -> int:
        return self.depth

    def suits(self, spec: ConvolutionSpec) -> bool:
        return not spec.is_direct

    def pixel_tiles(self, spec: ConvolutionSpec) -> int:
        return ceil_div(spec.output_pixels, self.pixels)

    def slab_count(self, spec: ConvolutionSpec) -> int:
        return ceil_div(spec.sum_length, self.depth)

    def slab_bytes(self, spec: ConvolutionSpec) -> int:
        return (self.pixels + self.filters) * self.depth * _HALF_BYTES


@dataclass(frozen=True)
class DirectTile(Tile):
    """A variant of the kernel for 3x3 convolutions."""

    template = "conv_direct"
    parameter_types = ("Convolution", "Rectangle")

    stride: int

    @property
    def slab_terms(self) -> int:
        return 9 * WEIGHT_BLOCK

    def rectangle(self, spec: ConvolutionSpec) -> Rectangle:
        """Return the shape of its blocks for a convolution."""
        return _best_rectangle(self.pixels, spec.output.width, spec.output.height, self.stride)

    def suits(self, spec: ConvolutionSpec) -> bool:
        return spec.is_direct and spec.strides[0] == self.stride

    def pixel_tiles(self, spec: ConvolutionSpec) -> int:
        return spec.images * self.rectangle(spec).count_in(spec.output.width, spec.output.height)

    def slab_count(self, spec: ConvolutionSpec) -> int:
        return ceil_div(spec.input.channels, WEIGHT_BLOCK)

    def slab_bytes(self, spec: ConvolutionSpec) -> int:
        return (self.filters * self.slab_terms + self.rectangle(spec).plane_size * WEIGHT_BLOCK) * _HALF_BYTES


# Of 80 that were timed, these come within 4% of the best. Each further one would lengthen a first load.
TILES = (
    # Pixels, filters, the warps' rows and columns, stages, wgmma, depth.
    Im2colTile(32, 64, 2, 2, 4, 0, 64),
    Im2colTile(64, 64, 2, 2, 3, 0, 64),
    Im2colTile(128, 32, 4, 1, 3, 0, 32),
    Im2colTile(128, 128, 2, 2, 3, 0, 64),
    Im2colTile(64, 80, 4, 1, 4, 1, 64),
    Im2colTile(64, 128, 4, 1, 4, 1, 64),
    Im2colTile(64, 192, 4, 1, 3, 1, 64),
    Im2colTile(128, 128, 4, 1, 3, 1, 64),
    # The same, with the stride last.
    DirectTile(32, 32, 2, 2, 6, 0, 1),
    DirectTile(128, 16, 4, 1, 3, 0, 1),
    DirectTile(128, 32, 4, 1, 4, 0, 1),
    DirectTile(128, 48, 4, 1, 3, 0, 1),
    DirectTile(160, 64, 2, 2, 3, 0, 1),
    DirectTile(256, 64, 4, 1, 3, 0, 1),
    DirectTile(64, 32, 4, 1, 5, 1, 1),
    DirectTile(64, 64, 4, 1, 4, 1, 1),
    DirectTile(64, 96, 4, 1, 3, 1, 1),
    DirectTile(128, 80, 8, 1, 3, 1, 1),
    DirectTile(128, 96, 8, 1, 3, 1, 1),
    DirectTile(128, 160, 8, 1, 3, 1, 1),
    DirectTile(32, 32, 2, 2, 5, 0, 2),
    DirectTile(128, 64, 2, 2, 2, 0, 2),
    DirectTile(128, 96, 2, 2, 2, 0, 2),
    DirectTile(64, 64, 4, 1, 3, 1, 2),
    DirectTile(64, 128, 4, 1, 2, 1, 2),
    DirectTile(128, 160, 8, 1, 3, 1, 2),
)


def _wgmma_source(filters: int) -> str:
    """Return the function that starts to add to a thread's sums the product of a fragment and this many filters."""
    count = filters // 2
    sums = ", ".join(f"%{index}" for index in range(count))
    fragment = ", ".join(f"%{index}" for index in range(count, count + 4))
    outputs = ", ".join(f'"+f"(sums[{index // 8}][{index // 4 % 2}][{index % 4}])' for index in range(count))
    return f"""#ifdef __CUDA_ARCH__
__device__ inline void wgmma(float (&sums)[{filters // 16}][2][4], const unsigned (&a)[4], unsigned long long b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{filters}k16.f32.f16.f16 "
               "{{{sums}}}, {{{fragment}}}, %{count + 4}, 1, 1, 1, 0;"
               : {outputs}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}
#endif
"""


@cache
def _best_rectangle(pixels: int, output_width: int, output_height: int, stride: int) -> Rectangle:
    """Return the rectangle of at most this many pixels that takes the fewest blocks, and then the least reading."""
    # The same as in kernels/conv_direct.cuh.
    max_patch_size = (stride**2 + 1) * pixels

    def of_width(width: int) -> Rectangle:
        patch_width = (width - 1) * stride + 3
        max_height = min(pixels // width, (max_patch_size // patch_width - 3) // stride + 1)
        height = ceil_div(output_height, ceil_div(output_height, max_height))
        return Rectangle(width, height, patch_width, (height - 1) * stride + 3)

    def cost(rectangle: Rectangle) -> float:
        is_ragged = rectangle.width % _PIXELS_PER_READ > 0
        block_cost = pixels * (1.1 if is_ragged else 1) + rectangle.plane_size / stride**2 / 4
        return rectangle.count_in(output_width, output_height) * block_cost

    return min(map(of_width, range(1, min(pixels // 2, output_width) + 1)), key=cost)
