"""`Detector.detect` beside the bare network on two cores: idle, and with one busy process on them.

    python benchmarks/busy_cpu.py video.avi yolov8n.onnx [--gpu]

The bare network is ONNX Runtime's run of the file alone, with no resizing and no NMS. It is timed with its threads'
spinning on and off, and the faster counts. With --gpu, the GPU's `detect` is timed on the same cores too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager

import numpy as np
from against_ultralytics import from_shared_memory
from frames import frames_720p, milliseconds

from jsk_dl_perception import Detector
from jsk_dl_perception.graph.onnx_runtime import import_onnxruntime

CORES = 2
# On the CPU a frame takes long, so calls take turns after few of them.
CPU_TURN = 4
WARM_UP_FRAMES = 10
GPU_FRAMES = 300
# It ends with this process, whatever ends that.
BUSY_LOOP = "import os\nparent = os.getppid()\nwhile os.getppid() == parent:\n    sum(range(1_000_000))"


def bare_network(model, spinning):
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spinning)))
    # Or it would spin on into the next call's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    (image,) = session.get_inputs()
    inputs = {image.name: np.random.default_rng(0).random(image.shape, np.float32)}
    return lambda _: session.run(None, inputs)


@contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", BUSY_LOOP]) as process:
        try:
            time.sleep(0.1)
            yield
        finally:
            process.kill()


def prepare(model, frames, with_gpu, opened):
    """Return the calls on the CPU and those on the GPU, by name."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-CORES:])
    # A worker that is running already would have other cores too.
    os.environ["JSK_DL_RUNTIME_DIR"] = opened.enter_context(tempfile.TemporaryDirectory())
    on_cpu = {
        "bare, spinning": bare_network(model, spinning=True),
        "bare, not spinning": bare_network(model, spinning=False),
        "detect": opened.enter_context(Detector(model, device="cpu", cpu_threads=CORES)).detect,
    }
    on_gpu = {}
    if with_gpu:
        detector = opened.enter_context(Detector(model, cpu_fallback=False))
        on_gpu = {"GPU": detector.detect, "GPU, shared memory": from_shared_memory(detector, frames)}
    for call in (on_cpu | on_gpu).values():
        call(frames[0])
    return on_cpu, on_gpu


def compare(load, on_cpu, on_gpu, frames, count):
    # The worker takes a moment to notice a change of load.
    milliseconds(on_cpu["detect"], frames[:WARM_UP_FRAMES])
    times = {name: [] for name in on_cpu}
    for start in range(0, count, CPU_TURN):
        for name, call in on_cpu.items():
            times[name] += milliseconds(call, frames[start % len(frames) :][:CPU_TURN])
    bare = min(np.median(measured) for name, measured in times.items() if name != "detect")
    for name, call in on_gpu.items():
        times[name] = milliseconds(call, frames * -(-GPU_FRAMES // len(frames)))
    for name, measured in times.items():
        median, p90 = np.percentile(measured, [50, 90])
        ratio = f"   {median / bare:.2f} of the bare network" if name in on_cpu else ""
        print(f"{load:<5} {name:<19} median {median:6.2f}   mean {np.mean(measured):6.2f}   p90 {p90:6.2f} ms{ratio}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("model", help="an ONNX file with one float input of a fixed size")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--frames", type=int, default=60, help="for each line on the CPU")
    options = parser.parse_args()

    frames = frames_720p(options.video, 40)
    with ExitStack() as opened:
        calls = prepare(options.model, frames, options.gpu, opened)
        compare("idle", *calls, frames, options.frames)
        with busy_process():
            compare("busy", *calls, frames, options.frames)


if __name__ == "__main__":
    main()
