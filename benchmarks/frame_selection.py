"""How many distinct labelled objects `jsk-dl extract --best N` covers, beside `--every` with as many frames.

    python benchmarks/frame_selection.py vtest.avi vtest.mot.txt --model yolox_nano.onnx --label-names coco
    python benchmarks/frame_selection.py coco_val/images coco_val/instances.json --model yolov8n.onnx

It makes a bag of a labelled video or of photos, in which the picture now and then stands still for long, as a parked
robot's does. Every frame gets sensor noise, a slowly changing light and JPEG's loss. An object is a track of the MOT
file, or an annotation of the COCO file. The labels are used only for counting. Other flags go to `extract`.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from jsk_dl_perception.datasets.bags.messages import COMPRESSED_IMAGE, bag_writer, make_header, make_message, serialize

PERIOD_NS = 10**8
NOISE = 4
LIGHT_SWING = 0.15
LIGHT_PERIOD_FRAMES = 600
JPEG_QUALITY = 85


def read_video(path, mot_file):
    """Yield each frame with the ids of its objects."""
    ids = defaultdict(set)
    for frame, track, *_ in np.loadtxt(mot_file, delimiter=","):
        ids[int(frame) - 1].add(int(track))
    capture = cv2.VideoCapture(str(path))
    for index in range(max(ids) + 1):
        has_frame, pixels = capture.read()
        if has_frame:
            yield pixels, ids[index]


def read_photos(folder, coco_file):
    """Yield each photo with the ids of its objects."""
    content = json.loads(Path(coco_file).read_text())
    for image in content["images"]:
        own = [each for each in content["annotations"] if each["image_id"] == image["id"] and not each["iscrowd"]]
        yield cv2.imread(str(Path(folder, image["file_name"]))), {each["id"] for each in own}


def write_bag(path, scenes, still_share, stops, seed):
    """Write the scenes, at `stops` of which the picture stands still. Return the ids of each frame's objects."""
    random = np.random.default_rng(seed)
    cv2.setRNGSeed(seed)
    repeats = np.ones(len(scenes), int)
    still_frames = round(len(scenes) * still_share / (1 - still_share))
    repeats[random.choice(len(scenes), stops, replace=False)] += random.multinomial(still_frames, [1 / stops] * stops)
    ids_by_frame = []
    with bag_writer(path) as write:
        for (pixels, ids), count in zip(scenes, repeats, strict=True):
            noise = np.empty(pixels.shape, np.int16)
            for _ in range(count):
                index = len(ids_by_frame)
                gain = 1 + LIGHT_SWING * math.sin(2 * math.pi * index / LIGHT_PERIOD_FRAMES)
                cv2.randn(noise, (0, 0, 0), (NOISE,) * 3)
                seen = cv2.addWeighted(pixels, gain, noise, 1, 0, dtype=cv2.CV_8U)
                _, data = cv2.imencode(".jpg", seen, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
                stamp = (index + 1) * PERIOD_NS
                message = make_message(COMPRESSED_IMAGE, make_header(stamp, "camera"), "jpeg", data.ravel())
                write("/camera/compressed", COMPRESSED_IMAGE, stamp, serialize(message))
                ids_by_frame.append(ids)
    return ids_by_frame


def extract(bag, folder, *flags):
    """Run `jsk-dl extract`, and return the indices of the frames that it wrote and the last line that it printed."""
    command = [sys.executable, "-m", "jsk_dl_perception", "extract", bag, "-o", folder, *flags]
    printed = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
    stamps = (image.stem.split("_")[-2:] for image in Path(folder).glob("images/*.jpg"))
    return [int("".join(stamp)) // PERIOD_NS - 1 for stamp in stamps], printed.splitlines()[-1]


def covered(ids_by_frame, indices):
    """Return how many distinct objects these frames have."""
    return len(set().union(*(ids_by_frame[index] for index in indices)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="A video, or a folder of photos.")
    parser.add_argument("labels", help="The video's MOT file, or the photos' COCO file.")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--still-share", type=float, default=0.85)
    parser.add_argument("--stops", type=int, default=5)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options, model_flags = parser.parse_known_args()

    scenes = list((read_photos if options.source.is_dir() else read_video)(options.source, options.labels))
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            bag = Path(folder, "still.mcap")
            ids_by_frame = write_bag(bag, scenes, options.still_share, options.stops, seed)
            length = len(ids_by_frame)
            print(
                f"seed {seed}: {length} frames, {len(scenes)} distinct, {covered(ids_by_frame, range(length))} objects"
            )
            methods = {
                "--every": ["--every", math.ceil(length / options.count), "--format", "none"],
                "--best without a model": ["--best", options.count, "--format", "none"],
                "--best": ["--best", options.count, *model_flags],
            }
            for number, (title, flags) in enumerate(methods.items()):
                start = time.monotonic()
                indices, summary = extract(bag, Path(folder, str(number)), *flags)
                found = f"{covered(ids_by_frame, indices)} objects in {len(indices)} frames"
                print(
                    f"  {title:24}{found}, {time.monotonic() - start:.0f} s{''.join(summary.partition(';')[1:])}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
