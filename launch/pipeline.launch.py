"""Any number of cameras and models from one file. Each pair is a node, and all share the worker."""

from launch.actions import OpaqueFunction

from jsk_dl_perception.ros.launch.actions import detector_arguments, optional_argument, pipeline_nodes
from jsk_dl_perception.settings import TOPICS
from launch import LaunchDescription


def start(context):
    return pipeline_nodes(context.launch_configurations)


def generate_launch_description():
    config = optional_argument("config", "A YAML file, or a shipped one: usb_camera, realsense, zed or cpu_board.")
    return LaunchDescription([config, *detector_arguments(without=("image", *TOPICS)), OpaqueFunction(function=start)])
