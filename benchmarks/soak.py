"""Whether results stay right and memory flat over many frames, through forced faults of the worker.

python benchmarks/soak.py yolov8n-seg.onnx video.avi [--frames 1000000] [--faults 20]

Several client processes send frames of mixed sizes, copied and from shared memory, and compare every result exactly
with that frame's first one. The run has stages, after each of which memory and descriptors are sampled. Each stage of
the first half has two faults, and shows what leaks from one worker to the next. One worker lives through the second
half. A third fault would take a model off its back end, so each stage with faults loads it under a new name.

It exits 1 if a result differs, a frame is lost, a fault is not met, the back end changes, or anything has grown.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import chain, cycle, product, repeat, takewhile, tee
from pathlib import Path

import cv2
import numpy as np
import psutil
from frames import frames_720p

from jsk_dl_perception import Detector

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.machine import processes, ready_spare, worker_of
from support.sabotage import Saboteur

# The width, the height, and how many frames of this size a client sends in a row. The largest comes first.
SIZES = [(1920, 1080, 2), (1280, 720, 8), (640, 480, 30), (641, 479, 10), (360, 640, 10), (320, 240, 30), (97, 61, 10)]
PICTURES = 3
# In one round a client sends each picture at each size, both copied and from shared memory.
ROUND_FRAMES = 2 * PICTURES * sum(count for _, _, count in SIZES)
# Each stage ends in so many of the largest frame, so that buffers which grow with the batches are at their largest.
LARGEST_FRAMES = 30
# A hang is noticed later where more boxes are allowed.
SETTINGS = {"cpu_fallback": False, "max_detections": 20}
FAULTS = ["kill", "illegal address", "stop", "kill", "illegal address", "hang", "kill", "illegal address"]
FAULTS_PER_STAGE = 2
MAX_MEMORY_GROWTH = 0.02
STALL_SECONDS = 60


def make_frames(video):
    """Return the frames by their size's and their picture's number."""
    pictures = frames_720p(video, 10 * PICTURES)[::10]
    return {
        (size, picture): cv2.resize(pictures[picture], SIZES[size][:2])
        for size, picture in product(range(len(SIZES)), range(PICTURES))
    }


def shuffled_rounds(chance):
    """Yield without end a frame's key, and whether it is in shared memory."""
    runs = list(product(range(len(SIZES)), range(PICTURES), (False, True)))
    while True:
        chance.shuffle(runs)
        for size, first_picture, is_shared in runs:
            # The picture changes with each frame, so that an answer to the frame before is a wrong one.
            for step in range(SIZES[size][2]):
                yield (size, (first_picture + step) % PICTURES), is_shared


def content(found):
    """Return every bit of a result."""
    masks = found.packed_masks
    arrays = (found.boxes, found.scores, found.class_ids, masks.windows, masks.bits)
    return [array.tobytes() for array in arrays]


def in_shared_memory(detector, frame):
    shared = detector.allocate_frame(frame.shape)
    np.copyto(shared, frame)
    return shared


def run_client(number, frames, expected, orders, counts, running):
    """In a client's process: load each model that is ordered, and detect while `running` is set."""
    cv2.setNumThreads(0)
    rounds = shuffled_rounds(random.Random(number))
    detector = None
    model = None
    while ordered := orders.recv():
        if ordered != model:
            model = ordered
            # The new one opens first, so that the supervisor always has a client.
            previous, detector = detector, Detector(model, **SETTINGS)
            if previous:
                previous.close()
            shared = {key: in_shared_memory(detector, frame) for key, frame in frames.items()}
            faults = 0
        orders.send("ready")
        orders.recv()
        largest = repeat(((0, 0), True), LARGEST_FRAMES)
        to_send, sent = tee(chain(takewhile(lambda _: running.value, rounds), largest))
        wrong = 0
        results = detector.detect_many((shared if is_shared else frames)[key] for key, is_shared in to_send)
        for found, (key, _) in zip(results, sent, strict=True):
            wrong += content(found) != expected[key]
            counts[number] += 1
        orders.send((wrong, detector.worker_faults - faults, detector.rung))
        faults = detector.worker_faults


class Clients:
    """The client processes, which start and stop together."""

    def __init__(self, count, frames, expected):
        context = multiprocessing.get_context("spawn")
        self._counts = context.RawArray("q", count)
        self._running = context.RawValue("b")
        self._orders = []
        self._children = []
        for number in range(count):
            ours, theirs = context.Pipe()
            arguments = (number, frames, expected, theirs, self._counts, self._running)
            self._children.append(context.Process(target=run_client, args=arguments, daemon=True))
            self._children[-1].start()
            theirs.close()
            self._orders.append(ours)
        self.processes = [psutil.Process(child.pid) for child in self._children]

    @property
    def frame_count(self):
        return sum(self._counts)

    def start(self, model):
        self._send(str(model))
        self._replies()
        self._running.value = True
        self._send("go")

    def stop(self):
        """Return each client's wrong results and faults since `start`, and its back end."""
        self._running.value = False
        return self._replies()

    def close(self):
        self._send(None)
        for child in self._children:
            child.join()

    def wait_for_frames(self, total=0, each=0):
        """Wait until there are `total` results, and every client has had `each` more."""
        least = [count + each for count in self._counts]
        self.wait_until(lambda: self.frame_count >= total and all(map(int.__ge__, self._counts, least)))

    def wait_until(self, condition):
        deadline = time.monotonic() + STALL_SECONDS
        while not condition():
            before = self.frame_count
            time.sleep(0.02)
            if self.frame_count > before:
                deadline = time.monotonic() + STALL_SECONDS
            if time.monotonic() > deadline or not all(child.is_alive() for child in self._children):
                sys.exit("FAILED: a client has ended, or frames have stopped")

    def _send(self, order):
        for orders in self._orders:
            orders.send(order)

    def _replies(self):
        return [orders.recv() for orders in self._orders]


def force(fault, saboteur, clients):
    """Bring about a fault, and wait until every client has results from the next worker."""
    if fault == "hang":
        # By then nothing loads any more. A hang while loading would take the model off its back end at once.
        ready_spare()
    worker = worker_of("cuda:0")
    if fault in ("kill", "stop"):
        worker.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    else:
        saboteur.inject(fault, once=True)
    worker.wait(STALL_SECONDS)
    # More than can have been on their way.
    clients.wait_for_frames(each=4)


def gpu_memory(worker):
    """Return the MiB that the worker holds on the GPU, or else all that is in use there, as in some containers."""

    def query(fields):
        output = subprocess.check_output(["nvidia-smi", fields, "--format=csv,noheader,nounits"], text=True)
        return [line.split(", ") for line in output.splitlines()]

    own = [float(used) for pid, used in query("--query-compute-apps=pid,used_memory") if int(pid) == worker.pid]
    if len(own) == 1:
        return {"worker, MiB on the GPU": own[0]}
    return {"GPU, MiB in use": float(query("--query-gpu=memory.used")[0][0])}


def measure(clients):
    """Return the memory and the open descriptors of each kind of process, by name."""
    watched = {"spare": [ready_spare()], "worker": [worker_of("cuda:0")], "supervisor": processes("supervisor")}
    watched["clients"] = clients.processes
    figures = gpu_memory(*watched["worker"])
    for role, members in watched.items():
        figures[f"{role}, resident MiB"] = sum(each.memory_info().rss for each in members) / 2**20
        figures[f"{role}, descriptors"] = sum(each.num_fds() for each in members)
    return figures


def report_growth(title, samples):
    """Print how each figure has changed from the first third of the samples to the last, and return the failures."""
    print(title)
    grown = []
    third = max(len(samples) // 3, 1)
    for name in samples[0]:
        values = [sample[name] for sample in samples]
        # Not single samples, since the frames' buffers on the GPU differ with the batches that have formed.
        first, last = np.mean(values[:third]), np.mean(values[-third:])
        growth = last / first - 1
        if growth > (0 if "descriptors" in name else MAX_MEMORY_GROWTH):
            grown.append(f"{name} has grown {title}")
        print(f"    {name:26} first {first:7.1f}  last {last:7.1f}  most {max(values):7.1f}  {growth:+.2%}")
    return grown


def soak(options, folder, saboteur):
    """Run all stages, and return the checks that have failed."""
    frames = make_frames(options.video)
    with Detector(options.model, **SETTINGS) as detector:
        firsts = {key: detector.detect(frame) for key, frame in frames.items()}
        if not any(found.packed_masks is not None and found.packed_masks.bits.any() for found in firsts.values()):
            return ["the model finds no mask in these frames"]
        clients = Clients(options.clients, frames, {key: content(found) for key, found in firsts.items()})
        clients.start(options.model)
        rung = detector.rung
    print(f"{len(frames)} frames with {np.mean(list(map(len, firsts.values()))):.1f} masks each, on {rung}")
    clients.stop()

    stages_with_faults = options.faults // FAULTS_PER_STAGE
    kinds = cycle(FAULTS)
    forced = Counter()
    failures = []
    samples = []
    wrong = 0
    began = time.monotonic()
    for stage in range(2 * stages_with_faults):
        faults = [next(kinds) for _ in range(FAULTS_PER_STAGE)] if stage < stages_with_faults else []
        if faults:
            model = shutil.copy(options.model, folder / f"stage-{stage}.onnx")
        clients.start(model)
        # The faults come after a quarter and a half of the stage, which leaves the last worker time to warm up.
        stage_frames = options.frames / (2 * stages_with_faults)
        for quarter, fault in enumerate(faults, 1):
            clients.wait_for_frames((stage + quarter / 4) * stage_frames, each=ROUND_FRAMES // 4)
            force(fault, saboteur, clients)
            forced[fault] += 1
        steady_since, steady_from = time.monotonic(), clients.frame_count
        # After two rounds, a new worker has surely mapped every array.
        clients.wait_for_frames((stage + 1) * stage_frames, each=2 * ROUND_FRAMES)
        rate = (clients.frame_count - steady_from) / (time.monotonic() - steady_since)
        for its_wrong, its_faults, its_rung in clients.stop():
            wrong += its_wrong
            if (its_faults, its_rung) != (len(faults), rung):
                failures.append(f"in stage {stage}, a client met {its_faults} faults and ended on {its_rung}")
        samples.append(measure(clients))
        figures = " ".join(f"{value:.1f}" for value in samples[-1].values())
        seconds = time.monotonic() - began
        print(f"{seconds:5.0f} s, {clients.frame_count:7} frames, {rate:5.0f}/s, {wrong} wrong: {figures}")

    clients.close()
    print(f"{clients.frame_count} frames, {wrong} wrong results, {forced.total()} faults: {dict(forced)}")
    failures += report_growth("from worker to worker", samples[:stages_with_faults])
    failures += report_growth("in one worker's life", samples[stages_with_faults - 1 :])
    return failures + [f"{wrong} results differ from their frames' first ones"] * bool(wrong)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an ONNX file with masks")
    parser.add_argument("video")
    parser.add_argument("--frames", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=20, choices=range(4, 101, FAULTS_PER_STAGE), metavar="EVEN")
    parser.add_argument("--clients", type=int, default=12, help="so many keep every batch full")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        saboteur = Saboteur(folder, real=True)
        os.environ["JSK_DL_RUNTIME_DIR"] = folder
        os.environ["PYTHONPATH"] = f"{saboteur.path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
        failures = soak(options, Path(folder), saboteur)
    if failures:
        sys.exit("\n".join(f"FAILED: {failure}" for failure in failures))


if __name__ == "__main__":
    main()
