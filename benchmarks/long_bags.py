"""The rate of `jsk-dl eval` beside its floors and a peer, and that it needs memory only for its detections.

python benchmarks/long_bags.py vtest.avi vtest.mot.txt --model yolov8n.onnx [--peer yolov8n.yaml]

The bags repeat the video as 640x480 JPEGs, with its labels on a topic. Other flags go to `jsk-dl eval`.
The floors are decoding alone on all cores, and the GPU alone. The peer is Ultralytics' `predict` on the same JPEGs as
files. From a .yaml it has random weights and finds nothing, which favours it.

With three bags it exits 1 if, from the middle one to the long one, memory grows by more than the added detections take
as a COCO results file, or an added frame takes a quarter more time than it did from the short bag to the middle one.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from functools import partial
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
SAMPLING_SECONDS = 1
FLOOR_FRAMES = 400
PEER_FRAMES = 224
PEER_BATCH_SIZES = (1, 16)


class Measurement(NamedTuple):
    """What one run of `jsk-dl eval` took."""

    frames: int
    detections: int
    seconds: float
    peak_mib: float
    worker_peak_mib: float
    #: The size of the detections as a COCO results file.
    coco_mib: float


def read_jpegs(video):
    """Yield each frame of the video as the bags hold it, and the size that it had."""
    # The package and OpenCV are imported only in other processes, so that the measuring one stays small.
    import cv2

    from jsk_dl_perception.images.files import Source, read_frames

    for frame in read_frames(Source(video, video)):
        scaled = cv2.resize(frame.pixels, (WIDTH, HEIGHT))
        _, jpeg = cv2.imencode(".jpg", scaled, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
        yield jpeg.tobytes(), frame.pixels.shape[1::-1]


def write_bag(path, video, tracks, frame_count):
    """Write a bag that repeats the video and its labels, and return the video's first JPEGs."""
    from jsk_dl_perception.datasets.bags.messages import bag_writer, serialize
    from jsk_dl_perception.datasets.labels.formats.text_rows import read_mot
    from jsk_dl_perception.datasets.labels.topic import message_from_ground_truth
    from support import bags

    labels = read_mot(tracks, None)
    clip = []
    for (jpeg, (width, height)), annotations in zip(read_jpegs(video), labels.frames, strict=True):
        annotations.objects["box"] *= [WIDTH / width, HEIGHT / height] * 2
        clip.append((jpeg, annotations.objects))
    with bag_writer(path) as write:
        for number, (jpeg, objects) in enumerate(islice(cycle(clip), frame_count)):
            stamp = bags.stamp(number)
            image = bags.compressed(jpeg, stamp, form="jpeg")
            ground_truth = message_from_ground_truth(objects, labels.names, stamp, "camera")
            for topic, message in ((bags.CAMERA, image), (LABEL_TOPIC, ground_truth)):
                write(topic, message.__msgtype__, stamp, serialize(message))
    return [jpeg for jpeg, _ in islice(cycle(clip), PEER_FRAMES)]


def in_another_process(function, *arguments):
    """Return the function's result. A child's peak of memory starts from its parent's size, so this one stays small."""
    with multiprocessing.Pool(1) as pool:
        return pool.apply(function, arguments)


def decoding_rate(jpegs, barrier):
    """Return the frames a second that this process decodes, while the others at the barrier do so too."""
    import cv2
    import numpy as np

    # As in `eval`'s processes, glibc is to keep the memory of the last frame.
    bytearray(16 * MIB)
    buffers = [np.frombuffer(jpeg, np.uint8) for jpeg in islice(cycle(jpegs), FLOOR_FRAMES)]
    barrier.wait()
    start = time.perf_counter()
    for buffer in buffers:
        cv2.imdecode(buffer, cv2.IMREAD_COLOR)
    return FLOOR_FRAMES / (time.perf_counter() - start)


def gpu_rate(jpegs, model_name, result):
    """Return the frames a second of the engine, on full batches of decoded frames with `eval`'s settings."""
    import numpy as np

    from jsk_dl_perception.engines.backends import backend_named
    from jsk_dl_perception.engines.base import DetectionParams
    from jsk_dl_perception.engines.cuda.runtime.engine import CudaEngine
    from jsk_dl_perception.images.encodings import Frame, decode_image
    from jsk_dl_perception.models.catalog import resolve_model
    from jsk_dl_perception.models.loading import import_model

    engine = CudaEngine(0)
    runner = engine.prepare(import_model(resolve_model(model_name)), backend_named(result["rung"]))
    keys = "score_thresh", "nms_thresh", "max_detections", "multi_label"
    params = DetectionParams(**{key: result["protocol"][key] for key in keys})
    pixels = np.array([decode_image(jpeg, "a frame") for jpeg in jpegs[: runner.capacity]])
    engine.pin(pixels.reshape(-1))
    jobs = [(Frame(each, "bgr8"), params) for each in pixels]
    return runner.capacity / statistics.median(timeit.repeat(lambda: runner.run_batch(jobs), number=1, repeat=200))


def peer_rates(jpegs, weights, folder, result):
    """Return the frames a second of Ultralytics' `predict` on the JPEGs as files, by batch size."""
    os.environ["YOLO_OFFLINE"] = "true"
    import ultralytics

    folder.mkdir()
    for number, jpeg in enumerate(jpegs):
        (folder / f"{number:04}.jpg").write_bytes(jpeg)
    device = "cpu" if result["rung"] == "cpu" else 0
    rates = {}
    for batch_size in PEER_BATCH_SIZES:
        predict = partial(ultralytics.YOLO(weights).predict, folder, stream=True, batch=batch_size, verbose=False)
        times = [time.perf_counter() for _ in predict(device=device, conf=result["protocol"]["score_thresh"])]
        # The first batches load the model and warm it up.
        timed = times[2 * max(PEER_BATCH_SIZES) - 1 :]
        rates[batch_size] = (len(timed) - 1) / (timed[-1] - timed[0])
    return rates


def print_floors_and_peer(jpegs, result_path, peer):
    """Print the rates that bound that of the last evaluation, and the peer's."""
    result = json.loads(result_path.read_text())
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.Manager() as manager, multiprocessing.Pool(cores) as pool:
        rates = pool.starmap(decoding_rate, [(jpegs, manager.Barrier(cores))] * cores, chunksize=1)
    print(f"decoding alone, on {cores} cores: {sum(rates):.0f} frames/s", flush=True)
    if result["rung"] != "cpu":
        rate = in_another_process(gpu_rate, jpegs, result["model"]["name"], result)
        print(f"the GPU alone, with uploads and NMS: {rate:.0f} frames/s", flush=True)
    if peer:
        ours = result["frames"]["processed"] / result["timing"]["seconds"]
        rates = in_another_process(peer_rates, jpegs, peer, result_path.with_name("jpegs"), result)
        for batch_size, rate in rates.items():
            print(f"predict, batch {batch_size}: {rate:.0f} frames/s; eval is {ours / rate:.1f} times as fast")


def run_for_peaks(command):
    """Run a command. Return its peak memory, the most that its forks had to themselves, and its worker's peak, in MiB.

    Exits if it fails.
    """
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    worker_peak = 0
    forks_peak = 0
    ended = False
    while not ended:
        # Reading the forks' memory holds them up, so it is done seldom.
        deadline = time.monotonic() + SAMPLING_SECONDS
        while not ended and time.monotonic() < deadline:
            time.sleep(0.05)
            ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        with suppress(OSError, StopIteration, psutil.Error):
            worker_peak = max([worker_peak, *map(peak_memory, processes("server"))])
            forks = [child for child in process.children() if child.cmdline() == process.cmdline()]
            forks_peak = max(forks_peak, sum(fork.memory_full_info().uss for fork in forks))
    if status:
        sys.exit(f"this failed: {' '.join(map(str, command))}")
    return usage.ru_maxrss / 1024, forks_peak / MIB, worker_peak / MIB


def measure(path, flags):
    """Run one whole evaluation of a bag, with the report, and print and return what it took."""
    result_path = path.with_name("result.json")
    coco_path = path.with_name("found.json")
    outputs = "--json", result_path, "--save-coco", coco_path, "--report", path.with_name("report.html")
    start = time.monotonic()
    peak_mib, forks_mib, worker_peak_mib = run_for_peaks(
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
        "its forks' MiB": forks_mib,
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
    parser.add_argument("--frames", type=int, nargs="+", default=[200, 2000, 20_000], help="of each bag")
    parser.add_argument("--peer", help="the peer's form of the model")
    parser.add_argument("--no-labels", action="store_true", help="so at the live settings, and with no metrics")
    options, flags = parser.parse_known_args()
    if not options.no_labels:
        flags += ["--labels", LABEL_TOPIC]
    measurements = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JSK_DL_RUNTIME_DIR"] = folder
        for frame_count in options.frames:
            path = Path(folder, f"{frame_count}.{options.kind}")
            jpegs = in_another_process(write_bag, path, options.video, options.tracks, frame_count)
            if not measurements:
                # Compiling the kernels takes time and memory that the later runs would be spared.
                measure(path, flags)
            measurements.append(measure(path, flags))
        print_floors_and_peer(jpegs, Path(folder, "result.json"), options.peer)
    sys.exit(1 if len(measurements) == 3 and not scales_well(*measurements) else 0)


if __name__ == "__main__":
    main()
