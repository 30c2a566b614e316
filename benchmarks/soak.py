"""Whether memory and descriptors stay flat: frames of changing sizes, and a model that is loaded again and again.

python benchmarks/soak.py model.onnx other.onnx video.avi

`other` stays loaded throughout, so that one worker does it all. It exits 1 if anything has grown too much.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import psutil
from frames import frames_720p

from jsk_dl_perception import Detector

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.machine import processes

WARM_UP_ROUNDS = 2
LARGEST = 1920, 1080
MAX_MEMORY_GROWTH = 0.02


def measure(watched, device):
    """Return the memory and the open descriptors of the watched processes, by name."""
    figures = {f"{role}, resident MiB": process.memory_info().rss / 2**20 for role, process in watched.items()}
    if device != "cpu":
        command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        figures["GPU, MiB in use"] = sum(map(float, subprocess.check_output(command).split()))
    return figures | {f"{role}, descriptors": process.num_fds() for role, process in watched.items()}


def report_growth(samples):
    """Print how each figure has changed since the warm-up, and return whether any has grown too much."""
    grown = False
    for name, first in samples[WARM_UP_ROUNDS - 1].items():
        later = [sample[name] for sample in samples[WARM_UP_ROUNDS:]]
        growth = max(later) / first - 1
        grown |= growth > 0 if "descriptors" in name else growth >= MAX_MEMORY_GROWTH
        print(f"{name:28} first {first:7.1f}  last {later[-1]:7.1f}  most {max(later):7.1f}  {growth:+.2%}")
    return grown


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "other", "video"):
        parser.add_argument(name)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--frames", type=int, default=100_000)
    parser.add_argument("--reloads", type=int, default=20)
    options = parser.parse_args()
    # Crops of a few large frames give every size without the cost of scaling.
    pictures = [cv2.resize(frame, LARGEST) for frame in frames_720p(options.video, 4)]
    sizes = random.Random(0)

    def frames(count):
        for _ in range(count - 1):
            yield sizes.choice(pictures)[: sizes.randint(32, LARGEST[1]), : sizes.randint(32, LARGEST[0])]
        # So that each round ends with buffers of the same size.
        yield pictures[0]

    settings = {"device": options.device, "cpu_fallback": False}
    frames_per_round = options.frames // options.reloads
    samples = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JSK_DL_RUNTIME_DIR"] = folder
        with Detector(options.other, **settings) as other:
            watched = {"client": psutil.Process(), **{role: processes(role)[0] for role in ("supervisor", "server")}}
            began = time.monotonic()
            boxes = 0
            for _ in range(WARM_UP_ROUNDS + options.reloads):
                with Detector(options.model, **settings) as detector:
                    boxes += sum(map(len, detector.detect_many(frames(frames_per_round))))
                    other.detect(pictures[0])
                    if detector.stepped_down or detector.worker_faults:
                        sys.exit(f"the run did not stay on its first back end and worker: {detector.rung_reason}")
                # Long enough for the worker to free the model, so that the next round loads it anew.
                time.sleep(0.5)
                samples.append(measure(watched, options.device))
    print(
        f"after warm-up: {frames_per_round * options.reloads} frames and {options.reloads} reloads on {detector.rung}"
    )
    print(f"in all: {boxes} boxes in {time.monotonic() - began:.0f} s")
    sys.exit(int(report_growth(samples)))


if __name__ == "__main__":
    main()
