"""`jsk-dl detect`: from files or a webcam to lines, JSON and annotated copies."""

import argparse
import logging
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

from jsk_dl_perception.cli.common.annotated import Annotated
from jsk_dl_perception.cli.common.flags import add_detector_flags, open_detector, refuse_overwriting
from jsk_dl_perception.cli.common.outputs import add_json_flag, check_writable, json_stream
from jsk_dl_perception.cli.common.tracks import Tracks, add_tracking_flags
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.detector import Detector
from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.files import Source, SourceFrame, find_sources, read_frames
from jsk_dl_perception.processor import FrameProcessor, TimedFrame
from jsk_dl_perception.settings import DETECTOR, ProcessorSettings
from jsk_dl_perception.signals import defer_stop

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="An image, a folder, a video, or a webcam's number.")
    add_json_flag(parser, "detections")
    parser.add_argument("-o", "--output", metavar="PATH", help="Write annotated copies: a folder, an image or a video.")
    parser.add_argument("--max-frames", type=int, metavar="N", help="Stop each video or webcam after this many frames.")
    add_detector_flags(parser)
    add_tracking_flags(parser)


def run(options: argparse.Namespace) -> int:
    """Detect in every input. One that cannot be read is reported and passed over, and the status is then 2."""
    if options.max_frames is not None and options.max_frames < 1:
        raise InputError(f"--max-frames must be 1 or more, not {options.max_frames}")
    sources = find_sources(options.inputs)
    annotated = Annotated(expand_path(options.output), sources) if options.output else None
    written = [
        *(annotated.targets.values() if annotated else ()),
        *([expand_path(options.json)] if options.json else ()),
    ]
    refuse_overwriting((source.path for source in sources), written)
    tracks = Tracks.of(options, sources)
    if options.mot:
        targets = [options.mot, options.json, *map(str, set(annotated.targets.values()) if annotated else ())]
        check_writable(targets, (source.path for source in sources), vars(options))
    status = 0
    with open_detector(options) as detector, ExitStack() as outputs:
        head = _head(options, detector)
        add = outputs.enter_context(json_stream(options.json, head, "frames")) if options.json else lambda _: None
        if annotated:
            outputs.enter_context(closing(annotated))
        if tracks:
            outputs.enter_context(tracks.mot_file())
        processor = FrameProcessor(detector, ProcessorSettings.parse(vars(options)))
        for position, source in enumerate(sources):
            for outcome in _detect_in(processor, source, options.max_frames, tracks, position):
                if isinstance(outcome, DetectorError):
                    add({"source": str(source.path), "error": str(outcome)})
                    if not isinstance(outcome, InputError):
                        raise outcome
                    status = 2
                    logging.error("error: %s", outcome)
                    continue
                picture, found = outcome
                changed = {key: now for key in ("device", "precision") if (now := getattr(detector, key)) != head[key]}
                # So that all the files end on the same frame.
                with defer_stop():
                    if tracks:
                        tracks.write(position, picture, found)
                    add(_record(picture, found) | changed)
                    if annotated:
                        annotated.add(picture, found)
                if options.json != "-":
                    print(f"{picture.title}: {_tally(found.labels)}", flush=True)
    return status


def _detect_in(
    processor: FrameProcessor, source: Source, most: int | None, tracks: Tracks | None, position: int
) -> Iterator[tuple[SourceFrame, Detections] | DetectorError]:
    """Each frame with its result, and last the error if the source has one."""
    pictures: deque[SourceFrame] = deque()

    def frames() -> Iterator[TimedFrame]:
        for picture in islice(read_frames(source), most):
            pictures.append(picture)
            yield tracks.timed(position, picture) if tracks else TimedFrame(Frame(picture.pixels, "bgr8"))

    try:
        for found in processor.process_many(frames()):
            yield pictures.popleft(), found
    except DetectorError as error:
        yield error


def _tally(labels: Sequence[str]) -> str:
    """Such as `2 person, 1 dog`."""
    return ", ".join(f"{count} {label}" for label, count in Counter(labels).most_common()) or "nothing"


def _head(options: argparse.Namespace, detector: Detector) -> dict[str, Any]:
    model = DETECTOR["model"].parse(options.model)
    return {
        "format_version": FORMAT_VERSION,
        "model": model,
        "device": detector.device,
        "precision": detector.precision,
    }


def _record(picture: SourceFrame, found: Detections) -> dict[str, Any]:
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.class_ids.tolist(), found.labels, strict=True)
    detections = [
        {"label": label, "class_id": class_id, "score": round(score, 5), "box": [round(edge, 2) for edge in box]}
        for box, score, class_id, label in rows
    ]
    if found.track_ids is not None:
        for detection, track_id in zip(detections, found.track_id_list(), strict=True):
            detection["track_id"] = track_id
    return {
        "source": str(picture.source.path),
        "index": picture.index,
        "width": picture.pixels.shape[1],
        "height": picture.pixels.shape[0],
        "detections": detections,
    }
