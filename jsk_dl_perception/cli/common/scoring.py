"""The flags that the commands on recordings share, and what they stand for."""

import argparse
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jsk_dl_perception.cli.common.flags import add_detector_flags
from jsk_dl_perception.cli.common.outputs import add_json_flag, check_writable, model_files
from jsk_dl_perception.datasets.labels.classes import parse_class_map
from jsk_dl_perception.datasets.labels.reading import LabelSource
from jsk_dl_perception.datasets.recordings import find_recordings
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.detector import Setup
from jsk_dl_perception.evaluation.plan import Plan
from jsk_dl_perception.evaluation.report import text as wording
from jsk_dl_perception.evaluation.sources import Recorded
from jsk_dl_perception.images.preprocess import RESIZE_MODES
from jsk_dl_perception.models.names import read_names
from jsk_dl_perception.settings import DETECTOR, DetectorSettings, Setting, flag_name

# What `eval` and `compare` print and write.

_SHOWN = 3


def check_outputs(targets: Iterable[str | None], plan: Plan, detectors: Sequence[Setup | Recorded]) -> None:
    """Raise unless each target can be written, and is none of the inputs."""
    recorded = (file for each in detectors if isinstance(each, Recorded) for file in each.place.files)
    check_writable(
        targets,
        [
            *plan.files,
            *recorded,
            *(
                file
                for each in detectors
                if isinstance(each, Setup)
                for file in model_files(DetectorSettings.parse(each.settings))
            ),
        ],
    )


def warn(*summaries: wording.Summary) -> None:
    """Log what bears on the figures. The JSON and the report have every case."""
    for heading, cases in wording.cautions(*summaries):
        more = f"; and {len(cases) - _SHOWN} more" * (len(cases) > _SHOWN)
        logging.warning("%s: %s%s", heading, "; ".join(cases[:_SHOWN]), more)


_IOU = Setting("iou_thresh", "float", 0.5, "The IoU of a hit, for every figure but COCO's.", limits=(0.01, 1))
#: What may differ between the sides of a comparison.
OF_A_SIDE = (*DETECTOR, "resize", "detections")
# These say how detections are read, and so go with recorded ones too.
_OF_ANY_DETECTIONS = ("label_names", "score_thresh", "classes", "detections")


def add_source_flags(parser: argparse.ArgumentParser, several: bool = True) -> None:
    """The recordings, and their topic."""
    what = "A bag, a video or a folder of images" + ("; or a folder of bags." if several else ".")
    parser.add_argument("sources", nargs="+" if several else 1, metavar="SOURCE", help=what)
    parser.add_argument("--topic", help="The image topic, if a bag has several.")


def add_label_flags(parser: argparse.ArgumentParser) -> Any:
    """Where the labels are. Gives their group."""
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


def add_model_flags(parser: argparse.ArgumentParser, repeatable: bool = False) -> Any:
    """The detector's settings, and the resize mode. Gives their group."""
    group = add_detector_flags(parser, repeatable)
    action = "append" if repeatable else "store"
    group.add_argument("--resize", action=action, choices=RESIZE_MODES, help="In place of the model's own mode.")
    return group


def add_scoring_flags(parser: argparse.ArgumentParser, repeatable: bool = False) -> Any:
    """All that `eval` and `compare` share. Gives the group of the outputs."""
    add_source_flags(parser)
    group = add_label_flags(parser)
    group.add_argument(
        "--class-map", action="append", default=[], metavar="OLD=NEW,...", help="Rename classes on either side."
    )
    group.add_argument("--iou-thresh", metavar="X", help=_IOU.help)
    outputs = parser.add_argument_group("outputs")
    add_json_flag(outputs)
    outputs.add_argument("--report", metavar="FILE", help="Write one HTML page with charts and pictures.")
    group = add_model_flags(parser, repeatable)
    group.add_argument(
        "--detections",
        action="append" if repeatable else "store",
        metavar="WHERE",
        help="Score what a node published, with no model: /TOPIC, BAG or BAG:/TOPIC.",
    )
    group.add_argument(
        "--unanswered-is-empty", action="store_true", help="A frame without a message had no detections."
    )
    return outputs


def plan_of(options: argparse.Namespace) -> Plan:
    """What the flags ask for. A command may lack some of them."""
    given = vars(options)
    return Plan(
        find_recordings(options.sources),
        options.topic,
        [LabelSource.parse(text) for text in options.labels],
        _names(options.truth_names, "--truth-names"),
        parse_class_map(given.get("class_map", ())),
        options.unlabelled_is_empty,
        _IOU.parse(given.get("iou_thresh")),
    )


def setup_of(given: Mapping[str, Any], for_ap: bool = False) -> Setup:
    """The model that the flags' values describe."""
    return Setup({name: setting.parse(given[name]) for name, setting in DETECTOR.items()}, given["resize"], for_ap)


def detector_of(given: Mapping[str, Any], for_ap: bool) -> tuple[Setup | Recorded, float]:
    """The model or the recorded detections, and the working threshold."""
    working = DETECTOR["score_thresh"].parse(given["score_thresh"])
    if not given["detections"]:
        return setup_of(given, for_ap), working
    if not (place := LabelSource.parse(given["detections"])).is_topic:
        raise InputError(f"--detections takes /TOPIC, BAG or BAG:/TOPIC, but {place.path} is no bag")
    classes = DETECTOR["classes"].parse(given["classes"])
    names = _names(given["label_names"], "--label-names")
    classes = [classes] if isinstance(classes, str) else classes
    return Recorded(place, names, given["unanswered_is_empty"], classes), working


def model_flags(given: Mapping[str, Any]) -> list[str]:
    """Those of the given flags that mean nothing without a model."""
    return [flag_name(name) for name in OF_A_SIDE if name not in _OF_ANY_DETECTIONS and given[name] is not None]


def _names(given: str | None, called: str) -> Sequence[str] | None:
    return read_names(names, called) if (names := DETECTOR["label_names"].parse(given)) else None
