"""`jsk-dl extract`: turn recordings into images with model-made pre-labels."""

import argparse
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from jsk_dl_perception.cli.common.evaluation import add_model_flags, add_recording_flags, parse_detector_config
from jsk_dl_perception.datasets.recordings import Recording, find_recordings
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.extraction.extraction import Extraction, ExtractionCounts
from jsk_dl_perception.evaluation.extraction.folder import ExtractionFolder
from jsk_dl_perception.evaluation.extraction.frames import FrameReader
from jsk_dl_perception.evaluation.extraction.recognition import FORMATS, NO_LABELS, open_manifest
from jsk_dl_perception.evaluation.inference.detector import FixedBackendDetector
from jsk_dl_perception.evaluation.prelabels import WRITERS
from jsk_dl_perception.evaluation.prelabels.base import ClassList
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.writing import locked_folder

_MAX_NAMES_SHOWN = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    add_recording_flags(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="FOLDER", help="A new or empty folder, or one that extract has made."
    )
    parser.add_argument(
        "--format", choices=FORMATS, help="Of the pre-labels; none needs no model. Unset: the folder's, or else coco."
    )
    parser.add_argument("--every", type=int, default=1, metavar="N", help="Take every Nth frame of each recording.")
    add_model_flags(parser)


def run(options: argparse.Namespace) -> int:
    """Write the images and their labels. The status is 2 if a recording cannot be read."""
    path = expand_path(options.output)
    recordings = [_without_output(recording, path) for recording in find_recordings(options.sources)]
    if options.every < 1:
        raise InputError(f"--every must be 1 or more, not {options.every}")
    config = parse_detector_config(options)
    reader = FrameReader(recordings, options.topic, config.settings.pixel_range)

    with ExitStack() as stack:
        stack.enter_context(locked_folder(path, f"another command is writing to {path}"))
        manifest = open_manifest(path, options.format)
        detector = None
        writer = None
        if manifest.label_format != NO_LABELS:
            detector = stack.enter_context(FixedBackendDetector(config))
            writer = WRITERS[manifest.label_format](path, detector.info)
            _warn_of_other_classes(writer.classes)
        elif options.model and not options.format:
            logging.warning("%s was made with --format none, so no labels are written", path)
        folder = stack.enter_context(ExtractionFolder(path, manifest, writer))
        extraction = Extraction(reader, folder, detector, options.every)
        extraction.write_all()

    for loss in (loss for losses in reader.losses.values() for loss in losses):
        logging.warning("partial: %s", loss)
    if len(reader.failures) < len(recordings):
        print(_summary(extraction.counts, path, has_labels=writer is not None))
    if reader.failures:
        raise InputError("\n".join(map(str, reader.failures.values())))
    return 0


def _without_output(recording: Recording, output: Path) -> Recording:
    """Return a recording without the images that are in the output folder. Raises InputError if that leaves none."""
    folder = output.resolve()
    images = tuple(image for image in recording.images if not image.path.parent.resolve().is_relative_to(folder))
    if recording.images and not images:
        raise InputError(f"the images of {recording.path} are in the output folder, which is not empty; give a new one")
    return replace(recording, images=images)


def _warn_of_other_classes(classes: ClassList) -> None:
    """Warn that some images will lack the labels of a class, which training then takes for background."""
    if classes.earlier and classes.added:
        logging.warning(
            "the folder's images were not labelled for %s; label any that they show, or those count as background",
            _first_few(classes.added),
        )
    if missing := [name for name in classes.earlier if name not in classes.spellings.values()]:
        logging.warning("the model does not look for the folder's %s; label any in the new images", _first_few(missing))


def _first_few(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:_MAX_NAMES_SHOWN]))
    return shown if len(names) <= _MAX_NAMES_SHOWN else f"{shown} and {len(names) - _MAX_NAMES_SHOWN} more"


def _summary(counts: ExtractionCounts, path: Path, has_labels: bool) -> str:
    boxes = f" with {counts.boxes} model-labelled boxes" if has_labels else ""
    others = {"were taken before": counts.known, "skipped": counts.skipped}
    rest = "".join(f"; {count} {fate}" for fate, count in others.items() if count)
    return f"Wrote {counts.images} images{boxes} to {path}{rest}"
