"""Gathering a machine's facts. The stages run in other processes, so that one may crash or hang."""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from ..processes import child_environment, how_it_ended, last_words, timeout_scale
from .facts import STAGES, Facts, Update
from .host import host_facts

# How long a trial and a model may take before they count as hung. A small board needs minutes for a large model.
TRIAL_SECONDS, MODEL_SECONDS = 60.0, 600.0


def survey(
    device: str, model: str = "", stages: Sequence[str] = STAGES, on_stage: Callable[[str], None] = lambda _: None
) -> Facts:
    """This machine's facts, as far as the stages bring them out. `on_stage` is told of each as it begins."""
    facts = Facts(device=device, model=model, **host_facts())
    while stages:
        facts, stages = _run_until_failure(facts, stages, on_stage)
        if facts.model_trying:
            # The model has brought its process down on one rung, and the lower ones are still to be tried.
            errors = dict(facts.errors)
            failures = {**facts.model_failures, facts.model_trying: errors.pop("model")}
            facts, stages = replace(facts, errors=errors, model_failures=failures, model_trying=""), ["model", *stages]
    return facts


def _run_until_failure(
    facts: Facts, stages: Sequence[str], on_stage: Callable[[str], None]
) -> tuple[Facts, Sequence[str]]:
    """What one process learns, and the stages that are left for the next."""
    stage, (reader, writer) = stages[0], os.pipe()
    arguments = os.getpid(), writer, json.dumps(asdict(facts)), *stages
    with tempfile.TemporaryFile() as printed, open(reader, "rb", buffering=0):
        with open(writer, "wb"):
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.stages", *map(str, arguments)],
                env=child_environment(),
                # As for the worker, so that no file of the user's stands in for a module.
                cwd="/",
                pass_fds=[writer],
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
                start_new_session=True,
            )
        error = ""
        try:
            for message in _messages(reader):
                if "done" in message:
                    return facts, ()
                if "stage" in message:
                    on_stage(stage := message["stage"])
                facts = replace(facts, **message.get("facts", {}))
        except TimeoutError as timeout:
            error = str(timeout)
        finally:
            process.kill()
            # One that is stuck in the driver never ends.
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        printed.seek(max(printed.seek(0, os.SEEK_END) - 2000, 0))
        error = error or f"its process {how_it_ended(process.returncode or 0)}{last_words(printed.read())}"
    return replace(facts, errors={stage: error, **facts.errors}), stages[stages.index(stage) + 1 :]


def _messages(reader: int) -> Iterator[Update]:
    """The process's messages until it ends. Raises TimeoutError if a stage outlasts its limit."""
    poll, data = select.poll(), b""
    poll.register(reader, select.POLLIN)
    limit, began = TRIAL_SECONDS * timeout_scale(), time.monotonic()
    while True:
        left = began + limit - time.monotonic()
        if left <= 0:
            raise TimeoutError(f"it hung for {limit:.3g} s")
        if not poll.poll(min(left, 60) * 1000):
            continue
        if not (more := os.read(reader, 1 << 16)):
            return
        *lines, data = (data + more).split(b"\n")
        for message in map(json.loads, lines):
            if "stage" in message:
                limit = (MODEL_SECONDS if message["stage"] == "model" else TRIAL_SECONDS) * timeout_scale()
                began = time.monotonic()
            yield message
