"""Mask R-CNN with ResNet-50 and FPN beside torchvision's, on the same weights and 720p frames in one run.

    python benchmarks/against_torchvision.py video.avi [--objects 10]

It needs a GPU, PyTorch and torchvision. The weights are seeded as the tests seed them, and find as many objects in
every frame as they may. torchvision's masks stay on the GPU, which favours it.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
from frames import frames_720p, print_beside_peers, take_turns

from jsk_dl_perception import Detector

sys.path.insert(0, str(Path(__file__).parents[1] / "test/peers/tools"))
from rcnn_by_torchvision import as_tensor, ready_made, seed


def export_seeded(frame, path):
    """Return the seeded network, and save its export."""
    torch.manual_seed(0)
    network = ready_made("maskrcnn_resnet50_fpn", num_classes=91).eval()
    images = [as_tensor(frame)]
    seed(network, images)
    torch.onnx.export(network, (images,), path, dynamo=False, opset_version=17)
    return network


def run_torchvision(network, half, frame):
    """Return the boxes, the scores and the classes on the host, once all of the frame's work is done."""
    image = torch.from_numpy(frame).cuda().flip(2).permute(2, 0, 1) / 255
    with torch.autocast("cuda", enabled=half):
        (found,) = network([image])
    return [found[name].cpu() for name in ("boxes", "scores", "labels")]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("--objects", type=int, default=100, help="the most that either side keeps, up to 100")
    parser.add_argument("--frames", type=int, default=200)
    options = parser.parse_args()

    print(f"{torch.cuda.get_device_name(0)}, PyTorch {torch.__version__}, torchvision {torchvision.__version__}")
    torch.backends.cudnn.benchmark = True
    frames = frames_720p(options.video)
    with ExitStack() as opened:
        path = Path(opened.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        network = export_seeded(frames[0], path).cuda()
        network.roi_heads.detections_per_img = options.objects
        settings = {"score_thresh": 0.05, "max_detections": options.objects, "cpu_fallback": False}
        ours = {}
        theirs = {}
        for precision in ("fp16", "fp32"):
            detector = Detector(path, precision=precision, **settings)
            detect = opened.enter_context(detector).detect
            peer = partial(run_torchvision, network, precision == "fp16")
            counts = np.mean([(len(detect(frame)), len(peer(frame)[0])) for frame in frames[::10]], axis=0)
            print(f"{detector.rung} finds {counts[0]:.1f} objects on average, and torchvision {counts[1]:.1f}")
            ours[f"detect, {detector.rung}"] = detect
            theirs[f"torchvision, {precision}"] = peer
        times = take_turns(ours | theirs, frames, options.frames)

    print_beside_peers(times, theirs)


if __name__ == "__main__":
    main()
