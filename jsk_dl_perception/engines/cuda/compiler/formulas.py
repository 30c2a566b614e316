"""Tensors as formulas from an index to a value, and the CUDA code that a formula writes.

Only dense convolutions and matrix products are kernels of their own. All else stays a formula until one of those
needs it in memory, so a bias, an activation, a residual, an upsampling and a concatenation become one kernel.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.cuda.compiler.plan import Buffer, Part, padded

Shape = tuple[int, ...]
# One C expression for each axis.
Index = tuple[str, ...]


@dataclass(eq=False)
class Tensor:
    """A tensor in ONNX's axis order, whatever its layout in memory.

    `formula(code, index, wide)` gives a C expression. A tensor that is `wide` can give eight channels at once,
    from a multiple of eight. `cost` is roughly the work for one value.
    """

    shape: Shape
    formula: Callable[["Code", Index, bool], str]
    wide: bool = False
    cost: int = 1
    # Set once the tensor is in memory as a feature map: NHWC, with padded channels.
    feature_map: Buffer | None = None
    # Set once it is in memory as row-major float32.
    flat: Buffer | None = None
    # Set where its channels, in order, lie in feature maps, from which a convolution can read them.
    parts: tuple[Part, ...] = ()

    def __post_init__(self) -> None:
        self.wide = self.wide and len(self.shape) == 4 and self.shape[1] % 8 == 0


class Code:
    """The body of one kernel's formula, and the buffers that it reads."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.buffers: list[Buffer] = []
        self._scopes: list[dict[object, str]] = [{}]
        self._names = 0

    def pointer(self, buffer: Buffer) -> str:
        """The name of the argument that points at a buffer."""
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        return f"p{self.buffers.index(buffer)}"

    def add(self, line: str) -> None:
        """Append a statement."""
        self.lines.append("  " * (len(self._scopes) + 1) + line)

    def name(self) -> str:
        """A name that is not yet in use."""
        self._names += 1
        return f"v{self._names}"

    def variable(self, wide: bool, initial: str) -> str:
        """Declare a value that later statements change."""
        name = self.name()
        self.add(f"{'float8' if wide else 'float'} {name} = {initial};")
        return name

    def integer(self, expression: str) -> str:
        """Name an index expression. Equal expressions get one name, so that equal reads are found."""
        if expression.isalnum():
            return expression
        return self._once(expression, lambda: expression, "int")

    def read(self, tensor: Tensor, index: Sequence[str], wide: bool = False) -> str:
        """The name of the tensor's value at an index."""
        at = tuple("0" if size == 1 else self.integer(part) for size, part in zip(tensor.shape, index, strict=True))
        return self._once((tensor, at, wide), lambda: tensor.formula(self, at, wide), "auto")

    def _once(self, key: object, write: Callable[[], str], kind: str) -> str:
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        expression = write()
        name = self.name()
        self.add(f"const {kind} {name} = {expression};")
        self._scopes[-1][key] = name
        return name

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        """Statements under an `if` or a `for`."""
        self.add(head + " {")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.add("}")

    @contextmanager
    def loop(self, count: int) -> Iterator[str]:
        """Statements that run for each value of a counter from 0."""
        counter = self.name()
        with self.block(f"for (int {counter} = 0; {counter} < {count}; ++{counter})"):
            yield counter


def literal(value: float) -> str:
    """A float32 in C."""
    single = np.float32(np.clip(value, -3.4e38, 3.4e38) if math.isfinite(value) else value)
    return f"{float(single)!r}f" if math.isfinite(single) else f"__uint_as_float({single.view(np.uint32)}u)"


def row_major(shape: Shape) -> Shape:
    """The strides of a packed tensor."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def offset(index: Sequence[str], strides: Shape) -> str:
    """The C expression for an index's position."""
    terms = [
        part if step == 1 else f"{part} * {step}" for part, step in zip(index, strides, strict=True) if part != "0"
    ]
    return " + ".join(terms) or "0"


def unravel(position: str, shape: Shape) -> Index:
    """The index at a row-major position."""
    steps = zip(row_major(shape), shape, strict=True)
    return tuple(
        f"{position} / {step}" + (f" % {size}" if step * size < math.prod(shape) else "") for step, size in steps
    )


def in_memory(buffer: Buffer, shape: Shape, is_map: bool) -> Tensor:
    """The tensor that a buffer holds."""
    strides = (0, 1, shape[3] * padded(shape[1]), padded(shape[1])) if is_map else row_major(shape)

    def load(code: Code, index: Index, wide: bool) -> str:
        pointer = code.pointer(buffer)
        position = offset(index, strides)
        return f"load8({pointer} + {position})" if wide else f"widen({pointer}[{position}])"

    is_flat = not is_map and buffer.dtype == np.float32
    parts = (Part(buffer, 0, padded(shape[1]), padded(shape[1])),) if is_map else ()
    return Tensor(shape, load, is_map, 1, buffer if is_map else None, buffer if is_flat else None, parts)


def constant(value: NDArray[Any]) -> Tensor:
    """A constant. One number is written into the code, and more are kept as float32."""
    if value.size == 1:
        return Tensor(value.shape, lambda *_: literal(value.item()), cost=0)
    is_map = value.ndim == 4 and value.shape[0] == 1 and value.shape[1] % 8 == 0
    data = (value.transpose(0, 2, 3, 1) if is_map else value).astype(np.float32)
    return in_memory(Buffer.holding(data), value.shape, is_map)
