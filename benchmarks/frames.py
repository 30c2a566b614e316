"""What the benchmarks share: real 720p frames, a way to time a call on each, and the environment of ROS."""

import os
import time
from itertools import islice

import cv2

from jsk_dl_perception.images.files import find_sources, read_frames


def frames_720p(video, count=100):
    (source,) = find_sources([video])
    return [cv2.resize(picture.pixels, (1280, 720)) for picture in islice(read_frames(source), count)]


def milliseconds(call, frames):
    times = []
    for frame in frames:
        began = time.perf_counter()
        call(frame)
        times.append((time.perf_counter() - began) * 1000)
    return times


def keep_ros_local():
    """Keep DDS on this machine, and give this process and its children what the launch files give a node."""
    from jsk_dl_perception.ros.launch.environment import node_environment

    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ["ROS_DISTRO"] == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    os.environ.update(node_environment(os.environ))
