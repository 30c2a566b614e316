"""`jsk-dl extract`: from a bag to images with pre-labels."""

import argparse
import logging
import os
from contextlib import nullcontext

from jsk_dl_perception.cli.common.scoring import add_model_flags, add_source_flags, setup_of
from jsk_dl_perception.datasets.playback import open_playback
from jsk_dl_perception.datasets.recordings import find_recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.export.extraction import extract
from jsk_dl_perception.evaluation.inference.detector import SteadyDetector
from jsk_dl_perception.files import expand_path, naming_write_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    add_source_flags(parser, several=False)
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER", help="A new or empty folder.")
    parser.add_argument(
        "--format", choices=("coco", "voc", "none"), default="coco", help="Of the pre-labels; none needs no model."
    )
    parser.add_argument("--every", type=int, default=1, metavar="N", help="Take every Nth frame.")
    add_model_flags(parser)


def run(options: argparse.Namespace) -> int:
    """Write the images and their labels."""
    recording = find_recording(options.sources[0])
    folder = expand_path(options.output)
    if options.every < 1:
        raise InputError(f"--every must be 1 or more, not {options.every}")
    with naming_write_errors(folder):
        if folder.exists() and os.listdir(folder):
            raise InputError(f"{folder} is not empty, and may hold labels that were corrected; give a new folder")
    with (
        open_playback(recording, options.topic) as playback,
        nullcontext() if options.format == "none" else SteadyDetector(setup_of(vars(options))) as detector,
    ):
        counts = extract(playback, folder, detector, options.format, options.every)
    for loss in playback.losses:
        logging.warning("partial: %s", loss)
    if not counts.images:
        raise InputError(f"no frame of {recording.path} can be read")
    boxes = f" with {counts.boxes} model-labelled boxes" * bool(detector)
    print(f"Wrote {counts.images} images{boxes} to {folder}" + f"; {counts.skipped} skipped" * bool(counts.skipped))
    return 0
