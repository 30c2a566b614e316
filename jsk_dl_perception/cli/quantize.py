"""`jsk-dl quantize`: an INT8 model for the CPU, and what it gains and loses."""

import argparse
import logging
from collections.abc import Iterator
from typing import Any

from jsk_dl_perception.cli.common.flags import add_detector_flags
from jsk_dl_perception.cli.common.outputs import (
    add_json_flag,
    check_writable,
    model_files,
    new_model_path,
    print_result,
)
from jsk_dl_perception.cli.common.scoring import add_source_flags
from jsk_dl_perception.datasets.recordings import find_recordings
from jsk_dl_perception.detector import Detector
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.quantization import Sample, trial
from jsk_dl_perception.files import write_atomically
from jsk_dl_perception.models.importers.portable import as_portable
from jsk_dl_perception.models.loading import import_model
from jsk_dl_perception.models.locate import resolve_model
from jsk_dl_perception.models.quantization import quantized
from jsk_dl_perception.settings import DETECTOR, DetectorSettings, Setting

FORMAT_VERSION = 1
_FRAMES = Setting(
    "frames", "int", 64, "How many to calibrate on. As many others are for the trial.", limits=(1, 10_000)
)
_SETTINGS = ("model", "label_names", "cpu_threads", "match_aspect", "score_thresh", "nms_thresh", "classes")
_POOR = 0.8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    add_source_flags(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="A new ONNX file.")
    parser.add_argument("--frames", metavar="N", help=_FRAMES.help)
    add_json_flag(parser)
    add_detector_flags(parser, only=_SETTINGS)


def run(options: argparse.Namespace) -> int:
    """Write the model, and try it beside the original."""
    settings = {name: DETECTOR[name].parse(getattr(options, name)) for name in _SETTINGS}
    settings["device"] = "cpu"
    recordings = find_recordings(options.sources)
    output = new_model_path(options.output, ".onnx")
    descriptor = resolve_model(settings["model"])
    inputs = [*descriptor.files, *(file for recording in recordings for file in recording.files)]
    check_writable([options.output, options.json], [*inputs, *model_files(DetectorSettings.parse(settings))])
    sample = Sample(recordings, options.topic, _FRAMES.parse(options.frames))
    with Detector(**settings) as original:
        try:
            model = quantized(import_model(descriptor), sample.frames("calibration"))
        except InputError as error:
            raise InputError(f"{settings['model']}: {error}") from None
        named = settings["label_names"] or descriptor.label_names or model.names
        write_atomically(output, as_portable(model, original.label_names if named else None).SerializeToString())
        with Detector(**dict[str, Any](settings, model=output, label_names=None)) as result:
            figures = trial(original, result, sample.frames("trial"))
    summary = {"format_version": FORMAT_VERSION, "model": settings["model"], "output": str(output)}
    summary |= {"frames": sample.used, "score_thresh": settings["score_thresh"], **figures}
    print_result(options.json, summary, _lines(summary))
    boxes = figures["boxes"]
    if figures["speedup"] < 1:
        logging.warning("it is slower than the original on this processor")
    if not boxes["original"]:
        logging.warning(
            "the original finds nothing in these frames, so they show no agreement; use frames with objects"
        )
    elif boxes["common"] < _POOR * max(boxes["original"], boxes["quantized"]):
        logging.warning("its boxes differ much from the original's; see what that costs with `jsk-dl compare --labels`")
    return 0


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    times = summary["latency_ms"]
    boxes = summary["boxes"]
    frames = summary["frames"]
    yield f"Wrote {summary['output']}, calibrated on {frames['calibration']} frames. On {frames['trial']} others:"
    yield f"speed: {summary['speedup']:.2f} times as fast, {times['quantized']:.1f} ms for {times['original']:.1f} ms"
    yield (
        f"agreement above score {summary['score_thresh']:g}: {boxes['common']} of {boxes['original']} boxes are kept, "
        f"and {boxes['quantized'] - boxes['common']} are new"
    )
    if boxes["common"]:
        yield f"those kept: mean IoU {summary['mean_iou']:.3f}, mean change of score {summary['mean_score_change']:.3f}"
