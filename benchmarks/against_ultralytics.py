"""`Detector.detect` beside Ultralytics' `predict`, on the same 720p frames in one run.

    python benchmarks/against_ultralytics.py video.avi yolov8n.onnx
    python benchmarks/against_ultralytics.py video.avi yolov8x.onnx rtdetr-l.onnx --weights yolov8x.pt rtdetr-l.pt
    python benchmarks/against_ultralytics.py video.avi yolov8n.onnx yolov8n-int8.onnx --cpu-threads 2

It needs PyTorch and Ultralytics 8.4.190 or later, and a GPU unless --cpu-threads is given. A peer that is built from a
yaml has random weights. It then finds nothing, so its NMS has no work, which favours it. benchmarks/seeded.py makes
both forms of a model with the same weights.

On a GPU, the floor is the GPU's own time for the upload and the CUDA graph. An ordinary frame must also be copied.
"""

import argparse
import os
from contextlib import ExitStack
from functools import partial

import numpy as np
from frames import TURN, frames_720p, print_beside_peers, take_turns

from jsk_dl_perception import Detector


def is_detr(weights):
    return "detr" in os.path.basename(weights).lower()


def peers(weights, threads):
    os.environ["YOLO_OFFLINE"] = "true"
    import torch
    import ultralytics

    where = f"{threads} threads" if threads else torch.cuda.get_device_name(0)
    print(f"{weights} on {where}, Ultralytics {ultralytics.__version__}, PyTorch {torch.__version__}")
    tool = ultralytics.RTDETR if is_detr(weights) else ultralytics.YOLO
    for bits in (32,) if threads else (32, 16):
        call = partial(tool(weights).predict, device="cpu" if threads else 0, quantize=bits, verbose=False)
        # Its first call sets the thread count, to one less than the cores.
        call(np.zeros((720, 1280, 3), np.uint8))
        torch.set_num_threads(threads or torch.get_num_threads())
        yield f"predict, fp{bits}", call


def from_shared_memory(detector, frames):
    """Return a call that detects in a frame's twin, which is in shared memory already."""
    twins = detector.allocate_frame((len(frames), *frames[0].shape))
    twins[:] = frames
    twin_of = {id(frame): twin for frame, twin in zip(frames, twins, strict=True)}
    return lambda frame: detector.detect(twin_of[id(frame)])


def gpu_floor(detector, pixels):
    """Return a function that gives the GPU's milliseconds for a frame's upload, and for the model's CUDA graph."""
    import cupy
    from network import median_ms

    from jsk_dl_perception.engines.backends import backend_named
    from jsk_dl_perception.engines.cuda.runtime.engine import CudaEngine
    from jsk_dl_perception.engines.cuda.runtime.gpu import allocate, allocate_pinned, upload
    from jsk_dl_perception.images.encodings import Frame
    from jsk_dl_perception.models.loading import import_model

    runner = CudaEngine(0).prepare(import_model(detector.descriptor), backend_named(detector.rung), defer_batches=True)
    runner.run(Frame(pixels, "bgr8"), detector.detection_params(detector.settings))
    source = allocate_pinned(pixels.nbytes)
    target = allocate(pixels.nbytes)
    return lambda: (
        median_ms(partial(upload, target.ptr, source, cupy.cuda.Stream.null)),
        median_ms(runner._graphs[1].launch),
    )


def prepare(models, weights, frames, threads, opened):
    """Return the calls to time by name, the names of the peer's, and each model's `gpu_floor`."""
    settings = {"device": "cpu" if threads else "cuda", "cpu_fallback": False, "cpu_threads": threads}
    theirs = dict(peers(weights, threads))
    calls = {}
    floors = {}
    for model in models:
        # RT-DETR stretches a frame, so it has no padding to spare.
        for aspect in (False,) if is_detr(weights) else (False, True):
            detector = opened.enter_context(Detector(model, match_aspect=aspect, **settings))
            name = f"{os.path.basename(model)}, {detector.rung}" + ", match_aspect" * aspect
            calls[name] = detector.detect
            print(f"{name} finds {np.mean([len(detector.detect(frame)) for frame in frames[:TURN]]):.1f} boxes")
            if not (threads or aspect):
                calls[f"{name}, shared memory"] = from_shared_memory(detector, frames)
                floors[name] = gpu_floor(detector, frames[0])
    return calls | theirs | {"only copying a frame": partial(np.copyto, frames[0].copy())}, list(theirs), floors


def compare(calls, peer_names, floors, frames, count):
    print_beside_peers(take_turns(calls, frames, count), peer_names)
    for name, floor in floors.items():
        upload_ms, graph_ms = floor()
        print(f"the floor of {name}: {upload_ms + graph_ms:.2f} ms, of which the upload is {upload_ms:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("models", nargs="+")
    parser.add_argument(
        "--weights", nargs="+", default=["yolov8n.yaml"], help="the peer's .pt or yaml: one for all models, or one each"
    )
    parser.add_argument("--cpu-threads", type=int)
    parser.add_argument("--frames", type=int, default=500)
    options = parser.parse_args()
    if len(options.weights) not in (1, len(options.models)):
        parser.error("give --weights one file, or one for each model")
    for weights in options.weights:
        # Ultralytics would download it.
        if weights.endswith(".pt") and not os.path.isfile(weights):
            parser.error(f"there is no {weights}")

    frames = frames_720p(options.video)
    groups = [options.models] if len(options.weights) == 1 else [[model] for model in options.models]
    for models, weights in zip(groups, options.weights, strict=True):
        with ExitStack() as opened:
            compare(*prepare(models, weights, frames, options.cpu_threads, opened), frames, options.frames)


if __name__ == "__main__":
    main()
