"""Code generation: the fused kernels that store lazy tensors, and the CUDA sources that NVRTC compiles."""

import math
import re
from collections.abc import Iterable
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.expressions import (
    Code,
    Index,
    Layout,
    Shape,
    Tensor,
    from_feature_map,
    from_row_major,
    literal,
    row_major_strides,
    unravel,
)
from jsk_dl_perception.engines.cuda.compiler.plan import (
    BLOCK_SIZE,
    MAX_SLICES,
    VECTOR_WIDTH,
    Buffer,
    ChannelSlice,
    Launch,
    Step,
    ceil_div,
    pad_channels,
)

NVRTC_OPTIONS = ("--std=c++17",)
_FLOAT32 = np.dtype(np.float32)
_C_TYPES = {"float16": "half_t", "float32": "float", "uint8": "unsigned char", "uint64": "unsigned long long"}
# The files of kernels/ are concatenated in this order, so each may use those before it.
_PLAN_FILES = (
    *("store.cuh", "request.cuh", "regions.cuh"),
    *("preprocess.cu", "conv.cu", "nms.cu", "gather.cu"),
)
#: These follow only in a plan that uses them, so that other models do not wait for them to compile.
OPTIONAL_FILES = (
    *("bicubic.cu", "oriented_nms.cu", "built_in_nms.cu", "masks.cu", "rank_keys.cuh", "top_k.cu", "proposals.cu"),
    *("matmul.cu", "rows.cuh", "tensor_cores.cuh", "attention.cuh"),
)


class KernelTemplate(NamedTuple):
    """The hand-written body of a generated kernel: a function of the target, some numbers, and a lambda."""

    function: str
    #: The lambda's parameters.
    index_parameters: str
    arguments: tuple[float, ...] = ()
    #: What the kernel's name starts with.
    name: str = "fused"
    block_size: int = BLOCK_SIZE


class Program:
    """A plan that is being built: its steps so far, and the kernels that were generated for them."""

    def __init__(self, precision: str) -> None:
        #: The type of feature maps and of convolutions' weights.
        self.dtype = np.dtype(np.float16 if precision == "fp16" else np.float32)
        self.steps: list[Step] = []
        # By the kernels' code, so that layers of one shape share a kernel.
        self._kernel_names: dict[str, str] = {}
        #: The optional files whose functions are called. Those whose kernels are launched need not be named.
        self.included: set[str] = set()
        self._operands: dict[Tensor | Buffer, Buffer] = {}

    def source(self) -> str:
        """Return the CUDA source of the hand-written kernels and the generated ones."""
        generated = [f'extern "C" __global__ void {name}{code}' for code, name in self._kernel_names.items()]
        launched = {step.kernel for step in self.steps if isinstance(step, Launch)}
        needed = [name for name in OPTIONAL_FILES if name in self.included or launched & set(_kernels_in(name))]
        return join_sources(_C_TYPES[self.dtype.name], [*_PLAN_FILES, *needed], generated)

    def new_feature_map(self, shape: Shape) -> Buffer:
        """Return a buffer for a feature map [N, C, H, W]."""
        images, channels, height, width = shape
        return Buffer(self.dtype, images * height * width * pad_channels(channels))

    def readable_slices(self, tensor: Tensor) -> tuple[ChannelSlice, ...]:
        """Return the slices from which our convolution kernels can read a tensor in place. Empty if they cannot."""
        readable = len(tensor.slices) <= MAX_SLICES and all(each.buffer.dtype == self.dtype for each in tensor.slices)
        return tensor.slices if readable else ()

    def store_feature_map(self, tensor: Tensor) -> Buffer:
        """Store a tensor [N, C, H, W] as a feature map, unless it is one. From then on its readers load it."""
        if tensor.feature_map and tensor.feature_map.dtype == self.dtype:
            return tensor.feature_map
        images, channels, height, width = tensor.shape
        buffer = self.new_feature_map(tensor.shape)
        code = Code()
        # The images lie one below the other.
        index = ("0", "c", "y", "x") if images == 1 else (f"y / {height}", "c", f"y % {height}", "x")
        value = code.read(tensor, index, tensor.vectorizable)
        code.add(f"return {value};")
        template = "store_nhwc_vectorized" if tensor.vectorizable else "store_nhwc"
        store = f"{template}<{channels}, {images * height}, {width}>"
        self.add_kernel(KernelTemplate(store, "int c, int y, int x"), code, buffer, buffer.count // VECTOR_WIDTH)
        # Changed in place, since the expressions that were built on it hold this very object.
        vars(tensor).update(vars(from_feature_map(buffer, tensor.shape)))
        return buffer

    def store_row_major(self, tensor: Tensor) -> Buffer:
        """Store a tensor as row-major float32, unless it is so stored. From then on its readers load it."""
        if tensor.row_major:
            return tensor.row_major
        if tensor.reshaped_from:
            buffer = self.store_row_major(tensor.reshaped_from)
        else:
            buffer = self._write_row_major(tensor, _FLOAT32)
        compute = tensor.emit
        stored = from_row_major(buffer, tensor.shape)

        def emit(code: Code, index: Index, vector: bool) -> str:
            # Earlier readers may still ask for eight channels at once, which are not neighbours in this layout.
            return compute(code, index, vector) if vector else stored.emit(code, index, vector)

        tensor.emit = emit
        tensor.cost = 1
        tensor.row_major = buffer
        tensor.layout = tensor.layout or stored.layout
        return buffer

    def store_operand(self, tensor: Tensor) -> Buffer:
        """Return a buffer that holds a tensor row-major, in the type of feature maps, for a kernel on tensor cores.

        Its other readers, such as a residual connection, still get it in FP32.
        """
        layout = tensor.layout
        if layout and layout.buffer.dtype == self.dtype and _fills_in_row_major_order(layout, tensor.shape):
            return layout.buffer
        key = tensor.row_major or tensor.reshaped_from or tensor
        if key not in self._operands:
            self._operands[key] = self._write_row_major(tensor.reshaped_from or tensor, self.dtype)
        return self._operands[key]

    def copy_to_host(self, tensor: Tensor) -> Buffer:
        """Write a tensor to host memory as row-major float32."""
        return self._write_row_major(tensor, _FLOAT32, on_host=True)

    def _write_row_major(self, tensor: Tensor, dtype: np.dtype[Any], on_host: bool = False) -> Buffer:
        buffer = Buffer(dtype, math.prod(tensor.shape), on_host=on_host)
        code = Code()
        value = code.read(tensor, unravel("i", tensor.shape))
        code.add(f"return {value};")
        template = KernelTemplate(f"store_row_major<{buffer.count}>", "int i")
        self.add_kernel(template, code, buffer, buffer.count)
        return buffer

    def add_kernel(self, template: KernelTemplate, code: Code, target: Buffer, threads: int) -> None:
        """Add a step whose kernel calls a template with `code` as its lambda, and writes `target`."""
        c_types = {"target": _C_TYPES[target.dtype.name]}
        for buffer in code.buffers:
            c_types[code.pointer(buffer)] = f"const {_C_TYPES[buffer.dtype.name]}"
        parameters = ", ".join(f"Batched<{c_type}> batch_{name}" for name, c_type in c_types.items())
        arguments = ", ".join(["target", *map(literal, template.arguments)])
        lines = [
            f"({parameters}) {{",
            *(f"  {c_type}* __restrict__ {name} = batch_{name};" for name, c_type in c_types.items()),
            f"  {template.function}({arguments}, [=]({template.index_parameters}) {{",
            *code.lines,
            "  });",
            "}\n",
        ]
        kernel = self._kernel_names.setdefault("\n".join(lines), f"{template.name}_{len(self._kernel_names)}")
        blocks = ceil_div(threads, template.block_size)
        self.steps.append(Launch(kernel, (target, *code.buffers), blocks, block_size=template.block_size))


def _fills_in_row_major_order(layout: Layout, shape: Shape) -> bool:
    strides = zip(shape, layout.strides, row_major_strides(shape), strict=True)
    is_ordered = all(size == 1 or stride == wanted for size, stride, wanted in strides)
    return is_ordered and layout.scale == 1 and layout.buffer.count == math.prod(shape)


def read_kernel_file(name: str) -> str:
    """Return the text of a file in kernels/."""
    return (files("jsk_dl_perception.engines.cuda") / "kernels" / name).read_text()


def _kernels_in(file_name: str) -> list[str]:
    return re.findall(r"__global__ void (?:__launch_bounds__\(\d+\)\s+)?(\w+)", read_kernel_file(file_name))


def join_sources(feature_type: str, file_names: Iterable[str], generated: Iterable[str]) -> str:
    """Return one source of the headers that every kernel needs, the named files and the generated kernels."""
    pieces = [
        read_kernel_file("half.cuh"),
        f"typedef {feature_type} feature_t;",
        *map(read_kernel_file, ("values.cuh", "im2col.cuh", *file_names)),
        *generated,
    ]
    return "\n".join(pieces)
