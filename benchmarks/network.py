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

from jsk_dl_perception.engines.base import DetectionParams, EngineOptions
from jsk_dl_perception.engines.cuda.compiler.plan import Convolution
from jsk_dl_perception.engines.cuda.compiler.schedule import schedule
from jsk_dl_perception.engines.cuda.runtime.binding import Binding
from jsk_dl_perception.engines.cuda.runtime.engine import CudaEngine
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.loading import import_model
from jsk_dl_perception.models.locate import resolve_model

BATCHES = (1, 8)


def milliseconds(launch):
    start = cupy.cuda.Event()
    end = cupy.cuda.Event()
    times = []
    for _ in range(220):
        start.record()
        launch()
        end.record()
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end))
    return np.median(times[20:])


def ours(engine, path, frames):
    model = import_model(resolve_model(path))
    runner = engine.prepare(model, EngineOptions("fp16"))
    jobs = [(Frame(pixels, "bgr8"), DetectionParams(0.25, model.nms_thresh, 100)) for pixels in frames]
    print(f"{os.path.basename(path)}: {runner.backend.summary}; {len(runner.run(*jobs[0]))} boxes")
    plan = runner._plan
    nothing = cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")
    times = {}
    nothing((1,), (1,), ())
    with patch.object(Binding, "_run", lambda *_: nothing((1,), (1,), ())):
        launches = milliseconds(runner._binding.capture(lambda: None, schedule(plan), 1).launch)
    shapes = [step.shape for step in plan.steps if isinstance(step, Convolution)]
    operations = sum(2 * shape.source[0] * math.prod((*shape.taps, *shape.target)) for shape in shapes)
    for count in (count for count in BATCHES if count <= runner.capacity):
        runner.run_batch(jobs[:count])
        times[count] = milliseconds(runner._graphs[count].launch)
        moved = sum(buffer.extent(count) for step in plan.steps for buffer in set(step.buffers))
        print(
            f"  batch {count}: {times[count]:.3f} ms for {count * operations / 1e9:.1f} GFLOP and {moved / 1e6:.0f} MB;"
            f" its {len(plan.steps)} kernels take {launches:.3f} ms if they are empty"
        )
    return times


def graphed(torch, network, images):
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(5):
            network(images)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        network(images)
    return milliseconds(graph.replay)


def peer(weights, frames, times):
    os.environ["YOLO_OFFLINE"] = "true"
    import torch
    import ultralytics

    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    pixels = torch.from_numpy(np.array(frames)).cuda().permute(0, 3, 1, 2).half() / 255
    pixels = torch.nn.functional.interpolate(pixels, (640, 640))
    for layout in (torch.contiguous_format, torch.channels_last):
        network = ultralytics.YOLO(weights).model.fuse(verbose=False).eval().cuda().half().to(memory_format=layout)
        ways = [("PyTorch", network, count) for count in BATCHES]
        # It chooses the layout itself.
        ways += [("torch.compile", torch.compile(network, dynamic=False), 1)] * (layout == torch.channels_last)
        for name, way, count in ways:
            theirs = graphed(torch, way, pixels[:count].contiguous(memory_format=layout))
            print(f"{name}, {layout}, batch {count}: {theirs:.3f} ms; ours takes {times[count] / theirs:.2f} of that")
    square = torch.randn(8192, 8192, device="cuda").half()
    large = torch.randn(1 << 28, device="cuda")
    print(f"ceilings: {2 * 8192**3 / milliseconds(partial(torch.mm, square, square)) / 1e9:.0f} TFLOP/s,", end=" ")
    print(f"{2 * large.nbytes / milliseconds(large.clone) / 1e9:.2f} TB/s")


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
    frames = frames_720p(options.video, max(BATCHES))
    times = [ours(engine, path, frames) for path in options.models]
    if options.peer:
        peer(options.peer, frames, times[0])


if __name__ == "__main__":
    main()
