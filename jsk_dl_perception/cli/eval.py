"""`jsk-dl eval`: how good a detector is on recordings."""

import argparse
import logging
from contextlib import closing

from jsk_dl_perception.cli.common.outputs import print_result
from jsk_dl_perception.cli.common.scoring import (
    add_scoring_flags,
    check_outputs,
    detector_of,
    model_flags,
    plan_of,
    warn,
)
from jsk_dl_perception.datasets.bags.writing import refuse_existing
from jsk_dl_perception.errors import InputError, require_extra
from jsk_dl_perception.evaluation.export.results import save_bags, save_coco, save_csv
from jsk_dl_perception.evaluation.inference.executor import Executor, LocalExecutor
from jsk_dl_perception.evaluation.report import text as wording
from jsk_dl_perception.evaluation.report.pages import write_report
from jsk_dl_perception.evaluation.result import evaluate
from jsk_dl_perception.evaluation.sources import DetectionSource
from jsk_dl_perception.evaluation.summary import summarise
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.models.catalog import cache_folder
from jsk_dl_perception.settings import Setting

_MIN_AP = Setting("min_ap", "float", None, "Exit with status 1 if COCO's AP is below this.", limits=(0, 1))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    outputs = add_scoring_flags(parser)
    outputs.add_argument("--min-ap", metavar="X", help=_MIN_AP.help)
    outputs.add_argument("--csv", metavar="FILE", help="Write the table of classes.")
    outputs.add_argument("--save-coco", metavar="FILE", help="Write the detections as COCO results.")
    outputs.add_argument("--save-bag", metavar="PATH", help="Write the detections as a bag of Detection2DArray.")
    group = parser.add_argument_group("many recordings")
    group.add_argument("--scheduler", metavar="ADDRESS", help="Spread the recordings over this Dask cluster.")
    group.add_argument("--checkpoints", metavar="FOLDER", help="Keep each finished recording here, and resume from it.")


def run(options: argparse.Namespace) -> int:
    """The status is 2 if a recording could not be scored, and else 1 if AP is below the gate."""
    plan = plan_of(options)
    least = _MIN_AP.parse(options.min_ap)
    if least is not None and not plan.labels:
        raise InputError("--min-ap needs --labels, since there is no AP without them")
    if options.detections and (unused := model_flags(vars(options))):
        raise InputError(f"--detections scores what a node published, so {unused[0]} has no effect; leave one out")
    detector, working = detector_of(vars(options), for_ap=bool(plan.labels))
    if options.save_bag:
        refuse_existing(expand_path(options.save_bag))
    check_outputs([options.json, options.report, options.csv, options.save_coco, options.save_bag], plan, [detector])
    in_cache = cache_folder().with_name("checkpoints") if len(plan.recordings) > 1 else None
    with closing(_crew(options.scheduler)) as crew:
        side = DetectionSource.open(crew, detector, working)
        result = evaluate(plan, side, expand_path(options.checkpoints) if options.checkpoints else in_cache)
    summary = summarise(result)
    warn(summary)
    print_result(options.json, summary, wording.lines(summary))
    if options.csv:
        save_csv(expand_path(options.csv), summary)
    if options.save_coco:
        save_coco(expand_path(options.save_coco), result)
    if options.save_bag:
        save_bags(expand_path(options.save_bag), result)
    if options.report:
        write_report(expand_path(options.report), result, summary)
    if result.error or result.failures:
        raise InputError(result.error or f"{len(result.failures)} of {len(plan.recordings)} recordings were not scored")
    if side.checkpoints and not options.checkpoints:
        side.checkpoints.discard()
    return int(least is not None and not _passes(summary["metrics"]["AP"], least))


def _crew(scheduler: str | None) -> Executor:
    if not scheduler:
        return LocalExecutor()
    require_extra("cluster", "distributed")
    from jsk_dl_perception.evaluation.inference.cluster import DaskExecutor

    return DaskExecutor(scheduler)


def _passes(ap: float | None, least: float) -> bool:
    if ap is None:
        logging.error("--min-ap fails: the labels have no object of the detector's classes, so there is no AP")
    elif ap < least:
        logging.error("AP %.6g is below --min-ap %g", ap, least)
    return ap is not None and ap >= least
