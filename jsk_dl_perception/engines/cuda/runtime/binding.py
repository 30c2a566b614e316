"""A plan's steps bound to kernels and addresses, tried out, and captured as CUDA graphs."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware, Tile
from jsk_dl_perception.engines.cuda.compiler.plan import Convolution, ConvolutionShape, Plan, Step
from jsk_dl_perception.engines.cuda.compiler.schedule import Turn
from jsk_dl_perception.engines.cuda.runtime.arguments import Addresses, call_of
from jsk_dl_perception.engines.cuda.runtime.cudnn_plans import Cudnn, CudnnPlan
from jsk_dl_perception.engines.cuda.runtime.gpu import Gpu, allocate

# One of a model's convolutions, on its fast kernel and on our plain one.
#
# The fast kernel is picked for each shape, so a test convolution that passes says little about a model's own.

# A share of the largest value. Rounding gives about a thousandth in FP16.
_TOLERANCE = 0.05
_SAMPLES = 1 << 16


def crosscheck(
    step: Convolution, who: str, target: int, fast: Callable[[], None], plain: Callable[[], None], stream: Any
) -> None:
    """Run both on the same input, and raise ArithmeticError unless they write nearly the same to `target`."""
    buffer = step.target

    def written_by(run: Callable[[], None]) -> NDArray[np.float32]:
        values = np.empty(buffer.count, buffer.dtype)
        # All bits set is NaN, so a value that is never written shows.
        runtime.memsetAsync(target, 0xFF, buffer.size, stream.ptr)
        run()
        runtime.memcpyAsync(values.ctypes.data, target, buffer.size, runtime.memcpyDeviceToHost, stream.ptr)
        stream.synchronize()
        # An odd stride does not keep to a few channels.
        return values[:: buffer.count // _SAMPLES | 1].astype(np.float32)

    found = written_by(fast)
    expected = written_by(plain)
    # Values that overflow on both are the model's doing, and the check of its output reports them.
    if not np.isfinite(expected).all():
        return
    error = np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-3)
    if not error <= _TOLERANCE:
        how = f"is off by {error:.0%}" if np.isfinite(error) else "is not finite"
        raise ArithmeticError(f"on {who}, the convolution {step.shape.source} to {step.shape.target} {how}")


# The frontend holds the GIL while it builds a plan. This pause after each lets waiting frames through.
_PAUSE_SECONDS = 0.003


class Binding:
    """It holds what the graphs refer to, so it must live as long as they do."""

    def __init__(self, gpu: Gpu, hardware: Hardware, plan: Plan, addresses: Addresses, most_frames: int) -> None:
        self._gpu = gpu
        self._hardware = hardware
        self._steps = plan.steps
        self._addresses = addresses
        self._convolutions = [step for step in plan.steps if isinstance(step, Convolution)]
        shapes = {step.shape for step in self._convolutions}
        self._tiles = {(shape, n): hardware.tile_for(shape, n) for shape in shapes for n in range(1, most_frames + 1)}
        self._module, self._kernels = gpu.compile(plan.source, filter(None, self._tiles.values()))
        self._plans: dict[ConvolutionShape, CudnnPlan] = {}
        self._workspace: Any = None

    def use_cudnn(self, cudnn: Cudnn, precision: str) -> str:
        """Build the convolutions that are meant for cuDNN, and say in words how many it runs."""
        meant = [step.shape for step in self._convolutions if step.for_cudnn]
        for shape in dict.fromkeys(meant):
            if built := cudnn.build(shape, precision):
                self._plans[shape] = built
            time.sleep(_PAUSE_SECONDS)
        # Our own kernel would run them all, and a cuDNN that has dropped this GPU would seem to work.
        if meant and not self._plans:
            raise LookupError(f"cuDNN {cudnn.version} has no kernel for any of the convolutions on {self._gpu.name}")
        self._workspace = allocate(max([256, *(built.workspace for built in self._plans.values())]))
        count = sum(shape in self._plans for shape in meant)
        total = len(self._convolutions)
        words = f"cuDNN {cudnn.version} for {count} of {total} convolutions"
        return words + f"; it has no plan for {len(meant) - count} more" * (count < len(meant))

    def rehearse(self) -> None:
        """Run each step once, since libraries load their kernels on first use, which a capture does not allow."""
        checked = set()
        with self._gpu.loading as stream:
            for step in self._steps:
                fast = isinstance(step, Convolution) and (self._on_cudnn(step) or self._hardware.tiles)
                if fast and isinstance(step, Convolution) and (step.shape, step.for_cudnn) not in checked:
                    checked.add((step.shape, step.for_cudnn))
                    runs = partial(self._run, step, 1), partial(self._launch, step, 1, None)
                    who = "cuDNN" if self._on_cudnn(step) else "the tensor cores"
                    crosscheck(step, who, self._addresses[step.target], *runs, stream)
                else:
                    self._run(step, 1)
                time.sleep(0)
            stream.synchronize()

    def capture(self, first: Callable[[], None], turns: Sequence[Turn], frames: int) -> Any:
        """The graph of `first`, and then of all steps for a batch."""
        origin, *branches = streams = self._gpu.branches[: 1 + max(turn.stream for turn in turns)]
        awaited = {index for turn in turns for index in turn.waits}
        ended = dict[int, Any]()
        with self._gpu.capturing:
            origin.begin_capture(runtime.streamCaptureModeThreadLocal)
            try:
                first()
                for branch in branches:
                    branch.wait_event(origin.record())
                for index, (step, turn) in enumerate(zip(self._steps, turns, strict=True)):
                    with streams[turn.stream] as stream:
                        for earlier in turn.waits:
                            stream.wait_event(ended[earlier])
                        self._run(step, frames)
                        if index in awaited:
                            ended[index] = stream.record()
                for branch in branches:
                    origin.wait_event(branch.record())
            finally:
                graph = origin.end_capture()
        return graph

    def _on_cudnn(self, step: Convolution) -> bool:
        return step.for_cudnn and step.shape in self._plans

    def _run(self, step: Step, frames: int) -> None:
        if not isinstance(step, Convolution):
            self._launch(step, frames, None)
        elif not self._on_cudnn(step):
            self._launch(step, frames, self._tiles[step.shape, frames])
        else:
            # A plan for the whole batch would round differently, and a frame's boxes would depend on its company.
            buffers = step.source[0].buffer, step.weights, step.bias, step.target
            for frame in range(frames):
                addresses = [self._addresses[buffer] + frame * buffer.step for buffer in buffers]
                self._plans[step.shape].run(addresses, self._workspace.ptr)

    def _launch(self, step: Step, frames: int, tile: Tile | None) -> None:
        name, blocks, block, arguments = call_of(step, self._addresses, tile)
        kernel = self._kernels[name] if tile else self._module.get_function(name)
        # CuPy passes an array of one item by value.
        kernel((blocks, frames), (block,), tuple(np.frombuffer(data, f"V{len(data)}").copy() for data in arguments))
