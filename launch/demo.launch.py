"""A detector, and a camera that shows it photos. It prints what was found, saves an overlay and ends."""

from jsk_dl_perception.ros.launch.actions import (
    NOT_WITH_FEEDER,
    WHY_NOT_WITH_FEEDER,
    detector_arguments,
    detector_with_feeder,
    optional_argument,
)
from jsk_dl_perception.ros.launch.description import launch_description
from jsk_dl_perception.settings import DEPTH


def camera_arguments():
    return [
        optional_argument("source", "An image, a folder, a video or a webcam's number. Unset: three sample photos."),
        optional_argument("output", "Where to save the overlay.", "demo_overlay.jpg"),
        optional_argument("frames", "How many frames to take from a video or a webcam.", "30"),
    ]


def start(arguments):
    return detector_with_feeder(
        arguments,
        title="demo",
        feeder="demo_camera",
        parameters=[argument.name for argument in camera_arguments()],
        outputs={"detections": "detections", "overlay": "image"},
    )


def generate_launch_description():
    arguments = [*camera_arguments(), *detector_arguments(without=(*NOT_WITH_FEEDER, *DEPTH))]
    return launch_description(arguments, start, WHY_NOT_WITH_FEEDER)
