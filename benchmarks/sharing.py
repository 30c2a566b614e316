"""What sharing a worker costs: a model's load and frame times alone, and when it joins a model that is being served.

python benchmarks/sharing.py model.onnx other.onnx video.avi
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from frames import frames_720p, milliseconds

from jsk_dl_perception import Detector


def load(model, device):
    """Return a detector, and the seconds that it took to load."""
    began = time.perf_counter()
    detector = Detector(model, device=device, cpu_fallback=False)
    return detector, time.perf_counter() - began


def report(case, detector, seconds, frames):
    with detector:
        median = np.median(milliseconds(detector.detect, frames * 3))
    print(f"{case}: ready in {seconds:.1f} s, detect takes {median:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "other", "video"):
        parser.add_argument(name)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    frames = frames_720p(options.video)

    for case in ("alone, first start", "alone, second start"):
        report(case, *load(options.model, options.device), frames)
        # Long enough for the worker to leave.
        time.sleep(2)

    other, _ = load(options.other, options.device)
    with other, ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load, options.model, options.device)
        times = []
        while not loading.done():
            times += milliseconds(other.detect, frames[:1])
            time.sleep(1 / 30)
        report("beside another model", *loading.result(), frames)
    print(f"the other model meanwhile, at 30 Hz: median {np.median(times):.1f} ms, worst {max(times):.0f} ms")


if __name__ == "__main__":
    main()
