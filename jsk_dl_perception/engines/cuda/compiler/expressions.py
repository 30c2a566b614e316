"""Lazy tensors, which are expressions from an index to a value, and the CUDA code that they emit.

Only dense convolutions, matrix products, attention, layer norm and top-k are kernels of their own. All else stays an
expression until one of those needs it in memory, so a bias, an activation, a residual, an upsampling and a
concatenation fuse into one kernel.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.cuda.compiler.plan import VECTOR_WIDTH, Buffer, ChannelSlice, pad_channels

Shape = tuple[int, ...]
#: One C expression for each axis.
Index = tuple[str, ...]
_MAX_FLOAT32 = 3.4e38


@dataclass(frozen=True)
class Layout:
    """Where a tensor's values lie in a buffer, for a kernel that reads them in place. It counts in values."""

    buffer: Buffer
    strides: Shape
    offset: int = 0
    #: What the stored values are still to be multiplied by.
    scale: float = 1.0


@dataclass(eq=False)
class Tensor:
    """A lazy tensor. Its axes are in ONNX's order, whatever its layout in memory."""

    shape: Shape
    #: `emit(code, index, vector)` adds any statements that it needs to `code`, and returns the C expression of the
    #: value at `index`. With `vector`, that is a float8 of eight channels, from a multiple of eight.
    emit: Callable[["Code", Index, bool], str]
    #: Whether `emit` may be asked for a vector.
    vectorizable: bool = False
    #: Roughly the work for one value. A load costs 1.
    cost: int = 1
    #: Set once it is in memory as a feature map: NHWC, with padded channels.
    feature_map: Buffer | None = None
    #: Set once it is in memory as row-major float32.
    row_major: Buffer | None = None
    #: Set if its channels, in order, lie in feature maps, from which a convolution can read them in place.
    slices: tuple[ChannelSlice, ...] = ()
    #: Set if it is in memory, or is a transposed, sliced or reshaped view of a tensor that is.
    layout: Layout | None = None
    #: The computed tensor of which it is only another shape. Storing that serves all its shapes.
    reshaped_from: "Tensor | None" = None

    def __post_init__(self) -> None:
        self.vectorizable = self.vectorizable and len(self.shape) == 4 and self.shape[1] % VECTOR_WIDTH == 0


class Code:
    """The statements of one generated kernel, and the buffers that they read."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.buffers: list[Buffer] = []
        # For each open block, the names of the values that it has computed.
        self._scopes: list[dict[object, str]] = [{}]
        self._name_count = 0

    def add(self, statement: str) -> None:
        """Append a statement."""
        self.lines.append("  " * (len(self._scopes) + 1) + statement)

    def pointer(self, buffer: Buffer) -> str:
        """Return the name of the kernel's argument that points at a buffer."""
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        return f"p{self.buffers.index(buffer)}"

    def variable(self, initial: str, vector: bool = False) -> str:
        """Declare a float or a float8 that later statements may change, and return its name."""
        name = self._new_name()
        self.add(f"{'float8' if vector else 'float'} {name} = {initial};")
        return name

    def integer(self, expression: str) -> str:
        """Return a name for an index expression. Equal expressions get one name, so that equal reads are found."""
        if expression.isalnum():
            return expression
        return self._compute_once(expression, "int", lambda: expression)

    def read(self, tensor: Tensor, index: Sequence[str], vector: bool = False) -> str:
        """Emit a tensor's value at an index, and return its name. An axis of size 1 is broadcast."""
        named = tuple("0" if size == 1 else self.integer(at) for size, at in zip(tensor.shape, index, strict=True))
        return self._compute_once((tensor, named, vector), "auto", lambda: tensor.emit(self, named, vector))

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Put the statements that are added meanwhile under an `if` or a `for`."""
        self.add(header + " {")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.add("}")

    @contextmanager
    def loop(self, count: int, unrolled: bool = False) -> Iterator[str]:
        """Repeat the statements that are added meanwhile, and yield the name of the counter, which starts at 0."""
        counter = self._new_name()
        plain = f"for (int {counter} = 0; {counter} < {count}; ++{counter})"
        with self.block(f"UNROLLED({counter}, {count})" if unrolled else plain):
            yield counter

    def _compute_once(self, key: object, c_type: str, emit: Callable[[], str]) -> str:
        """Return the name of a value, which is emitted unless an open block already has it."""
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        expression = emit()
        name = self._new_name()
        self.add(f"const {c_type} {name} = {expression};")
        self._scopes[-1][key] = name
        return name

    def _new_name(self) -> str:
        self._name_count += 1
        return f"v{self._name_count}"


def literal(value: float) -> str:
    """Return the C expression of a float32."""
    if not math.isfinite(value):
        return f"__uint_as_float({np.float32(value).view(np.uint32)}u)"
    single = np.float32(np.clip(value, -_MAX_FLOAT32, _MAX_FLOAT32))
    return f"{float(single)!r}f"


def with_axis(values: tuple[Any, ...], axis: int, value: object) -> tuple[Any, ...]:
    """Return an index or a shape with one axis replaced."""
    return *values[:axis], value, *values[axis + 1 :]


def row_major_strides(shape: Shape) -> Shape:
    """Return the strides of a contiguous tensor, in values."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(index: Sequence[str], strides: Shape) -> str:
    """Return the C expression of an index's offset."""
    terms = [at if stride == 1 else f"{at} * {stride}" for at, stride in zip(index, strides, strict=True) if at != "0"]
    return " + ".join(terms) or "0"


def unravel(offset: str, shape: Shape) -> Index:
    """Return the index at a row-major offset."""
    index = []
    for stride, size in zip(row_major_strides(shape), shape, strict=True):
        wraps = stride * size < math.prod(shape)
        index.append(f"{offset} / {stride} % {size}" if wraps else f"{offset} / {stride}")
    return tuple(index)


def from_feature_map(buffer: Buffer, shape: Shape) -> Tensor:
    """Return the tensor [N, C, H, W] that a buffer holds as NHWC, with padded channels."""
    _, channels, height, width = shape
    pitch = pad_channels(channels)
    whole = ChannelSlice(buffer, first_channel=0, channels=pitch, pitch=pitch)
    layout = Layout(buffer, strides=(height * width * pitch, 1, width * pitch, pitch))
    return Tensor(shape, _loader(layout), vectorizable=True, feature_map=buffer, slices=(whole,), layout=layout)


def from_row_major(buffer: Buffer, shape: Shape) -> Tensor:
    """Return the tensor that a buffer holds in row-major order."""
    layout = Layout(buffer, row_major_strides(shape))
    return Tensor(shape, _loader(layout), row_major=buffer if buffer.dtype == np.float32 else None, layout=layout)


def from_layout(layout: Layout, shape: Shape) -> Tensor:
    """Return the tensor that lies in memory in this way."""
    return Tensor(shape, _loader(layout), layout=layout)


def constant(value: NDArray[Any]) -> Tensor:
    """Return an array as a tensor. One number is written into the code, and more are kept in memory as float32."""
    if value.size == 1:
        return Tensor(value.shape, lambda *_: literal(value.item()), cost=0)
    if value.ndim == 4 and value.shape[0] == 1 and value.shape[1] % VECTOR_WIDTH == 0:
        return from_feature_map(Buffer.constant(value.transpose(0, 2, 3, 1).astype(np.float32)), value.shape)
    return from_row_major(Buffer.constant(value.astype(np.float32)), value.shape)


def address(code: Code, layout: Layout, index: Sequence[str]) -> str:
    """Return the C expression of a pointer to the value at an index."""
    return f"{code.pointer(layout.buffer)} + ({layout.offset} + {ravel(index, layout.strides)})"


def _loader(layout: Layout) -> Callable[[Code, Index, bool], str]:
    def emit(code: Code, index: Index, vector: bool) -> str:
        pointer = address(code, layout, index)
        value = f"load8({pointer})" if vector else f"to_float(*({pointer}))"
        return value if layout.scale == 1 else f"Mul({value}, {literal(layout.scale)})"

    return emit
