"""The GPU's time for frames that have been uploaded, beside PyTorch's for the network alone, and its floors.

    python benchmarks/network.py video.avi yolov8m.onnx [MODEL...] [--peer yolov8m.pt] [--batch-sizes 1 8]

Ours also holds the resize from 720p, the thresholds and NMS. The peer is the first model in Ultralytics at 640x640,
fused and in FP16. All run as CUDA graphs, and are timed by CUDA events once all have been compiled.
"""

import argparse
import math
import os
from functools import partial
from unittest.mock import patch

import cupy
import numpy as np
from frames import frames_720p

from jsk_dl_perception.engines.backends import backend_named
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cuda.compiler.schedule import assign_streams
from jsk_dl_perception.engines.cuda.runtime.engine import CudaEngine
from jsk_dl_perception.engines.cuda.runtime.graphs import GraphBuilder
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.catalog import resolve_model
from jsk_dl_perception.models.loading import import_model

WARM_UP_RUNS = 20
TIMED_RUNS = 100


def median_ms(launch):
    """Return the median time of what `launch` enqueues on the GPU."""
    start = cupy.cuda.Event()
    end = cupy.cuda.Event()
    times = []
    for _ in range(WARM_UP_RUNS + TIMED_RUNS):
        start.record()
        launch()
        end.record()
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end))
    return np.median(times[WARM_UP_RUNS:])


def launch_overhead_ms(runner):
    """Return the time of the runner's CUDA graph with an empty kernel for each step."""
    empty = cupy.RawKernel('extern "C" __global__ void empty() {}', "empty")
    empty((1,), (1,), ())
    with patch.object(GraphBuilder, "_run", lambda *_, **__: empty((1,), (1,), ())):
        graph = runner._graph_builder.capture(lambda: None, assign_streams(runner._plan), batch_size=1)
    return median_ms(graph.launch)


def ceilings():
    """Return the GPU's operations and bytes a millisecond, from a large matrix product and a large copy."""
    square = cupy.random.standard_normal((8192, 8192), "f4").astype("f2")
    large = cupy.empty(1 << 30, "u1")
    target = cupy.empty_like(large)
    product_ms = median_ms(partial(cupy.matmul, square, square))
    copy_ms = median_ms(partial(target.data.copy_from_device_async, large.data, large.nbytes))
    return 2 * len(square) ** 3 / product_ms, 2 * large.nbytes / copy_ms


def time_runner(runner, jobs, operations_per_ms, bytes_per_ms):
    """Print and return a runner's time for a batch of these jobs."""
    batch_size = len(jobs)
    box_count = len(runner.run_batch(jobs)[0])
    measured = median_ms(runner._graphs[batch_size].launch)
    steps = runner._plan.steps
    specs = [step.spec for step in runner._plan.convolutions]
    operations = batch_size * sum(2 * spec.sum_length * spec.output_pixels * spec.output.channels for spec in specs)
    bytes_moved = sum(buffer.allocation_size(batch_size) for step in steps for buffer in set(step.buffers))
    print(
        f"  batch {batch_size}: {measured:.3f} ms, {box_count} boxes; floors: arithmetic"
        f" {operations / operations_per_ms:.3f}, memory {bytes_moved / bytes_per_ms:.3f},"
        f" {len(steps)} empty kernels {launch_overhead_ms(runner):.3f} ms"
    )
    return measured


def torch_graph(torch, network, images):
    """Return a function that runs a PyTorch network as a CUDA graph."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(5):
            network(images)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        network(images)
    # The graph holds neither its input nor its weights.
    return partial(lambda *_: graph.replay(), network, images)


def peer_graphs(weights, frames, batch_sizes):
    """Return an Ultralytics model's CUDA graphs, by their name and the size of their batch."""
    os.environ["YOLO_OFFLINE"] = "true"
    import torch
    import ultralytics

    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    pixels = torch.from_numpy(np.array(frames)).cuda().permute(0, 3, 1, 2).half() / 255
    pixels = torch.nn.functional.interpolate(pixels, (640, 640))
    graphs = {}
    for batch_size in batch_sizes:
        for layout in (torch.contiguous_format, torch.channels_last):
            network = ultralytics.YOLO(weights).model.fuse(verbose=False).eval().cuda().half().to(memory_format=layout)
            images = pixels[:batch_size].contiguous(memory_format=layout)
            graphs[f"PyTorch, {layout}", batch_size] = torch_graph(torch, network, images)
        # It chooses the layout itself, so once is enough.
        graphs["torch.compile", batch_size] = torch_graph(torch, torch.compile(network, dynamic=False), images)
    return graphs


def measure(runners, peers, frames, batch_sizes):
    operations_per_ms, bytes_per_ms = ceilings()
    print(f"ceilings: {operations_per_ms / 1e9:.0f} TFLOP/s, {bytes_per_ms / 1e9:.2f} TB/s")
    jobs = [(Frame(pixels, "bgr8"), DetectionParams(0.25, 0.7, 100)) for pixels in frames]
    first_models_times = {}
    for name, runner in runners.items():
        print(f"{name}: {runner.backend.summary}; batches of up to {runner.capacity}")
        for batch_size in batch_sizes:
            if batch_size <= runner.capacity:
                measured = time_runner(runner, jobs[:batch_size], operations_per_ms, bytes_per_ms)
                first_models_times.setdefault(batch_size, measured if name == next(iter(runners)) else math.nan)
    for (name, batch_size), replay in peers.items():
        theirs = median_ms(replay)
        ratio = first_models_times.get(batch_size, math.nan) / theirs
        print(f"{name}, batch {batch_size}: {theirs:.3f} ms; ours takes {ratio:.2f} of that")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--peer", help="the peer's form of the first model")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rung", default="cudnn-fp16")
    options = parser.parse_args()

    frames = frames_720p(options.video, max(options.batch_sizes))
    # First, since the engine keeps PyTorch out of a process that has not imported it yet.
    peers = peer_graphs(options.peer, frames, options.batch_sizes) if options.peer else {}
    engine = CudaEngine(0)
    runners = {
        os.path.basename(path): engine.prepare(import_model(resolve_model(path)), backend_named(options.rung))
        for path in options.models
    }
    measure(runners, peers, frames, options.batch_sizes)


if __name__ == "__main__":
    main()
