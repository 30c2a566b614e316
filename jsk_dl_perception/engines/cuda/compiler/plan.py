"""What the compiler yields: buffers and steps that say all about a frame's work, and need no GPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from jsk_dl_perception.graph.traversal import walk_nodes
from jsk_dl_perception.models.model import NmsRules

BLOCK = 256
# The length of `Convolution.parts` in kernels/patches.cuh.
MOST_PARTS = 8
# Enough for any cuDNN kernel.
_ALIGNMENT = 256
_TILE = 64


def padded(channels: int) -> int:
    """Channels rounded up to the multiple of 8 that tensor cores and 16-byte accesses need."""
    return -(-channels // 8) * 8


def tiles(count: int) -> int:
    """The blocks that kernels/convolve.cu and kernels/multiply.cu need along one side."""
    return -(-count // _TILE)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A run of device memory. One with `data` is a constant; one `on_host` is pinned memory that kernels write."""

    dtype: np.dtype[Any]
    count: int
    data: NDArray[Any] | None = None
    on_host: bool = False

    @classmethod
    def holding(cls, data: NDArray[Any]) -> "Buffer":
        """A constant."""
        return cls(data.dtype, data.size, np.ascontiguousarray(data))

    @property
    def size(self) -> int:
        """In bytes."""
        return self.count * self.dtype.itemsize

    @property
    def step(self) -> int:
        """The bytes from one frame's copy to the next frame's. All frames share a constant."""
        return 0 if self.data is not None else self.extent(1)

    def extent(self, frames: int) -> int:
        """The bytes that it takes in a batch."""
        return -(-self.size // _ALIGNMENT) * _ALIGNMENT * (1 if self.data is not None else frames)


@dataclass(frozen=True)
class Part:
    """Some channels of a feature map that has `pitch` of them, upsampled `shift` times by two."""

    buffer: Buffer
    first: int
    channels: int
    pitch: int
    shift: int = 0


@dataclass(frozen=True)
class Launch:
    """A kernel of the plan's source. Its arguments are the buffers, of which it writes the first, then the scalars."""

    kernel: str
    buffers: tuple[Buffer, ...]
    blocks: int
    scalars: tuple[int | float, ...] = ()
    block: int = BLOCK


@dataclass(frozen=True)
class ConvolutionShape:
    """All that sets one convolution's kernel apart from another's. Maps are (padded channels, height, width)."""

    source: tuple[int, int, int]
    target: tuple[int, int, int]
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    # Top, left, bottom, right.
    pads: tuple[int, ...]
    biased: bool
    # linear, relu, relu6, leaky or silu.
    activation: str = "linear"
    slope: float = 0.0


@dataclass(frozen=True)
class Convolution:
    """A dense convolution. One that is `for_cudnn` has a whole map as its source, and no residual."""

    shape: ConvolutionShape
    target: Buffer
    source: tuple[Part, ...]
    weights: Buffer
    bias: Buffer
    residual: Part | None
    for_cudnn: bool

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The target, and then all that it reads."""
        parts = (*self.source, self.residual) if self.residual else self.source
        return self.target, self.weights, self.bias, *(part.buffer for part in parts)


Step = Launch | Convolution


@dataclass(frozen=True)
class CpuSubgraph:
    """The part of a graph that is left to ONNX Runtime, and the float32 buffers that hold its inputs."""

    graph: onnx.ModelProto
    inputs: dict[str, Buffer]
    # The first operator that could not be lowered.
    first_op_type: str
    nms_rules: NmsRules
    # The names of the outputs after boxes and scores.
    extras: tuple[str, ...]

    @property
    def convolution_count(self) -> int:
        """How many convolutions it holds."""
        return sum(node.op_type == "Conv" for node in walk_nodes(self.graph.graph.node))

    @property
    def summary(self) -> str:
        """What it is, in words."""
        return (
            f"{len(list(walk_nodes(self.graph.graph.node)))} nodes, starting at a {self.first_op_type}, run on the CPU with "
            f"ONNX Runtime; {self.convolution_count} of them are convolutions"
        )

    @property
    def cause(self) -> str:  # TEMPORARY
        return self.first_op_type

    @property
    def convolutions(self) -> int:  # TEMPORARY
        return self.convolution_count


@dataclass(frozen=True)
class Plan:
    """From `request` and the frame that it points at, the steps fill `result`, or else the inputs of `tail`."""

    source: str
    steps: list[Step]
    request: Buffer
    result: Buffer
    cpu_subgraph: CpuSubgraph | None
    # The fields of a result, and the host buffer into which each extra output is gathered.
    result_dtype: np.dtype[np.void]
    extras: dict[str, Buffer]

    @property
    def tail(self) -> CpuSubgraph | None:  # TEMPORARY
        return self.cpu_subgraph
