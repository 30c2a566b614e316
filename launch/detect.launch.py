"""One detector on one camera."""

from launch.actions import OpaqueFunction

from jsk_dl_perception.ros.launch.actions import detector_arguments, detector_node
from launch import LaunchDescription


def generate_launch_description():
    start = OpaqueFunction(function=lambda context: [detector_node("detector", context.launch_configurations)])
    return LaunchDescription([*detector_arguments(), start])
