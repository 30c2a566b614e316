"""One detector on one camera."""

from launch.actions import OpaqueFunction

from jsk_dl_perception.ros.launch.actions import detector_arguments, detector_node
from launch import LaunchDescription


def start(context):
    return [detector_node("detector", context.launch_configurations)]


def generate_launch_description():
    return LaunchDescription([*detector_arguments(), OpaqueFunction(function=start)])
