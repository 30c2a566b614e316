"""A detector, and a camera that shows it photos. It prints what was found, saves an overlay and ends."""

from launch.actions import OpaqueFunction

from jsk_dl_perception.ros.launch.actions import argument, detector_arguments, detector_with_camera
from jsk_dl_perception.settings import DEPTH
from launch import LaunchDescription

CAMERA_ARGUMENTS = (
    ("source", "An image, a folder, a video or a webcam's number. Unset: three sample photos.", ""),
    ("output", "Where to save the overlay.", "demo_overlay.jpg"),
    ("frames", "How many frames to take from a video or a webcam.", "30"),
)
NOT_OFFERED = ("image", "autostart", *DEPTH)


def start(context):
    given = {**context.launch_configurations, "image": "demo/image"}
    hears = {"detections": "detections", "overlay": "image"}
    return detector_with_camera("demo", "demo_camera", given, [key for key, _, _ in CAMERA_ARGUMENTS], hears)


def generate_launch_description():
    arguments = [*(argument(*entry) for entry in CAMERA_ARGUMENTS), *detector_arguments(without=NOT_OFFERED)]
    return LaunchDescription([*arguments, OpaqueFunction(function=start)])
