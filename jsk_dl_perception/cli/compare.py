"""`jsk-dl compare`: two models, or one with two settings, on the same frames."""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

from jsk_dl_perception.cli.common.outputs import print_result
from jsk_dl_perception.cli.common.scoring import OF_A_SIDE, add_scoring_flags, check_outputs, detector_of, plan_of, warn
from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.evaluation.comparison import compare
from jsk_dl_perception.evaluation.inference.detector import Description
from jsk_dl_perception.evaluation.inference.executor import LocalExecutor
from jsk_dl_perception.evaluation.report import text as wording
from jsk_dl_perception.evaluation.report.pages import write_comparison
from jsk_dl_perception.evaluation.sources import DetectionSource
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.settings import flag_name

_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    parser.epilog = (
        "A detector's flag that is given twice is A's and then B's, as in --precision fp32 --precision fp16. "
        "Given once it is for both, but a single --detections is B."
    )
    add_scoring_flags(parser, repeatable=True)


def run(options: argparse.Namespace) -> int:
    """Compare. The status says nothing of which is better."""
    plan = plan_of(options)
    given = _sides(options)
    detectors = [detector_of(each, for_ap=bool(plan.labels)) for each in given]
    check_outputs([options.json, options.report], plan, [detector for detector, _ in detectors])
    with ExitStack() as opened:
        sides = [DetectionSource.open(opened.enter_context(closing(LocalExecutor())), *each) for each in detectors]
        _check_obtained(given, sides)
        comparison = compare(plan, sides)
    summary = comparison.summary
    warn(summary["a"], summary["b"])
    print_result(options.json, summary, _lines(summary))
    if options.report:
        write_comparison(expand_path(options.report), comparison)
    if error := summary["a"]["error"]:
        raise InputError(error)
    return 0


def _sides(options: argparse.Namespace) -> list[dict[str, Any]]:
    sides = [dict(vars(options)), dict(vars(options))]
    for name in OF_A_SIDE:
        values = getattr(options, name) or [None]
        if len(values) > 2:
            raise InputError(f"{flag_name(name)} is given {len(values)} times; there are only A and B")
        sides[0][name] = None if name == "detections" and len(values) == 1 else values[0]
        sides[1][name] = values[-1]
    if sides[0] == sides[1]:
        raise InputError("A and B are the same; give a flag twice, as in --model a.onnx --model b.onnx")
    return sides


def _check_obtained(given: Sequence[dict[str, Any]], sides: Sequence[DetectionSource]) -> None:
    """After a fall to the CPU, FP16 against FP32 would show no difference, and seem to prove that there is none."""
    for own, other, side in zip(given, given[::-1], sides, strict=True):
        if not isinstance(side.detector, Description):
            continue
        rung = side.detector.identity["rung"]
        obtained = {
            "precision": own["precision"] not in ("fp16", "fp32") or own["precision"] == side.detector.precision,
            "device": own["device"] == "cpu" or rung != "cpu",
            "use_cudnn": not own["use_cudnn"] or rung.startswith("cudnn"),
        }
        for name in (name for name, is_so in obtained.items() if not is_so and own[name] != other[name]):
            raise DetectorError(f"{name} {own[name]} cannot be compared, since the model runs on rung {rung} here")


def _lines(summary: wording.Summary) -> list[str]:
    lines = []
    for side in "ab":
        first, *rest = wording.lines(summary[side])
        lines += [f"{side.upper()}: {first}", *(f"   {line}" for line in rest)]
    lines += wording.verdict(summary)
    for frame in summary["disagreements"][:_SHOWN]:
        only = (f"only {side.upper()} has {_listed(found)}" for side in "ab" if (found := frame[f"only_{side}"]))
        lines.append(f"   {frame['title']}: {'; '.join(only)}")
    return lines


def _listed(found: Sequence[dict[str, Any]]) -> str:
    return ", ".join(f"{each['label']} {each['score']:.2f}" for each in found[:3]) + ", ..." * (len(found) > 3)
