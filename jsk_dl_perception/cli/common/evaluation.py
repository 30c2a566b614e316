"""What the commands on recordings share: their flags, the plan and detectors that those describe, and warnings."""

import argparse
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

# First, since it names the missing extra where the readers of bags would only fail to import.
import jsk_dl_perception.evaluation  # noqa: F401
from jsk_dl_perception.cli.common.flags import add_detector_flags, add_flags
from jsk_dl_perception.cli.common.outputs import add_json_flag
from jsk_dl_perception.datasets.labels.classes import parse_class_map
from jsk_dl_perception.datasets.labels.reading import LabelSource
from jsk_dl_perception.datasets.recordings import FRAME_RATE, Recording, find_recordings
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.evaluate import Plan
from jsk_dl_perception.evaluation.inference.detector import DetectorConfig
from jsk_dl_perception.evaluation.report.text import cautions
from jsk_dl_perception.evaluation.sources import RecordedDetections
from jsk_dl_perception.evaluation.summary import Summary
from jsk_dl_perception.images.ignore_mask import ignore_mask_files
from jsk_dl_perception.images.preprocess import RESIZE_MODES
from jsk_dl_perception.models.model_files import model_files
from jsk_dl_perception.models.names import names_files, read_names
from jsk_dl_perception.settings import DETECTOR, TRACKING, ProcessorSettings, Setting, flag_name

_TRACKER_OPTIONS = {name: each for name, each in TRACKING.items() if name != "track"} | {FRAME_RATE.name: FRAME_RATE}
#: The options that describe one detection source, and so may differ between A and B of a comparison.
DETECTION_SOURCE_OPTIONS = (*DETECTOR, *_TRACKER_OPTIONS, "resize", "detections")
_IOU_THRESH = Setting(
    "iou_thresh", "float", 0.5, "The IoU of a true positive, for every figure but COCO's.", limits=(0.01, 1)
)
_MAX_CASES_LOGGED = 3


def add_recording_flags(parser: argparse.ArgumentParser, several: bool = True) -> None:
    """Add the recordings, and their topic."""
    what = "A bag, a video or a folder of images" + ("; or a folder of bags." if several else ".")
    parser.add_argument("sources", nargs="+" if several else 1, metavar="SOURCE", help=what)
    parser.add_argument("--topic", help="The image topic, if a bag has several.")


def add_label_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add the flags that say where the labels are, and return their group."""
    group = parser.add_argument_group("labels")
    group.add_argument(
        "--labels",
        action="append",
        default=[],
        help="COCO JSON, Pascal VOC XML, YOLO or MOT text, /TOPIC or BAG:/TOPIC. Give it once, or for each source.",
    )
    group.add_argument("--truth-names", metavar="NAMES", help="Names for the classes that the labels give by number.")
    group.add_argument("--unlabelled-is-empty", action="store_true", help="A frame without labels has no objects.")
    return group


def add_model_flags(parser: argparse.ArgumentParser, repeatable: bool = False) -> argparse._ArgumentGroup:
    """Add the detector's settings and the resize mode, and return their group."""
    group = add_detector_flags(parser, repeatable)
    action = "append" if repeatable else "store"
    group.add_argument("--resize", action=action, choices=RESIZE_MODES, help="In place of the model's own mode.")
    return group


def add_scoring_flags(parser: argparse.ArgumentParser, repeatable: bool = False) -> argparse._ArgumentGroup:
    """Add all flags that `eval` and `compare` share, and return the group of the outputs."""
    add_recording_flags(parser)
    labels = add_label_flags(parser)
    labels.add_argument(
        "--class-map", action="append", default=[], metavar="OLD=NEW,...", help="Rename classes on either side."
    )
    labels.add_argument("--iou-thresh", metavar="X", help=_IOU_THRESH.help)
    outputs = parser.add_argument_group("outputs")
    add_json_flag(outputs)
    outputs.add_argument("--report", metavar="FILE", help="Write one HTML page with charts and pictures.")
    detector = add_model_flags(parser, repeatable)
    detector.add_argument(
        "--detections",
        action="append" if repeatable else "store",
        metavar="WHERE",
        help="Score what a node published, with no model: /TOPIC, BAG or BAG:/TOPIC.",
    )
    detector.add_argument(
        "--unanswered-is-empty", action="store_true", help="A frame without a message had no detections."
    )
    tracking = parser.add_argument_group(
        "tracking", "Each bag or video is a sequence, and so is each folder of images."
    )
    tracking.add_argument(
        "--track", action=argparse.BooleanOptionalAction, help="Also score tracks, by HOTA, IDF1 and MOTA."
    )
    add_flags(tracking, _TRACKER_OPTIONS.values(), repeatable)
    return outputs


def parse_plan(options: argparse.Namespace) -> Plan:
    """Return the plan that the flags describe. The command need not have those of scoring."""
    scores_tracks = bool(getattr(options, "track", None))
    for name in _TRACKER_OPTIONS:
        if getattr(options, name, None) and not scores_tracks:
            raise InputError(f"{flag_name(name)} needs --track")
    recordings = find_recordings(options.sources)
    labels = [LabelSource.parse(text) for text in options.labels]
    return Plan(
        recordings=recordings,
        topic=options.topic,
        labels=_labels_by_sequence(labels[0], recordings) if len(labels) == 1 else labels,
        ground_truth_names=_parse_names(options.truth_names, "--truth-names"),
        class_map=parse_class_map(getattr(options, "class_map", ())),
        unlabelled_is_empty=options.unlabelled_is_empty,
        iou_threshold=_IOU_THRESH.parse(getattr(options, "iou_thresh", None)),
        scores_tracks=scores_tracks,
    )


def _labels_by_sequence(labels: LabelSource, recordings: Sequence[Recording]) -> list[LabelSource]:
    """Return each recording's own labels if these are MOT sequences that are named as the recordings are."""
    by_name = labels.by_sequence()
    own = [by_name.get(recording.name) or by_name.get(recording.path.parent.name) for recording in recordings]
    return list(filter(None, own)) if all(own) else [labels]


def parse_detector_config(options: argparse.Namespace, for_ap: bool = False) -> DetectorConfig:
    """Return the model and the settings that the flags describe."""
    frame_rate = FRAME_RATE.parse(getattr(options, FRAME_RATE.name, None))
    return DetectorConfig(ProcessorSettings.parse(vars(options)), options.resize, for_ap, frame_rate)


def parse_detector(options: argparse.Namespace, for_ap: bool) -> DetectorConfig | RecordedDetections:
    """Return the recorded detections if `--detections` is given, and else the model."""
    if not options.detections:
        return parse_detector_config(options, for_ap)
    location = LabelSource.parse(options.detections)
    if not location.is_topic:
        raise InputError(f"--detections takes /TOPIC, BAG or BAG:/TOPIC, but {location.path} is no bag")
    classes = DETECTOR["classes"].parse(options.classes)
    return RecordedDetections(
        location,
        names=_parse_names(options.label_names, "--label-names"),
        unanswered_is_empty=options.unanswered_is_empty,
        classes=[classes] if isinstance(classes, str) else classes,
        are_tracked=bool(options.track),
    )


def parse_operating_threshold(options: argparse.Namespace) -> float | None:
    """Return `--score-thresh`, which holds for a model and for recorded detections alike, or None if it is unset."""
    threshold: float | None = DETECTOR["score_thresh"].parse(options.score_thresh)
    return threshold


def _parse_names(given: str | None, flag: str) -> Sequence[str] | None:
    names = DETECTOR["label_names"].parse(given)
    return read_names(names, flag) if names else None


def input_files(
    options: argparse.Namespace, plan: Plan, *detectors: DetectorConfig | RecordedDetections
) -> Iterator[Path]:
    """Yield every file that a command reads for this plan and these detectors."""
    yield from plan.files
    yield from names_files(DETECTOR["label_names"].parse(options.truth_names))
    for detector in detectors:
        if isinstance(detector, DetectorConfig):
            yield from model_files(detector.settings.model, detector.settings.label_names)
            yield from ignore_mask_files(detector.settings.ignore_mask)
        else:
            yield from detector.location.files
            yield from names_files(DETECTOR["label_names"].parse(options.label_names))


def log_cautions(*summaries: Summary) -> None:
    """Warn of what bears on the metrics, with the first few cases. The JSON and the report have every case."""
    for caution in cautions(*summaries):
        cases = caution.cases[:_MAX_CASES_LOGGED]
        if len(caution.cases) > _MAX_CASES_LOGGED:
            cases.append(f"and {len(caution.cases) - _MAX_CASES_LOGGED} more")
        logging.warning("%s: %s", caution.heading, "; ".join(cases))
