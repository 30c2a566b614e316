"""`jsk-dl compare`: run two models, or one with two settings, on the same frames."""

import argparse
from collections.abc import Sequence
from contextlib import closing
from copy import copy
from functools import partial
from itertools import chain

from jsk_dl_perception.cli.common.evaluation import (
    DETECTION_SOURCE_OPTIONS,
    add_scoring_flags,
    input_files,
    log_cautions,
    parse_detector,
    parse_operating_threshold,
    parse_plan,
)
from jsk_dl_perception.cli.common.outputs import check_writable, print_result, write_each
from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.evaluation.comparison import ComparisonSummary, DetectionSummary, compare
from jsk_dl_perception.evaluation.inference.detector import DetectorInfo
from jsk_dl_perception.evaluation.inference.executor import LocalExecutor
from jsk_dl_perception.evaluation.report.pages import write_comparison_report
from jsk_dl_perception.evaluation.report.text import conclusions, summary_lines
from jsk_dl_perception.evaluation.sources import DetectionSource
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.settings import flag_name

_MAX_FRAMES_SHOWN = 5
_MAX_DETECTIONS_SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.epilog = (
        "A detector's flag that is given twice is A's and then B's, as in --precision fp32 --precision fp16. "
        "Given once it is for both, but a single --detections is B."
    )
    add_scoring_flags(parser, repeatable=True)


def run(options: argparse.Namespace) -> int:
    """Compare A with B, and write the outputs. The status says nothing of which is better."""
    plan = parse_plan(options)
    options_a, options_b = _split_options(options)
    threshold_a = parse_operating_threshold(options_a)
    threshold_b = parse_operating_threshold(options_b)
    detector_a = parse_detector(options_a, for_ap=bool(plan.labels))
    detector_b = parse_detector(options_b, for_ap=bool(plan.labels))
    inputs = chain(input_files(options_a, plan, detector_a), input_files(options_b, plan, detector_b))
    check_writable([options.json, options.report], inputs)

    with closing(LocalExecutor()) as executor_a, closing(LocalExecutor()) as executor_b:
        source_a = DetectionSource.open(executor_a, detector_a, threshold_a)
        source_b = DetectionSource.open(executor_b, detector_b, threshold_b)
        _check_backend(source_a, options_a, other=options_b)
        _check_backend(source_b, options_b, other=options_a)
        comparison = compare(plan, source_a, source_b)
    summary = comparison.summary
    log_cautions(summary["a"], summary["b"])
    writers = [partial(print_result, options.json, summary, _format_lines(summary))]
    if options.report:
        writers.append(partial(write_comparison_report, expand_path(options.report), comparison))
    write_each(writers)
    if comparison.a.error:
        raise InputError(comparison.a.error)
    return 0


def _split_options(options: argparse.Namespace) -> tuple[argparse.Namespace, argparse.Namespace]:
    """Return A's options and B's, in which each repeatable flag has one value."""
    options_a = copy(options)
    options_b = copy(options)
    for name in DETECTION_SOURCE_OPTIONS:
        values = getattr(options, name) or [None]
        if len(values) > 2:
            raise InputError(f"{flag_name(name)} is given {len(values)} times; there are only A and B")
        is_for_b_alone = name == "detections" and len(values) == 1
        setattr(options_a, name, None if is_for_b_alone else values[0])
        setattr(options_b, name, values[-1])
    if options_a == options_b:
        raise InputError("A and B are the same; give a flag twice, as in --model a.onnx --model b.onnx")
    return options_a, options_b


def _check_backend(source: DetectionSource, own: argparse.Namespace, other: argparse.Namespace) -> None:
    """Raise DetectorError if the model's back end does not follow a setting in which A and B are meant to differ.

    After a fallback to the CPU, FP16 against FP32 would show no difference, and seem to prove that there is none.
    """
    model = source.detector
    if not isinstance(model, DetectorInfo):
        return
    is_followed = {
        "precision": own.precision not in ("fp16", "fp32") or own.precision == model.precision,
        "device": own.device == "cpu" or model.device != "cpu",
        "use_cudnn": not own.use_cudnn or model.backend.use_cudnn,
    }
    for name, followed in is_followed.items():
        value = getattr(own, name)
        if not followed and value != getattr(other, name):
            rung = model.backend.name
            raise DetectorError(f"{name} {value} cannot be compared, since the model runs on rung {rung} here")


def _format_lines(summary: ComparisonSummary) -> list[str]:
    lines = []
    for letter, result in (("A", summary["a"]), ("B", summary["b"])):
        title, *details = summary_lines(result)
        lines.append(f"{letter}: {title}")
        lines += [f"   {line}" for line in details]
    lines += conclusions(summary)
    for frame in summary["disagreements"][:_MAX_FRAMES_SHOWN]:
        unpaired = {"A": frame["only_a"], "B": frame["only_b"]}
        parts = [f"only {letter} has {_list_detections(found)}" for letter, found in unpaired.items() if found]
        lines.append(f"   {frame['title']}: {'; '.join(parts)}")
    return lines


def _list_detections(found: Sequence[DetectionSummary]) -> str:
    shown = [f"{each['label']} {each['score']:.2f}" for each in found[:_MAX_DETECTIONS_SHOWN]]
    if len(found) > _MAX_DETECTIONS_SHOWN:
        shown.append("...")
    return ", ".join(shown)
