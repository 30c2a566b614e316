"""`jsk-dl eval`: score a model, or a node's recorded detections, on bags, videos or images."""

import argparse
import logging
from contextlib import closing
from functools import partial
from pathlib import Path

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
from jsk_dl_perception.errors import InputError, require_extra
from jsk_dl_perception.evaluation.evaluate import Plan, Result, evaluate
from jsk_dl_perception.evaluation.export import save_bags, save_coco, save_csv
from jsk_dl_perception.evaluation.inference.executor import Executor, LocalExecutor
from jsk_dl_perception.evaluation.report.pages import write_evaluation_report
from jsk_dl_perception.evaluation.report.text import summary_lines
from jsk_dl_perception.evaluation.sources import DetectionSource
from jsk_dl_perception.evaluation.summary import Summary, summarise
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.models.catalog import cache_folder
from jsk_dl_perception.settings import Setting, flag_name
from jsk_dl_perception.writing import refuse_existing

_MIN_AP = Setting("min_ap", "float", None, "Exit with status 1 if COCO's AP of the boxes is below this.", limits=(0, 1))
# These say how detections are read, and so go with recorded ones too.
_OPTIONS_WITHOUT_A_MODEL = ("detections", "label_names", "score_thresh", "classes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    outputs = add_scoring_flags(parser)
    outputs.add_argument("--min-ap", metavar="X", help=_MIN_AP.help)
    outputs.add_argument("--csv", metavar="FILE", help="Write the table of classes.")
    outputs.add_argument("--save-coco", metavar="FILE", help="Write the detections as COCO results.")
    outputs.add_argument("--save-bag", metavar="PATH", help="Write the detections as a bag of Detection2DArray.")
    group = parser.add_argument_group("many recordings")
    group.add_argument("--scheduler", metavar="ADDRESS", help="Spread the recordings over this Dask cluster.")
    group.add_argument("--checkpoints", metavar="FOLDER", help="Keep each finished recording here, and resume from it.")


def run(options: argparse.Namespace) -> int:
    """Evaluate, and write the outputs. The status is 2 if a recording was not scored, and else 1 below `--min-ap`."""
    plan = parse_plan(options)
    min_ap = _MIN_AP.parse(options.min_ap)
    if min_ap is not None and not plan.labels:
        raise InputError("--min-ap needs --labels, since there is no AP without them")
    if options.detections:
        _refuse_model_flags(options)
    threshold = parse_operating_threshold(options)
    detector = parse_detector(options, for_ap=bool(plan.labels))
    if options.save_bag:
        refuse_existing(expand_path(options.save_bag))
    targets = [options.json, options.report, options.csv, options.save_coco, options.save_bag]
    check_writable(targets, input_files(options, plan, detector))

    with closing(_open_executor(options.scheduler)) as executor:
        source = DetectionSource.open(executor, detector, threshold)
        result = evaluate(plan, source, _checkpoint_folder(options.checkpoints, plan))
    summary = summarise(result)
    log_cautions(summary)
    _write_outputs(options, result, summary)

    if result.error or result.failures:
        raise InputError(result.error or f"{len(result.failures)} of {len(plan.recordings)} recordings were not scored")
    if source.checkpoints and not options.checkpoints:
        source.checkpoints.discard()
    return 0 if min_ap is None else _check_min_ap(summary, min_ap)


def _refuse_model_flags(options: argparse.Namespace) -> None:
    for name in DETECTION_SOURCE_OPTIONS:
        if name not in _OPTIONS_WITHOUT_A_MODEL and getattr(options, name) is not None:
            flag = flag_name(name)
            raise InputError(f"--detections scores what a node published, so {flag} has no effect; leave one out")


def _open_executor(scheduler: str | None) -> Executor:
    if not scheduler:
        return LocalExecutor()
    require_extra("cluster", "distributed")
    from jsk_dl_perception.evaluation.inference.cluster import DaskExecutor

    return DaskExecutor(scheduler)


def _checkpoint_folder(given: str | None, plan: Plan) -> Path | None:
    """Return the folder that was given, or for several recordings one in the cache."""
    if given:
        return expand_path(given)
    return cache_folder().with_name("checkpoints") if len(plan.recordings) > 1 else None


def _write_outputs(options: argparse.Namespace, result: Result, summary: Summary) -> None:
    writers = [partial(print_result, options.json, summary, summary_lines(summary))]
    if options.csv:
        writers.append(partial(save_csv, expand_path(options.csv), summary))
    if options.save_coco:
        writers.append(partial(save_coco, expand_path(options.save_coco), result))
    if options.save_bag:
        writers.append(partial(save_bags, expand_path(options.save_bag), result))
    if options.report:
        writers.append(partial(write_evaluation_report, expand_path(options.report), result, summary))
    write_each(writers)


def _check_min_ap(summary: Summary, min_ap: float) -> int:
    """Return the exit status, and log the reason if it is 1."""
    ap = summary["metrics"]["AP"]
    if summary["metrics_note"]:
        logging.warning("--min-ap checks %s", summary["metrics_note"])
    if ap is None:
        logging.error("--min-ap fails: the labels have no object of the detector's classes, so there is no AP")
        return 1
    if ap < min_ap:
        logging.error("AP %.6g is below --min-ap %g", ap, min_ap)
        return 1
    return 0
