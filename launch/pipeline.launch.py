"""Any number of cameras and models from one file. Each pair is a node, and all share the worker."""

from launch.actions import OpaqueFunction

from jsk_dl_perception.ros.launch.actions import argument, detector_arguments, pipeline_nodes
from jsk_dl_perception.settings import TOPICS
from launch import LaunchDescription


def generate_launch_description():
    config = argument("config", "A YAML file, or a shipped one: usb_camera, realsense, zed or cpu_board.")
    start = OpaqueFunction(function=lambda context: pipeline_nodes(context.launch_configurations))
    return LaunchDescription([config, *detector_arguments(without=("image", *TOPICS)), start])
