"""An SSD node and a YOLO node on one camera: two processes that share one worker."""

from launch.actions import OpaqueFunction

from jsk_dl_perception.ros.launch.actions import detector_arguments, detector_node, optional_argument
from launch import LaunchDescription

PREFIXES = ("ssd", "yolo")
# Each node has these for itself, as in `ssd_model`.
PREFIXED_ARGUMENTS = ("name", "model", "label_names")


def start(context):
    arguments = context.launch_configurations
    nodes = []
    for prefix in PREFIXES:
        own = {name: arguments[f"{prefix}_{name}"] for name in PREFIXED_ARGUMENTS}
        nodes.append(detector_node(f"{prefix}_object_detector", {**arguments, **own}))
    return nodes


def generate_launch_description():
    prefixed = [
        optional_argument(f"{prefix}_{name}", f"`{name}` for the {prefix.upper()} node.")
        for prefix in PREFIXES
        for name in PREFIXED_ARGUMENTS
    ]
    shared = detector_arguments(without=PREFIXED_ARGUMENTS)
    return LaunchDescription([*prefixed, *shared, OpaqueFunction(function=start)])
