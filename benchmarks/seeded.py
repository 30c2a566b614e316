"""Builds Ultralytics' models with seeded weights, offline, for the other benchmarks.

    python benchmarks/seeded.py FOLDER yolov8m yolo11m rtdetr-l --video video.avi

It writes FOLDER/NAME.onnx, and FOLDER/NAME.pt for the peer. Each appears whole or not at all. It needs PyTorch and
Ultralytics, and no GPU. As in test/peers, each layer is scaled to its own output on two pictures, so that a few boxes
appear and FP16 does not overflow. They are frames of the video, or else the two photos that come with Ultralytics.
RT-DETR's decoder is the settled one, whose layers move a box by small steps.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import cv2

sys.path.insert(0, str(Path(__file__).parents[1] / "test/peers/tools"))
SIZE = 640


def two_frames(video):
    capture = cv2.VideoCapture(video)
    frames = [capture.read()[1] for _ in range(50)]
    if frames[-1] is None:
        raise ValueError(f"{video} is not a video of 50 frames or more")
    return [cv2.resize(frame, (1280, 720)) for frame in frames[::25]]


def build(name, folder, video, threads):
    with tempfile.TemporaryDirectory(dir=folder, prefix=f".{name}-") as scratch:
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=scratch)
        import torch
        import ultralytics
        from ultralytics.data.augment import LetterBox
        from with_torch import as_tensor, standardise, ultralytics_head_statistics

        torch.set_num_threads(threads)
        torch.manual_seed(0)
        if video:
            pictures = two_frames(video)
        else:
            pictures = [cv2.imread(str(path)) for path in sorted(ultralytics.utils.ASSETS.glob("*.jpg"))]
        is_detr = "detr" in name
        resize = LetterBox(SIZE, scale_fill=is_detr)
        batch = torch.stack([as_tensor(resize(image=picture)) for picture in pictures])
        tool = (ultralytics.RTDETR if is_detr else ultralytics.YOLO)(f"{name}.yaml")
        network = tool.model.eval()
        with torch.no_grad():
            standardise(network, lambda: network(batch), ultralytics_head_statistics(network, settled=True))
        weights = Path(scratch, f"{name}.pt")
        tool.save(weights)
        export = Path(type(tool)(weights).export(format="onnx", imgsz=SIZE, device="cpu"))
        for path in (weights, export):
            path.replace(folder / path.name)
    return folder / export.name


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--video", help="the model is to find boxes in this video")
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    # A fixed number of threads keeps the order of sums, and so the weights, the same from run to run.
    one = partial(build, folder=options.folder.resolve(), video=options.video, threads=2)
    with ProcessPoolExecutor(len(options.names), multiprocessing.get_context("spawn")) as pool:
        for path in pool.map(one, options.names):
            print(path, flush=True)


if __name__ == "__main__":
    main()
