"""`Detector.detect` beside Ultralytics' `predict`, on the same 720p frames in one run.

    python benchmarks/against_ultralytics.py video.avi yolov8n.onnx
    python benchmarks/against_ultralytics.py video.avi yolov8n.onnx yolov8n-int8.onnx --cpu-threads 2

It needs PyTorch and Ultralytics 8.4.190 or later, and a GPU unless --cpu-threads is given. Without --weights the peer
gets the same architecture with random weights. It then finds nothing, so its NMS has no work, which favours it.
"""

import argparse
import os
from contextlib import ExitStack
from functools import partial

import numpy as np
from frames import TURN, frames_720p, print_beside_peers, take_turns

from jsk_dl_perception import Detector


def peers(weights, threads):
    os.environ["YOLO_OFFLINE"] = "true"
    import torch
    import ultralytics

    where = f"{threads} threads" if threads else torch.cuda.get_device_name(0)
    print(f"{where}, Ultralytics {ultralytics.__version__}, PyTorch {torch.__version__}")
    for bits in (32,) if threads else (32, 16):
        call = partial(ultralytics.YOLO(weights).predict, device="cpu" if threads else 0, quantize=bits, verbose=False)
        # Its first call sets the thread count, to one less than the cores.
        call(np.zeros((720, 1280, 3), np.uint8))
        torch.set_num_threads(threads or torch.get_num_threads())
        yield f"predict, fp{bits}", call


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--weights", default="yolov8n.yaml", help="the peer's model")
    parser.add_argument("--cpu-threads", type=int)
    parser.add_argument("--frames", type=int, default=500)
    options = parser.parse_args()

    frames = frames_720p(options.video)
    threads = options.cpu_threads
    settings = {"device": "cpu" if threads else "cuda", "cpu_fallback": False, "cpu_threads": threads}
    with ExitStack() as opened:
        calls = {}
        for model in options.models:
            for aspect in (False, True):
                detector = opened.enter_context(Detector(model, match_aspect=aspect, **settings))
                name = f"{os.path.basename(model)}, {detector.rung}" + ", match_aspect" * aspect
                calls[name] = detector.detect
                print(f"{name} finds {np.mean([len(detector.detect(frame)) for frame in frames[:TURN]]):.1f} boxes")
        theirs = dict(peers(options.weights, threads))
        calls |= theirs | {"only copying a frame": partial(np.copyto, frames[0].copy())}
        times = take_turns(calls, frames, options.frames)

    print_beside_peers(times, theirs)


if __name__ == "__main__":
    main()
