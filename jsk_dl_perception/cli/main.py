"""The entry point of `jsk-dl`."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import DetectorError, exit_status


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. 0: done; 1: it failed; 2: bad input."""
    # Both then close the output files, also in a script's background job, which starts with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class or file name that the terminal cannot show must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="jsk-dl: %(message)s", level=logging.INFO)
    try:
        options = _parser().parse_args(arguments)
        return int(options.run(options))
    except DetectorError as error:
        logging.error("error: %s", error)
        return exit_status(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _parser() -> argparse.ArgumentParser:
    # Imported here so that a Ctrl-C while OpenCV loads gives no traceback.
    from . import detect, models

    parser = argparse.ArgumentParser(prog="jsk-dl", description="SSD and YOLO object detection.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, command in (("detect", detect), ("models", models)):
        summary = (command.__doc__ or "").partition(": ")[2]
        # Abbreviated flags would break as soon as a new flag shares their start.
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser
