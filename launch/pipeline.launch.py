"""Any number of cameras and models from one file. Each pair is a node, and all share the worker."""

from jsk_dl_perception.ros.launch.actions import detector_arguments, optional_argument, pipeline_nodes
from jsk_dl_perception.ros.launch.description import launch_description
from jsk_dl_perception.settings import TOPICS


def generate_launch_description():
    config = optional_argument("config", "A YAML file, or a shipped one: usb_camera, realsense, zed or cpu_board.")
    arguments = [config, *detector_arguments(without=("image", *TOPICS))]
    return launch_description(arguments, pipeline_nodes, "a topic belongs to one camera; give it in the config file")
