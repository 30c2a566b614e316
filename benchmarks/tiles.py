"""What `tile_size` costs, beside the same tiles sent one by one, on 4K frames made of a video's.

    python benchmarks/tiles.py video.avi yolov8n.onnx yolov8n-seg.onnx
    python benchmarks/tiles.py video.avi yolov8n.onnx --device cpu --tile-sizes 1280 --frames 20

The tiles that are sent one by one are not merged, so that time is less than a program of one's own would take.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from frames import TURN, frames_720p, take_turns

from jsk_dl_perception import Detector
from jsk_dl_perception.images.tiles import tile_views

SIZE = (3840, 2160)


def frames_4k(video):
    """Return frames of three by three of the video's."""
    small = frames_720p(video, TURN * 9)
    return [np.vstack([np.hstack(small[start::TURN][row::3]) for row in range(3)]) for start in range(TURN)]


def one_by_one(detector, views, frame):
    return [detector.detect(frame[top:bottom, left:right]) for left, top, right, bottom in views]


def as_a_stream(detector, views, frame):
    return list(detector.detect_many(frame[top:bottom, left:right] for left, top, right, bottom in views))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tile-sizes", type=int, nargs="+", default=[1600, 1280, 640])
    parser.add_argument("--frames", type=int, default=100)
    options = parser.parse_args()

    frames = frames_4k(options.video)
    for path in options.models:
        with Detector(path, device=options.device, cpu_fallback=False, max_detections=300) as detector:
            print(f"{path.name}, {detector.rung}")
            for tile_size in [0, *options.tile_sizes]:
                views = tile_views(SIZE, tile_size)
                calls = {"detect": partial(detector.detect, tile_size=tile_size)}
                if tile_size:
                    calls["one by one"] = partial(one_by_one, detector, views)
                    calls["detect_many"] = partial(as_a_stream, detector, views)
                times = take_turns(calls, frames, options.frames)
                medians = "   ".join(f"{name} {np.median(measured):6.2f} ms" for name, measured in times.items())
                box_count = len(calls["detect"](frames[0]))
                print(f"  tile_size {tile_size:4}, {len(views) - 1:2} tiles, {box_count:3} boxes   {medians}")


if __name__ == "__main__":
    main()
