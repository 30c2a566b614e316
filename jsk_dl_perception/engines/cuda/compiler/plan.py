"""The execution plan that the compiler yields: the buffers and steps of one frame's work, described without a GPU."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from jsk_dl_perception.graph.ir import walk_nodes

#: The threads in a block, unless a step says otherwise.
BLOCK_SIZE = 256
#: The channels in one 16-byte access, which is also the multiple that tensor cores need.
VECTOR_WIDTH = 8
#: The same as in kernels/im2col.cuh.
MAX_SLICES = 8
#: The outputs along each side of a block of kernels/conv.cu.
PLAIN_TILE = 64
#: The channels, and the filters, in a block of the weights that kernels/conv_direct.cuh reads.
WEIGHT_BLOCK = 16
#: In bytes. It is enough for any cuDNN kernel.
ALIGNMENT = 256


def ceil_div(dividend: int, divisor: int) -> int:
    """Return the quotient, rounded up."""
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    """Return the first multiple that is not below the number."""
    return ceil_div(number, multiple) * multiple


def pad_channels(channels: int) -> int:
    """Return how many channels a feature map with this many has in memory."""
    return round_up(channels, VECTOR_WIDTH)


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array of `count` values in device memory, of which each frame of a batch has its own copy."""

    dtype: np.dtype[Any]
    count: int
    #: The values of a constant, which all frames share.
    data: NDArray[Any] | None = None
    #: Whether it lies in pinned host memory instead, which kernels write directly.
    on_host: bool = False

    @classmethod
    def constant(cls, data: NDArray[Any]) -> "Buffer":
        """Return a buffer that holds the array."""
        return cls(data.dtype, data.size, np.ascontiguousarray(data))

    @property
    def size(self) -> int:
        """The bytes of one copy."""
        return self.count * self.dtype.itemsize

    @cached_property
    def batch_stride(self) -> int:
        """The bytes from one frame's copy to the next frame's."""
        return round_up(self.size, ALIGNMENT) if self.data is None else 0

    def allocation_size(self, batch_size: int) -> int:
        """Return the bytes that it takes in a batch."""
        copies = batch_size if self.data is None else 1
        return round_up(self.size, ALIGNMENT) * copies


@dataclass(frozen=True)
class ChannelSlice:
    """A range of the channels of an NHWC feature map, which a convolution reads in place."""

    buffer: Buffer
    first_channel: int
    channels: int
    #: The channels of the whole feature map.
    pitch: int
    #: How many times it is upsampled by two as it is read.
    upsample_shift: int = 0


@dataclass(frozen=True)
class Launch:
    """A step that launches a kernel of the plan's source.

    The kernel's arguments are the buffers, of which it writes the first, and then the scalars.
    """

    kernel: str
    buffers: tuple[Buffer, ...]
    blocks: int
    scalars: tuple[int | float, ...] = ()
    block_size: int = BLOCK_SIZE


class Activation(Enum):
    """The activations that can be fused into a convolution."""

    LINEAR = auto()
    RELU = auto()
    RELU6 = auto()
    LEAKY_RELU = auto()
    SILU = auto()


class MapShape(NamedTuple):
    """The shape of a feature map in memory, whose channels are padded."""

    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class ConvolutionSpec:
    """All that sets one convolution's kernel apart from another's."""

    input: MapShape
    output: MapShape
    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    #: Top, left, bottom, right.
    pads: tuple[int, ...]
    has_bias: bool
    activation: Activation = Activation.LINEAR
    negative_slope: float = 0.0
    #: Whether it adds a residual before the activation, as in a ResNet. Any other residual is added after it.
    residual_first: bool = False
    #: How many feature maps one frame has. An R-CNN's head has one for each region.
    images: int = 1
    #: Whether it is for the direct kernel, and so has its weights in the blocked layout of kernels/im2col.cuh.
    is_direct: bool = False

    @property
    def sum_length(self) -> int:
        """The products that add up to one value of the output."""
        return self.input.channels * math.prod(self.kernel_size)

    @property
    def output_pixels(self) -> int:
        """The pixels of one frame's output."""
        return self.images * self.output.height * self.output.width


@dataclass(frozen=True)
class Convolution:
    """A step that runs a dense convolution, whose input is the concatenation of `inputs`."""

    spec: ConvolutionSpec
    output: Buffer
    inputs: tuple[ChannelSlice, ...]
    weights: Buffer
    bias: Buffer
    residual: ChannelSlice | None
    #: Whether it is meant for cuDNN. The input of such a step is one whole feature map, and so is any residual.
    for_cudnn: bool

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The buffer that it writes, and then all that it reads."""
        slices = (*self.inputs, self.residual) if self.residual else self.inputs
        return self.output, self.weights, self.bias, *(each.buffer for each in slices)


Step = Launch | Convolution


class MaskOutputs(NamedTuple):
    """The host buffers that kernels/masks.cu writes."""

    #: A `MaskWindows`.
    windows: Buffer
    #: One page of the packed masks. The request says which.
    page: Buffer


@dataclass(frozen=True)
class GpuOutputs:
    """The host buffers into which the last steps gather the detections."""

    #: A `Result` of kernels/request.cuh.
    detections: Buffer
    #: The head's extra outputs, by name.
    extras: dict[str, Buffer]
    #: The fields of one detection, with its extras.
    dtype: np.dtype[np.void]
    masks: MaskOutputs | None = None


@dataclass(frozen=True)
class CpuSubgraph:
    """The part of a graph that is left to ONNX Runtime. NMS then runs on the CPU too."""

    model: onnx.ModelProto
    #: The float32 host buffer of each input, by name.
    inputs: dict[str, Buffer]
    #: The first operator that could not be lowered.
    first_op_type: str

    @property
    def convolution_count(self) -> int:
        """How many convolutions it holds."""
        return sum(node.op_type == "Conv" for node in walk_nodes(self.model.graph.node))

    @property
    def summary(self) -> str:
        """A description for the user."""
        node_count = len(list(walk_nodes(self.model.graph.node)))
        return (
            f"{node_count} nodes, starting at a {self.first_op_type}, run on the CPU with ONNX Runtime; "
            f"{self.convolution_count} of them are convolutions"
        )


@dataclass(frozen=True)
class Plan:
    """The steps that turn `request`, and the frame that it points at, into `outputs`."""

    #: The CUDA source of the kernels that the steps launch.
    source: str
    steps: list[Step]
    #: A `Request` of kernels/request.cuh.
    request: Buffer
    #: The detections, or the inputs of the nodes that the GPU cannot run.
    outputs: GpuOutputs | CpuSubgraph

    @property
    def cpu_subgraph(self) -> CpuSubgraph | None:
        """What is left to the CPU, if anything."""
        return self.outputs if isinstance(self.outputs, CpuSubgraph) else None

    @property
    def buffers(self) -> list[Buffer]:
        """Every buffer of the steps, in the order of first use."""
        return list(dict.fromkeys(buffer for step in self.steps for buffer in step.buffers))

    @property
    def convolutions(self) -> list[Convolution]:
        """The steps that are dense convolutions."""
        return [step for step in self.steps if isinstance(step, Convolution)]
