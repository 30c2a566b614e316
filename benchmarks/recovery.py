"""How long a node is silent after each kind of fault, with a 720p camera at 30 Hz and warm compiler caches.

scripts/env python benchmarks/recovery.py model.onnx video.avi
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from contextlib import closing
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

from frames import frames_720p, keep_ros_local
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from jsk_dl_perception import Detector

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.detector_node import next_status
from support.machine import worker_of
from support.ros import Peer, image
from support.sabotage import Saboteur


def kill(*_):
    worker_of("cuda:0").kill()


def break_cudnn(saboteur):
    (saboteur.folder / "libcudnn.so.9").write_text("no library")
    kill()


# A fault is something done to a running worker, or variables with which the node starts.
FAULTS = {
    "an illegal address": lambda saboteur: saboteur.inject("illegal address", once=True),
    "SIGKILL": kill,
    "SIGSTOP": lambda _: worker_of("cuda:0").send_signal(signal.SIGSTOP),
    "cuDNN unloadable, and SIGKILL": break_cudnn,
    "CUDA_VISIBLE_DEVICES empty": {"CUDA_VISIBLE_DEVICES": ""},
    "a memory-pool limit": {"CUPY_GPU_MEMORY_LIMIT": str(8 << 20)},
}


def measure_silence(fault, model, messages, folder):
    """Return the seconds from the fault until detections flow again, and the node's diagnostics then."""
    saboteur = Saboteur(folder, real=True)
    at_start = isinstance(fault, dict)
    variables = {
        "JSK_DL_RUNTIME_DIR": str(folder),
        "PYTHONPATH": f"{saboteur.path}:{os.environ['PYTHONPATH']}",
        "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}",
    }
    with patch.dict(os.environ, variables | (fault if at_start else {})), closing(Peer(folder)) as peer:
        times = []
        camera = peer.create_publisher(Image, "image", 1)
        peer.create_subscription(Detection2DArray, "detector/detections", lambda _: times.append(time.monotonic()), 9)
        peer.create_timer(1 / 30, lambda: camera.publish(next(messages)))
        node = peer.run(model=model, device="cuda")
        if not at_start:
            peer.until(lambda: len(times) > 30)
            fault(saboteur)
        times[:] = [time.monotonic()]
        peer.until(lambda: len(times) > 10)
        _, values = next_status(peer)
        expected_faults = "0" if at_start else "1"
        if node.process.poll() is not None or values["worker_faults"] != expected_faults:
            sys.exit(f"the node did not meet the fault as it should:\n{node.output}")
        # A result that was on its way may come before the silence.
        after = max(range(1, 10), key=lambda index: times[index] - times[index - 1])
        return times[after] - times[0], values


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=os.path.abspath)
    parser.add_argument("video")
    options = parser.parse_args()
    keep_ros_local()
    messages = cycle([image(frame) for frame in frames_720p(options.video, 10)])
    # These fill the caches of compiled kernels.
    for settings in ({}, {"use_cudnn": False, "precision": "fp32"}):
        Detector(options.model, cpu_fallback=False, **settings).close()
    for name, fault in FAULTS.items():
        with tempfile.TemporaryDirectory() as folder:
            seconds, values = measure_silence(fault, options.model, messages, Path(folder))
        print(f"{name:32} {seconds:.1f} s, then on {values['rung']}; {values['frames_failed']} frames failed")
        print(f"    {values['rung_reason']}")


if __name__ == "__main__":
    main()
