"""The process that trains. It is the only one with PyTorch, so that the ladder outlives whatever CUDA does to it."""

import json
import logging
import os
import signal
from pathlib import Path
from typing import Any

from jsk_dl_perception.errors import DetectorError, one_line
from jsk_dl_perception.processes import die_with_parent
from jsk_dl_perception.signals import defer_stop, run_until_stopped, stop_requested


def _run(pipe: int, order: dict[str, Any]) -> int:
    def tell(**news: object) -> None:
        with defer_stop(), open(pipe, "w", closefd=False) as file:
            print(json.dumps(news), file=file)

    try:
        # Some libraries swallow an interrupt while they load.
        with defer_stop():
            from jsk_dl_perception.engines.base import EngineOptions
            from jsk_dl_perception.training.config import TrainingConfig
            from jsk_dl_perception.training.folder import RunFolder
            from jsk_dl_perception.training.job import work
    except Exception as error:
        tell(error=f"the `train` extra cannot be imported: {one_line(error)}; install it again", kind="DetectorError")
        return 1
    recipe = TrainingConfig(**order["recipe"])
    folder = RunFolder(Path(order["folder"]))
    options = EngineOptions(**order["options"])
    try:
        tell(result=work(recipe, folder, order["device"], options, order["resume"], tell))
    except DetectorError as error:
        if stop_requested():
            raise
        tell(error=str(error), kind=type(error).__name__)
    return 0


def main(parent: str, pipe: str, order: str) -> None:
    """Take the parent's id, the pipe for news, and the order as JSON."""
    die_with_parent(int(parent))
    logging.basicConfig(format="jsk-dl: %(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    status = run_until_stopped(lambda: _run(int(pipe), json.loads(order)), 128 + signal.SIGINT)
    # Tearing CUDA down could hang.
    os._exit(status)
