"""Models on the GPU beside ONNX Runtime on the CPU, on the same 720p frames in one run.

    python benchmarks/engines.py video.avi first.onnx second.weights

It needs a GPU. The first frame is timed apart, since a model whose size follows the frame's is compiled for it.
"""

import argparse
import time

import numpy as np
from frames import frames_720p, milliseconds

from jsk_dl_perception import Detector


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("models", nargs="+")
    options = parser.parse_args()

    frames = frames_720p(options.video, 50)
    for model in options.models:
        began = time.perf_counter()
        with Detector(model, cpu_fallback=False) as gpu:
            ready = time.perf_counter() - began
            (first,) = milliseconds(gpu.detect, frames[:1])
            on_gpu = np.median(milliseconds(gpu.detect, frames))
            rung = gpu.rung
        with Detector(model, device="cpu") as cpu:
            on_cpu = np.median(milliseconds(cpu.detect, frames[:5]))
        print(f"{model}: ready {ready:.1f} s, first frame {first:.0f} ms, {rung} {on_gpu:.1f} ms, cpu {on_cpu:.0f} ms")


if __name__ == "__main__":
    main()
