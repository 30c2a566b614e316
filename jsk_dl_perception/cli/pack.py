"""`jsk-dl pack`: from labelled images to a bag."""

import argparse
import logging
import re

from jsk_dl_perception.cli.common.scoring import add_label_flags, plan_of
from jsk_dl_perception.datasets.bags.writing import refuse_existing
from jsk_dl_perception.datasets.labels.annotations import Labels
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.export.packing import TRUTH_TOPIC, pack
from jsk_dl_perception.evaluation.inference.executor import LocalExecutor, detect_in
from jsk_dl_perception.evaluation.scoring.ground_truth import gather_ground_truth, why_nothing_is_labelled
from jsk_dl_perception.files import expand_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    parser.add_argument("sources", nargs=1, metavar="SOURCE", help="A folder of images, or a video.")
    parser.add_argument(
        "-o", "--output", required=True, metavar="BAG", help="NAME.mcap, NAME.db3, NAME.bag for ROS 1, or a folder."
    )
    parser.add_argument("--raw", action="store_true", help="Write Image, not CompressedImage.")
    parser.add_argument("--topic", help="Default: /camera/image_raw, with /compressed unless --raw is given.")
    add_label_flags(parser)


def run(options: argparse.Namespace) -> int:
    """Write the bag."""
    plan = plan_of(options)
    path = expand_path(options.output)
    recording = plan.recordings[0]
    topic = options.topic or "/camera/image_raw" + "/compressed" * (not options.raw)
    if recording.kind == "bag":
        raise InputError(f"{recording.path} is a bag already; `pack` takes a folder of images or a video")
    if not re.fullmatch(r"(/[A-Za-z_]\w*)+", topic := "/" + topic.removeprefix("/"), re.ASCII):
        raise InputError(f"--topic {topic} is no name that ROS takes, such as /camera/image_raw")
    refuse_existing(path)
    labels = plan.read_labels(LocalExecutor()).get(recording)
    truth = None
    if isinstance(labels, InputError):
        raise labels
    run = detect_in(recording, None, None)
    if isinstance(labels, Labels):
        truth = gather_ground_truth([run], [labels], plan.unlabelled_is_empty)
        if not len(truth.frames):
            raise InputError(why_nothing_is_labelled(truth, [run]))
    odd = [*truth.problems, *(f"{title}: there is no such frame" for title in truth.unmatched)] if truth else []
    for text in (*run.losses, *run.skipped, *odd):
        logging.warning("%s", text)
    pack(path, run, truth, topic, options.raw)
    labelled = f", and labels for {len(truth.frames)} on {TRUTH_TOPIC}," if truth else ""
    print(f"Wrote {run.frames['done'].sum()} frames on {topic}{labelled} to {path}")
    return 0
