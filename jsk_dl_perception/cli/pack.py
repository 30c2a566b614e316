"""`jsk-dl pack`: turn labelled images or a video into a bag."""

import argparse
import logging
import re

from jsk_dl_perception.cli.common.evaluation import add_label_flags, input_files, parse_plan
from jsk_dl_perception.cli.common.outputs import check_writable
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.export import GROUND_TRUTH_TOPIC, pack
from jsk_dl_perception.evaluation.inference.executor import LocalExecutor, run_recording
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth, gather_ground_truth, why_nothing_is_labelled
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.writing import refuse_existing

_RAW_TOPIC = "/camera/image_raw"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("sources", nargs=1, metavar="SOURCE", help="A folder of images, or a video.")
    parser.add_argument(
        "-o", "--output", required=True, metavar="BAG", help="NAME.mcap, NAME.db3, NAME.bag for ROS 1, or a folder."
    )
    parser.add_argument("--raw", action="store_true", help="Write Image, not CompressedImage.")
    parser.add_argument("--topic", help=f"Default: {_RAW_TOPIC}, with /compressed unless --raw is given.")
    add_label_flags(parser)


def run(options: argparse.Namespace) -> int:
    """Write the bag."""
    plan = parse_plan(options)
    path = expand_path(options.output)
    recording = plan.recordings[0]
    if recording.kind == "bag":
        raise InputError(f"{recording.path} is a bag already; `pack` takes a folder of images or a video")
    topic = _image_topic(options.topic, options.raw)
    refuse_existing(path)
    check_writable([path], input_files(options, plan))

    labels = plan.read_labels(LocalExecutor()).get(recording)
    if isinstance(labels, InputError):
        raise labels
    # A first pass finds the frames' sizes, against which the labels are checked, and the frames that cannot be read.
    first_pass = run_recording(recording, detector=None, topic=None)
    ground_truth = None
    if labels is not None:
        ground_truth = gather_ground_truth([first_pass], [labels], plan.unlabelled_is_empty)
        if not len(ground_truth.frames):
            raise InputError(why_nothing_is_labelled(ground_truth, [first_pass]))
    _log_problems(first_pass, ground_truth)

    pack(path, first_pass, ground_truth, topic, options.raw)
    labelled = f", and labels for {len(ground_truth.frames)} on {GROUND_TRUTH_TOPIC}," if ground_truth else ""
    print(f"Wrote {first_pass.frames['done'].sum()} frames on {topic}{labelled} to {path}")
    return 0


def _image_topic(given: str | None, raw: bool) -> str:
    """Return the topic's absolute name, or the default. Raises InputError for a name that ROS would refuse."""
    if not given:
        return _RAW_TOPIC if raw else f"{_RAW_TOPIC}/compressed"
    topic = "/" + given.removeprefix("/")
    if not re.fullmatch(r"(/[A-Za-z_]\w*)+", topic, re.ASCII):
        raise InputError(f"--topic {topic} is no name that ROS takes, such as {_RAW_TOPIC}")
    return topic


def _log_problems(first_pass: Run, ground_truth: GroundTruth | None) -> None:
    problems = [*first_pass.losses, *first_pass.skipped]
    if ground_truth:
        problems += ground_truth.problems
        problems += [f"{title}: there is no such frame" for title in ground_truth.unmatched]
    for problem in problems:
        logging.warning("%s", problem)
