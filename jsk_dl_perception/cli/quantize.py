"""`jsk-dl quantize`: make an INT8 model for the CPU, and report what it gains and loses."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

from jsk_dl_perception.cli.common.evaluation import add_recording_flags
from jsk_dl_perception.cli.common.flags import add_detector_flags
from jsk_dl_perception.cli.common.outputs import (
    add_json_flag,
    check_writable,
    new_model_path,
    print_result,
)
from jsk_dl_perception.datasets.recordings import find_recordings
from jsk_dl_perception.detector import Detector
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.quantization import FrameSample, TrialSummary, run_trial
from jsk_dl_perception.models.importers.portable import as_portable, check_portable
from jsk_dl_perception.models.loading import import_model
from jsk_dl_perception.models.model_files import model_files
from jsk_dl_perception.models.quantization import quantize_model
from jsk_dl_perception.processor import FrameProcessor
from jsk_dl_perception.settings import ProcessorSettings, Setting
from jsk_dl_perception.writing import write_atomically

FORMAT_VERSION = 1
_FRAMES = Setting(
    "frames", "int", 64, "How many to calibrate on. As many others are for the trial.", limits=(1, 10_000)
)
_DETECTOR_FLAGS = (
    "model",
    "label_names",
    "cpu_threads",
    "match_aspect",
    "score_thresh",
    "nms_thresh",
    "classes",
    "pixel_range",
)
# There is a warning if a smaller share of either model's boxes is common to both.
_MIN_AGREEMENT = 0.8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    add_recording_flags(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="A new ONNX file.")
    parser.add_argument("--frames", metavar="N", help=_FRAMES.help)
    add_json_flag(parser)
    add_detector_flags(parser, only=_DETECTOR_FLAGS)


def run(options: argparse.Namespace) -> int:
    """Write the quantised model, and try it beside the original."""
    settings = replace(ProcessorSettings.parse(vars(options)), device="cpu")
    recordings = find_recordings(options.sources)
    output = new_model_path(options.output, ".onnx")
    inputs = model_files(settings.model, settings.label_names)
    inputs += [file for recording in recordings for file in recording.files]
    check_writable([options.output, options.json], inputs)
    sample = FrameSample(recordings, options.topic, _FRAMES.parse(options.frames), settings.pixel_range)

    # The new file holds the class names.
    new_settings = replace(settings, model=str(output), label_names=None)
    with Detector.from_settings(settings) as original:
        _write_quantized(output, original, sample)
        with Detector.from_settings(new_settings) as quantized:
            trial = run_trial(
                FrameProcessor(original, settings), FrameProcessor(quantized, new_settings), sample.frames("trial")
            )

    summary = {
        "format_version": FORMAT_VERSION,
        "model": settings.model,
        "output": str(output),
        "frames": sample.counts,
        "score_thresh": original.score_thresh,
        **trial,
    }
    print_result(options.json, summary, _format_lines(output, sample, original.score_thresh, trial))
    _warn_of_poor_result(trial)
    return 0


def _write_quantized(path: Path, original: Detector, sample: FrameSample) -> None:
    """Quantise the detector's model, and write it with its class names unless those are only numbers."""
    try:
        model = import_model(original.descriptor)
        check_portable(model)
        model = quantize_model(model, sample.frames("calibration"))
    except InputError as error:
        raise InputError(f"{original.settings.model}: {error}") from None
    has_names = original.settings.label_names or original.descriptor.label_names or model.names
    graph = as_portable(model, original.label_names if has_names else None)
    write_atomically(path, graph.SerializeToString(), replace=False)


def _format_lines(output: Path, sample: FrameSample, score_thresh: float, trial: TrialSummary) -> list[str]:
    times = trial["latency_ms"]
    boxes = trial["boxes"]
    lines = [
        f"Wrote {output}, calibrated on {sample.counts['calibration']} frames. On {sample.counts['trial']} others:",
        f"speed: {trial['speedup']:.2f} times as fast, {times['quantized']:.1f} ms for {times['original']:.1f} ms",
        f"agreement above score {score_thresh:g}: {boxes['common']} of {boxes['original']} boxes are kept, "
        f"and {boxes['quantized'] - boxes['common']} are new",
    ]
    if boxes["common"]:
        lines.append(
            f"those kept: mean IoU {trial['mean_iou']:.3f}, mean change of score {trial['mean_score_change']:.3f}"
        )
    return lines


def _warn_of_poor_result(trial: TrialSummary) -> None:
    boxes = trial["boxes"]
    if trial["speedup"] < 1:
        logging.warning("it is slower than the original on this processor")
    if not boxes["original"]:
        logging.warning(
            "the original finds nothing in these frames, so they show no agreement; use frames with objects"
        )
    elif boxes["common"] < _MIN_AGREEMENT * max(boxes["original"], boxes["quantized"]):
        logging.warning("its boxes differ much from the original's; see what that costs with `jsk-dl compare --labels`")
