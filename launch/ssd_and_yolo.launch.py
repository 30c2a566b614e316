"""An SSD node and a YOLO node on one camera: two processes that share one worker."""

from launch.actions import OpaqueFunction

from jsk_dl_perception.ros.launch.actions import argument, detector_arguments, detector_node
from launch import LaunchDescription

FAMILIES = ("ssd", "yolo")
EACH_NODES_OWN = ("name", "model", "label_names")


def start(context):
    given = context.launch_configurations
    return [
        detector_node(
            f"{family}_object_detector", {**given, **{key: given[f"{family}_{key}"] for key in EACH_NODES_OWN}}
        )
        for family in FAMILIES
    ]


def generate_launch_description():
    own = [argument(f"{f}_{key}", f"`{key}` for the {f.upper()} node.") for f in FAMILIES for key in EACH_NODES_OWN]
    return LaunchDescription([*own, *detector_arguments(without=EACH_NODES_OWN), OpaqueFunction(function=start)])
