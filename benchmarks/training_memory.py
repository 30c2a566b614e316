"""Whether memory stays flat in multi-scale training, with validation and checkpoints on.

python benchmarks/training_memory.py bccd out --model yolov3-tiny.cfg --max-epoch 300

All arguments after the two go to `jsk-dl train`; the cfg needs random=1. A run validates 20 times, and sees every size
in its first steps. For each interval up to a validation this gives the peak and the median of the memory that the run's
processes had, sampled 20 times a second: the peak of an export could hide slow growth. It exits 1 if either is 2%
higher in an interval of the last three quarters than in any of the first.
"""

import subprocess
import sys
import threading
import time
from contextlib import suppress
from statistics import median

import psutil

GPU_MEMORY_COMMAND = [
    "nvidia-smi",
    "--id=0",
    "--query-gpu=memory.used",
    "--format=csv,noheader,nounits",
    "--loop-ms=50",
]
SAMPLE_SECONDS = 0.05
MIN_INTERVALS = 8
MAX_GROWTH = 0.02


def resident_mib(parent):
    """Yield the resident memory of a process and its descendants, without end."""
    while True:
        with suppress(psutil.Error):
            yield sum(process.memory_info().rss for process in [parent, *parent.children(recursive=True)]) / 2**20
        time.sleep(SAMPLE_SECONDS)


def collect(values):
    """Return a list that a thread fills with the values as they come."""
    samples = []

    def append_all():
        for value in values:
            samples.append(value)

    threading.Thread(target=append_all, daemon=True).start()
    return samples


def take_statistics(samples):
    """Return the peak and the median of each list of samples, and empty the lists."""
    statistics = {}
    for name, values in samples.items():
        statistics[f"{name} peak"] = max(values)
        statistics[f"{name} median"] = median(values)
        values.clear()
    return statistics


def measure_intervals(run, on_gpu):
    """Print a run's log until it ends, and return the statistics of each interval up to a validation."""
    samples = {"host": collect(resident_mib(run))}
    intervals = []
    monitor = subprocess.Popen(GPU_MEMORY_COMMAND, stdout=subprocess.PIPE) if on_gpu else None
    try:
        if monitor:
            samples["GPU"] = collect(map(float, monitor.stdout))
        for line in run.stderr:
            if line.startswith("jsk-dl: epoch"):
                statistics = take_statistics(samples)
                intervals.append(statistics)
                epoch = line.split(":")[1].strip()
                line = ", ".join([epoch, *(f"{name} {mib:.0f} MiB" for name, mib in statistics.items())])
            print(line.strip(), flush=True)
    finally:
        if monitor:
            monitor.terminate()
    return intervals


def main():
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    data, output, *flags = sys.argv[1:]
    command = [sys.executable, "-m", "jsk_dl_perception", "train", data, "-o", output, "--no-cpu-fallback", *flags]
    run = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
    intervals = measure_intervals(run, on_gpu="cpu" not in flags)
    if run.wait() or len(intervals) < MIN_INTERVALS:
        sys.exit("the run failed, or was too short to tell")
    quarter = len(intervals) // 4
    growths = []
    for name in intervals[0]:
        values = [interval[name] for interval in intervals]
        first = max(values[:quarter])
        later = max(values[quarter:])
        growths.append(later / first - 1)
        print(f"{name}: at most {first:.0f} MiB in the first quarter, and {later:.0f} after it: {growths[-1]:+.2%}")
    sys.exit(max(growths) >= MAX_GROWTH)


if __name__ == "__main__":
    main()
