"""`jsk-dl doctor`: the whole capability check."""

import argparse
import os
import sys
from dataclasses import asdict

from jsk_dl_perception.cli.common.outputs import add_json_flag, json_stream
from jsk_dl_perception.doctor.facts import Facts
from jsk_dl_perception.doctor.survey import gather_facts
from jsk_dl_perception.doctor.verdict import Verdict, judge
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.settings import DETECTOR, device_name

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    parser.add_argument("--model", help="Also run this model, and compare the GPU's result with the CPU's.")
    parser.add_argument("--device", help=DETECTOR["device"].help)
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    """Check the machine. The status is 1 if a stage fails, and 2 if the model cannot be read."""
    device = device_name(DETECTOR["device"].parse(options.device))
    try:
        facts = gather_facts(device, _absolute(options.model or ""), on_stage=_show_progress)
    finally:
        _show_progress("")
    verdict = judge(facts)
    if options.json != "-":
        _print(facts, verdict)
    if options.json:
        _write(options.json, facts, verdict)
    return 2 if facts.bad_model else int(bool(verdict.failures))


def _absolute(model: str) -> str:
    path = expand_path(model)
    return str(path) if model and (path.suffix or path.is_file()) else model


def _show_progress(stage: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{stage and 'checking '}{stage}", end="", file=sys.stderr, flush=True)


def _print(facts: Facts, verdict: Verdict) -> None:
    for finding in verdict.findings:
        status = finding.status.upper() if finding.status == "failed" else finding.status
        print(f"{status:<8} {finding.stage:<9} {finding.found}")
    if facts.libraries:
        print("\nLibraries loaded:")
    for folder in dict.fromkeys(map(os.path.dirname, facts.libraries)):
        names = (os.path.basename(path) for path in facts.libraries if os.path.dirname(path) == folder)
        print(f"  {folder}: {' '.join(names)}")
    first = next(iter(verdict.failures or [each for each in verdict.findings if each.problem]), None)
    if first and first.problem:
        print(f"\n{'First failing stage' if verdict.failures else 'It works, but beware of stage'}: {first.stage}")
        print(f"  Found:  {first.problem.found}\n  Needed: {first.problem.needed}\n  Remedy: {first.problem.remedy}")
    if verdict.rung == "cpu" and facts.device != "cpu":
        print("\nDetectors will run on the CPU, unless cpu_fallback is false.")
    else:
        print(f"\nDetectors will run on rung {verdict.rung}." if verdict.rung else "\nDetectors will not run.")


def _write(target: str, facts: Facts, verdict: Verdict) -> None:
    first = next(iter(verdict.failures), None)
    head = {
        "format_version": FORMAT_VERSION,
        "ok": first is None,
        "rung": verdict.rung,
        "problem": {"stage": first.stage, **asdict(first.problem)} if first and first.problem else None,
        "libraries": facts.libraries,
        "facts": asdict(facts),
    }
    with json_stream(target, head, "stages") as add:
        for finding in verdict.findings:
            add({"stage": finding.stage, "status": finding.status, "found": finding.found})
