"""Check that `jsk-dl eval` needs memory only for its detections, and time in proportion to the frames.

python benchmarks/long_bags.py vtest.avi vtest.mot.txt --model yolox_nano.onnx --label-names coco

The bags repeat the video as 640x480 JPEGs, with its labels on a topic. Other flags go to `jsk-dl eval`.
It exits 1 if, from the middle bag to the long one, memory grows by more than the added detections take as a COCO
results file, or an added frame takes a quarter more time than it did from the short bag to the middle one.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.machine import peak_memory, processes

WIDTH = 640
HEIGHT = 480
JPEG_QUALITY = 80
LABEL_TOPIC = "/ground_truth"
MAX_SLOWDOWN = 1.25
MIB = 2**20


class Measurement(NamedTuple):
    """What one run of `jsk-dl eval` took."""

    frames: int
    detections: int
    seconds: float
    peak_mib: float
    worker_peak_mib: float
    #: The size of the detections as a COCO results file.
    coco_mib: float


def write_bag(path, video, tracks, frame_count):
    """Write a bag that repeats the video and its labels."""
    # Imported here, so that the measuring process stays small.
    import cv2

    from jsk_dl_perception.datasets.bags.messages import bag_writer, serialize
    from jsk_dl_perception.datasets.labels.formats.text_rows import read_mot
    from jsk_dl_perception.datasets.labels.topic import message_from_ground_truth
    from jsk_dl_perception.images.files import Source, read_frames
    from support import bags

    labels = read_mot(tracks, None)
    clip = []
    for frame, annotations in zip(read_frames(Source(video, video)), labels.frames, strict=True):
        height, width, _ = frame.pixels.shape
        annotations.objects["box"] *= [WIDTH / width, HEIGHT / height] * 2
        scaled = cv2.resize(frame.pixels, (WIDTH, HEIGHT))
        _, jpeg = cv2.imencode(".jpg", scaled, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
        clip.append((jpeg.tobytes(), annotations.objects))
    with bag_writer(path) as write:
        for number, (jpeg, objects) in enumerate(islice(cycle(clip), frame_count)):
            stamp = bags.stamp(number)
            image = bags.compressed(jpeg, stamp, form="jpeg")
            ground_truth = message_from_ground_truth(objects, labels.names, stamp, "camera")
            for topic, message in ((bags.CAMERA, image), (LABEL_TOPIC, ground_truth)):
                write(topic, message.__msgtype__, stamp, serialize(message))


def run_for_peaks(command):
    """Run a command, and return its peak memory and its worker's in MiB. Exits if it fails."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    worker_peak = 0
    while True:
        ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        if ended:
            break
        with suppress(OSError, StopIteration, psutil.Error):
            worker_peak = max([worker_peak, *map(peak_memory, processes("server"))])
        time.sleep(0.25)
    if status:
        sys.exit(f"this failed: {' '.join(map(str, command))}")
    return usage.ru_maxrss / 1024, worker_peak / MIB


def measure(path, flags):
    """Run one whole evaluation of a bag, with the report, and print and return what it took."""
    result_path = path.with_name("result.json")
    coco_path = path.with_name("found.json")
    outputs = "--json", result_path, "--save-coco", coco_path, "--report", path.with_name("report.html")
    start = time.monotonic()
    peak_mib, worker_peak_mib = run_for_peaks(
        [sys.executable, "-m", "jsk_dl_perception", "eval", path, *outputs, *flags]
    )
    seconds = time.monotonic() - start

    result = json.loads(result_path.read_text())
    frames = result["frames"]["processed"]
    with coco_path.open() as file:
        # The keys that COCO's format lacks are not counted.
        entry_sizes = [len(line.partition(', "image"')[0]) + len("},") for line in file if "bbox" in line]
    coco_mib = sum(entry_sizes) / MIB
    printed = {
        "frames": frames,
        "detections": len(entry_sizes),
        "s": seconds,
        "s before scoring": result["timing"]["seconds"],
        "peak MiB": peak_mib,
        "frames/s before scoring": frames / result["timing"]["seconds"],
        "worker's peak MiB": worker_peak_mib,
        "as COCO results, MiB": coco_mib,
    }
    print(path.name, result["rung"], *(f"{key}: {value:.7g};" for key, value in printed.items()), flush=True)
    return Measurement(frames, len(entry_sizes), seconds, peak_mib, worker_peak_mib, coco_mib)


def ms_per_added_frame(shorter, longer):
    return 1000 * (longer.seconds - shorter.seconds) / (longer.frames - shorter.frames)


def scales_well(short, middle, long):
    """Print how memory and time grow with the bag, and return whether both stay within their limits."""
    grown_mib = long.peak_mib - middle.peak_mib + max(0, long.worker_peak_mib - middle.worker_peak_mib)
    bytes_per_detection = grown_mib * MIB / (long.detections - middle.detections)
    added_coco_mib = long.coco_mib - middle.coco_mib
    early_ms = ms_per_added_frame(short, middle)
    late_ms = ms_per_added_frame(middle, long)
    print(f"memory grew by {grown_mib:.1f} MiB, which is {bytes_per_detection:.0f} bytes a detection")
    print(f"the added detections take {added_coco_mib:.1f} MiB as COCO results")
    print(f"an added frame takes {early_ms:.2f} ms up to the middle bag, and {late_ms:.2f} ms from there")
    return grown_mib <= added_coco_mib and late_ms <= MAX_SLOWDOWN * early_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", type=Path)
    parser.add_argument("tracks", type=Path)
    parser.add_argument("--kind", choices=("mcap", "db3", "bag"), default="mcap")
    parser.add_argument("--frames", type=int, nargs=3, default=[200, 2000, 20_000])
    parser.add_argument("--no-labels", action="store_true", help="so at the live settings, and with no metrics")
    options, flags = parser.parse_known_args()
    if not options.no_labels:
        flags += ["--labels", LABEL_TOPIC]
    measurements = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JSK_DL_RUNTIME_DIR"] = folder
        for frame_count in options.frames:
            path = Path(folder, f"{frame_count}.{options.kind}")
            # In another process, since a child's peak starts from its parent's size.
            with multiprocessing.Pool(1) as pool:
                pool.apply(write_bag, (path, options.video, options.tracks, frame_count))
            if not measurements:
                # Compiling the kernels takes time and memory that the later runs would be spared.
                measure(path, flags)
            measurements.append(measure(path, flags))
    sys.exit(0 if scales_well(*measurements) else 1)


if __name__ == "__main__":
    main()
