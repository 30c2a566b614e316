"""Runs a plan's real kernels on the CPU, compiled by g++, in the plan's own memory layout."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.plan import Convolution
from jsk_dl_perception.engines.cuda.compiler.request import read_result, write_request
from jsk_dl_perception.engines.cuda.compiler.schedule import plan_memory, schedule
from jsk_dl_perception.engines.cuda.compiler.sources import kernel_file, tile_source
from jsk_dl_perception.engines.cuda.runtime.arguments import call_of
from jsk_dl_perception.engines.cuda.runtime.cpu_subgraph import CpuSubgraphRunner

# Hidden and static symbols keep one library's kernels and state apart from another's.
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-Wl,-Bsymbolic"]


def aligned(size):
    # 0xff is NaN in both precisions, so a value that is read before it is written spoils the result.
    raw = np.full(size + 256, 0xFF, np.uint8)
    return raw[-raw.ctypes.data % 256 :][:size]


def latest_first(turns):
    """The order that is furthest from the plan's among those that its streams and waits allow."""
    order = []
    queues = {}
    for index, turn in enumerate(turns):
        queues.setdefault(turn.stream, []).append(index)
    while len(order) < len(turns):
        ready = [queue for queue in queues.values() if queue and set(turns[queue[0]].waits) <= set(order)]
        order.append(max(ready).pop(0))
    return order


def build(source, calls):
    text = Path(__file__).with_name("cuda_on_cpu.h").read_text()
    text += source.replace(kernel_file("half.cuh"), "").replace(kernel_file("tensor_cores.cuh"), "")
    for name, call in {call.kernel: call for call in calls}.items():
        arguments = ", ".join(f"a[{index}]" for index in range(len(call.arguments)))
        barriers = str(name.startswith(("convolve", "multiply", "suppress"))).lower()
        text += (
            f'extern "C" void run_{name}(int frame, int blocks, int block, Argument* a) '
            f"{{ run_grid(frame, blocks, block, {barriers}, [=] {{ {name}({arguments}); }}); }}\n"
        )
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["g++", *FLAGS, "-x", "c++", "-", "-o", f"{folder}/plan.so"], input=text.encode(), check=True)
        return ctypes.CDLL(f"{folder}/plan.so")


class EmulatedRunner:
    """`convolutions` is `numpy`, which is fast, or one of our own kernels: `plain`, or a tile."""

    def __init__(self, model, precision="fp32", use_cudnn=True, convolutions="numpy", capacity=1):
        if not shutil.which("g++"):
            pytest.skip("g++ is needed to run kernels without a GPU")
        self.canvas = model.canvas
        self.precision = precision
        self.capacity = capacity
        self.plan = plan = compile_model(model, precision, Hardware(use_cudnn, tiles=precision == "fp16"))
        turns = schedule(plan)
        self.steps = [plan.steps[index] for index in latest_first(turns)]
        arena = plan_memory(plan, turns, capacity, 1 << 30)
        block = aligned(arena.size)
        self.memory = {buffer: block[at : at + buffer.extent(capacity)] for buffer, at in arena.offsets.items()}
        for buffer in (buffer for step in plan.steps for buffer in step.buffers):
            if buffer.on_host:
                self.memory[buffer] = aligned(buffer.extent(capacity))
            elif buffer.data is not None:
                self.memory[buffer][: buffer.size] = buffer.data.reshape(-1).view(np.uint8)
        self.tail = CpuSubgraphRunner(plan.tail, precision, 1) if plan.tail else None
        self.cpu_subgraph = self.tail
        addresses = {buffer: memory.ctypes.data for buffer, memory in self.memory.items()}
        tile = None if isinstance(convolutions, str) else convolutions
        self.calls = [
            None if isinstance(step, Convolution) and convolutions == "numpy" else call_of(step, addresses, tile)
            for step in self.steps
        ]
        tiled = [call for call in self.calls if call and tile and call.kernel == tile.kernel]
        self.library = build(plan.source, [call for call in self.calls if call and call not in tiled])
        self.libraries = {tile.kernel: build(tile_source(tile), tiled)} if tiled else {}

    def run(self, frame, query):
        return self.run_batch([(frame, query)])[0]

    def run_batch(self, jobs):
        pixels = [np.ascontiguousarray(frame.pixels) for frame, _ in jobs]
        for index, (frame, query) in enumerate(jobs):
            write_request(self.of(self.plan.request, index), pixels[index].ctypes.data, frame, self.canvas, query)
        for step, call in zip(self.steps, self.calls, strict=True):
            for index in range(len(jobs)):
                self.launch(call, index) if call else self.convolve(step, index)
        if self.tail:
            return [self.tail.run(self.memory, jobs[0][1])]
        return [read_result(self.plan, self.memory, index, self.precision) for index in range(len(jobs))]

    def of(self, buffer, frame):
        return self.memory[buffer][frame * buffer.step :][: buffer.size].view(buffer.dtype)

    def launch(self, call, frame):
        arrays = [np.frombuffer(data, np.uint8).copy() for data in call.arguments]
        arguments = np.array([(array.ctypes.data, array.size) for array in arrays], np.int64)
        # Two warps exercise the same code as sixteen, in an eighth of the time.
        block = 64 if call.kernel == "suppress" else call.block
        function = getattr(self.libraries.get(call.kernel, self.library), f"run_{call.kernel}")
        function(frame, call.blocks, block, ctypes.c_void_p(arguments.ctypes.data))

    def convolve(self, step, frame):
        def read(part, height, width):
            stored = self.of(part.buffer, frame).reshape(height >> part.shift, width >> part.shift, part.pitch)
            channels = stored[..., part.first : part.first + part.channels].astype("f4")
            return channels.repeat(1 << part.shift, 0).repeat(1 << part.shift, 1)

        shape = step.shape
        weights, bias, target = (self.of(buffer, frame) for buffer in (step.weights, step.bias, step.target))
        channels, height, width = shape.source
        top, left, bottom, right = shape.pads
        image = np.dstack([read(part, height, width) for part in step.source])
        image = np.pad(image, ((top, bottom), (left, right), (0, 0)))
        reach = [(taps - 1) * gap + 1 for taps, gap in zip(shape.taps, shape.dilations, strict=True)]
        windows = np.lib.stride_tricks.sliding_window_view(image, reach, (0, 1))
        windows = windows[:: shape.strides[0], :: shape.strides[1], :, :: shape.dilations[0], :: shape.dilations[1]]
        result = np.tensordot(windows, weights.astype("f4").reshape(-1, *shape.taps, channels), ([3, 4, 2], [1, 2, 3]))
        result += bias * shape.biased
        if shape.activation == "silu":
            result = result * (1 + np.tanh(result / 2)) / 2
        elif shape.activation != "linear":
            result = np.where(result < 0, result * shape.slope, result)
        result = np.minimum(result, 6) if shape.activation == "relu6" else result
        target[:] = (result + (read(step.residual, *shape.target[1:]) if step.residual else 0)).ravel()
