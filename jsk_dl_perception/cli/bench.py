"""`jsk-dl bench`: how fast a model is on this machine."""

import argparse
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any

import cv2
import numpy as np

from jsk_dl_perception.cli.common.flags import add_detector_flags, open_detector
from jsk_dl_perception.cli.common.outputs import add_json_flag, check_writable, put_out
from jsk_dl_perception.detector import Detector
from jsk_dl_perception.engines.base import MAX_BATCH_SIZE, sample_job
from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.images.encodings import Pixels, check_size
from jsk_dl_perception.images.files import find_sources, read_frames
from jsk_dl_perception.settings import Setting

FORMAT_VERSION = 1
_SECONDS = Setting("seconds", "float", 3.0, "How long each of the two measurements takes.", limits=(0.01, 3600))
# Enough frames that the processor's cache does not hold them all, as it would not hold a camera's.
_MOST_FRAMES = 100
_MOST_BYTES = 300e6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    parser.add_argument("inputs", nargs="*", help="Images, folders, videos or a webcam. None: patches of colour.")
    parser.add_argument("--size", metavar="WxH", help="Scale the frames. Default: their own, and 1280x720 for patches.")
    parser.add_argument("--seconds", metavar="X", help=_SECONDS.help)
    add_json_flag(parser)
    add_detector_flags(parser)


def run(options: argparse.Namespace) -> int:
    """Time the start, frames one at a time, and frames from many threads."""
    seconds = _SECONDS.parse(options.seconds)
    sources = find_sources(options.inputs)
    check_writable([options.json], [source.path for source in sources], vars(options))
    pictures = (picture.pixels for source in sources for picture in read_frames(source))
    size = _size(options.size or ("" if sources else "1280x720"))
    frames = _held(pictures if sources else cycle([sample_job()[0].pixels]), size)
    began = time.perf_counter()
    with open_detector(options) as detector:
        ready = time.perf_counter() - began
        state = (detector.rung, detector.worker_faults)
        # Each size of frame is seen once, since its first may need a load.
        for frame in {frame.shape: frame for frame in frames}.values():
            detector.detect(frame)
        times, boxes = np.array(_run_for(detector, frames, seconds)).T
        rate = _throughput(detector, frames, seconds)
        if state != (detector.rung, detector.worker_faults):
            raise DetectorError("the worker had a fault or changed its rung, so the figures mean nothing; run it again")
    latency = zip(("median", "p90", "p99", "max"), np.percentile(times, [50, 90, 99, 100]).tolist(), strict=True)
    summary = {
        "format_version": FORMAT_VERSION,
        **{key: getattr(detector, key) for key in ("device", "precision", "rung")},
        "frame_sizes": sorted({frame.shape[1::-1] for frame in frames}),
        "real_frames": bool(sources),
        "ready_seconds": round(ready, 3),
        "frames": len(times),
        "boxes_per_frame": round(boxes.mean(), 2),
        "latency_ms": {key: round(value, 3) for key, value in latency},
        "frames_per_second": round(rate, 1),
    }
    put_out(options, summary, _lines(summary))
    return 0


def _size(text: str) -> tuple[int, int] | None:
    if not text:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", text)):
        raise InputError(f"--size must be a width and a height such as 1280x720, not {text!r}")
    check_size(*(size := (int(match[1]), int(match[2]))))
    return size


def _held(pictures: Iterator[Pixels], size: tuple[int, int] | None) -> list[Pixels]:
    frames = []
    for pixels in islice(pictures, _MOST_FRAMES):
        frames.append(np.asarray(cv2.resize(pixels, size), np.uint8) if size else pixels)
        if sum(frame.nbytes for frame in frames) > _MOST_BYTES:
            break
    return frames


def _run_for(detector: Detector, frames: Sequence[Pixels], seconds: float) -> list[tuple[float, int]]:
    """Each frame's milliseconds and boxes."""
    results = []
    end = time.perf_counter() + seconds
    for frame in cycle(frames):
        began = time.perf_counter()
        found = detector.detect(frame)
        results.append((1000 * (time.perf_counter() - began), len(found)))
        if time.perf_counter() > end:
            break
    return results


def _throughput(detector: Detector, frames: Sequence[Pixels], seconds: float) -> float:
    pool = ThreadPoolExecutor(MAX_BATCH_SIZE)
    began = time.perf_counter()
    try:
        runs = [pool.submit(_run_for, detector, frames, seconds) for _ in range(MAX_BATCH_SIZE)]
        return sum(len(each.result()) for each in runs) / (time.perf_counter() - began)
    finally:
        # After Ctrl-C, closing the detector ends the threads.
        pool.shutdown(wait=False)


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    sizes = summary["frame_sizes"]
    latency = summary["latency_ms"]
    size = "{}x{}".format(*sizes[0]) if len(sizes) == 1 else f"{len(sizes)} sizes"
    kind = "frames" if summary["real_frames"] else "patches of colour"
    yield f"rung {summary['rung']}; {kind} of {size}, with {summary['boxes_per_frame']:g} boxes each"
    yield f"ready in {summary['ready_seconds']:.1f} s"
    yield f"one at a time, {summary['frames']} frames: " + ", ".join(
        f"{key} {ms:.2f} ms" for key, ms in latency.items()
    )
    yield f"{MAX_BATCH_SIZE} at a time: {summary['frames_per_second']:.0f} frames/s"
