"""Turn a plan's steps into CUDA graphs: compile their kernels, warm them up and check them, and capture them."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.plan import Buffer, Convolution, ConvolutionSpec, Plan, Step
from jsk_dl_perception.engines.cuda.compiler.schedule import StreamAssignment
from jsk_dl_perception.engines.cuda.compiler.structs import Addresses, kernel_call
from jsk_dl_perception.engines.cuda.compiler.tiles import Tile
from jsk_dl_perception.engines.cuda.runtime.cudnn_convolutions import CudnnConvolutions
from jsk_dl_perception.engines.cuda.runtime.gpu import Cudnn, Gpu, launch

# How far two kernels may differ, as a share of the largest value. Rounding gives about a thousandth in FP16.
_TOLERANCE = 0.05
# It keeps that share finite for an output that is all zero.
_MIN_LARGEST_VALUE = 1e-3
_COMPARED_VALUES = 1 << 16


class GraphBuilder:
    """Captures one plan's CUDA graphs. It holds what they refer to, so it must live as long as they do."""

    def __init__(self, gpu: Gpu, hardware: Hardware, plan: Plan, addresses: Addresses, max_batch_size: int) -> None:
        self._gpu = gpu
        self._hardware = hardware
        self._plan = plan
        self._addresses = addresses
        self._max_batch_size = max_batch_size
        self._tiles: dict[tuple[ConvolutionSpec, int], Tile | None] = {}
        self._module = gpu.compile(plan.source, self._choose_tiles([1]))
        self._cudnn: CudnnConvolutions | None = None

    def build_cudnn_plans(self, cudnn: Cudnn, precision: str) -> str:
        """Build the convolutions that are meant for cuDNN, and return a phrase that says how many it runs.

        Our own kernels run those for which it has no plan. Raises LookupError if it has none at all.
        """
        steps = [step for step in self._plan.convolutions if step.for_cudnn]
        self._cudnn = CudnnConvolutions(self._gpu, cudnn, steps, precision)
        built = sum(map(self._cudnn.runs, steps))
        # Our own kernels would run them all, and a cuDNN that has dropped this GPU would seem to work.
        if steps and not built:
            raise LookupError(f"cuDNN {cudnn.version} has no kernel for any of the convolutions on {self._gpu.name}")

        summary = f"cuDNN {cudnn.version} for {built} of {len(self._plan.convolutions)} convolutions"
        if built < len(steps):
            summary += f"; it has no plan for {len(steps) - built} more"
        return summary

    def warm_up(self) -> None:
        """Run each step once, since libraries load their kernels on first use, which a capture does not allow.

        Raises ArithmeticError if a convolution's fast kernel disagrees with the plain one. The fast kernel is picked
        for each shape, so a test convolution that passes says little about a model's own.
        """
        checked = set()
        with self._gpu.loading_stream as stream:
            for step in self._plan.steps:
                if (
                    isinstance(step, Convolution)
                    and (self._runs_on_cudnn(step) or self._hardware.use_tiles)
                    and (step.spec, step.for_cudnn) not in checked
                ):
                    checked.add((step.spec, step.for_cudnn))
                    self._compare_with_plain_kernel(step, stream)
                else:
                    self._run(step, batch_size=1)
                # Lets the serving thread take the GIL.
                time.sleep(0)
            stream.synchronize()

    def prepare_batch(self, batch_size: int) -> None:
        """Make what the graph for this many frames needs. Sizes must come in order. Frames may run meanwhile."""
        if batch_size == 2:
            # All at once, so that they are compiled side by side.
            self._gpu.compile_tiles(self._choose_tiles(range(2, self._max_batch_size + 1)))
        if self._cudnn:
            self._cudnn.prepare_batch(batch_size)

    def capture(self, prologue: Callable[[], None], assignments: Sequence[StreamAssignment], batch_size: int) -> Any:
        """Return the CUDA graph of what `prologue` enqueues on the loading stream, and then of all steps."""
        streams = self._gpu.capture_streams[: 1 + max(assignment.stream for assignment in assignments)]
        main_stream, *side_streams = streams
        with self._gpu.capture_lock:
            main_stream.begin_capture(runtime.streamCaptureModeThreadLocal)
            try:
                prologue()
                for stream in side_streams:
                    stream.wait_event(main_stream.record())
                self._enqueue_steps(streams, assignments, batch_size)
                for stream in side_streams:
                    main_stream.wait_event(stream.record())
            finally:
                graph = main_stream.end_capture()
        return graph

    def _choose_tiles(self, batch_sizes: Sequence[int]) -> list[Tile]:
        """Choose each convolution's tile for batches of these sizes, and return all tiles that are in use."""
        for spec in dict.fromkeys(step.spec for step in self._plan.convolutions):
            self._tiles.update({(spec, size): self._hardware.best_tile(spec, size) for size in batch_sizes})
        return list(filter(None, self._tiles.values()))

    def _enqueue_steps(self, streams: Sequence[Any], assignments: Sequence[StreamAssignment], batch_size: int) -> None:
        awaited = {index for assignment in assignments for index in assignment.waits_for}
        end_events: dict[int, Any] = {}
        for index, (step, assignment) in enumerate(zip(self._plan.steps, assignments, strict=True)):
            with streams[assignment.stream] as stream:
                for dependency in assignment.waits_for:
                    stream.wait_event(end_events[dependency])
                self._run(step, batch_size)
                if index in awaited:
                    end_events[index] = stream.record()

    def _runs_on_cudnn(self, step: Convolution) -> bool:
        return self._cudnn is not None and self._cudnn.runs(step)

    def _run(self, step: Step, batch_size: int) -> None:
        """Enqueue a step on the current stream, with the fastest kernel that there is for it."""
        if not isinstance(step, Convolution):
            self._launch(step, batch_size)
        elif self._cudnn and self._cudnn.runs(step):
            self._cudnn.run(step, self._addresses, batch_size)
        else:
            self._launch(step, batch_size, self._tiles[step.spec, batch_size])

    def _launch(self, step: Step, batch_size: int, tile: Tile | None = None) -> None:
        call = kernel_call(step, self._addresses, tile)
        kernel = self._gpu.tile_kernels[tile] if tile else self._module.get_function(call.kernel)
        launch(kernel, call, batch_size)

    def _compare_with_plain_kernel(self, step: Convolution, stream: Any) -> None:
        """Run a convolution on its fast kernel and on the plain one. Raises ArithmeticError if they disagree."""
        found = self._sample_output(partial(self._run, step, batch_size=1), step.output, stream)
        expected = self._sample_output(partial(self._launch, step, batch_size=1), step.output, stream)
        # Values that overflow on both are the model's doing, and the check of its output reports them.
        if not np.isfinite(expected).all():
            return
        error = np.abs(found - expected).max() / max(np.abs(expected).max(), _MIN_LARGEST_VALUE)
        if error <= _TOLERANCE:
            return
        kernel = "cuDNN" if self._runs_on_cudnn(step) else "the tensor cores"
        problem = f"is off by {error:.0%}" if np.isfinite(error) else "is not finite"
        shapes = f"{tuple(step.spec.input)} to {tuple(step.spec.output)}"
        raise ArithmeticError(f"on {kernel}, the convolution {shapes} {problem}")

    def _sample_output(self, run: Callable[[], None], output: Buffer, stream: Any) -> NDArray[np.float32]:
        """Call `run`, and return evenly spread values of what it writes to `output`."""
        address = self._addresses[output]
        values = np.empty(output.count, output.dtype)
        # All bits set is NaN, so a value that is never written shows.
        runtime.memsetAsync(address, 0xFF, output.size, stream.ptr)
        run()
        runtime.memcpyAsync(values.ctypes.data, address, output.size, runtime.memcpyDeviceToHost, stream.ptr)
        stream.synchronize()
        # An odd stride does not keep to a few channels.
        stride = (output.count // _COMPARED_VALUES) | 1
        return values[::stride].astype(np.float32)
