"""`jsk-dl bench`: measure how fast a model starts and runs on this machine."""

import argparse
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any, NamedTuple, TypedDict

import cv2
import numpy as np
from rich.console import Console

from jsk_dl_perception.cli.common.flags import add_detector_flags
from jsk_dl_perception.cli.common.outputs import add_json_flag, check_writable, print_result
from jsk_dl_perception.detector import Detector
from jsk_dl_perception.engines.backends import CPU, backend_named
from jsk_dl_perception.engines.base import MAX_BATCH_SIZE, sample_job
from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.images.encodings import Pixels, check_size
from jsk_dl_perception.images.files import Source, find_sources, read_frames
from jsk_dl_perception.images.ignore_mask import ignore_mask_files
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.models.model_files import model_files
from jsk_dl_perception.settings import DetectorSettings, PixelRange, Setting
from jsk_dl_perception.worker.messages import LoadRequest
from jsk_dl_perception.worker.tuning import tune

FORMAT_VERSION = 1
_SECONDS = Setting("seconds", "float", 3.0, "How long each of the two measurements takes.", limits=(0.01, 3600))
_SYNTHETIC_SIZE = 1280, 720
# Enough frames that the processor's cache does not hold them all, as it would not hold a camera's.
_MAX_FRAMES = 100
_MAX_BYTES = 300e6
_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "max": 100}


class _Summary(TypedDict):
    format_version: int
    device: str
    precision: str
    rung: str
    frame_sizes: list[tuple[int, ...]]
    real_frames: bool
    ready_seconds: float
    frames: int
    boxes_per_frame: float
    latency_ms: dict[str, float]
    frames_per_second: float


class _Timing(NamedTuple):
    milliseconds: float
    box_count: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("inputs", nargs="*", help="Images, folders, videos or a webcam. None: patches of colour.")
    parser.add_argument("--size", metavar="WxH", help="Scale the frames. Default: their own, and 1280x720 for patches.")
    parser.add_argument("--seconds", metavar="X", help=_SECONDS.help)
    parser.add_argument("--tune", action="store_true", help="First find and store the fastest kernels for this GPU.")
    add_json_flag(parser)
    add_detector_flags(parser)


def run(options: argparse.Namespace) -> int:
    """Time the start, frames one at a time, and frames from many threads."""
    seconds = _SECONDS.parse(options.seconds)
    settings = DetectorSettings.parse(vars(options))
    sources = find_sources(options.inputs)
    detector_files = [*model_files(settings.model, settings.label_names), *ignore_mask_files(settings.ignore_mask)]
    check_writable([options.json], [*(source.path for source in sources), *detector_files])
    frames = _load_frames(sources, _parse_size(options.size) if options.size else None, settings.pixel_range)
    tuning = _tune(settings, frames[0]) if options.tune else None

    start = time.perf_counter()
    with Detector.from_settings(settings) as detector:
        ready_seconds = time.perf_counter() - start
        state_before = (detector.rung, detector.worker_faults)
        _warm_up(detector, frames)
        timings = _time_frames(detector, frames, seconds)
        frames_per_second = _measure_throughput(detector, frames, seconds)
        if state_before != (detector.rung, detector.worker_faults):
            raise DetectorError("the worker had a fault or changed its rung, so the figures mean nothing; run it again")

    latencies, box_counts = np.array(timings).T
    summary = _Summary(
        format_version=FORMAT_VERSION,
        device=detector.device,
        precision=detector.precision,
        rung=detector.rung,
        frame_sizes=sorted({frame.shape[1::-1] for frame in frames}),
        real_frames=bool(sources),
        ready_seconds=round(ready_seconds, 3),
        frames=len(timings),
        boxes_per_frame=round(box_counts.mean(), 2),
        latency_ms={key: round(float(np.percentile(latencies, rank)), 3) for key, rank in _PERCENTILES.items()},
        frames_per_second=round(frames_per_second, 1),
    )
    if tuning:
        print_result(options.json, {**summary, "tuning": tuning}, [*_format_tuning(tuning), *_format_lines(summary)])
    else:
        print_result(options.json, summary, _format_lines(summary))
    return 0


def _parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", text)
    if not match:
        raise InputError(f"--size must be a width and a height such as 1280x720, not {text!r}")
    width, height = map(int, match.groups())
    check_size(width, height)
    return width, height


def _load_frames(sources: Sequence[Source], size: tuple[int, int] | None, pixel_range: PixelRange) -> list[Pixels]:
    """Read the first frames into memory, scaled to `size`. Without sources, make patches of colour."""
    images: Iterator[Pixels]
    if sources:
        images = (frame.pixels for source in sources for frame in read_frames(source, pixel_range))
    else:
        sample_frame, _ = sample_job()
        images = cycle([sample_frame.pixels])
        size = size or _SYNTHETIC_SIZE
    frames = []
    for pixels in islice(images, _MAX_FRAMES):
        frames.append(np.asarray(cv2.resize(pixels, size), np.uint8) if size else pixels)
        if sum(frame.nbytes for frame in frames) > _MAX_BYTES:
            break
    return frames


def _tune(settings: DetectorSettings, frame: Pixels) -> dict[str, Any]:
    """Tune the model as a detector would load it for frames of this size."""
    with Detector.from_settings(settings) as detector:
        backend = backend_named(detector.rung)
        if backend == CPU:
            raise InputError(f"--tune chooses among a GPU's kernels, but the CPU is in use: {detector.rung_reason}")
        info = detector.model_info
        request = LoadRequest.for_current_files(detector.descriptor, backend)
    height, width = frame.shape[:2]
    canvas_size = fit_to_canvas((width, height), info.canvas).canvas
    if info.backend.only_size not in (None, canvas_size):
        request = request.at_size(info.canvas, canvas_size)
    with Console(stderr=True).status("tuning") as status:
        return tune(request, info.backend.device, status.update)


def _warm_up(detector: Detector, frames: Sequence[Pixels]) -> None:
    """Run one frame of each size, since the first of a size may need a load."""
    for frame in {frame.shape: frame for frame in frames}.values():
        detector.detect(frame)


def _time_frames(detector: Detector, frames: Sequence[Pixels], seconds: float) -> list[_Timing]:
    """Run the frames one at a time, over and over, for this many seconds."""
    timings = []
    deadline = time.perf_counter() + seconds
    for frame in cycle(frames):
        start = time.perf_counter()
        found = detector.detect(frame)
        timings.append(_Timing(1000 * (time.perf_counter() - start), len(found)))
        if time.perf_counter() > deadline:
            break
    return timings


def _measure_throughput(detector: Detector, frames: Sequence[Pixels], seconds: float) -> float:
    """Return the frames a second of as many threads as fill a batch."""
    pool = ThreadPoolExecutor(MAX_BATCH_SIZE)
    start = time.perf_counter()
    try:
        futures = [pool.submit(_time_frames, detector, frames, seconds) for _ in range(MAX_BATCH_SIZE)]
        frame_count = sum(len(future.result()) for future in futures)
        return frame_count / (time.perf_counter() - start)
    finally:
        # After Ctrl-C, closing the detector ends the threads.
        pool.shutdown(wait=False)


def _format_tuning(tuning: Mapping[str, Any]) -> list[str]:
    return [
        "tuned: {default_ms:.3f} to {tuned_ms:.3f} ms for one frame,"
        " {default_batch_ms:.3f} to {tuned_batch_ms:.3f} ms for {batch_size}".format(**tuning),
        f"stored in {tuning['file']}",
    ]


def _format_lines(summary: _Summary) -> list[str]:
    sizes = summary["frame_sizes"]
    size = "{}x{}".format(*sizes[0]) if len(sizes) == 1 else f"{len(sizes)} sizes"
    kind = "frames" if summary["real_frames"] else "patches of colour"
    latency = ", ".join(f"{key} {ms:.2f} ms" for key, ms in summary["latency_ms"].items())
    return [
        f"rung {summary['rung']}; {kind} of {size}, with {summary['boxes_per_frame']:g} boxes each",
        f"ready in {summary['ready_seconds']:.1f} s",
        f"one at a time, {summary['frames']} frames: {latency}",
        f"{MAX_BATCH_SIZE} at a time: {summary['frames_per_second']:.0f} frames/s",
    ]
