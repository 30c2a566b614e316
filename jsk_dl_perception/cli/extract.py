"""`jsk-dl extract`: turn a recording into images with model-made pre-labels."""

import argparse
import logging
import os
from contextlib import ExitStack

from jsk_dl_perception.cli.common.evaluation import add_model_flags, add_recording_flags, parse_detector_config
from jsk_dl_perception.datasets.playback import open_playback
from jsk_dl_perception.datasets.recordings import find_recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.extraction import extract
from jsk_dl_perception.evaluation.inference.detector import FixedBackendDetector
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.writing import locked_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    add_recording_flags(parser, several=False)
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
    config = parse_detector_config(options)

    with ExitStack() as stack:
        stack.enter_context(locked_folder(folder, f"another command is writing to {folder}"))
        if os.listdir(folder):
            raise InputError(f"{folder} is not empty, and may hold labels that were corrected; give a new folder")
        playback = stack.enter_context(open_playback(recording, options.topic))
        detector = None
        if options.format != "none":
            detector = stack.enter_context(FixedBackendDetector(config))
        counts = extract(playback, folder, detector, options.format, options.every, config.settings.pixel_range)

    for loss in playback.losses:
        logging.warning("partial: %s", loss)
    if not counts.images:
        raise InputError(f"no frame of {recording.path} can be read")
    boxes = f" with {counts.boxes} model-labelled boxes" if detector else ""
    skipped = f"; {counts.skipped} skipped" if counts.skipped else ""
    print(f"Wrote {counts.images} images{boxes} to {folder}{skipped}")
    return 0
