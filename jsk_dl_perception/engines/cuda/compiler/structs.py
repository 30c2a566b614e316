"""The host's side of the C structs in which the kernels take their arguments."""

import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

from jsk_dl_perception.engines.cuda.compiler.plan import (
    BLOCK_SIZE,
    MAX_SLICES,
    PLAIN_TILE,
    Activation,
    Buffer,
    ChannelSlice,
    Convolution,
    Step,
    ceil_div,
)
from jsk_dl_perception.engines.cuda.compiler.tiles import DirectTile, Rectangle, Tile

#: The address of each buffer's first copy.
Addresses = Mapping[Buffer, int]

# kernels/values.cuh
_BATCHED = struct.Struct("=Qq")
# kernels/im2col.cuh
_CHANNEL_SLICE = struct.Struct("=Qq3i4x")
_FAST_DIVISOR = struct.Struct("=Ii")
_CONVOLUTION_NUMBERS = struct.Struct("=18i2fi4x")
# It ends after every channel, so it is never chosen, and its pitch of 0 turns a residual off.
_NO_SLICE = _CHANNEL_SLICE.pack(0, 0, 2**31 - 1, 0, 0)


class KernelCall(NamedTuple):
    """A kernel's launch for one frame. A batch has a row of this many blocks for each frame."""

    kernel: str
    blocks: int
    block_size: int
    #: The bytes of each argument.
    arguments: list[bytes]
    #: The dynamic shared memory of a block.
    shared_bytes: int = 0


def kernel_call(step: Step, addresses: Addresses, tile: Tile | None = None) -> KernelCall:
    """Return the launch that runs a step on our own kernels. A convolution without a tile takes the plain kernel."""
    if not isinstance(step, Convolution):
        buffers = [_pack_buffer(buffer, addresses) for buffer in step.buffers]
        scalars = [struct.pack("=f" if isinstance(value, float) else "=i", value) for value in step.scalars]
        return KernelCall(step.kernel, step.blocks, step.block_size, buffers + scalars)
    arguments = [_pack_convolution(step, addresses)]
    if tile:
        if isinstance(tile, DirectTile):
            arguments.append(_pack_rectangle(tile.rectangle(step.spec)))
        return KernelCall(tile.kernel, tile.blocks(step.spec), tile.block_size, arguments, tile.shared_bytes(step.spec))
    blocks = ceil_div(step.spec.output.channels, PLAIN_TILE) * ceil_div(step.spec.output_pixels, PLAIN_TILE)
    return KernelCall("conv_plain", blocks, BLOCK_SIZE, arguments)


def _pack_convolution(step: Convolution, addresses: Addresses) -> bytes:
    spec = step.spec
    slices = []
    start = 0
    for channel_slice in step.inputs:
        slices.append(_pack_slice(channel_slice, start, addresses))
        start += channel_slice.channels
    numbers = _CONVOLUTION_NUMBERS.pack(
        len(slices),
        *spec.input,
        *spec.output,
        spec.output_pixels,
        *spec.kernel_size,
        *spec.strides,
        *spec.dilations,
        *spec.pads[:2],
        spec.activation is Activation.SILU,
        spec.residual_first,
        1 if spec.activation is Activation.LINEAR else spec.negative_slope,
        6 if spec.activation is Activation.RELU6 else math.inf,
        spec.is_direct,
    )
    fields = [
        *slices,
        _NO_SLICE * (MAX_SLICES - len(slices)),
        _pack_slice(step.residual, 0, addresses) if step.residual else _NO_SLICE,
        _pack_buffer(step.output, addresses),
        struct.pack("=2Q", addresses[step.weights], addresses[step.bias]),
        _pack_divisor(spec.input.channels),
        _pack_divisor(spec.kernel_size[1]),
        _pack_divisor(spec.output.width),
        _pack_divisor(spec.output.height),
        numbers,
    ]
    return b"".join(fields)


def _pack_rectangle(rectangle: Rectangle) -> bytes:
    """Pack a `Rectangle` of kernels/conv_direct.cuh."""
    divisors = _pack_divisor(rectangle.width) + _pack_divisor(rectangle.patch_width)
    return divisors + struct.pack("=5i", *rectangle, rectangle.plane_size)


def _pack_buffer(buffer: Buffer, addresses: Addresses) -> bytes:
    return _BATCHED.pack(addresses[buffer], buffer.batch_stride)


def _pack_slice(channel_slice: ChannelSlice, start: int, addresses: Addresses) -> bytes:
    """Pack a slice that supplies the channels from `start` on of a convolution's input."""
    buffer = channel_slice.buffer
    address = addresses[buffer] + (channel_slice.first_channel - start) * buffer.dtype.itemsize
    end = start + channel_slice.channels
    return _CHANNEL_SLICE.pack(address, buffer.batch_stride, end, channel_slice.pitch, channel_slice.upsample_shift)


def _pack_divisor(divisor: int) -> bytes:
    """Pack Granlund and Montgomery's multiplier, which is exact for every dividend below 2**31."""
    shift = (divisor - 1).bit_length()
    return _FAST_DIVISOR.pack(ceil_div(1 << (31 + shift), divisor), shift)
