"""A detector, and a camera that shows it photos. It prints what was found, saves an overlay and ends."""

import os

from launch.actions import OpaqueFunction, Shutdown
from launch_ros.actions import Node

from jsk_dl_perception.nodes.launching import (
    PACKAGE,
    argument,
    as_given,
    detector_arguments,
    detector_node,
    environment,
)
from launch import LaunchDescription

CAMERA_ARGUMENTS = (
    ("source", "An image, a folder, a video or a webcam's number. Unset: three sample photos.", ""),
    ("output", "Where to save the overlay.", "demo_overlay.jpg"),
    ("frames", "How many frames to take from a video or a webcam.", "30"),
)


def finish(event, context):
    if context.is_shutdown:
        return None
    if event.returncode:
        # Only an exception gives the launch a non-zero status.
        raise RuntimeError(f"the demo failed: {event.process_name} ended with status {event.returncode}")
    return Shutdown(reason="the demo is over")


def start(context):
    given = {**context.launch_configurations, "image": "demo/image", "autostart": "true"}
    name = given["name"] or "detector"
    camera = Node(
        package=PACKAGE,
        executable="demo_camera",
        namespace=given["namespace"] or None,
        parameters=[{key: as_given(given[key]) for key, _, _ in CAMERA_ARGUMENTS}],
        remappings=[("image", given["image"]), ("detections", f"{name}/detections"), ("overlay", f"{name}/image")],
        additional_env=environment(os.environ),
        output="screen",
        on_exit=finish,
    )
    return [detector_node("detector", given, on_exit=finish), camera]


def generate_launch_description():
    arguments = [*(argument(*entry) for entry in CAMERA_ARGUMENTS), *detector_arguments(without=("image", "autostart"))]
    return LaunchDescription([*arguments, OpaqueFunction(function=start)])
