"""What masks, keypoints and oriented boxes cost, on the same 720p frames in one run.

    python benchmarks/masks_and_keypoints.py video.avi yolov8n.onnx yolov8n-seg.onnx yolov8n-pose.onnx
    python benchmarks/masks_and_keypoints.py video.avi yolov8n-seg.onnx --cpu-threads 2

On the GPU, each export is timed beside Ultralytics' `predict` with the export's own weights, which needs PyTorch and
Ultralytics. A file's name must be that of its architecture. On the CPU, it is timed beside ONNX Runtime's run of the
file alone, on a frame that has been preprocessed.
"""

import argparse
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from frames import frames_720p, take_turns

from jsk_dl_perception import Detector
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import preprocess


def ultralytics_calls(path, frame):
    """Yield the name and the function of `predict` in each precision."""
    os.environ["YOLO_OFFLINE"] = "true"
    import torch
    import ultralytics

    weights = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in onnx.load(path).graph.initializer}
    for bits in (32, 16):
        peer = ultralytics.YOLO(f"{path.stem}.yaml")
        missing, _ = peer.model.fuse(verbose=False).load_state_dict(weights, strict=False)
        assert not missing, f"{path} lacks {missing}"
        call = partial(peer.predict, device=0, quantize=bits, verbose=False)
        print(f"Ultralytics {ultralytics.__version__} in fp{bits} finds {len(call(frame)[0])} in the first frame")
        yield f"predict, fp{bits}", call


def bare_network_calls(path, frame, canvas, threads):
    """Yield the name and the function of ONNX Runtime's run of the file."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    pixels = preprocess(Frame(frame, "bgr8"), canvas).transpose(2, 0, 1)[None] / np.float32(255)
    inputs = {session.get_inputs()[0].name: np.ascontiguousarray(pixels)}
    yield "the bare network", lambda _: session.run(None, inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--cpu-threads", type=int)
    parser.add_argument("--frames", type=int, default=500)
    options = parser.parse_args()

    frames = frames_720p(options.video)
    threads = options.cpu_threads
    settings = {"device": "cpu" if threads else "cuda", "cpu_fallback": False, "cpu_threads": threads}
    with ExitStack() as opened:
        calls = {}
        for path in options.models:
            detector = opened.enter_context(Detector(path, **settings))
            counts = [len(detector.detect(frame)) for frame in frames]
            print(f"{path.name}, {detector.rung}: {counts[0]} in the first frame, {np.mean(counts):.1f} on average")
            calls[path.stem, "detect"] = detector.detect
            if detector.model_info.has_masks:
                calls[path.stem, "detect, and reading `masks`"] = lambda frame, run=detector.detect: run(frame).masks
            if threads:
                peers = bare_network_calls(path, frames[0], detector.model_info.canvas, threads)
            else:
                peers = ultralytics_calls(path, frames[0])
            calls |= {(path.stem, name): call for name, call in peers}
        times = take_turns(calls, frames, options.frames)

    for (model, name), measured in times.items():
        median, p99 = np.percentile(measured, [50, 99])
        ratio = median / np.median(times[model, "detect"])
        print(f"{model:<14} {name:<28} median {median:6.2f} ms   p99 {p99:6.2f} ms   {ratio:5.2f} times our time")


if __name__ == "__main__":
    main()
