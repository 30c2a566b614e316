"""One detector on one camera."""

from jsk_dl_perception.ros.launch.actions import detector_arguments, detector_node
from jsk_dl_perception.ros.launch.description import launch_description


def start(arguments):
    return [detector_node("detector", arguments)]


def generate_launch_description():
    return launch_description(detector_arguments(), start)
