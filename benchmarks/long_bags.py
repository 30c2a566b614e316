"""Whether `jsk-dl eval` needs memory only for its detections, and time in proportion to the frames.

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
from itertools import cycle, islice, pairwise
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.machine import peak_memory, processes

SIZE = 640, 480


def write_bag(path, video, tracks, count):
    import cv2

    from jsk_dl_perception.datasets.bags.messages import serialize
    from jsk_dl_perception.datasets.bags.writing import bag_writer
    from jsk_dl_perception.datasets.labels.mot import read_mot
    from jsk_dl_perception.datasets.labels.topic import detections_message
    from jsk_dl_perception.images.files import Source, read_frames
    from support import bags

    labels = read_mot(tracks, None)
    clip = []
    for picture, sheet in zip(read_frames(Source(video, video)), labels.sheets, strict=True):
        height, width, _ = picture.pixels.shape
        sheet.objects["box"] *= [SIZE[0] / width, SIZE[1] / height] * 2
        data = cv2.imencode(".jpg", cv2.resize(picture.pixels, SIZE), [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
        clip.append((data, sheet.objects))
    with bag_writer(path) as write:
        for number, (data, objects) in enumerate(islice(cycle(clip), count)):
            at = bags.stamp(number)
            image = bags.compressed(data, at, form="jpeg")
            truth = detections_message(objects, labels.names, at, "camera")
            for topic, message in ((bags.CAMERA, image), ("/truth", truth)):
                write(topic, message.__msgtype__, at, serialize(message))


def measure(path, flags):
    """One whole command, with the report."""
    result = path.with_name("result.json")
    saved = path.with_name("found.json")
    outputs = "--json", result, "--save-coco", saved, "--report", path.with_name("report.html")
    command = [sys.executable, "-m", "jsk_dl_perception", "eval", path, *outputs, *flags]
    began = time.monotonic()
    worker = 0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with suppress(OSError, StopIteration, psutil.Error):
            worker = max([worker, *map(peak_memory, processes("server"))])
        time.sleep(0.25)
    if ended[1]:
        sys.exit(f"this failed: {' '.join(map(str, command))}")
    seconds = time.monotonic() - began
    content = json.loads(result.read_text())
    with saved.open() as file:
        # The keys that COCO's format lacks are not counted.
        sizes = [len(line.partition(', "image"')[0]) + 2 for line in file if "bbox" in line]
    figures = {"frames": content["frames"]["processed"], "detections": len(sizes), "s": seconds}
    figures |= {"s before scoring": content["timing"]["seconds"], "peak MiB": ended[2].ru_maxrss / 1024}
    figures["frames/s before scoring"] = figures["frames"] / figures["s before scoring"]
    figures |= {"worker's peak MiB": worker / 2**20, "as COCO results, MiB": sum(sizes) / 2**20}
    print(path.name, content["rung"], *(f"{key}: {value:.7g};" for key, value in figures.items()), flush=True)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", type=Path)
    parser.add_argument("tracks", type=Path)
    parser.add_argument("--kind", choices=("mcap", "db3", "bag"), default="mcap")
    parser.add_argument("--frames", type=int, nargs=3, default=[200, 2000, 20_000])
    parser.add_argument("--no-labels", action="store_true", help="so at the live settings, and with no metrics")
    options, flags = parser.parse_known_args()
    flags = flags + ["--labels", "/truth"] * (not options.no_labels)
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JSK_DL_RUNTIME_DIR"] = folder
        for count in options.frames:
            path = Path(folder, f"{count}.{options.kind}")
            # In another process, since a child's peak starts from its parent's size.
            with multiprocessing.Pool(1) as pool:
                pool.apply(write_bag, (path, options.video, options.tracks, count))
            if not runs:
                # Compiling the kernels takes time and memory that the later runs would be spared.
                measure(path, flags)
            runs.append(measure(path, flags))
    before, added = ({key: long[key] - short[key] for key in short} for short, long in pairwise(runs))
    grown = added["peak MiB"] + max(0, added["worker's peak MiB"])
    early, late = (1000 * step["s"] / step["frames"] for step in (before, added))
    print(f"memory grew by {grown:.1f} MiB, which is {grown * 2**20 / added['detections']:.0f} bytes a detection")
    print(f"the added detections take {added['as COCO results, MiB']:.1f} MiB as COCO results")
    print(f"an added frame takes {early:.2f} ms up to the middle bag, and {late:.2f} ms from there")
    sys.exit(int(grown > added["as COCO results, MiB"] or late > 1.25 * early))


if __name__ == "__main__":
    main()
