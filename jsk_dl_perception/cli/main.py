"""The entry point of `jsk-dl`."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from jsk_dl_perception import __version__
from jsk_dl_perception.errors import DetectorError, exit_status, one_line
from jsk_dl_perception.signals import defer_stop, run_until_stopped, stop_requested

# Only the command that is asked for is imported, so that `doctor` starts where NumPy or OpenCV cannot.
_COMMANDS = {
    "bench": "Measure how fast a model starts and runs on this machine.",
    "compare": "Run two models or settings on the same frames, and show where and how much they differ.",
    "detect": "Find objects in images, folders, videos or a webcam.",
    "doctor": "Check this machine stage by stage, and name the fix for the first stage that fails.",
    "eval": "Score a detector on bags, videos or images: AP, precision and recall, latency and a report.",
    "extract": "Turn a bag into images with model-made pre-labels.",
    "inspect": "Show what a model is taken to be and why; write its descriptor, or export it as ONNX.",
    "models": "List the models that can be asked for by name, or download some for use offline.",
    "pack": "Turn labelled images or a video into a bag.",
    "quantize": "Make an INT8 model for the CPU from your own frames, and report what it gains and loses.",
    "train": "Train SSD or YOLO on your own labels, and write a model that the nodes run.",
}
_Parsing = Callable[[Sequence[str]], argparse.ArgumentParser]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. 0: done; 1: it failed; 2: bad input."""
    return run_command(_parser, arguments)


def run_command(parsing: _Parsing, arguments: Sequence[str] | None) -> int:
    """`parsing` takes the first argument, and gives a parser whose options have a `run`."""
    given = sys.argv[1:] if arguments is None else arguments
    return run_until_stopped(lambda: _run(given, parsing), 128 + signal.SIGINT)


def _run(arguments: Sequence[str], parsing: _Parsing) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class or file name that the terminal cannot show must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="jsk-dl: %(message)s", level=logging.INFO)
    try:
        options = parsing(arguments[:1]).parse_args(arguments)
        return int(options.run(options))
    except (DetectorError, ImportError) as error:
        if stop_requested():
            raise
        advice = "; `jsk-dl doctor` names the fix"
        logging.error("error: %s", error if isinstance(error, DetectorError) else one_line(error) + advice)
        return exit_status(error)
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _parser(asked: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jsk-dl", description="SSD and YOLO object detection.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        # Abbreviated flags would break as soon as a new flag shares their start.
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in asked:
            # Some libraries swallow an interrupt while they load.
            with defer_stop():
                command = import_module(f".{name}", __package__)
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    return parser
