"""A step as a kernel's launch: its name, its grid, and the bytes of each argument."""

import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

from jsk_dl_perception.engines.cuda.compiler.hardware import TILE_THREADS, Tile
from jsk_dl_perception.engines.cuda.compiler.plan import BLOCK, MOST_PARTS, Buffer, Convolution, Part, Step, tiles

Addresses = Mapping[Buffer, int]
# Those of kernels/values.cuh and kernels/patches.cuh.
_FRAMES = struct.Struct("=Qq")
_PART = struct.Struct("=Qq3i4x")
_DIVISOR = struct.Struct("=Ii")
_NO_PART = _PART.pack(0, 0, 2**31 - 1, 0, 0)


class Call(NamedTuple):
    """A launch for one frame. A batch has a row of these blocks for each."""

    kernel: str
    blocks: int
    block: int
    arguments: list[bytes]


def call_of(step: Step, addresses: Addresses, tile: Tile | None = None) -> Call:
    """The step on our own kernels. A convolution without a tile takes the plain one."""
    if not isinstance(step, Convolution):
        buffers = [_FRAMES.pack(addresses[buffer], buffer.step) for buffer in step.buffers]
        scalars = [struct.pack("=f" if isinstance(value, float) else "=i", value) for value in step.scalars]
        return Call(step.kernel, step.blocks, step.block, buffers + scalars)
    filters, height, width = step.shape.target
    if tile:
        return Call(tile.kernel, tile.blocks(step.shape), TILE_THREADS, [_convolution(step, addresses)])
    return Call("convolve", tiles(filters) * tiles(height * width), BLOCK, [_convolution(step, addresses)])


def _convolution(step: Convolution, addresses: Addresses) -> bytes:
    def packed(part: Part, start: int) -> bytes:
        address = addresses[part.buffer] + (part.first - start) * part.buffer.dtype.itemsize
        return _PART.pack(address, part.buffer.step, start + part.channels, part.pitch, part.shift)

    shape = step.shape
    parts = []
    start = 0
    for part in step.source:
        parts.append(packed(part, start))
        start += part.channels
    geometry = *shape.source, *shape.target, *shape.taps, *shape.strides, *shape.dilations, *shape.pads[:2]
    slope = 1 if shape.activation == "linear" else shape.slope
    ceiling = 6 if shape.activation == "relu6" else math.inf
    return b"".join(
        [
            *parts,
            _NO_PART * (MOST_PARTS - len(parts)),
            packed(step.residual, 0) if step.residual else _NO_PART,
            _FRAMES.pack(addresses[step.target], step.target.step),
            struct.pack("=2Q", addresses[step.weights], addresses[step.bias]),
            *map(_divisor, (shape.source[0], shape.taps[1], shape.target[2])),
            struct.pack("=16i2f", len(parts), *geometry, shape.activation == "silu", slope, ceiling),
        ]
    )


def _divisor(number: int) -> bytes:
    """Granlund and Montgomery's multiplier, which is exact for every dividend below 2**31."""
    shift = (number - 1).bit_length()
    return _DIVISOR.pack(-(-(1 << (31 + shift)) // number), shift)
