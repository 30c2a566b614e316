"""How many 720p frames a second one thread gets through the worker, by the number that it keeps in flight.

python benchmarks/throughput.py video.avi yolov8n.onnx
"""

import argparse
import time
from itertools import cycle, takewhile

from frames import frames_720p

from jsk_dl_perception import Detector
from jsk_dl_perception.images.encodings import Frame


def measure(detector, frames, in_flight, seconds):
    """Return the frames a second, and this thread's microseconds of processor time for each."""
    params = detector.detection_params(detector.settings)
    jobs = [(Frame(pixels, "bgr8"), params) for pixels in frames]
    # This opens the connections.
    list(detector.detect_frames(jobs, in_flight))
    started = time.perf_counter()
    cpu_started = time.thread_time()
    timed_jobs = takewhile(lambda _: time.perf_counter() < started + seconds, cycle(jobs))
    count = sum(1 for _ in detector.detect_frames(timed_jobs, in_flight))
    return count / (time.perf_counter() - started), 1e6 * (time.thread_time() - cpu_started) / count


def compare(detector, frames, seconds):
    shared = detector.allocate_frame((len(frames), *frames[0].shape))
    shared[:] = frames
    for name, source in (("shared memory", shared), ("ordinary frames", frames)):
        for in_flight in (1, 2, 8, 16, 32):
            rate, microseconds = measure(detector, source, in_flight, seconds)
            print(f"{name}, {in_flight:2} in flight: {rate:5.0f} frames/s, {microseconds:3.0f} us each in the client")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=1, help="for each line")
    options = parser.parse_args()

    with Detector(options.model, device=options.device, cpu_fallback=False) as detector:
        compare(detector, frames_720p(options.video), options.seconds)


if __name__ == "__main__":
    main()
