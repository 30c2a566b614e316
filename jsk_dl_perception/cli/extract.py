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
from jsk_dl_perception.evaluation.extraction.uncertainty import Examiner
from jsk_dl_perception.evaluation.inference.detector import DetectorConfig, FixedBackendDetector
from jsk_dl_perception.evaluation.prelabels import WRITERS
from jsk_dl_perception.evaluation.prelabels.base import ClassList
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.settings import Setting, flag_name
from jsk_dl_perception.writing import locked_folder

_BEST = Setting(
    "best", "int", None, "Of those frames, take the N that are most worth labelling.", limits=(1, 1_000_000)
)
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
    best = parser.add_argument_group("choosing frames")
    best.add_argument("--best", metavar="N", help=_BEST.help)
    best.add_argument("--second-model", metavar="MODEL", help="Also prefer frames on which this model disagrees.")
    best.add_argument("--second-label-names", metavar="NAMES", help="Its class names. Unset: its own.")
    best.add_argument("--second-score-thresh", metavar="X", help="Its score threshold. Unset: its own.")
    add_model_flags(parser)


def run(options: argparse.Namespace) -> int:
    """Write the images and their labels. The status is 2 if a recording cannot be read."""
    path = expand_path(options.output)
    recordings = [_without_output(recording, path) for recording in find_recordings(options.sources)]
    if options.every < 1:
        raise InputError(f"--every must be 1 or more, not {options.every}")
    config = parse_detector_config(options)
    best_count = _BEST.parse(options.best)
    second_config = _parse_second_model(options)
    reader = FrameReader(recordings, options.topic, config.settings.pixel_range)

    with ExitStack() as stack:
        stack.enter_context(locked_folder(path, f"another command is writing to {path}"))
        manifest = open_manifest(path, options.format)
        has_labels = manifest.label_format != NO_LABELS
        if not has_labels and options.model and not options.format:
            logging.warning("%s was made with --format none, so no labels are written", path)
        detector = None
        if has_labels or (best_count and (options.model or second_config)):
            detector = stack.enter_context(FixedBackendDetector(config))
        second = stack.enter_context(FixedBackendDetector(second_config)) if second_config else None
        writer = WRITERS[manifest.label_format](path, detector.info) if detector and has_labels else None
        if writer:
            _warn_of_other_classes(writer.classes)
        folder = stack.enter_context(ExtractionFolder(path, manifest, writer))
        extraction = Extraction(reader, folder, detector if has_labels else None, options.every)
        chosen = {}
        if best_count:
            chosen = extraction.write_best(best_count, Examiner(detector, second) if detector else None)
        else:
            extraction.write_all()

    for name, reasons in chosen.items():
        print(f"{name}: {'; '.join(reasons)}")
    for loss in (loss for losses in reader.losses.values() for loss in losses):
        logging.warning("partial: %s", loss)
    if len(reader.failures) < len(recordings):
        print(_summary(extraction.counts, path, has_labels))
    if reader.failures:
        raise InputError("\n".join(map(str, reader.failures.values())))
    return 0


def _parse_second_model(options: argparse.Namespace) -> DetectorConfig | None:
    """Return the second model, if there is one. It shares the first's device and its part of the frame."""
    own = {name: getattr(options, f"second_{name}") for name in ("model", "label_names", "score_thresh")}
    if not options.second_model:
        if given := [name for name, value in own.items() if value is not None]:
            raise InputError(f"{flag_name(f'second_{given[0]}')} needs --second-model")
        return None
    if not options.best:
        raise InputError("--second-model only helps to choose frames, so it needs --best")
    of_the_first = dict.fromkeys(("classes", "nms_thresh", "match_aspect", "resize"))
    try:
        return parse_detector_config(argparse.Namespace(**vars(options) | of_the_first | own))
    except InputError as error:
        raise InputError(f"the second model: {error}") from None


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
    others = {"were taken before": counts.known, "were near duplicates": counts.duplicates, "skipped": counts.skipped}
    rest = "".join(f"; {count} {fate}" for fate, count in others.items() if count)
    return f"Wrote {counts.images} images{boxes} to {path}{rest}"
