"""How long a node is silent after each kind of fault, with a 720p camera at 30 Hz and warm compiler caches.

scripts/env python benchmarks/recovery.py model.onnx video.avi [--peer yolov8n.yaml]

The floor is a process that has imported CuPy, and makes a context and runs one kernel once another has been killed.
The peer is a process that calls Ultralytics' `predict`, and is killed and started again.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import cycle, pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
from frames import frames_720p, keep_ros_local
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from jsk_dl_perception import Detector

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.detector_node import next_status
from support.machine import has_opened_gpu, processes, ready_spare, start_python, worker_of
from support.ros import Peer, image
from support.sabotage import Saboteur

# Both print a line once they have a result, and then wait to be killed.
FLOOR = """
import cupy
print(flush=True)
input()
values = cupy.empty(1, "int32")
cupy.RawKernel('extern "C" __global__ void one(int* values) { *values = 1; }', "one")((1,), (1,), (values,))
print(values.get(), flush=True)
input()
"""
PEER = """
import sys, numpy, ultralytics
results = ultralytics.YOLO(sys.argv[1]).predict(numpy.zeros((720, 1280, 3), "uint8"), device=0, verbose=False)
print("results:", len(results), flush=True)
input()
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
# So many results show that frames flow. The first few may have been on their way before a fault.
FLOWING = 8


def kill(_):
    worker_of("cuda:0").kill()


def kill_without_spare(_):
    for process in (worker_of("cuda:0"), *processes("spare")):
        process.kill()


def break_cudnn(saboteur):
    (saboteur.folder / "libcudnn.so.9").write_text("no library")
    kill_without_spare(saboteur)


# These are repeated on one node.
FAULTS = {
    "kill": kill,
    "illegal-address": lambda saboteur: saboteur.inject("illegal address", once=True),
    "stop": lambda _: worker_of("cuda:0").send_signal(signal.SIGSTOP),
    "kill-without-spare": kill_without_spare,
}
# These end on a lower back end, so each runs once: a fault, or variables with which the node starts.
FALLBACKS = {
    "broken-cudnn": break_cudnn,
    "no-gpu": {"CUDA_VISIBLE_DEVICES": ""},
    "memory-limit": {"CUPY_GPU_MEMORY_LIMIT": str(8 << 20)},
}


class WatchedNode:
    """A detector node with a camera, and the times of its results."""

    def __init__(self, peer, saboteur, model, messages):
        self._peer = peer
        self._saboteur = saboteur
        self._fault_count = 0
        self._times = []
        camera = peer.create_publisher(Image, "image", 1)
        peer.create_subscription(Detection2DArray, "detector/detections", self._note_result, 9)
        peer.create_timer(1 / 30, lambda: camera.publish(next(messages)))
        self._node = peer.run(model=model, device="cuda")

    def silence(self):
        """Return the seconds from now until detections flow."""
        self._times = [time.monotonic()]
        self._peer.until(lambda: len(self._times) > FLOWING)
        _, end = max(pairwise(self._times), key=lambda pair: pair[1] - pair[0])
        return end - self._times[0]

    def silence_after(self, fault):
        """Return the seconds from a fault until detections flow again. It comes once there is a spare."""
        ready_spare()
        self.silence()
        began = time.monotonic()
        fault(self._saboteur)
        self._fault_count += 1
        return time.monotonic() - began + self.silence()

    def describe(self):
        """Return the back end and the lost frames. Exits unless the node has met exactly the faults that were meant."""
        _, values = next_status(self._peer)
        if self._node.process.poll() is not None or values["worker_faults"] != str(self._fault_count):
            sys.exit(f"the node did not meet the faults as it should:\n{self._node.output}")
        return f"then on {values['rung']} ({values['rung_reason']}); {values['frames_failed']} frames failed"

    def _note_result(self, _):
        self._times.append(time.monotonic())


@contextmanager
def watched_node(model, messages, variables=()):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        saboteur = Saboteur(folder, real=True)
        # As if the faults were ten minutes apart. Otherwise the third would take the model off its back end.
        saboteur.shorten_waits(monkeypatch, 0)
        own_worker = {
            "JSK_DL_RUNTIME_DIR": folder,
            "PYTHONPATH": f"{saboteur.path}:{os.environ['PYTHONPATH']}",
            "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}",
        }
        with patch.dict(os.environ, own_worker | dict(variables)), closing(Peer(Path(folder))) as peer:
            yield WatchedNode(peer, saboteur, model, messages)


def print_times(name, seconds):
    print(f"{name:20} median {statistics.median(seconds):.2f} s, of {' '.join(f'{each:.2f}' for each in seconds)}")


def print_spare():
    spare = ready_spare()
    memory = spare.memory_info()
    print(
        f"the spare: {memory.rss >> 20} MiB resident, of which {(memory.rss - memory.shared) >> 20} MiB are not files;"
        f" {sum(spare.cpu_times()[:2]):.1f} s of CPU to start; it has opened the GPU: {has_opened_gpu(spare)}"
    )


def restart_times(children, start):
    """Return the seconds from killing each child until `start` has had a result from the next."""
    seconds = []
    previous = None
    for child in children:
        began = time.monotonic()
        if previous:
            previous.kill()
            previous.wait()
        previous = start(child)
        seconds.append(time.monotonic() - began)
    previous.kill()
    previous.wait()
    # The first has followed none, and has filled the caches.
    return seconds[1:]


def floor_times(repeats):
    def start(child):
        print(file=child.stdin, flush=True)
        if child.stdout.readline() != "[1]\n":
            sys.exit("the floor's kernel has not run")
        return child

    children = [start_python("-c", FLOOR, **PIPES) for _ in range(repeats + 1)]
    for child in children:
        child.stdout.readline()
    return restart_times(children, start)


def peer_times(weights, repeats):
    def start(_):
        child = start_python("-c", PEER, weights, env=os.environ | {"YOLO_OFFLINE": "true"}, cwd=None, **PIPES)
        if "results: 1\n" not in child.stdout:
            sys.exit("the peer has given no result")
        return child

    return restart_times(range(repeats + 1), start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=os.path.abspath)
    parser.add_argument("video")
    parser.add_argument("--faults", nargs="+", choices=[*FAULTS, *FALLBACKS], default=[*FAULTS, *FALLBACKS])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peer", metavar="WEIGHTS", help="the model for Ultralytics")
    parser.add_argument("--peer-repeats", type=int, default=2)
    options = parser.parse_args()
    keep_ros_local()
    messages = cycle([image(frame) for frame in frames_720p(options.video, 10)])

    with watched_node(options.model, messages) as node:
        node.silence()
        print_spare()
        for name in filter(FAULTS.get, options.faults):
            print_times(name, [node.silence_after(FAULTS[name]) for _ in range(options.repeats)])
        print(f"    {node.describe()}")
    print_times("the floor", floor_times(options.repeats))
    if options.peer:
        print_times("the peer", peer_times(options.peer, options.peer_repeats))

    for name in filter(FALLBACKS.get, options.faults):
        fault = FALLBACKS[name]
        at_start = isinstance(fault, dict)
        if not at_start:
            # This fills the cache with the lower back end's kernels.
            Detector(options.model, cpu_fallback=False, use_cudnn=False, precision="fp32").close()
        with watched_node(options.model, messages, fault if at_start else {}) as node:
            print_times(name, [node.silence() if at_start else node.silence_after(fault)])
            print(f"    {node.describe()}")


if __name__ == "__main__":
    main()
