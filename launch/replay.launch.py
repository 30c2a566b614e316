"""A detector, and a player that shows it every frame of a bag, a video or a folder. It ends with the last frame."""

from launch.actions import OpaqueFunction

from jsk_dl_perception.ros.launch.actions import argument, detector_arguments, detector_with_camera
from jsk_dl_perception.settings import DEPTH
from launch import LaunchDescription

PLAYER_ARGUMENTS = (
    ("source", "A bag, a video or a folder of images.", ""),
    ("topic", "The bag's image topic, if it has several.", ""),
    ("rate", "At most this many times the recorded speed. 0: as fast as the detector answers.", "0"),
    ("output", "A bag to save the detections in, such as detections.mcap.", ""),
)
NOT_OFFERED = ("image", "autostart", *DEPTH)


def start(context):
    given = {**context.launch_configurations, "image": "replay/image"}
    hears = {"detections": "detections", "label_info": "label_info"}
    return detector_with_camera("replay", "player", given, [key for key, _, _ in PLAYER_ARGUMENTS], hears)


def generate_launch_description():
    arguments = [*(argument(*entry) for entry in PLAYER_ARGUMENTS), *detector_arguments(without=NOT_OFFERED)]
    return LaunchDescription([*arguments, OpaqueFunction(function=start)])
