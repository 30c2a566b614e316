"""Time the kernels that could run each of a model's convolutions on this GPU, and choose the fastest."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import cupy
from cupy.cuda import runtime

from jsk_dl_perception.engines.backends import Backend
from jsk_dl_perception.engines.base import MAX_BATCH_SIZE, sample_job
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.plan import Buffer, Convolution, Plan
from jsk_dl_perception.engines.cuda.compiler.structs import kernel_call
from jsk_dl_perception.engines.cuda.compiler.tiles import Tile
from jsk_dl_perception.engines.cuda.compiler.tuning import Tuning, layer_name, product_name
from jsk_dl_perception.engines.cuda.runtime.cudnn_convolutions import CudnnConvolutions
from jsk_dl_perception.engines.cuda.runtime.gpu import Cudnn, Gpu, allocate, launch
from jsk_dl_perception.engines.cuda.runtime.runner import CudaRunner
from jsk_dl_perception.engines.cuda.runtime.trial import TrialMemory
from jsk_dl_perception.models.model import Model

# A layer is captured this often in one graph, beside which the graph's own start counts little.
_LAUNCHES = 4
_LAYER_RUNS = 3
_NETWORK_RUNS = 50


class NetworkTime(NamedTuple):
    """A whole network's milliseconds for one frame, and for its largest batch."""

    alone: float
    batch: float
    batch_size: int


class Tuner:
    """Tunes one model. Nothing else should use the GPU meanwhile."""

    def __init__(self, gpu: Gpu, cudnn: Cudnn | None, hardware: Hardware, model: Model, backend: Backend) -> None:
        self._gpu = gpu
        self._cudnn = cudnn
        self._hardware = hardware
        self._model = model
        self._backend = backend
        self._stream = gpu.loading_stream
        self._max_batch_size = MAX_BATCH_SIZE

    def run(self, on_progress: Callable[[str], None]) -> tuple[Tuning, NetworkTime, NetworkTime]:
        """Return the best tuning, and the network's time without it and with it."""
        on_progress("timing the default kernels")
        untuned = self._time_network(Tuning())
        self._max_batch_size = untuned.batch_size
        tuning = self._time_layers(on_progress)
        # Layers that were timed alone can rank differently in the network, so that has the last word.
        results = [(Tuning(), untuned)]
        for candidate in (replace(tuning, on_cudnn={}), tuning):
            if all(candidate != tried for tried, _ in results):
                on_progress("timing the chosen kernels")
                results.append((candidate, self._time_network(candidate)))
        best, tuned = min(results, key=lambda result: result[1].alone * result[1].batch / result[1].batch_size)
        return best, untuned, tuned

    def _compile(self, hardware: Hardware) -> Plan:
        return compile_model(self._model, self._backend.precision, hardware)

    def _time_network(self, tuning: Tuning) -> NetworkTime:
        hardware = replace(self._hardware, tuning=tuning)
        runner = CudaRunner(self._gpu, hardware, self._cudnn, self._model, self._compile(hardware), self._backend)
        while runner.add_batch_size():
            pass
        job = sample_job()

        def median_ms(batch_size: int) -> float:
            seconds = []
            for _ in range(_NETWORK_RUNS):
                start = time.perf_counter()
                runner.run_batch([job] * batch_size)
                seconds.append(time.perf_counter() - start)
            return 1000 * statistics.median(seconds)

        return NetworkTime(median_ms(1), median_ms(runner.capacity), runner.capacity)

    def _time_layers(self, on_progress: Callable[[str], None]) -> Tuning:
        plan = self._compile(replace(self._hardware, use_cudnn=False))
        layers = {layer_name(step.spec): step for step in plan.convolutions}
        tiles = [tile for step in layers.values() for tile in self._hardware.usable_tiles(step.spec)]
        module = self._gpu.compile(plan.source, tiles)
        # Without tiles, the rules give cuDNN every layer.
        cudnn_steps = self._compile(replace(self._hardware, use_tiles=False)).convolutions if self._cudnn else []
        cudnn_layers = {_product_name(step): step for step in cudnn_steps}

        best_tiles = {}
        on_cudnn = {}
        for index, (name, step) in enumerate(layers.items()):
            on_progress(f"timing layer {index + 1} of {len(layers)}")
            fastest = self._time_our_kernels(step, module)
            best_tiles[name] = [tile.kernel for _, tile in fastest if tile]
            if cudnn_step := cudnn_layers.pop(_product_name(step), None):
                our_times = fastest[0][0] * fastest[-1][0]
                on_cudnn[_product_name(step)] = math.prod(self._time_cudnn(cudnn_step, step)) < our_times
        return Tuning(on_cudnn, {name: kernels for name, kernels in best_tiles.items() if kernels})

    def _time_our_kernels(self, step: Convolution, module: cupy.RawModule) -> list[tuple[float, Tile | None]]:
        """Return the least time for each size of batch, and the tile that has it, or None for the plain kernel."""
        memory = TrialMemory(step, self._max_batch_size, self._stream)

        def time_tile(tile: Tile | None, batch_size: int) -> tuple[float, Tile | None]:
            call = kernel_call(step, memory.addresses, tile)
            kernel = self._gpu.tile_kernels[tile] if tile else module.get_function(call.kernel)
            return self._time(partial(launch, kernel, call, batch_size)), tile

        tiles: list[Tile | None] = [*self._hardware.usable_tiles(step.spec)] or [None]
        return [
            min((time_tile(tile, batch_size) for tile in tiles), key=lambda timed: timed[0])
            for batch_size in range(1, self._max_batch_size + 1)
        ]

    def _time_cudnn(self, step: Convolution, our_step: Convolution) -> list[float]:
        """Return its times for one frame and for the largest batch, with the kernels that ours would spare."""
        assert self._cudnn
        convolutions = CudnnConvolutions(self._gpu, self._cudnn, [step], self._backend.precision)
        if not convolutions.runs(step):
            return [math.inf]
        for batch_size in range(2, self._max_batch_size + 1):
            convolutions.prepare_batch(batch_size)
        memory = TrialMemory(step, self._max_batch_size, self._stream)
        return [
            self._time(partial(convolutions.run, step, memory.addresses, batch_size))
            + sum(self._time_copy(buffer.size * batch_size) for buffer in _extra_passes(step, our_step))
            for batch_size in (1, self._max_batch_size)
        ]

    def _time_copy(self, size: int) -> float:
        source = allocate(size)
        target = allocate(size)
        kind = runtime.memcpyDeviceToDevice
        return self._time(partial(runtime.memcpyAsync, target.ptr, source.ptr, size, kind, self._stream.ptr))

    def _time(self, enqueue: Callable[[], None]) -> float:
        """Return the least milliseconds that the GPU takes for what `enqueue` puts on the loading stream."""
        with self._stream as stream:
            # Libraries load their kernels on first use, which a capture does not allow.
            enqueue()
            stream.begin_capture()
            try:
                for _ in range(_LAUNCHES):
                    enqueue()
            finally:
                graph = stream.end_capture()
            events = [cupy.cuda.Event() for _ in range(_LAYER_RUNS + 1)]
            for event in events:
                graph.launch(stream)
                event.record(stream)
            stream.synchronize()
        return float(min(map(cupy.cuda.get_elapsed_time, events, events[1:]))) / _LAUNCHES


def _product_name(step: Convolution) -> str:
    return product_name(step.spec.output_pixels, step.spec.sum_length, step.spec.output.channels)


def _extra_passes(cudnn_step: Convolution, our_step: Convolution) -> list[Buffer]:
    """Return the feature maps that another kernel must write if cuDNN runs a layer."""
    (whole_input,) = cudnn_step.inputs
    must_join_input = our_step.inputs[0].pitch != whole_input.pitch or len(our_step.inputs) > 1
    leaves_activation = cudnn_step.spec.activation != our_step.spec.activation
    leaves_residual = our_step.residual is not None and cudnn_step.residual is None
    return [whole_input.buffer] * must_join_input + [cudnn_step.output] * (leaves_activation or leaves_residual)
