"""Training on the highest rung that works. Each attempt has a process of its own, and resumes the one before."""

import json
import logging
import os
import select
import signal
import subprocess
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from jsk_dl_perception.engines.base import EngineOptions
from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.processes import child_command, child_environment, describe_exit, timeout_scale
from jsk_dl_perception.settings import device_name
from jsk_dl_perception.signals import CLEANUP_CALLBACKS
from jsk_dl_perception.training.config import TrainingConfig
from jsk_dl_perception.training.diagnosis import explain, less_memory
from jsk_dl_perception.training.folder import RunFolder

_LOG = logging.getLogger(__name__)
_TICK_SECONDS = 0.25
_STOP_SECONDS = 12.0


def train(recipe: TrainingConfig, folder: RunFolder, resume: bool, lock: int) -> dict[str, Any]:
    """The run's result. `lock` is the folder's."""
    device = device_name(recipe.device)
    # Without cuDNN, PyTorch gains little from FP16.
    first = EngineOptions(recipe.precision if recipe.use_cudnn else "fp32", recipe.use_cudnn)
    rungs = [(device, each) for each in first.downward() if device != "cpu"]
    failed = set[str]()
    cause = ""
    rungs += [("cpu", EngineOptions())] * (device == "cpu" or recipe.cpu_fallback)
    while True:
        where, options = rungs.pop(0)
        order = {"recipe": asdict(recipe), "folder": str(folder.path), "device": where, "options": asdict(options)}
        news = _attempt(order | {"resume": resume}, lock)
        if "result" in news:
            return dict(news["result"])
        reason, kind = _failure(news, recipe)
        if kind == "InputError":
            raise InputError(reason)
        if kind == "DetectorError" or where == "cpu":
            raise DetectorError(reason)
        resume = resume or "resumable" in news
        failed.add(news.get("rung", ""))
        # Without a rung's name, CUDA did not start.
        rungs = [(at, each) for at, each in rungs if at == "cpu" or ("rung" in news and each.rung not in failed)]
        if "passed" not in news:
            cause = cause or explain(device, news.get("build", {}), news.get("rung", ""))
            reason += cause
        if not rungs:
            raise DetectorError(f"the GPU cannot be used, and --no-cpu-fallback forbids the CPU: {reason}")
        lower = "the CPU, which is many times slower" if rungs[0][0] == "cpu" else rungs[0][1].rung
        _LOG.warning("stepping down to %s: %s", lower, reason)


def _failure(news: dict[str, Any], recipe: TrainingConfig) -> tuple[str, str]:
    """The message, and the name of its kind of error."""
    if "error" in news:
        return news["error"], news["kind"]
    if news["status"] == -signal.SIGKILL:
        return (
            f"the training process was killed, as happens when memory runs out; {less_memory(recipe)}",
            "DetectorError",
        )
    if news["status"] in (128 + signal.SIGINT, -signal.SIGINT, -signal.SIGTERM):
        return "the training process was stopped; go on with --resume", "DetectorError"
    return f"the training process {describe_exit(news['status'])}", "RungError"


def _attempt(order: dict[str, Any], lock: int) -> dict[str, Any]:
    """All the news from one process, and its `status`."""
    reader, writer = os.pipe()
    command = child_command(f"{__package__}.process", os.getpid(), writer, json.dumps(order))
    with open(reader, "rb", buffering=0):
        with open(writer, "wb"):
            process = subprocess.Popen(
                command, env=child_environment(), pass_fds=[writer, lock], stdin=subprocess.DEVNULL
            )

        def stop() -> None:
            process.terminate()
            # One that is stuck in the driver never ends.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)

        CLEANUP_CALLBACKS.add(stop)
        try:
            news = _listen(reader, watch=order["device"] != "cpu")
            if "hung" in news:
                process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
        finally:
            stop()
            CLEANUP_CALLBACKS.discard(stop)
    return news | {"status": process.returncode or 0}


def _listen(reader: int, watch: bool) -> dict[str, Any]:
    poll = select.poll()
    data = b""
    news = dict[str, Any]()
    silent = 0.0
    scale = timeout_scale()
    poll.register(reader, select.POLLIN)
    # Ticks are counted, and not the clock, so that a run that was suspended has not hung.
    while not (watch and news.get("limit") and silent > news["limit"] * scale):
        if not poll.poll(_TICK_SECONDS * 1000):
            silent += _TICK_SECONDS
            continue
        if not (more := os.read(reader, 1 << 16)):
            return news
        *lines, data = (data + more).split(b"\n")
        silent = 0
        for line in lines:
            news |= json.loads(line)
    return news | {"hung": True, "error": f"the training process hung for {silent:g} s", "kind": "RungError"}
