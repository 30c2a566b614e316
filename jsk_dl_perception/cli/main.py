"""The entry point of `jsk-dl`: choosing a command, and turning its errors into exit statuses."""

import argparse
import io
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import TextIO, cast

from jsk_dl_perception import __version__
from jsk_dl_perception.cli.common.flags import CommandParser
from jsk_dl_perception.cli.common.stdout import CheckedStdout
from jsk_dl_perception.errors import DetectorError, exit_status, one_line
from jsk_dl_perception.signals import defer_stop, run_until_stopped, stop_requested
from jsk_dl_perception.writing import protect_inputs

# Only the command that is asked for is imported, so that `doctor` starts where NumPy or OpenCV cannot.
_COMMANDS = {
    "bench": "Measure how fast a model starts and runs on this machine.",
    "compare": "Run two models or settings on the same frames, and show where and how much they differ.",
    "detect": "Find objects in images, folders, videos or a webcam.",
    "doctor": "Check this machine stage by stage, and name the fix for the first stage that fails.",
    "eval": "Score a detector on bags, videos or images: AP, precision and recall, latency and a report.",
    "extract": "Turn bags, videos or images into a data set with model-made pre-labels.",
    "inspect": "Show what a model is taken to be and why; write its descriptor, or export it as ONNX.",
    "models": "List the models that can be asked for by name, or download some for use offline.",
    "pack": "Turn labelled images or a video into a bag.",
    "quantize": "Make an INT8 model for the CPU from your own frames, and report what it gains and loses.",
    "train": "Train SSD or YOLO on your own labels, and write a model that the nodes run.",
}
# As shells report a process that a signal has ended.
_STATUS_INTERRUPTED = 128 + signal.SIGINT
_STATUS_BROKEN_PIPE = 128 + signal.SIGPIPE
#: Takes the arguments, and returns a parser whose options have a function `run`.
ParserFactory = Callable[[Sequence[str]], argparse.ArgumentParser]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `jsk-dl`, and return its exit status: 0 for success, 1 for a failure and 2 for bad input."""
    return run_command(build_parser, arguments)


def run_command(make_parser: ParserFactory, arguments: Sequence[str] | None) -> int:
    """Run a command until it ends or a signal stops it, and return its exit status."""
    given = sys.argv[1:] if arguments is None else arguments
    return run_until_stopped(lambda: parse_and_run(given, make_parser), _STATUS_INTERRUPTED)


def parse_and_run(arguments: Sequence[str], make_parser: ParserFactory) -> int:
    """Run a command without installing signal handlers. Log its error, if any, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class or file name that the terminal cannot show must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="jsk-dl: %(message)s", level=logging.INFO)
    try:
        options = make_parser(arguments).parse_args(arguments)
        with redirect_stdout(sys.stdout and cast(TextIO, CheckedStdout(sys.stdout))):
            status = int(options.run(options))
            print(end="", flush=True)
        return status
    except (DetectorError, ImportError) as error:
        if stop_requested():
            raise
        if isinstance(error, DetectorError):
            logging.error("error: %s", error)
        else:
            logging.error("error: %s; `jsk-dl doctor` names the fix", one_line(error))
        return exit_status(error)
    except BrokenPipeError:
        # The reader has had enough, as `head` does.
        return _STATUS_BROKEN_PIPE
    finally:
        protect_inputs(())


def build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    """Return the parser of `jsk-dl`, with the flags of the one command that the arguments start with."""
    parser = argparse.ArgumentParser(prog="jsk-dl", description="Object detection with SSD, YOLO and Mask R-CNN.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND", parser_class=CommandParser)
    for name, summary in _COMMANDS.items():
        # Abbreviated flags would break as soon as a new flag shares their start.
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if arguments and arguments[0] == name:
            # Some libraries swallow an interrupt while they load.
            with defer_stop():
                command = import_module(f".{name}", __package__)
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    return parser
