"""A detector, and a player that shows it every frame of a bag, a video or a folder. It ends with the last frame.

With `depth` or `target_frame`, a bag's depth, calibration and TF are played too.
"""

from jsk_dl_perception.ros.launch.actions import (
    NOT_WITH_FEEDER,
    WHY_NOT_WITH_FEEDER,
    detector_arguments,
    detector_with_feeder,
    optional_argument,
)
from jsk_dl_perception.ros.launch.description import launch_description
from jsk_dl_perception.settings import TOPICS

PLAYER_INPUTS = ("detections", "label_info", "instance_map", "class_map", "keypoints", "keypoint_info")
PLAYER_3D_INPUTS = ("detections_3d", "keypoints_3d", "points")


def player_arguments():
    return [
        optional_argument("source", "A bag, a video or a folder of images."),
        optional_argument("topic", "The bag's image topic, if it has several."),
        optional_argument(
            "rate", "At most this many times the recorded speed. 0: as fast as the detector answers.", "0"
        ),
        optional_argument("output", "A bag to save the detections in, such as detections.mcap."),
        optional_argument(
            "save", "More topics to save there: any of instance_map,class_map,keypoints,keypoints_3d,points."
        ),
    ]


def start(arguments):
    return detector_with_feeder(
        arguments,
        title="replay",
        feeder="player",
        parameters=[*(argument.name for argument in player_arguments()), *TOPICS, "target_frame"],
        outputs={topic: topic for topic in (*PLAYER_INPUTS, *PLAYER_3D_INPUTS)},
        announces_topics=bool(arguments["depth"] or arguments["target_frame"]),
    )


def generate_launch_description():
    arguments = [*player_arguments(), *detector_arguments(without=NOT_WITH_FEEDER)]
    return launch_description(arguments, start, WHY_NOT_WITH_FEEDER)
