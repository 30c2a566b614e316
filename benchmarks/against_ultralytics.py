"""`Detector.detect` beside Ultralytics' `predict`, on the same 720p frames in one run.

    python benchmarks/against_ultralytics.py yolov8n.onnx video.avi

It needs a GPU, PyTorch and Ultralytics 8.4.190 or later. Without --weights the peer gets the same architecture with
random weights. It then finds nothing, so its NMS has no work, which favours it.
"""

import argparse
import os
from functools import partial

import numpy as np
from frames import frames_720p, milliseconds

from jsk_dl_perception import Detector

ROUNDS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("video")
    parser.add_argument("--weights", default="yolov8n.yaml", help="the peer's model")
    options = parser.parse_args()

    os.environ["YOLO_OFFLINE"] = "true"
    import torch
    import ultralytics

    frames = frames_720p(options.video)
    with Detector(options.model, cpu_fallback=False) as detector:
        ours = f"Detector.detect, {detector.precision}"
        calls = {ours: detector.detect}
        for bits in (32, 16):
            peer = ultralytics.YOLO(options.weights)
            calls[f"predict, fp{bits}"] = partial(peer.predict, device=0, quantize=bits, verbose=False)
        times = {name: [] for name in calls}
        # They take turns, so that a change in the machine's speed meets all alike. The first round warms up.
        for round_number in range(ROUNDS + 1):
            for name, call in calls.items():
                measured = milliseconds(call, frames)
                times[name] += measured if round_number else []
        boxes = np.mean([len(found) for found in detector.detect_many(frames)])

    print(f"{torch.cuda.get_device_name(0)}, Ultralytics {ultralytics.__version__}, PyTorch {torch.__version__}")
    print(f"{len(times[ours])} frames of 1280x720 each; Detector finds {boxes:.1f} boxes a frame")
    for name, measured in times.items():
        print(f"{name:<24} median {np.median(measured):6.2f} ms   p99 {np.percentile(measured, 99):6.2f} ms")
    fastest_peer = min(np.median(measured) for name, measured in times.items() if name != ours)
    print(f"Detector.detect is {fastest_peer / np.median(times[ours]):.1f} times as fast as the faster predict")


if __name__ == "__main__":
    main()
