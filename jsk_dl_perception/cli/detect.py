"""`jsk-dl detect`: find and track objects in files or a webcam, and write lines, JSON, tracks and annotated copies."""

import argparse
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path

from jsk_dl_perception.cli.common.detection_files import AnnotatedWriter, MotWriter, detections_as_json
from jsk_dl_perception.cli.common.flags import add_detector_flags, add_flags
from jsk_dl_perception.cli.common.json_stream import json_stream
from jsk_dl_perception.cli.common.outputs import STDOUT, add_json_flag, check_writable
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.detector import Detector
from jsk_dl_perception.errors import DetectorError, InputError, exit_status
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.images.encodings import to_frame
from jsk_dl_perception.images.files import (
    Source,
    SourceFrame,
    find_sources,
    read_frames,
)
from jsk_dl_perception.images.ignore_mask import ignore_mask_files
from jsk_dl_perception.models.model_files import model_files
from jsk_dl_perception.processor import FrameProcessor, TimedFrame
from jsk_dl_perception.settings import TRACKING, ProcessorSettings, Setting, flag_name
from jsk_dl_perception.signals import defer_stop

FORMAT_VERSION = 1
_FRAME_RATE = Setting(
    "frame_rate", "float", None, "Frames a second. Unset: a video's own, and 30 for images.", limits=(0.001, 1000)
)
_FRAME_RATE_OF_IMAGES = 30.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="An image, a folder, a video, or a webcam's number.")
    add_json_flag(parser, "detections")
    parser.add_argument("-o", "--output", metavar="PATH", help="Write annotated copies: a folder, an image or a video.")
    parser.add_argument("--max-frames", type=int, metavar="N", help="Stop each video or webcam after this many frames.")
    add_detector_flags(parser)
    group = parser.add_argument_group("tracking", "Each video is a sequence, and so are the images of one folder.")
    add_flags(group, [*TRACKING.values(), _FRAME_RATE])
    group.add_argument("--mot", metavar="FILE", help="Write the tracks of one sequence in MOTChallenge's format.")


def run(options: argparse.Namespace) -> int:
    """Detect in every input. One that cannot be read is reported and passed over, and the status is then 2."""
    if options.max_frames is not None and options.max_frames < 1:
        raise InputError(f"--max-frames must be 1 or more, not {options.max_frames}")
    sources = find_sources(options.inputs)
    annotated = AnnotatedWriter(expand_path(options.output), sources) if options.output else None
    _refuse_unused_tracking_flags(options)
    settings = ProcessorSettings.parse(vars(options))
    inputs = _group_into_sequences(sources, _FRAME_RATE.parse(options.frame_rate))
    _check_mot(options.mot, inputs)
    targets = [options.json, options.mot, *dict.fromkeys(annotated.targets.values() if annotated else ())]
    source_files = (source.path for source in sources)
    detector_files = [*model_files(settings.model, settings.label_names), *ignore_mask_files(settings.ignore_mask)]
    check_writable(targets, chain(source_files, detector_files))

    status = 0
    with Detector.from_settings(settings) as detector, ExitStack() as stack:
        outputs = _Outputs(stack, options, detector, annotated)
        processor = FrameProcessor(detector, settings)
        for each in inputs:
            for outcome in _process_input(processor, each, options.max_frames):
                if not isinstance(outcome, DetectorError):
                    outputs.write_frame(each, *outcome)
                    continue
                outputs.write_error(each.source, outcome)
                if not isinstance(outcome, InputError):
                    raise outcome
                logging.error("error: %s", outcome)
                status = exit_status(outcome)
    return status


@dataclass(frozen=True)
class _Input:
    """A source and its place in a sequence, through which objects are tracked."""

    source: Source
    sequence: int
    #: The index in the sequence of the source's first frame.
    first_index: int
    #: The value of `--frame-rate`.
    frame_rate: float | None

    def index_of(self, frame: SourceFrame) -> int:
        """Return the index in the sequence of one of the source's frames."""
        return self.first_index + frame.index

    def timed(self, frame: SourceFrame) -> TimedFrame:
        """Return one of the source's frames with its time and its sequence."""
        if not self.frame_rate and self.source.is_camera:
            # A camera drops the frames that are not read in time, so their count does not tell the time.
            seconds = frame.read_at
        else:
            seconds = self.index_of(frame) / (self.frame_rate or frame.rate or _FRAME_RATE_OF_IMAGES)
        return TimedFrame(to_frame(frame.pixels, "bgr8"), seconds, self.sequence)


def _group_into_sequences(sources: Sequence[Source], frame_rate: float | None) -> list[_Input]:
    """Make a sequence of each video or camera, and one of images that follow each other in the same folder."""

    def sequence_key(position: int) -> Path | int:
        return sources[position].path.parent if sources[position].is_image else position

    inputs = []
    for sequence, (_, positions) in enumerate(groupby(range(len(sources)), sequence_key)):
        for first_index, position in enumerate(positions):
            inputs.append(_Input(sources[position], sequence, first_index, frame_rate))
    return inputs


def _process_input(
    processor: FrameProcessor, given: _Input, max_frames: int | None
) -> Iterator[tuple[SourceFrame, Detections] | DetectorError]:
    """Yield each frame with its detections, and last the error if there is one.

    The error is yielded and not raised, so that the caller can tell it from an error in writing the outputs.
    """
    in_flight: deque[SourceFrame] = deque()

    def timed_frames() -> Iterator[TimedFrame]:
        for frame in islice(read_frames(given.source, processor.settings.pixel_range), max_frames):
            in_flight.append(frame)
            yield given.timed(frame)

    try:
        for found in processor.process_many(timed_frames()):
            yield in_flight.popleft(), found
    except DetectorError as error:
        yield error


def _refuse_unused_tracking_flags(options: argparse.Namespace) -> None:
    if options.track:
        return
    for name in ("mot", *TRACKING, _FRAME_RATE.name):
        if getattr(options, name):
            raise InputError(f"{flag_name(name)} needs --track")


def _check_mot(target: str | None, inputs: Sequence[_Input]) -> None:
    if target == STDOUT:
        raise InputError("--mot needs a file; --json - gives the tracks on standard output")
    sequence_count = inputs[-1].sequence + 1
    if target and sequence_count > 1:
        raise InputError(f"--mot holds one video or the images of one folder, but the inputs are {sequence_count} such")


class _Outputs:
    """Everything that the flags ask to be written. The files stay open until `stack` closes."""

    def __init__(
        self, stack: ExitStack, options: argparse.Namespace, detector: Detector, annotated: AnnotatedWriter | None
    ) -> None:
        self._detector = detector
        self._first_backend = self._backend()
        self._prints_lines = options.json != STDOUT
        self._add_json: Callable[[object], None] | None = None
        if options.json:
            header: dict[str, object] = {
                "format_version": FORMAT_VERSION,
                "model": detector.settings.model,
                **self._first_backend,
            }
            if detector.keypoint_names is not None:
                header["keypoint_names"] = detector.keypoint_names
            self._add_json = stack.enter_context(json_stream(options.json, header, "frames"))
        self._annotated = stack.enter_context(closing(annotated)) if annotated else None
        self._mot = stack.enter_context(closing(MotWriter(expand_path(options.mot)))) if options.mot else None

    def write_frame(self, given: _Input, frame: SourceFrame, found: Detections) -> None:
        """Add a frame to every output. Its JSON names the device and the precision if they are not the header's."""
        changed = {key: value for key, value in self._backend().items() if value != self._first_backend[key]}
        # So that all the files end on the same frame.
        with defer_stop():
            if self._annotated:
                self._annotated.write(frame, found, self._detector.keypoint_names)
            if self._mot:
                self._mot.write(given.index_of(frame), found)
            if self._add_json:
                self._add_json({**_frame_as_json(frame, found), **changed})
        if self._prints_lines:
            print(f"{frame.title}: {_count_labels(found.labels)}", flush=True)

    def write_error(self, source: Source, error: DetectorError) -> None:
        """Note in the JSON why a source gave no more frames."""
        if self._add_json:
            self._add_json({"source": str(source.path), "error": str(error)})

    def _backend(self) -> dict[str, str]:
        return {"device": self._detector.device, "precision": self._detector.precision}


def _count_labels(labels: Sequence[str]) -> str:
    """Return words such as `2 person, 1 dog`."""
    return ", ".join(f"{count} {label}" for label, count in Counter(labels).most_common()) or "nothing"


def _frame_as_json(frame: SourceFrame, found: Detections) -> dict[str, object]:
    height, width = frame.pixels.shape[:2]
    return {
        "source": str(frame.source.path),
        "index": frame.index,
        "width": width,
        "height": height,
        "detections": detections_as_json(found),
    }
