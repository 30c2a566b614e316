"""An SSD node and a YOLO node on one camera: two processes that share one worker."""

from jsk_dl_perception.ros.launch.actions import detector_arguments, detector_node, optional_argument
from jsk_dl_perception.ros.launch.description import launch_description

PREFIXES = ("ssd", "yolo")
# Each node has these for itself, as in `ssd_model`.
PREFIXED_ARGUMENTS = ("name", "model", "label_names")


def start(arguments):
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
    return launch_description([*prefixed, *shared], start, "each node has its own, as in ssd_model and yolo_model")
