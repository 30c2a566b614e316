"""The GPU's time for a frame that has been uploaded, beside PyTorch's for the network alone, and its floors.

    python benchmarks/network.py video.avi yolov8n.onnx [MODEL...] [--peer yolov8n.yaml]

Ours also holds the resize from 720p, the thresholds and NMS. The peer is an Ultralytics model at 640x640, fused and in
FP16. All run as CUDA graphs, and are timed by CUDA events.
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

BATCH_SIZES = (1, 8)
WARM_UP_RUNS = 20
TIMED_RUNS = 200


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


def time_engine(engine, path, frames):
    """Print a model's times on the CUDA engine, and return them by batch size."""
    model = import_model(resolve_model(path))
    runner = engine.prepare(model, backend_named("cudnn-fp16"))
    jobs = [(Frame(pixels, "bgr8"), DetectionParams(0.25, model.nms_thresh, 100)) for pixels in frames]
    print(f"{os.path.basename(path)}: {runner.backend.summary}; {len(runner.run(*jobs[0]))} boxes")
    plan = runner._plan
    overhead = launch_overhead_ms(runner)
    specs = [step.spec for step in plan.convolutions]
    flop = sum(2 * spec.input.channels * math.prod((*spec.kernel_size, *spec.output)) for spec in specs)
    times = {}
    for batch_size in BATCH_SIZES:
        if batch_size > runner.capacity:
            continue
        runner.run_batch(jobs[:batch_size])
        times[batch_size] = median_ms(runner._graphs[batch_size].launch)
        bytes_moved = sum(buffer.allocation_size(batch_size) for step in plan.steps for buffer in set(step.buffers))
        print(
            f"  batch {batch_size}: {times[batch_size]:.3f} ms for {batch_size * flop / 1e9:.1f} GFLOP"
            f" and {bytes_moved / 1e6:.0f} MB; its {len(plan.steps)} kernels take {overhead:.3f} ms if they are empty"
        )
    return times


def torch_graph_ms(torch, network, images):
    """Return the time of a PyTorch network as a CUDA graph."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(5):
            network(images)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        network(images)
    return median_ms(graph.replay)


def time_peer(weights, frames, our_times):
    """Print an Ultralytics model's times beside ours, and the GPU's peak arithmetic and memory rates."""
    os.environ["YOLO_OFFLINE"] = "true"
    import torch
    import ultralytics

    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    pixels = torch.from_numpy(np.array(frames)).cuda().permute(0, 3, 1, 2).half() / 255
    pixels = torch.nn.functional.interpolate(pixels, (640, 640))
    for layout in (torch.contiguous_format, torch.channels_last):
        network = ultralytics.YOLO(weights).model.fuse(verbose=False).eval().cuda().half().to(memory_format=layout)
        variants = [("PyTorch", network, batch_size) for batch_size in BATCH_SIZES]
        # torch.compile chooses the layout itself, so once is enough.
        if layout == torch.channels_last:
            variants.append(("torch.compile", torch.compile(network, dynamic=False), 1))
        for name, variant, batch_size in variants:
            theirs = torch_graph_ms(torch, variant, pixels[:batch_size].contiguous(memory_format=layout))
            ratio = our_times[batch_size] / theirs
            print(f"{name}, {layout}, batch {batch_size}: {theirs:.3f} ms; ours takes {ratio:.2f} of that")
    square = torch.randn(8192, 8192, device="cuda").half()
    large = torch.randn(1 << 28, device="cuda")
    print(f"ceilings: {2 * 8192**3 / median_ms(partial(torch.mm, square, square)) / 1e9:.0f} TFLOP/s,", end=" ")
    print(f"{2 * large.nbytes / median_ms(large.clone) / 1e9:.2f} TB/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--peer", help="the peer's form of the first model")
    options = parser.parse_args()
    if options.peer:
        # The engine keeps it out of a process that has not imported it yet.
        import torch  # noqa: F401
    engine = CudaEngine(0)
    frames = frames_720p(options.video, max(BATCH_SIZES))
    times = [time_engine(engine, path, frames) for path in options.models]
    if options.peer:
        time_peer(options.peer, frames, times[0])


if __name__ == "__main__":
    main()
