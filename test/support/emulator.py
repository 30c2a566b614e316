"""Run a plan's real kernels on the CPU, compiled by g++, in the plan's own memory layout."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from jsk_dl_perception.engines import cuda
from jsk_dl_perception.engines.cuda.compiler.hardware import CUDNN_ACTIVATIONS, Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.plan import ALIGNMENT, Activation, Convolution
from jsk_dl_perception.engines.cuda.compiler.program import OPTIONAL_FILES, Program, read_kernel_file
from jsk_dl_perception.engines.cuda.compiler.results import (
    NO_PROMPTS,
    PromptsOnDevice,
    read_results,
    whole_of,
    write_request,
)
from jsk_dl_perception.engines.cuda.compiler.schedule import assign_streams, plan_memory
from jsk_dl_perception.engines.cuda.compiler.structs import kernel_call
from jsk_dl_perception.engines.cuda.runtime.cpu_subgraph import CpuSubgraphRunner

KERNEL_FILES = list(Path(cuda.__file__).with_name("kernels").iterdir())
KERNELS_WITH_BARRIERS = (
    *("conv_", "matmul", "proposals_sort", "proposals_suppress", "nms_suppress", "place_"),
    *("attention_", "layer_norm_", "reduce_rows_", "top_k_sort"),
)
GXX_FLAGS = [
    *("-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", "-pipe"),
    # These keep one library's kernels and state apart from another's.
    *("-fno-gnu-unique", "-Wl,-Bsymbolic"),
    # A fortified _longjmp refuses to jump to a coroutine's stack.
    "-U_FORTIFY_SOURCE",
]
# For a plan with fewer values than this, optimising its kernels takes longer than it saves.
MIN_VALUES_TO_OPTIMISE = 5_000_000
# No kernel may write here, past the shared memory that its launch asks for.
SHARED_GUARD_BYTES = 1 << 18


def hand_written_source(precision):
    """Return the source of all the kernels that a plan may have, but for the generated ones."""
    return "\n".join([Program(precision).source(), *map(read_kernel_file, OPTIONAL_FILES)])


def without_hand_written_kernels(source):
    """Return a plan's source with only the headers and the generated kernels."""
    for path in KERNEL_FILES:
        if path.suffix == ".cu":
            source = source.replace(path.read_text(), "")
    return source


@cache
def compile_kernels(source, optimise=True):
    """Compile CUDA source for the CPU. Return, by kernel name, the library that holds it."""
    text = Path(__file__).with_name("cuda_on_cpu.h").read_text()
    text += source.replace(read_kernel_file("half.cuh"), "").replace(read_kernel_file("tensor_cores.cuh"), "")
    signatures = re.findall(r"__global__ void (?:__launch_bounds__\([\d, ]+\)\s+)?(\w+)\((.*?)\)", source, re.DOTALL)
    for name, parameters in signatures:
        arguments = ", ".join(f"a[{index}]" for index in range(parameters.count(",") + 1))
        text += f'extern "C" void call_{name}(const Argument* a) {{ {name}({arguments}); }}\n'
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *GXX_FLAGS, "-O1" if optimise else "-O0", "-x", "c++", "-", "-o", f"{folder}/kernels.so"]
        subprocess.run(command, input=text.encode(), check=True)
        library = ctypes.CDLL(f"{folder}/kernels.so")
    return {name: library for name, _ in signatures}


def uninitialised(size):
    """Return aligned bytes that are NaN in both precisions, so that a read before the first write shows."""
    memory = np.full(size + ALIGNMENT, 0xFF, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


def address_of(array):
    return ctypes.c_void_p(array.ctypes.data)


def latest_first(assignments):
    """Return the order of steps that is furthest from the plan's among those that its streams and waits allow."""
    queues = {}
    for index, assignment in enumerate(assignments):
        queues.setdefault(assignment.stream, []).append(index)
    order = []
    while len(order) < len(assignments):
        done = set(order)
        ready = [queue for queue in queues.values() if queue and done.issuperset(assignments[queue[0]].waits_for)]
        order.append(max(ready).pop(0))
    return order


class EmulatedRunner:
    """Stands in for CudaRunner. `convolutions` is `numpy`, which is fast, or our kernels: `plain`, or some tiles."""

    def __init__(self, model, precision="fp32", use_cudnn=True, convolutions="numpy", capacity=1, use_tiles=True):
        if not shutil.which("g++"):
            pytest.skip("g++ is needed to run kernels without a GPU")
        self.canvas = model.canvas
        self.precision = precision
        self.capacity = capacity
        self.convolve_in_numpy = convolutions == "numpy"
        self.tiles = () if isinstance(convolutions, str) else convolutions
        self.plan = plan = compile_model(model, precision, Hardware(use_cudnn, use_tiles and precision == "fp16"))
        # cuDNN would leave any other out.
        assert {step.spec.activation for step in plan.convolutions if step.for_cudnn} <= set(CUDNN_ACTIVATIONS)
        assignments = assign_streams(plan)
        self.steps = [plan.steps[index] for index in latest_first(assignments)]
        self.memory = self._allocate(plan_memory(plan, assignments, capacity, budget=1 << 30))
        self.addresses = {buffer: memory.ctypes.data for buffer, memory in self.memory.items()}
        self.libraries = self._compile()
        self.cpu_subgraph = CpuSubgraphRunner(plan.cpu_subgraph, model, precision, 1) if plan.cpu_subgraph else None

    def run(self, frame, params):
        return self.run_batch([(frame, params)])[0]

    def run_batch(self, jobs):
        pixels = [np.ascontiguousarray(whole_of(frame).pixels) for frame, _ in jobs]
        requests = [np.empty(self.plan.request.size, np.uint8) for _ in jobs]
        for request, frame_pixels, (frame, params) in zip(requests, pixels, jobs, strict=True):
            embeddings = params.prompt_embeddings
            prompts = NO_PROMPTS if embeddings is None else PromptsOnDevice(embeddings.ctypes.data, len(embeddings))
            write_request(request, frame_pixels.ctypes.data, frame, self.canvas, params, prompts)
        run = partial(self._run_steps, requests)
        run()
        if self.cpu_subgraph:
            return [self.cpu_subgraph.run(self.memory, jobs[0])]
        return read_results(self.plan.outputs, self.memory, requests, run, self.precision)

    def _run_steps(self, requests):
        for index, request in enumerate(requests):
            self._array(self.plan.request, index)[:] = request
        for step in self.steps:
            for index in range(len(requests)):
                if isinstance(step, Convolution) and self.convolve_in_numpy:
                    self._convolve(step, index)
                else:
                    self._launch(step, index)

    def _allocate(self, arena):
        device_memory = uninitialised(arena.size)
        memory = {}
        for buffer in self.plan.buffers:
            size = buffer.allocation_size(self.capacity)
            memory[buffer] = uninitialised(size) if buffer.on_host else device_memory[arena.offsets[buffer] :][:size]
            if buffer.data is not None:
                memory[buffer][: buffer.size] = buffer.data.reshape(-1).view(np.uint8)
        return memory

    def _compile(self):
        # The hand-written kernels are the same in every plan, so they are compiled once, on their own.
        libraries = dict(compile_kernels(hand_written_source(self.precision)))
        is_large = sum(buffer.count for buffer in self.plan.buffers) >= MIN_VALUES_TO_OPTIMISE
        launched = {step.kernel for step in self.plan.steps if not isinstance(step, Convolution)}
        assert all(f" {kernel}(" in self.plan.source for kernel in launched)
        libraries |= compile_kernels(without_hand_written_kernels(self.plan.source), optimise=is_large)
        for tile in self.tiles:
            libraries |= compile_kernels(tile.source())
        return libraries

    def _array(self, buffer, frame_index):
        return self.memory[buffer][frame_index * buffer.batch_stride :][: buffer.size].view(buffer.dtype)

    def _launch(self, step, frame_index):
        tiles = (tile for tile in self.tiles if isinstance(step, Convolution) and tile.suits(step.spec))
        call = kernel_call(step, self.addresses, next(tiles, None))
        arrays = [np.frombuffer(data, np.uint8).copy() for data in call.arguments]
        arguments = np.array([(array.ctypes.data, array.size) for array in arrays], np.int64)
        # Two warps exercise the same code as sixteen, in an eighth of the time.
        block_size = 64 if call.kernel.startswith("nms_suppress") else call.block_size
        has_barriers = call.kernel.startswith(KERNELS_WITH_BARRIERS)
        library = self.libraries[call.kernel]
        kernel = getattr(library, f"call_{call.kernel}")
        shared_memory = uninitialised(call.shared_bytes + SHARED_GUARD_BYTES)
        grid = (frame_index, call.blocks, block_size)
        library.run_grid(kernel, address_of(arguments), *grid, has_barriers, address_of(shared_memory))
        assert (shared_memory[call.shared_bytes :] == 0xFF).all()

    def _convolve(self, step, frame_index):
        spec = step.spec
        top, left, bottom, right = spec.pads
        image = np.concatenate([self._read_slice(each, spec.input, frame_index) for each in step.inputs], axis=3)
        image = np.pad(image, ((0, 0), (top, bottom), (left, right), (0, 0)))
        span = [(size - 1) * dilation + 1 for size, dilation in zip(spec.kernel_size, spec.dilations, strict=True)]
        windows = np.lib.stride_tricks.sliding_window_view(image, span, (1, 2))
        windows = windows[:, :: spec.strides[0], :: spec.strides[1], :, :: spec.dilations[0], :: spec.dilations[1]]
        weights = self._array(step.weights, frame_index).astype("f4")
        weights = unblocked(weights, spec) if spec.is_direct else weights
        weights = weights.reshape(-1, *spec.kernel_size, spec.input.channels)
        result = np.tensordot(windows, weights, ([4, 5, 3], [1, 2, 3]))
        if spec.has_bias:
            result += self._array(step.bias, frame_index)
        residual = self._read_slice(step.residual, spec.output, frame_index) if step.residual else 0
        result = activate(result + residual, spec) if spec.residual_first else activate(result, spec) + residual
        self._array(step.output, frame_index)[:] = result.ravel()

    def _read_slice(self, channel_slice, shape, frame_index):
        factor = 1 << channel_slice.upsample_shift
        stored = self._array(channel_slice.buffer, frame_index)
        stored = stored.reshape(-1, shape.height // factor, shape.width // factor, channel_slice.pitch)
        channels = stored[..., channel_slice.first_channel :][..., : channel_slice.channels]
        return channels.astype("f4").repeat(factor, 1).repeat(factor, 2)


def unblocked(weights, spec):
    """Return weights in the direct kernel's layout as [filters, taps, channels]."""
    filter_blocks = -(-spec.output.channels // 16)
    blocks = weights.reshape(-1, filter_blocks, 2, 9, 2, 4, 2, 8).transpose(1, 5, 2, 6, 3, 0, 4, 7)
    return blocks.reshape(filter_blocks * 16, 9, -1)[: spec.output.channels, :, : spec.input.channels]


def activate(values, spec):
    if spec.activation is Activation.LINEAR:
        return values
    if spec.activation is Activation.SILU:
        return values * (1 + np.tanh(values / 2)) / 2
    values = np.where(values < 0, values * spec.negative_slope, values)
    return np.minimum(values, 6) if spec.activation is Activation.RELU6 else values
