"""Whether memory stays flat in multi-scale training, with validation and checkpoints on.

python benchmarks/training_memory.py bccd out --model yolov3-tiny.cfg --max-epoch 300

All arguments after the two go to `jsk-dl train`; the cfg needs random=1. A run validates 20 times, and sees every size
in its first steps. For each stretch up to a validation this gives the peak and the median of the memory that the run's
processes had, sampled 20 times a second: the peak of an export could hide slow growth. It exits 1 if either is 2%
higher in a stretch of the last three quarters than in any of the first.
"""

import subprocess
import sys
import threading
import time
from contextlib import suppress
from statistics import median

import psutil

GPU = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"]
MEASURES = {"peak": max, "median": median}


def resident(parent):
    while True:
        with suppress(psutil.Error):
            yield sum(each.memory_info().rss for each in [parent, *parent.children(recursive=True)]) / 2**20
        time.sleep(0.05)


def follow(values, into):
    def copy():
        for value in values:
            into.append(value)

    threading.Thread(target=copy, daemon=True).start()


def main():
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    data, output, *flags = sys.argv[1:]
    command = [sys.executable, "-m", "jsk_dl_perception", "train", data, "-o", output, "--no-cpu-fallback", *flags]
    run = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
    samples = {"host": []}
    stretches = []
    follow(resident(run), samples["host"])
    gpu = None if "cpu" in flags else subprocess.Popen(GPU, stdout=subprocess.PIPE)
    try:
        if gpu:
            follow(map(float, gpu.stdout), samples.setdefault("GPU", []))
        for line in run.stderr:
            if line.startswith("jsk-dl: epoch"):
                stretches.append({f"{name} {k}": of(samples[name]) for name in samples for k, of in MEASURES.items()})
                line = line.split(":")[1].strip() + "".join(f", {k} {v:.0f} MiB" for k, v in stretches[-1].items())
                for values in samples.values():
                    values.clear()
            print(line.strip(), flush=True)
    finally:
        if gpu:
            gpu.terminate()
    if run.wait() or len(stretches) < 8:
        sys.exit("the run failed, or was too short to tell")
    growths = []
    for name in stretches[0]:
        values = [stretch[name] for stretch in stretches]
        quarter = len(stretches) // 4
        first = max(values[:quarter])
        later = max(values[quarter:])
        growths.append(later / first - 1)
        print(f"{name}: at most {first:.0f} MiB in the first quarter, and {later:.0f} after it: {growths[-1]:+.2%}")
    sys.exit(max(growths) >= 0.02)


if __name__ == "__main__":
    main()
